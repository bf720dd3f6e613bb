"""Time a step with 16k-token responses, and one of a mixture of experts, against their matrix products.

A step is the weight sync, generation and the update, on the built-in sampler and trainer. Its products are
those that the model needs, with attention's, at this machine's best rate on a large square product.

The models are random, and have two layers. They have the proportions of Qwen3-1.7B at an eighth of the width,
and of Qwen3-30B-A3B at a quarter. No token stops a response, and every response has an advantage.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from ceilings import product_rate, seconds_of
from figures import HEADER, Row

from rl_core.algorithms import PolicyLoss
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.device import Device
from rl_core.flops import Work, costs_of
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Ragged, Request
from rl_core.testing import tiny_model

PROMPT_TOKENS = 128
_COMMON: dict[str, Any] = {
    "num_hidden_layers": 2,
    "head_dim": 128,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
}


@dataclass(frozen=True)
class Task:
    title: str
    family: str
    fields: dict[str, Any]
    prompts: int
    samples_per_prompt: int
    response_tokens: int


TASKS = {
    "long": Task(
        "2 responses of 16,384 tokens",
        "qwen3",
        {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 2, "vocab_size": 1536},
        prompts=1,
        samples_per_prompt=2,
        response_tokens=16384,
    ),
    "experts": Task(
        "8 of 128 experts, 8 x 8 responses of 128 tokens",
        "qwen3_moe",
        {
            "hidden_size": 512,
            "num_attention_heads": 8,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 192,
            "vocab_size": 1536,
        },
        prompts=8,
        samples_per_prompt=8,
        response_tokens=128,
    ),
}


class Step:
    def __init__(self, task: Task, spec: ModelSpec, device: Device) -> None:
        self._task = task
        self._trainer = TransformersTrainerConfig().build(spec, device)
        self._sampler = TransformersRolloutConfig(max_new_tokens=task.response_tokens).build(spec, device)
        random = torch.Generator().manual_seed(0)
        self._prompts = torch.randint(spec.vocab_size, (task.prompts, PROMPT_TOKENS), generator=random)
        self._groups = [group for group in range(task.prompts) for _ in range(task.samples_per_prompt)]
        self.batch = Batch([], [], {})

    def generate(self, tokens: int) -> None:
        self._sampler.load([self._trainer.weights()], 0)
        prompts = self._prompts[self._groups]
        self._sampler.add([Request(i, tuple(prompt), tokens, i) for i, prompt in enumerate(prompts.tolist())])
        made: dict[int, tuple[int, ...]] = {}
        while self._sampler.pending:
            made |= {completion.id: completion.tokens for completion in self._sampler.step()}
        responses = torch.tensor([made[number] for number in range(len(prompts))])
        advantages = torch.linspace(-1, 1, len(responses))[:, None].expand_as(responses)
        columns = {
            Column.PROMPT: prompts,
            Column.RESPONSE: responses,
            Column.LOSS_MASK: torch.ones_like(responses, dtype=torch.bool),
            Column.ADVANTAGES: advantages,
        }
        ragged: dict[str, Ragged] = {name: Ragged.from_rows(rows) for name, rows in columns.items()}
        self.batch = Batch(range(len(responses)), self._groups, ragged)

    def update(self) -> None:
        if not self._trainer.step(self.batch, PolicyLoss(), lr=1e-6).applied:
            raise SystemExit(f"{self._task.title}: the gradient is not finite")


def spec_of(task: Task, folder: Path) -> ModelSpec:
    spec = tiny_model(folder, task.family, **_COMMON, **task.fields)
    return replace(spec, vocab_size=task.fields["vocab_size"])


def rows(task: Task, folder: Path, rounds: int) -> Iterator[Row]:
    device, spec = Device(), spec_of(task, folder)
    step = Step(task, spec, device)
    step.generate(32)  # to warm up
    step.update()
    generating, updating = [], []
    for _ in range(rounds):
        generating.append(seconds_of(lambda: step.generate(task.response_tokens), device))
        updating.append(seconds_of(step.update, device))

    costs, work = costs_of(spec.text_config()), Work.of(step.batch, range(len(step.batch)), "lm")
    assert costs is not None
    forward, backward = costs.forward(work), costs.backward(work, frozen_weights=False)
    rate = product_rate(device, spec.dtype, 2048)
    for part, seconds, flops in (
        ("generation", generating, forward),
        ("update", updating, forward + backward),
        ("step", [sum(pair) for pair in zip(generating, updating, strict=True)], 2 * forward + backward),
    ):
        note = f"{flops / 1e9:.0f} GFLOP, at {flops / 1e9 / median(seconds):.0f} of {rate / 1e9:.0f} a second"
        yield Row(
            f"{task.title}: {part}", "its products", "s", seconds, [flops / rate], "multiple", note=note
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=TASKS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    Device().activate()
    print(HEADER)
    for name in [arguments.only] if arguments.only else TASKS:
        with tempfile.TemporaryDirectory() as folder:
            for row in rows(TASKS[name], Path(folder), arguments.rounds):
                print(row.line(), flush=True)


if __name__ == "__main__":
    main()
