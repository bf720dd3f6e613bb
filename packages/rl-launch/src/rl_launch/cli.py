"""`rl-launch`. Exit status: 0 done, 2 bad config, data or usage, 1 a failure while running."""

import importlib
import logging
import pkgutil
import sys
import traceback

import typer

from rl_launch import commands
from rl_launch.redaction import hidden
from rl_launch.terminal import inert

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _commands() -> None:
    """DockRL: reinforcement-learning post-training of language and vision-language models."""


for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name.replace("_", "-"))(
        importlib.import_module(f"{commands.__name__}.{_module.name}").command
    )


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()
        print(
            inert(hidden(message)), file=sys.stderr
        )  # looked up each time, since the progress bar replaces it


def main() -> None:
    for package in ("rl_core", "rl_launch"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_ToStderr()], False
        logger.setLevel(logging.INFO)
    try:
        app(prog_name="rl-launch")
    except Exception:  # its message may quote a prompt or a response
        sys.exit(inert(hidden(traceback.format_exc().rstrip())))
