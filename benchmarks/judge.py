"""What 256 calls to a judge that takes a second each add to a training step, also under a burst of 429s.

The model is tiny, so that the step is mostly the wait for the judge. The judge is a server on loopback.
"""

import argparse
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rl_core.testing.judge_server import MODEL, JudgeServer, Received, Reply, grade_lowercase
from rl_launch.testing import TinyProject

STEP = ("run.prompts_per_step=32", "algorithm.samples_per_prompt=8", "run.save_every=0")
JUDGE_SECONDS, BURST_SECONDS = 1.0, 3.0


class SlowJudge:
    """For `burst` seconds from its first call, it refuses every request with `Retry-After: 1`."""

    def __init__(self, burst: float = 0.0) -> None:
        self._burst = burst
        self._first: float | None = None
        self.refused: list[Received] = []

    def __call__(self, request: Received) -> Reply:
        self._first = self._first or request.time
        if self._burst and request.time < self._first + self._burst:
            self.refused.append(request)
            return Reply("Rate limit reached", 429, {"Retry-After": "1"})
        time.sleep(JUDGE_SECONDS)
        return grade_lowercase(request)


def measure(project: TinyProject, name: str, steps: int, judge: SlowJudge | None) -> str:
    """A row of the table. Without a judge, the reward is the project's own function."""
    judge_or_unused = judge or SlowJudge()
    with JudgeServer(judge_or_unused) as server:
        reward = f"rewards=[{{name: judge, url: '{server.url}', model: {MODEL}, rubric: Small letters}}]"
        run = project.train(project.folder / name, *STEP, f"run.steps={steps}", *([reward] if judge else []))
    seconds, samples, refused = run.series("time/step"), run.samples(), len(judge_or_unused.refused)
    spread = f" ({min(seconds):.2f} to {max(seconds):.2f})" if steps > 1 else ""
    scored = sum(sample["reward"] is not None for sample in samples)
    calls = (len(server.calls) - refused) // steps
    return f"| {name} | {median(seconds):.2f} s{spread} | {calls} | {refused} | {scored} of {len(samples)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    with TemporaryDirectory() as folder:
        project = TinyProject(Path(folder))
        rows = [
            measure(project, "An instant function", steps, None),
            measure(project, "The judge", steps, SlowJudge()),
            measure(project, "The judge, after a burst of 429s", 1, SlowJudge(BURST_SECONDS)),
        ]
    print("| Reward | A step | Calls a step | 429s | Samples scored |", "|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
