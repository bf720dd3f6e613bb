"""Follows the tutorial or a guide as a reader would: saves its files, runs its commands, checks its output.

    python tests/walkthrough.py docs/tutorial.md docs/guides/sweeps.md

That runs each page exactly as written in a new empty folder, with the real model and the `rl-launch` on PATH.
test_guides.py runs the same steps in its own process, on a tiny model.

What a page's fenced blocks mean:

- After a paragraph that ends in "as `NAME`:", a block is the whole file NAME.
- An `sh` block has commands, which must succeed. If the output shown for it begins with "error:", its last
  command must end with status 2.
- A `text` block is output of the last `sh` block. Each of its lines must be in the real output. Numbers may
  differ, and `...` stands for any text.

A comment on the line before a block changes that:

- `<!-- not run: REASON -->` marks commands that need the network, a device or a cluster.
- `<!-- second terminal -->` marks a server. It must print a line once it listens, and runs to the page's end.
- `<!-- real model -->` marks output that a tiny random model would not give.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_BLOCK = re.compile(
    r"(?:as `(?P<file>[\w.]+)`:\n\n)?(?:^<!-- (?P<note>[^\n]*) -->\n)?"
    r"^```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
_NUMBER = re.compile(r"[-+]?\d(?:[\d,.]*\d)?(?:e[-+]?\d+)?")

Execute = Callable[[str, Path], tuple[int, str]]
"""Runs a command in a folder. Returns its exit status, and its standard output and error together."""


@dataclass
class File:
    name: str
    text: str


@dataclass
class Server:
    command: str


@dataclass
class Commands:
    lines: list[str]
    output: list[str] = field(default_factory=list)
    real_model_output: list[str] = field(default_factory=list)


def read_steps(page: str) -> list[File | Server | Commands]:
    steps: list[File | Server | Commands] = []
    last = None
    for block in _BLOCK.finditer(page):
        name, note, language, text = block.group("file", "note", "language", "text")
        if name:
            steps.append(File(name, text))
        elif language == "sh" and (note or "").startswith("not run: "):
            last = None
        elif (language, note) == ("sh", "second terminal"):
            steps.append(Server(text.strip()))
        elif (language, note) == ("sh", None):
            steps.append(last := Commands(text.replace("\\\n", "").splitlines()))
        elif language == "text" and last and note in (None, "real model"):
            (last.real_model_output if note else last.output).extend(text.splitlines())
        elif language == "text" or note:
            raise ValueError(f"this block is neither a command nor the output of one:\n{block[0]}")
    return steps


def missing_lines(shown: list[str], output: str) -> list[str]:
    def shape(text: str) -> str:
        return " ".join(_NUMBER.sub("0", text).split())

    real = [shape(line) for line in output.splitlines()]
    patterns = {line: ".*".join(re.escape(shape(part)) for part in line.split("...")) for line in shown}
    return [
        line
        for line, pattern in patterns.items()
        if pattern and not any(re.fullmatch(pattern, found) for found in real)
    ]


def in_shell(command: str, folder: Path) -> tuple[int, str]:
    done = subprocess.run(
        ["bash", "-c", command], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, done.stdout


@contextmanager
def _serving(command: str, folder: Path) -> Iterator[None]:
    with subprocess.Popen(shlex.split(command), cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline(), f"`{command}` ended before it was ready"
            yield
        finally:
            server.terminate()


def follow(page: str, folder: Path, execute: Execute = in_shell, *, real_model: bool = True) -> None:
    """Raises AssertionError at the first command that fails, or at the end if any shown output was wrong."""
    wrong = []
    with ExitStack() as servers:
        for step in read_steps(page):
            if isinstance(step, File):
                (folder / step.name).write_text(step.text, encoding="utf-8")
            elif isinstance(step, Server):
                servers.enter_context(_serving(step.command, folder))
            else:
                output = _run(step, folder, execute)
                if missing := missing_lines(step.output + step.real_model_output * real_model, output):
                    wrong += [f"`{step.lines[-1]}` did not print:", *missing, "It printed:", output]
    assert not wrong, "\n".join(wrong)


def _run(step: Commands, folder: Path, execute: Execute) -> str:
    is_refused = bool(step.output) and step.output[0].startswith("error:")
    outputs = []
    for command in step.lines:
        status, output = execute(command, folder)
        expected = 2 if is_refused and command == step.lines[-1] else 0
        assert status == expected, f"`{command}` ended with status {status}, and not {expected}:\n{output}"
        outputs.append(output)
    return "".join(outputs)


def _echoing(command: str, folder: Path) -> tuple[int, str]:
    print(f"$ {command}", flush=True)
    start = time.monotonic()
    status, output = in_shell(command, folder)
    print(f"{output}[{time.monotonic() - start:.0f} s]", flush=True)
    return status, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="work in new folders under DIR, and keep them"
    )
    options, failed = parser.parse_args(), []
    for page in options.pages:
        with tempfile.TemporaryDirectory() as temporary:
            (folder := (options.keep or Path(temporary)) / page.stem).mkdir(parents=True)
            print(f"== {page}, in {folder}")
            try:
                follow(page.read_text(encoding="utf-8"), folder, _echoing)
            except AssertionError as error:
                print(f"FAILED: {error}")
                failed.append(str(page))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
