"""A random batch, and a loss that is sensitive to every output, for comparing trainers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rl_core.interfaces import Topology
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat, Stats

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
