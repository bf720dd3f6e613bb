"""Training steps beside TRL's GRPOTrainer.

Both sides get the same model, prompts in the same order, reward function, dtype, threads and allocator
settings. A round's number is its seed, and a run's figure is the mean of its steps after the cold first one.
"""

import json
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from ceilings import product_rate
from figures import Row, in_turns
from savings import TECHNIQUES, savings
from training_runs import EXAMPLES, Measured, measure, train

from rl_core.device import Device
from rl_launch import load_config

HERE = Path(__file__).parent
QUICKSTART, COUNTING = EXAMPLES / "quickstart.yaml", EXAMPLES / "counting/config.yaml"
LORA = EXAMPLES / "lora.yaml"
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "40000000000"}
DTYPE = "bfloat16" if Device().has_bfloat16 else "float32"
COMMON = ("data.eval=null", "data.shuffle=false", "cluster.device=cpu", f"model.dtype={DTYPE}")
TRL_PASS_SAMPLES = 16


def quickstart(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        ours, theirs = compare(QUICKSTART, ["run.steps=10"], Path(scratch), rounds)
        yield step_row("Quick-start step, steps 2 to 10", ours, theirs, 6, 10)
        yield products_row(ours, Path(scratch))


def with_kl(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        sides = compare(QUICKSTART, ["run.steps=10", "algorithm.kl_coef=0.04"], Path(scratch), rounds)
        yield step_row("The same with KL on", *sides, 5, 7)


def with_lora(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        ours, theirs = compare(LORA, ["run.steps=10"], Path(scratch), rounds)
        row = step_row("Quick-start step with LoRA, steps 2 to 10", ours, theirs, 4, 6)
        yield replace(row, peer=f"TRL with PEFT, {DTYPE}")
        peaks = [[run.peak_bytes / 1e9 for run in side] for side in (ours, theirs)]
        yield Row(
            "Peak memory of those runs",
            f"TRL with PEFT, {DTYPE}",
            "GB",
            peaks[0],
            peaks[1],
            "multiple",
            1,
            0.75,
        )
        full = train(
            QUICKSTART, [*COMMON, "run.steps=1", "run.prompts_per_step=1"], Path(scratch, "full"), {}
        )
        sizes = [[checkpoint_bytes(run) / 1e6] for run in (ours[0], full)]
        yield Row("Its checkpoint", "full training's", "MB", sizes[0], sizes[1], "share", 0.1)


def checkpoint_bytes(run: Measured) -> int:
    (last,) = run.folder.glob("checkpoints/step-*")
    return sum(path.stat().st_size for path in last.rglob("*") if path.is_file())


def gsm8k(rounds: int, file: Path) -> Iterator[Row]:
    with TemporaryDirectory() as scratch, file.open(encoding="utf-8") as lines:
        data = Path(scratch, "train.jsonl")
        problems = map(json.loads, islice(lines, 64))
        rows = ({"prompt": p["question"], "answer": p["answer"].rpartition("#### ")[2]} for p in problems)
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [
            f"data.train={data}",
            "run.steps=3",
            "run.prompts_per_step=4",
            "rollout.max_new_tokens=128",
        ]
        sides = compare(QUICKSTART, settings, Path(scratch), rounds)
        yield step_row("GSM8K, 4 x 8 samples, 128 new tokens", *sides, 6.5, 10)


def counting(rounds: int) -> Iterator[Row]:
    """No picture comes twice, and both sides freeze the vision tower."""
    with TemporaryDirectory() as scratch:
        draw = runpy.run_path(str(COUNTING.with_name("draw.py")))["draw"]
        draw(Path(scratch), "train", load_config(COUNTING).run.prompts_per_step)
        sides = compare(COUNTING, [f"data.train={scratch}/train.jsonl", "run.steps=1"], Path(scratch), rounds)
        yield step_row("Counting task, SmolVLM, unseen pictures", *sides, 8, 15)


def memory(rounds: int) -> Iterator[Row]:
    """The second step is the first with all of Adam's state, and early steps have the longest responses."""
    through = [] if DTYPE == "bfloat16" else [str(HERE / "watched.py"), "widened"]
    with TemporaryDirectory() as scratch:
        sides = compare(QUICKSTART, ["run.steps=3", "model.dtype=bfloat16"], Path(scratch), rounds, through)
    ours, theirs = ([run.peak_bytes / 1e9 for run in side] for side in sides)
    note = "bfloat16 products are emulated on both sides" if through else ""
    yield Row(
        "Peak memory, quick start", "TRL, bfloat16 weights", "GB", ours, theirs, "multiple", 1, 0.75, note
    )


def compare(
    task: Path,
    settings: Sequence[str],
    scratch: Path,
    rounds: int,
    through: Sequence[str] = (),
    peer: Mapping[str, Any] | None = None,
) -> tuple[list[Measured], list[Measured]]:
    """`peer` adds to TRL's workload, or replaces parts of it."""
    overrides = [*COMMON, *settings]
    config = load_config(task, overrides)
    workload = {
        "model": config.model.path,
        "dtype": config.model.dtype,
        "device": "cpu",
        "continuous_batching": None,
        "lora": config.model.lora and config.model.lora.model_dump(),
        "processor": config.model.processor,
        "data": config.data.train,
        "reward": [config.rewards[0].path, config.rewards[0].function],
        "prompts_per_step": config.run.prompts_per_step,
        "samples_per_prompt": config.algorithm.samples_per_prompt,
        "max_new_tokens": config.rollout.max_new_tokens,
        "lr": config.trainer.lr,
        "kl_coef": dict(config.algorithm)["kl_coef"],
        "steps": config.run.steps,
        "micro_batch_samples": TRL_PASS_SAMPLES,
        **(peer or {}),
    }

    def run_ours(seed: int) -> Measured:
        return train(task, [*overrides, f"run.seed={seed}"], scratch / f"ours-{seed}", ALLOCATOR, through)

    def run_theirs(seed: int) -> Measured:
        folder, peer = scratch / f"theirs-{seed}", str(HERE / "peers/trl_grpo.py")
        arguments = [json.dumps({**workload, "seed": seed}), str(folder)]
        return measure([sys.executable, *through, peer, *arguments], folder, ALLOCATOR)

    ours, theirs = in_turns([run_ours, run_theirs], rounds)
    return ours, theirs


def step_row(workload: str, ours: list[Measured], theirs: list[Measured], reach: float, aim: float) -> Row:
    def means(runs: list[Measured], key: str) -> list[float]:
        return [warm_mean(run, key) for run in runs]

    lengths = (median(means(side, "response/tokens_mean")) for side in (ours, theirs))
    note = "{:.1f} and {:.1f} tokens a response; {:.0%} of our step is generation".format(
        *lengths, median(means(ours, "time/generate")) / median(means(ours, "time/step"))
    )
    if not load_config(ours[0].folder / "config.yaml").model.processor:
        found = [savings(run.folder) for run in ours]
        note += "; " + ", ".join(f"{name} {median(one[name] for one in found):.2f}x" for name in TECHNIQUES)
    seconds = means(ours, "time/step"), means(theirs, "time/step")
    return Row(workload, f"TRL, {DTYPE}", "s", *seconds, "speed-up", reach, aim, note)


def warm_mean(run: Measured, key: str) -> float:
    """Without the first step, unless it is the only one."""
    values = run.series(key)
    return fmean(values[1:] or values)


def products_row(timed: list[Measured], scratch: Path) -> Row:
    """Each round again, with the same samples and no drafts, counting the matrix products that really run."""
    flops, rates = [], []
    for seed, run in enumerate(timed):
        count, settings = (
            scratch / "flops",
            [*COMMON, "run.steps=10", f"run.seed={seed}", "rollout.draft_tokens=0"],
        )
        through = [str(HERE / "watched.py"), f"counted={count}"]
        again = train(QUICKSTART, settings, scratch / f"counted-{seed}", ALLOCATOR, through)
        if again.series("response/tokens_mean") != run.series("response/tokens_mean"):
            raise SystemExit("the counted run drew other samples than the timed one")
        by_step = json.loads(count.read_text())
        flops.append(fmean(later - earlier for earlier, later in pairwise(by_step)))
        rates.append(product_rate(Device(), getattr(torch, DTYPE), 2048))
    seconds = [warm_mean(run, "time/step") for run in timed]
    note = f"{median(flops) / 1e9:.0f} GFLOP at {max(rates) / 1e9:.0f} a second"
    least = [count / max(rates) for count in flops]
    return Row("The same step", "its matrix products", "s", seconds, least, "multiple", 1.7, 1.3, note)
