"""Compare two steps of a `Trainer` with plain transformers, on a random batch and a sensitive loss."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_core.config import Head, TrainerConfig
from rl_core.device import Device
from rl_core.interfaces import Topology, Trainer
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat, Stats
from rl_core.testing.oracle import Oracle, assemble, assert_agree, copied
from rl_core.testing.ranks import run_ranks

_HEAD_OUTPUTS = (Column.LOGPROBS, Column.ENTROPY, Column.VALUES, Column.SCORE)


def random_batch(
    group_sizes: Sequence[int] = (4, 1, 3, 2), *, seed: int = 0, embed_dim: int | None = None
) -> Batch:
    """Shuffled groups with responses of 1 to 20 tokens, some masked, and zero advantage in every fourth.

    Prompts share prefixes, and so do responses. With `embed_dim`, prompts have replaced embeddings and gaps
    in their position ids.
    """
    random = torch.Generator().manual_seed(seed)
    labels = torch.repeat_interleave(torch.tensor(group_sizes))
    groups = labels[torch.randperm(len(labels), generator=random)].tolist()
    prompts = [
        torch.randint(100, (2 + 7 * group % 11,), generator=random) for group in range(len(group_sizes))
    ]
    for prompt in prompts[1:]:
        prompt[:2] = prompts[0]
    shared = {Column.PROMPT: prompts}
    if embed_dim is not None:
        shared[Column.EMBED_SLOTS] = [
            torch.arange(1, len(prompt), 2)[: group % 3] for group, prompt in enumerate(prompts)
        ]
        shared[Column.EMBEDS] = [
            torch.randn(len(s), embed_dim, generator=random) for s in shared[Column.EMBED_SLOTS]
        ]
        shared[Column.POSITIONS] = [
            torch.randint(3, (len(p), 1), generator=random).cumsum(0) for p in prompts
        ]
    lengths = [(3, 1, 7, 20, 2)[index % 5] for index in range(len(groups))]
    responses = Ragged(torch.randint(100, (sum(lengths),), generator=random), lengths)
    for index in range(1, len(groups)):
        if siblings := [other for other in range(index) if groups[other] == groups[index]]:
            common = min(lengths[index], lengths[siblings[-1]], 1 + 3 * index % 7)
            responses[index][:common] = responses[siblings[-1]][:common]
    advantages = torch.randn(len(groups), generator=random) * (torch.arange(len(groups)) % 4 != 2)
    columns: dict[str, Ragged] = {
        **{name: Ragged.from_rows(cells).take(groups) for name, cells in shared.items()},
        Column.RESPONSE: responses,
        Column.LOSS_MASK: responses.like(torch.rand(sum(lengths), generator=random) < 0.85),
        Column.ADVANTAGES: responses.like(responses.spread(advantages)),
    }
    return Batch(range(len(groups)), groups, columns, frozenset(shared))


def replica_share(batch: Batch, topology: Topology) -> Batch:
    """An uneven split of the samples over the replicas, which leaves the third with none."""
    replicas = [replica for replica in range(topology.data_size) if replica != 2]
    turns = [0, *replicas]
    return batch.take([i for i in range(len(batch)) if turns[i % len(turns)] == topology.data_rank])


@dataclass(frozen=True)
class ProbeLoss:
    """A loss that is nonlinear within a sample, so that a trainer which splits a sample gets it wrong.

    No term is negative, so the sum does not cancel and can be compared relatively.
    """

    needs_entropy: bool = False
    scale: float = 1.0

    def weight(self, batch: Batch) -> float:
        return sum(batch[Column.RESPONSE].lengths)

    def bundles(self, batch: Batch) -> list[list[int]]:
        return [[index] for index, advantages in enumerate(batch[Column.ADVANTAGES]) if advantages.any()]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        terms = []
        for name in _HEAD_OUTPUTS:
            if name in batch and (name != Column.ENTROPY or self.needs_entropy):
                for output, advantages in zip(batch[name], batch[Column.ADVANTAGES], strict=True):
                    ramp = torch.linspace(1, 2, len(output), device=output.device)
                    advantage = float(advantages[0])
                    terms.append(
                        abs(advantage) * ((output * ramp - advantage).square().sum() + output.mean().square())
                    )
        return self.scale * torch.stack(terms).sum(), {"samples": Stat("sum", len(batch))}


_TEMPERATURE = 0.7
LR = 0.05
TEST_SETTINGS: dict[str, Any] = {
    "eps": 1e-2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "micro_batch_tokens": 24,
}
"""A large `eps` stops Adam from amplifying rounding errors, and from hiding a wrong gradient scale."""
QUICK_SETTINGS: dict[str, Any] = TEST_SETTINGS | {"micro_batch_tokens": 48}
"""`random_batch` then makes two micro-batches. A tiny model's time goes by their number, not their size."""


TOLERANCES = {
    "initial weights": 0,
    "outputs": 1e-5,
    "loss": 1e-5,
    "gradients": 2e-5,
    "weight changes": 2e-5,
}


def check_trainer(
    config: TrainerConfig,
    spec: ModelSpec,
    ranks: int = 1,
    *,
    head: Head = "lm",
    batch: Batch | None = None,
    oracle: Oracle | None = None,
) -> None:
    """Outputs, loss, gradients and the weight changes of two steps must be those of plain transformers."""
    samples = random_batch() if batch is None else batch
    loss = ProbeLoss(needs_entropy=head == "lm")
    results = run_ranks(ranks, lambda: train_twice(config.build(spec, Device(), head=head), samples, loss))
    for what, actual, expected in side_by_side(results, config, oracle or Oracle(spec, head), samples, loss):
        assert_agree(actual, expected, TOLERANCES[what])


def train_twice(trainer: Trainer, samples: Batch, loss: ProbeLoss) -> dict[str, Any]:
    """Take two steps, and return this rank's outputs, gradients and weights on the host."""
    mine = replica_share(samples, trainer.topology)
    seen: dict[str, Any] = {"ids": mine.ids, "before": copied(trainer.weights())}
    seen["outputs"] = trainer.forward(mine, temperature=_TEMPERATURE, entropy=loss.needs_entropy)
    seen["update"] = trainer.step(mine, loss, lr=LR, temperature=_TEMPERATURE)
    seen["gradients"] = copied(trainer.gradients())
    trainer.step(mine, loss, lr=LR, temperature=_TEMPERATURE)
    return {**seen, "after": copied(trainer.weights())}


def side_by_side(
    results: Sequence[Mapping[str, Any]],
    config: TrainerConfig,
    oracle: Oracle,
    samples: Batch,
    loss: ProbeLoss,
) -> Iterator[tuple[str, dict[str, Tensor], dict[str, Tensor]]]:
    """Yield (name, actual, expected) for each result of `train_twice`, earliest in the step first."""
    expected = _train_plainly(config, oracle, samples, loss)
    before = assemble(seen["before"] for seen in results)
    yield "initial weights", before, expected["before"]
    for seen in results:
        if seen["ids"]:
            indices = [samples.ids.index(sample) for sample in seen["ids"]]
            wanted = {
                name: column.take(indices).values.detach() for name, column in expected["outputs"].items()
            }
            yield "outputs", {name: column.values for name, column in seen["outputs"].items()}, wanted
    yield "gradients", assemble(seen["gradients"] for seen in results), expected["gradients"]
    for seen in results:
        for name in ("loss", "grad_norm"):
            found = getattr(seen["update"], name)
            yield "loss", {name: torch.tensor(found)}, {name: torch.tensor(expected[name])}
    after = assemble(seen["after"] for seen in results)
    yield "weight changes", change(before, after), change(before, expected["after"])


def _train_plainly(config: TrainerConfig, oracle: Oracle, batch: Batch, loss: ProbeLoss) -> dict[str, Any]:
    parameters = list(oracle.model.parameters())
    groups = [{"params": [p], "weight_decay": config.weight_decay if p.ndim > 1 else 0} for p in parameters]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=config.betas, eps=config.eps)
    expected: dict[str, Any] = {"before": oracle.weights()}
    for step in range(2):
        optimizer.zero_grad()
        outputs = oracle.outputs(batch, _TEMPERATURE)
        value = loss(batch.with_columns(outputs))[0] / loss.weight(batch)
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, config.max_grad_norm or torch.inf)
        if step == 0:
            expected |= {"outputs": outputs, "loss": value.item(), "grad_norm": norm.item()}
            expected["gradients"] = oracle.gradients()
        optimizer.step()
    return {**expected, "after": oracle.weights()}


def change(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: after[name] - before[name] for name in after}
