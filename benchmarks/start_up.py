"""How long `rl-launch` takes to answer `--help`, and to refuse a bad config.

Each figure is a whole process, with its bytecode cached as pip leaves it: a first run writes the cache.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from figures import Row, in_turns
from training_runs import EXAMPLES

RUNS_PER_ROUND = 3  # they are short
TRAIN = ("train", str(EXAMPLES / "full_stack.yaml"))


class Case(NamedTuple):
    workload: str
    arguments: Sequence[str]
    status: int
    says: str
    limit: float


CASES = (
    Case("`rl-launch --help`", ["--help"], 0, "train", 0.5),
    Case("A config error: a misspelt key", [*TRAIN, "trainer.pipeline_paralel=2"], 2, "pipeline_paralel", 2),
    Case("A config error: a missing data file", [*TRAIN, "data.train=missing.jsonl"], 2, "missing.jsonl", 2),
)


def rows(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        sides = [partial(seconds, case, folder, environment) for case in CASES]
        results = in_turns(sides, 1 + rounds * RUNS_PER_ROUND)
    for case, (_, *ours) in zip(CASES, results, strict=True):
        yield Row(case.workload, "the limit", "s", ours, [case.limit], "multiple", reach=1)


def seconds(case: Case, folder: str, environment: Mapping[str, str], _run: int) -> float:
    command = [str(Path(sys.executable).with_name("rl-launch")), *case.arguments]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    elapsed = time.perf_counter() - start
    if done.returncode != case.status or case.says not in done.stdout + done.stderr:
        raise SystemExit(f"{' '.join(command)} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return elapsed
