"""SFT and offline DPO beside TRL's SFTTrainer and DPOTrainer, on GSM8K's worked solutions.

Both sides get the same model, rows, dtype, threads and allocator settings, and make one pass over the rows in
the same number of steps. In the first round TRL runs at each of its settings, and afterwards at the fastest.
"""

import json
import sys
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from beside_trl import ALLOCATOR, DTYPE, HERE
from figures import Row, in_turns
from training_runs import Measured, measure, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, LR = 2, 1e-6
ROWS_PER_STEP = {"sft": 8, "offline_dpo": 4}
TARGETS = {"sft": 1.5, "offline_dpo": 2}
# TRL's DPOTrainer has neither packing nor padding-free batches.
TRL_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "sft": {
        "one row a pass": {"per_device_train_batch_size": 1},
        "padding-free": {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
        "packing": {"per_device_train_batch_size": 1, "packing": True},
    },
    "offline_dpo": {
        "one pair a pass": {"per_device_train_batch_size": 1},
        "a step in one pass": {"per_device_train_batch_size": ROWS_PER_STEP["offline_dpo"]},
    },
}


def sft(rounds: int, file: Path) -> Iterator[Row]:
    yield compare("SFT on GSM8K", "sft", file, rounds)


def dpo(rounds: int, file: Path) -> Iterator[Row]:
    yield compare("Offline DPO on GSM8K", "offline_dpo", file, rounds)


def make_rows(algorithm: str, file: Path) -> Iterator[dict[str, Any]]:
    """The file's first problems. A rejected response is the next problem's solution."""
    count = STEPS * ROWS_PER_STEP[algorithm]
    with file.open(encoding="utf-8") as lines:
        problems = [json.loads(line) for line in islice(lines, count + 1)]
    for problem, following in pairwise(problems):
        prompt = [{"role": "user", "content": problem["question"]}]
        right, wrong = ([{"role": "assistant", "content": one["answer"]}] for one in (problem, following))
        responses = {"completion": right} if algorithm == "sft" else {"chosen": right, "rejected": wrong}
        yield {"prompt": prompt, **responses}


def compare(title: str, algorithm: str, file: Path, rounds: int) -> Row:
    with TemporaryDirectory() as name:
        scratch = Path(name)
        data, task = scratch / "train.jsonl", scratch / "config.yaml"
        data.write_text("".join(json.dumps(row) + "\n" for row in make_rows(algorithm, file)))
        config = {
            "model": {"path": MODEL, "dtype": DTYPE},
            "data": {"train": str(data), "shuffle": False},
            "algorithm": {"name": algorithm},
            "trainer": {"lr": LR},
            "cluster": {"device": "cpu"},
            "run": {"steps": STEPS, "prompts_per_step": ROWS_PER_STEP[algorithm]},
        }
        task.write_text(json.dumps(config))
        workload = {"algorithm": algorithm, "model": MODEL, "dtype": DTYPE, "data": str(data)}
        tried: dict[str, Measured] = {}

        def fastest() -> str:
            return min(tried, key=lambda setting: seconds(tried[setting]))

        def run_trl(setting: str, number: int) -> Measured:
            folder, peer = scratch / f"theirs-{number}-{setting}", str(HERE / "peers/trl_supervised.py")
            given = {**workload, "lr": LR, "steps": STEPS, "settings": TRL_SETTINGS[algorithm][setting]}
            return measure([sys.executable, peer, json.dumps(given), str(folder)], folder, ALLOCATOR)

        def run_theirs(number: int) -> Measured:
            if tried:
                return run_trl(fastest(), number)
            tried.update({setting: run_trl(setting, number) for setting in TRL_SETTINGS[algorithm]})
            return tried[fastest()]

        def run_ours(number: int) -> Measured:
            return train(task, [], scratch / f"ours-{number}", ALLOCATOR)

        runs = in_turns([run_ours, run_theirs], rounds)
        ours, theirs = ([seconds(run) for run in side] for side in runs)
        tokens, unpacked = runs[1][0].series("tokens_so_far")[-1], next(iter(tried.values()))
        losses = (run.series("actor/loss")[0] for run in (runs[0][0], unpacked))
        note = f"{tokens / median(ours):.0f} and {tokens / median(theirs):.0f} tokens a second"
        note += "; first losses {:.3f} and {:.3f}; ".format(*losses)
        note += ", ".join(f"{setting} {seconds(run):.3g} s" for setting, run in tried.items())
        return Row(title, f"TRL, {fastest()}", "s", ours, theirs, "speed-up", TARGETS[algorithm], note=note)


def seconds(run: Measured) -> float:
    return sum(run.series("time/step"))
