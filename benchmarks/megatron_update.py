"""Time one update on the Megatron trainer against the built-in one, on one CPU worker.

    python benchmarks/megatron_update.py

The batch has the quick start's shape, and compute is bfloat16 where the CPU has it.
The two trainers take turns, so that a noisy machine slows both.
On a busy machine, pass `--threads 1 --clock cpu`: waiting threads spin, and that counts as CPU time.
"""

import argparse
import statistics
import time

import torch

from rl_core.algorithms import PolicyLoss
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.records import Batch, Column, Ragged
from rl_megatron import MegatronTrainerConfig

GROUPS, SAMPLES = 8, 8
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def quick_start_batch(vocab_size: int) -> Batch:
    """Prompts of 42 to 48 tokens and responses of 8 to 32, all with an advantage."""
    random = torch.Generator().manual_seed(0)

    def rows(count: int, shortest: int, longest: int) -> Ragged:
        lengths = torch.randint(shortest, longest + 1, (count,), generator=random).tolist()
        return Ragged(torch.randint(vocab_size, (sum(lengths),), generator=random), lengths)

    groups = [sample // SAMPLES for sample in range(GROUPS * SAMPLES)]
    responses = rows(len(groups), 8, 32)
    columns: dict[str, Ragged] = {
        Column.PROMPT: rows(GROUPS, 42, 48).take(groups),
        Column.RESPONSE: responses,
        Column.LOSS_MASK: responses.like(torch.ones_like(responses.values, dtype=torch.bool)),
        Column.ADVANTAGES: responses.like(responses.spread(torch.randn(len(groups), generator=random))),
    }
    return Batch(range(len(groups)), groups, columns, frozenset({Column.PROMPT}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7, help="timed updates on each, after one to warm up")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    arguments = parser.parse_args()
    clock = CLOCKS[arguments.clock]

    torch.set_num_threads(arguments.threads)
    device = Device()
    device.activate()
    spec, _ = load_model_spec(ModelConfig(path=arguments.model), device)
    batch = quick_start_batch(spec.vocab_size)
    trainers = {
        "transformers": TransformersTrainerConfig().build(spec, device),
        "megatron": MegatronTrainerConfig().build(spec, device),
    }

    for name, trainer in trainers.items():
        print(f"{name:12} first gradient norm {trainer.step(batch, PolicyLoss(), lr=1e-5).grad_norm:.3f}")
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(arguments.rounds):
        for name, trainer in trainers.items():
            start = clock()
            trainer.step(batch, PolicyLoss(), lr=1e-5)
            seconds[name].append(clock() - start)

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:12} median {medians[name]:.2f} s, from {min(times):.2f} to {max(times):.2f}")
    print(f"megatron / transformers: {medians['megatron'] / medians['transformers']:.2f}")


if __name__ == "__main__":
    main()
