"""Two steps of a `Trainer`, and the same two steps on plain transformers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_core.config import Head, TrainerConfig
from rl_core.device import Device
from rl_core.interfaces import Trainer
from rl_core.model import ModelSpec
from rl_core.records import Batch
from rl_core.testing.oracle import Oracle, assemble, assert_agree, copied
from rl_core.testing.ranks import run_ranks
from rl_core.testing.samples import ProbeLoss, random_batch, replica_share

_TEMPERATURE = 0.7
LR = 0.05
TEST_SETTINGS: dict[str, Any] = {
    "eps": 1e-2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "micro_batch_tokens": 24,
}
"""A large `eps` stops Adam from amplifying rounding errors, and from hiding a wrong gradient scale."""


_TOLERANCES = {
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
        assert_agree(actual, expected, _TOLERANCES[what])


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
