"""Steps on episodes of four turns with a tool, beside TRL's GRPOTrainer, by the method of beside_trl.py.

A short SFT first teaches the model to call the tool. Its result is kept for later runs.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import shopping
from beside_trl import ALLOCATOR, COMMON, DTYPE, compare
from figures import Row
from training_runs import EXAMPLES, Measured, train
from transformers.utils.chat_template_utils import get_json_schema

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMONSTRATIONS = 128
TASK = Path(shopping.__file__)
TRL = {"tools": [[str(TASK), "price"]], "max_turns": shopping.CALLS + 1, "micro_batch_samples": 1}
WORK = {
    "agent/turns_mean": "{:.2f} turns",
    "agent/calls_mean": "{:.2f} calls",
    "response/tokens_mean": "{:.1f} sampled tokens",
    "reward/mean": "reward {:.2f}",
    "reward/uniform_group_share": "{:.0%} of groups without advantage",
}


def rows(rounds: int) -> Iterator[Row]:
    """DockRL skips groups without advantage, so it runs again with none. TRL trains on all in either case."""
    with TemporaryDirectory() as name:
        scratch, settings = Path(name), ["run.steps=1"]
        ours, theirs = compare(write_task(scratch, "names_the_lowest"), settings, scratch, rounds, peer=TRL)
        yield step_row("Four-turn episodes, 50 ms tool", ours, theirs)
        task = write_task(scratch, "breaks_ties")
        whole = [
            train(task, [*COMMON, *settings, f"run.seed={seed}"], scratch / f"whole-{seed}", ALLOCATOR)
            for seed in range(rounds)
        ]
        yield step_row("The same, with every episode trained", whole, theirs)


def step_row(workload: str, ours: list[Measured], theirs: list[Measured]) -> Row:
    seconds = [[fmean(run.series("time/step")) for run in side] for side in (ours, theirs)]
    generating = median(fmean(run.series("time/generate")) for run in ours)
    note = f"DockRL: {generating:.1f} s of generation, {work_done(ours)}; TRL: {work_done(theirs)}"
    return Row(workload, f"TRL, {DTYPE}", "s", seconds[0], seconds[1], reach=5, note=note)


def work_done(runs: list[Measured]) -> str:
    return ", ".join(
        text.format(fmean(value for run in runs for value in run.series(key))) for key, text in WORK.items()
    )


def write_task(folder: Path, reward: str) -> Path:
    prompts = ({"prompt": shopping.question(item)} for item in shopping.GOODS)
    config = {
        "model": {"path": str(taught_model())},
        "data": {"train": _write_lines(folder / "prompts.jsonl", prompts)},
        "agent": {"tools": [{"path": str(TASK), "function": "price"}], "max_turns": shopping.CALLS + 1},
        "rewards": [{"path": str(TASK), "function": reward}],
        "algorithm": {"name": "grpo", "samples_per_prompt": 8},
        "rollout": {"max_new_tokens": 256},
        "trainer": {"lr": 1e-6, "micro_batch_tokens": 4096},
        "run": {"prompts_per_step": 8},
    }
    return Path(_write_lines(folder / "task.yaml", [config]))


def taught_model() -> Path:
    """SmolLM2 with Qwen2.5's chat template, whose calls TRL can parse. Its own has no tools."""
    tools = [get_json_schema(shopping.price)]
    examples = [{"messages": shopping.demonstration(n), "tools": tools} for n in range(DEMONSTRATIONS)]
    folder = (
        EXAMPLES.parent / f"runs/shopping-{hashlib.sha256(json.dumps(examples).encode()).hexdigest()[:8]}"
    )
    if not (folder / "run/model").exists():
        folder.mkdir(parents=True, exist_ok=True)
        config = {
            "model": {"path": MODEL},
            "data": {
                "train": _write_lines(folder / "demonstrations.jsonl", examples),
                "chat_template_file": str(files("trl") / "chat_templates/qwen2_5.jinja"),
            },
            "algorithm": {"name": "sft"},
            "trainer": {"lr": 2e-4, "decay": "linear", "micro_batch_tokens": 1280},
            "run": {"epochs": 1, "prompts_per_step": 4, "save_every": 0},
        }
        train(Path(_write_lines(folder / "sft.yaml", [config])), [], folder / "run", ALLOCATOR)
    return folder / "run/model"


def _write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
