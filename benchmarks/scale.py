"""What a huge data file and a long run cost. It reads /proc, so it needs Linux.

    hatch run python benchmarks/scale.py start    time and memory to the first step, for 1.8 million rows
    hatch run python benchmarks/scale.py steps    memory over 500 steps; add --workers 2 for Ray

The model is tiny, so that what is measured is the framework. Each run is `rl-launch train` in a new process.
"""

import argparse
import random
import re
import string
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

PROMPTS, COPIES = 18_000, 100
# Each file's rows, and the rows in one of its row groups.
FILES = {
    "small": (1000, 1000),
    "one-row-group": (PROMPTS * COPIES, PROMPTS * COPIES),
    "1800-row-groups": (PROMPTS * COPIES, 1000),
}
INSTRUCTION = (
    "Work through the problem below one step at a time, and show how each step follows from the one before."
    " End with a line that holds nothing but 'Answer:' and the result.\n\n{}\n\nDo not forget the last line."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["start", "steps"])
    parser.add_argument("--files", type=Path, help="a folder that keeps the Parquet files for the next time")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    from rl_launch.testing import TinyProject

    with tempfile.TemporaryDirectory() as scratch:
        config = TinyProject(Path(scratch), max_position_embeddings=4096).config_file
        if options.measure == "start":
            compare_starts(config, write_files(options.files or Path(scratch)), options.rounds)
        else:
            follow_memory(config, options.steps, options.workers)


def write_files(folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.parquet" for name in FILES}
    for name, (rows, group_rows) in FILES.items():
        if not paths[name].exists():
            table = distinct_rows().take(np.arange(rows) % PROMPTS)
            pq.write_table(table, paths[name], row_group_size=group_rows)
    return paths


def distinct_rows() -> pa.Table:
    """In verl's layout. A problem is made-up words, of about 300 characters with a long tail."""
    pick = random.Random(0)
    words = ["".join(pick.choices(string.ascii_lowercase, k=pick.randint(1, 8))) for _ in range(3000)]
    frequencies = list(np.cumsum(1 / np.arange(1, len(words) + 1)))
    problems = (
        " ".join(pick.choices(words, cum_weights=frequencies, k=round(pick.lognormvariate(3.9, 0.55))))
        for _ in range(PROMPTS)
    )
    return pa.Table.from_pylist(
        [
            {
                "data_source": "math_dapo",
                "prompt": [{"content": INSTRUCTION.format(problem), "role": "user"}],
                "ability": "MATH",
                "reward_model": {"ground_truth": str(pick.randint(0, 999)), "style": "rule"},
                "extra_info": {"index": str(uuid.UUID(int=pick.getrandbits(128)))},
            }
            for problem in problems
        ]
    )


def compare_starts(config: Path, files: dict[str, Path], rounds: int) -> None:
    """The files take turns. Each round runs one step, and then resumes for a second."""
    found: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for number in range(rounds):
        for name, path in files.items():
            settings = [f"data.train={path}", "data.max_prompt_tokens=2048"]
            settings += [f"run.dir={config.parent / f'{name}-{number}'}"]
            for steps, kind in enumerate(("fresh", "resumed"), 1):
                start = time.perf_counter()
                for step, processes in training(config, [*settings, f"run.steps={steps}"]):
                    if step != steps:
                        raise SystemExit(f"the {kind} run did step {step}")
                    seconds, peak = time.perf_counter() - start, sum(megabytes(p, "VmHWM") for p in processes)
                    found.setdefault((kind, name), []).append((seconds, peak))
    for (kind, name), runs in sorted(found.items(), key=lambda item: item[0][0]):
        (seconds, peak), small = np.mean(runs, axis=0), np.mean(found[kind, "small"], axis=0)
        print(
            f"{kind:8}{name:16}{files[name].stat().st_size / 1e6:6.1f} MB on disk:"
            f" {seconds:5.1f} s ({seconds - small[0]:+.1f}), peak {peak:4.0f} MB ({peak - small[1]:+.0f});"
            f" each run: {', '.join(f'{run[0]:.1f} s' for run in runs)}"
        )


def follow_memory(config: Path, steps: int, workers: int) -> None:
    """With a reference model, and with an evaluation and a checkpoint every ten steps."""
    settings = [f"run.steps={steps}", f"cluster.workers={workers}", f"run.dir={config.parent / 'run'}"]
    settings += [f"data.eval={config.parent / 'test.jsonl'}", "algorithm.kl_coef=0.01", "trainer.lr=1e-4"]
    marks = [steps * fifth // 5 for fifth in range(1, 6)]
    rows: dict[str, dict[int, float]] = {}
    totals: dict[str, dict[int, float]] = {"all processes": {}, "open files": {}, "threads": {}}
    for step, processes in training(config, settings):
        if (mark := step + 5) not in marks:  # midway between two checkpoints
            continue
        for process in processes:
            with suppress(psutil.Error):
                held = megabytes(process, "RssAnon", "RssShmem")
                rows.setdefault(f"{process.name():.20} {process.pid}", {})[mark] = held
                for name, value in zip(totals, (held, process.num_fds(), process.num_threads()), strict=True):
                    totals[name][mark] = totals[name].get(mark, 0) + value
    print(f"{'MB that no file backs, at step':32}" + "".join(f"{mark - 5:9}" for mark in marks))
    for name, values in (rows | totals).items():
        print(f"{name:32}" + "".join(f"{values.get(mark, 0):9.1f}" for mark in marks))


def training(config: Path, settings: Sequence[str]) -> Iterator[tuple[int, list[psutil.Process]]]:
    """Each step as it is reported, with all the processes of the run."""
    command = [sys.executable, "-u", "-m", "rl_launch", "train", str(config), *settings]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout is not None
    driver, others = psutil.Process(process.pid), []
    with closing(process.stdout) as lines:
        for line in lines:
            if step := re.match(r"step +(\d+)/", line):
                yield int(step[1]), [driver, *driver.children(recursive=True)]
            else:
                others.append(line)
    if process.wait():
        raise SystemExit(f"{''.join(others)}\nthe run failed")


def megabytes(process: psutil.Process, *fields: str) -> float:
    with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
        status = Path(f"/proc/{process.pid}/status").read_text()
        return sum(map(int, re.findall(rf"(?:{'|'.join(fields)}):\s*(\d+) kB", status))) * 1024 / 1e6
    return 0.0


if __name__ == "__main__":
    main()
