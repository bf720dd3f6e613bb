"""Kill training runs at random moments, resume them, and compare them with runs that were left alone.

    python benchmarks/kills.py [--kills 50] [--seed 0] [CASE ...]

It fails if a finished run differs in one bit, or if a killed driver leaves a process or a temporary file.
Each driver is forked from this process, which has done the imports. Linux only.
"""

import argparse
import ctypes
import importlib
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path

import psutil
import torch

from rl_launch import cli
from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs

ALGORITHMS = {
    "grpo": ["algorithm={kl_coef: 0.1, prompts_per_update: 2, shuffle: true}"],
    "dapo": ["algorithm.name=dapo", "rollout={max_new_tokens: 24, max_splits: 3, split: cap}"],
    "ppo": ["algorithm={name: ppo, kl_coef: 0.1, kl_target: 0.01}", "critic.warmup_steps=1"],
}
ON_RAY = {  # two workers each
    "grpo": "trainer={backend: megatron, tensor_parallel: 2}",
    "dapo": "trainer={backend: megatron, pipeline_parallel: 2}",
    "ppo": "trainer={backend: megatron}",
}
CASES = {
    **{f"{name}-inline": settings for name, settings in ALGORITHMS.items()},
    **{
        f"{name}-ray": [*settings, ON_RAY[name], "cluster.workers=2"] for name, settings in ALGORITHMS.items()
    },
}
SAVE_EVERY = 2
MOMENTS = {"save": 0.4, "step": 0.45, "start-up": 0.15}
LINGER_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36


class Driver:
    """One life of `rl-launch train`."""

    def __init__(self, project: TinyProject, folder: Path, settings: Sequence[str]) -> None:
        self._checkpoints, self._log = folder / "checkpoints", folder.with_suffix(".log")
        self._stale = set(self._checkpoints.glob(".*"))
        self._temporary = tempfile.TemporaryDirectory(prefix="k")
        reader, writer = os.pipe()
        arguments = ["train", str(project.config_file), f"run.dir={folder}", *settings]
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(arguments, writer)
        )
        self._process.start()
        os.close(writer)
        self._output = os.fdopen(reader)
        self.has_logged = False

    def _run(self, arguments: Sequence[str], output: int) -> None:
        os.dup2(output, 1)
        os.close(output)
        os.dup2(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        os.environ["TMPDIR"] = tempfile.tempdir = self._temporary.name
        os.environ.pop("RAY_TMPDIR", None)
        sys.argv[1:] = arguments
        cli.main()

    def steps(self) -> Iterator[int]:
        """Each step as it is logged, which is just before it is saved."""
        for line in self._output:
            if line.startswith("step "):
                self.has_logged = True
                yield int(line.split()[1].partition("/")[0])

    def is_saving(self) -> bool:
        """From the first file of a new checkpoint until the old one is gone."""
        return bool(set(self._checkpoints.glob(".*")) - self._stale)

    def wait_for_save(self, step: int, *, to_end: bool = False) -> None:
        """Until that step's save has begun, or has ended."""
        while self._process.is_alive():
            committed, saving = (self._checkpoints / f"step-{step}").exists(), self.is_saving()
            if (committed and not saving) if to_end else (committed or saving):
                return
            time.sleep(0.001)

    def end(self, kill: bool) -> tuple[bool, float]:
        """Whether it was killed before it finished, and for how many seconds its processes outlived it."""
        if kill:
            self._process.kill()
        else:
            deque(self.steps(), maxlen=0)
        self._process.join()
        if self._process.exitcode not in (0, -signal.SIGKILL if kill else 0):
            raise SystemExit(f"{self._log.read_text()}\nthe run ended with status {self._process.exitcode}")
        start = time.monotonic()
        while orphans := psutil.Process().children(recursive=True):
            if time.monotonic() - start > LINGER_SECONDS:
                raise SystemExit(f"these outlived the driver: {[p.name() for p in orphans]}")
            psutil.wait_procs(orphans, timeout=0.1)
        # torch's compiler cache is meant to stay.
        if left := [p.name for p in Path(self._temporary.name).iterdir() if "torchinductor" not in p.name]:
            raise SystemExit(f"the driver left temporary files: {left}")
        deque(self.steps(), maxlen=0)
        self._output.close()
        self._temporary.cleanup()
        return self._process.exitcode != 0, time.monotonic() - start


@dataclass(frozen=True)
class Pace:
    """Seconds, in the run that was left alone."""

    start_up: float
    step: float
    save: float


def run_alone(driver: Driver) -> Pace:
    times, saves = [time.monotonic()], list[float]()
    for step in driver.steps():
        times.append(time.monotonic())
        if step and step % SAVE_EVERY == 0 and len(saves) < 3:
            driver.wait_for_save(step, to_end=True)
            saves.append(time.monotonic() - times[-1])
    driver.end(kill=False)
    start_up, *laps = (after - before for before, after in pairwise(times))
    return Pace(start_up, statistics.median(laps), statistics.median(saves))


def wait_for_moment(driver: Driver, moment: str, pace: Pace, chance: random.Random) -> None:
    passing, share = chance.randint(0, SAVE_EVERY), chance.random()
    if moment == "start-up":
        time.sleep(share * pace.start_up)
        return
    for passed, step in enumerate(driver.steps()):
        if moment == "step" and passed == passing:
            time.sleep(share * pace.step)
            return
        if moment == "save" and passed >= passing and step and step % SAVE_EVERY == 0:
            driver.wait_for_save(step)
            time.sleep(share * pace.save)
            return


def try_case(project: TinyProject, case: str, kills: int, seed: int) -> dict[str, object]:
    chance, steps = random.Random(f"{case} {seed}"), SAVE_EVERY * (kills + 2)
    settings = [
        *CASES[case],
        "trainer={warmup_steps: 4, decay: cosine}",
        f"data.eval={project.folder / 'test.jsonl'}",
        f"run={{steps: {steps}, save_every: {SAVE_EVERY}, eval_every: 3, keep_checkpoints: 1}}",
    ]
    folders = (project.folder / f"{case}-{number}" for number in count())
    expected = FinishedRun(next(folders), project.folder / "model")
    pace = run_alone(Driver(project, expected.folder, settings))
    landed, linger = Counter[str](), 0.0
    while landed.total() < kills:  # a run may finish before its last kill
        run, killed = FinishedRun(next(folders), expected.base), True
        while killed:
            driver = Driver(project, run.folder, settings)
            (moment,) = chance.choices(list(MOMENTS), list(MOMENTS.values())) if landed else ("save",)
            if kill := landed.total() < kills:
                wait_for_moment(driver, moment, pace, chance)
            killed, seconds = driver.end(kill)
            if killed:
                landed[
                    "in_saves" if driver.is_saving() else "in_steps" if driver.has_logged else "in_start_up"
                ] += 1
                linger = max(linger, seconds)
        assert_identical_runs(run, expected)
    return {"case": case, "steps": steps, "kills": kills, **landed, "linger_seconds": round(linger, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--kills", type=int, default=50, help="in all, spread over the cases")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    cases = options.cases or list(CASES)

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    importlib.import_module("rl_launch.cluster.ray_pool")
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # a dead driver's processes become this one's
    with tempfile.TemporaryDirectory() as folder:
        project = TinyProject(Path(folder))
        try:
            for place, case in enumerate(cases):
                if kills := len(range(place, options.kills, len(cases))):
                    print(json.dumps(try_case(project, case, kills, options.seed)), flush=True)
        finally:
            for orphan in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    orphan.kill()


if __name__ == "__main__":
    main()
