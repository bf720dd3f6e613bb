"""Progress in a notebook: one display, updated in place, with the latest steps and the run's messages."""

import html
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from rich.console import Console

from rl_launch.safe_text import escape_controls, redact

_STEPS, _EVALUATIONS, _MESSAGES = 5, 10, 10  # how many of the latest are shown
_MESSAGE_CHARACTERS = 2000


class NotebookDisplay(logging.Handler):
    """It is a log handler too, so that a warning which comes at every step takes one line."""

    def __init__(self) -> None:
        from IPython.display import display

        super().__init__()
        self._step, self._steps, self._status = 0, 0, "starting"
        self._rows: dict[int, Mapping[str, str]] = {}
        self._messages: dict[str, tuple[int, str]] = {}  # a count and the latest text, by kind
        self._handle = display(self._contents(), raw=True, display_id=True)  # type: ignore[no-untyped-call]

    def begin(self, done: int, steps: int) -> None:
        """After a restart, the steps that were lost are done again."""
        self._step, self._steps, self._status = done, steps, ""
        self._rows = {step: row for step, row in self._rows.items() if step <= done}
        self._update()

    def show_step(self, step: int, figures: Mapping[str, str], time_left: str) -> None:
        rows = self._rows | {step: figures}
        evaluated = [number for number, row in rows.items() if any(name.startswith("eval/") for name in row)]
        kept = {*list(rows)[-_STEPS:], *evaluated[-_EVALUATIONS:]}
        self._rows = {number: row for number, row in rows.items() if number in kept}
        self._step, self._status = step, time_left
        self._update()

    def end(self, status: str) -> None:
        self._status = status
        self._update()

    def emit(self, record: logging.LogRecord) -> None:
        text = "warning: " * (record.levelno >= logging.WARNING) + redact(record.getMessage())
        kind, messages = re.sub(r"\d+", "0", text), dict(self._messages)  # other threads may be reading them
        count, _ = messages.pop(kind, (0, ""))
        messages[kind] = count + 1, text[:_MESSAGE_CHARACTERS] + "…" * (len(text) > _MESSAGE_CHARACTERS)
        self._messages = dict(list(messages.items())[-_MESSAGES:])
        self._update()

    def _update(self) -> None:
        self._handle.update(self._contents(), raw=True)

    def _contents(self) -> dict[str, str]:
        """As HTML, and as text for a console that shows none."""
        position = f"step {self._step}/{self._steps}" if self._steps else ""
        heading = ", ".join(filter(None, (position, self._status)))
        rows = self._rows
        names = list(dict.fromkeys(name for row in reversed(rows.values()) for name in row))
        table = [["step", *map(escape_controls, names)]] if rows else []
        table += [[str(step), *(row.get(name, "") for name in names)] for step, row in rows.items()]
        messages = [text + f" ({count} like this)" * (count > 1) for count, text in self._messages.values()]

        bar = f'<progress value="{self._step}" max="{self._steps}"></progress> ' if self._steps else ""
        cells = (
            "".join(_element("td" if place else "th", c) for c in row) for place, row in enumerate(table)
        )
        page = [
            bar + _element("span", heading),
            f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>",
            *(_element("pre", message) for message in messages),
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in table]
        return {
            "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{"".join(page)}</div>',
            "text/plain": escape_controls("\n".join([heading, *lines, *messages])),
        }


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(escape_controls(text))}</{tag}>"


DISPLAY: ContextVar[NotebookDisplay | None] = ContextVar("display", default=None)


@contextmanager
def notebook_display() -> Iterator[None]:
    """Sets `DISPLAY` for a whole call with its restarts, if this process is a notebook's kernel."""
    if not Console().is_jupyter:
        yield
        return
    with ExitStack() as restore:
        restore.callback(DISPLAY.reset, DISPLAY.set(display := NotebookDisplay()))
        for logger in map(logging.getLogger, ("rl_core", "rl_launch")):
            if not logger.hasHandlers() and not logger.level:  # or else the user has chosen what to see
                restore.callback(logger.setLevel, logging.NOTSET)
                logger.setLevel(logging.INFO)
            restore.callback(logger.removeHandler, display)
            logger.addHandler(display)
        try:
            yield
        except BaseException as error:
            display.end("failed" if isinstance(error, Exception) else "interrupted")
            raise
        display.end("finished")
