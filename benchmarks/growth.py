"""What ten times the prompts, and ten times the response length, do to a step's time and memory.

The model is tiny, so that the framework's own costs show, and every response runs to its limit. The work
grows as the step's FLOPs do, for time, and as its tokens do, for memory. Memory is the peak above that of a
run with one token in a response.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from figures import Row, in_turns
from safetensors.torch import load_file, save_file
from training_runs import train

from rl_launch.testing import TinyProject

SETTINGS = ["run.steps=2", "algorithm.samples_per_prompt=8", "rollout.stop_ids=[]", "rollout.top_k=20"]
SETTINGS += ["trainer.lr=0", "algorithm.kl_coef=0.01"]  # nothing is learnt, and nothing skipped
# Prompts in a step and tokens in a response, before and after.
CASES = {"the prompts": ((64, 32), (640, 32)), "the response length": ((4, 200), (4, 2000))}


class Cost(NamedTuple):
    seconds: float
    flops: float
    megabytes: float
    tokens: float


def rows(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        config = project(Path(scratch))
        floor = cost(config, (1, 1), 0).megabytes
        for name, sizes in CASES.items():
            small, large = in_turns([partial(cost, config, size) for size in sizes], rounds)
            work, seconds = large[0].flops / small[0].flops, [run.seconds for run in small]
            yield Row(
                f"Ten times {name}: time",
                f"{work:.3g} times the smaller step's",
                "s",
                [run.seconds for run in large],
                [work * each for each in seconds],
                "multiple",
                reach=1,
                note=f"{median(run.seconds for run in large) / median(seconds):.3g} times its time",
            )
            work = large[0].tokens / small[0].tokens
            yield Row(
                f"Ten times {name}: memory",
                f"{work:.3g} times the smaller step's",
                "MB",
                [run.megabytes - floor for run in large],
                [work * (run.megabytes - floor) for run in small],
                "multiple",
                reach=1,
                note=f"{large[0].tokens:,.0f} tokens",
            )


def project(folder: Path) -> Path:
    config = TinyProject(folder, max_position_embeddings=4096).config_file
    lines = (json.dumps({"prompt": f"{n * 7919:x}?", "answer": "0"}) + "\n" for n in range(2000))
    (folder / "train.jsonl").write_text("".join(lines))
    file = folder / "model/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["lm_head.weight"][2] = 0  # the stop token then lies amid the others, outside the top k
    save_file(weights, file, {"format": "pt"})
    return config


def cost(config: Path, size: tuple[int, int], seed: int) -> Cost:
    """Of the second step."""
    prompts, length = size
    settings = [f"run.prompts_per_step={prompts}", f"rollout.max_new_tokens={length}", f"run.seed={seed}"]
    run = train(config, [*SETTINGS, *settings], config.parent / f"run-{prompts}-{length}-{seed}", {})
    seconds, rate, tokens, mean = (
        run.series(key)[-1]
        for key in ("time/step", "perf/step/tflops_per_device", "actor/tokens", "response/tokens_mean")
    )
    if mean != length:
        raise SystemExit(f"responses have {mean} tokens, and not {length}")
    return Cost(seconds, rate * seconds, run.peak_bytes / 1e6, tokens)
