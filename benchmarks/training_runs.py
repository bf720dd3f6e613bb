"""Running a training command in a process of its own, and reading what it measured."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


@dataclass(frozen=True)
class Measured:
    folder: Path
    peak_bytes: int
    """The peaks of its processes' resident memory, summed."""

    def series(self, key: str) -> list[float]:
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line[key] for line in lines if key in line]


def measure(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> Measured:
    """The command must leave `metrics.jsonl` in `folder`. What it prints is shown only if it fails."""
    log = folder.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(command, env={**os.environ, **environment}, stdout=output, stderr=output)
        children: dict[int, int] = {}
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    # One that has just been forked shows its parent's memory.
                    if time.time() - child.create_time() > 2:
                        children[child.pid] = max(children.get(child.pid, 0), child.memory_info().rss)
            time.sleep(1)
    _, status, usage = ended
    if status:
        raise SystemExit(f"{log.read_text()}\n{command[0]} failed")
    own = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(folder, own + sum(children.values()))


def train(
    config: Path,
    overrides: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    through: Sequence[str] = (),
) -> Measured:
    """`through` is a script that starts the program, with its arguments."""
    command = [sys.executable, *through, "-m", "rl_launch", "train", str(config), f"run.dir={folder}"]
    return measure([*command, *overrides], folder, environment)
