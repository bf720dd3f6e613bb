"""GRPO in a loop of your own, with rl-core's dock and losses and nothing else of DockRL.

A small recurrent network learns to count on from a digit: 7 -> 8 9 0 1. Run: python examples/own_loop.py
"""

import torch
from torch import nn

from rl_core.algorithms import PolicyLoss, group_advantages
from rl_core.dock import Consumer, Dock
from rl_core.records import Batch, Column, Ragged

STEPS, PROMPTS, SAMPLES, LENGTH = 60, 8, 8, 4

torch.manual_seed(0)
embed, recur, head = policy = nn.ModuleList([nn.Embedding(10, 32), nn.GRU(32, 32), nn.Linear(32, 10)])
optimiser = torch.optim.Adam(policy.parameters(), lr=0.01)
loss = PolicyLoss(clip_high=0.28)
generated = (Column.RESPONSE, Column.OLD_LOGPROBS, Column.LOSS_MASK)
stages = [
    Consumer("generate", reads=(Column.PROMPT,)),
    Consumer("score", reads=(Column.PROMPT, Column.RESPONSE)),
    Consumer("update", reads=(Column.PROMPT, *generated, Column.ADVANTAGES)),
]
dock = Dock.local(stages)


def next_digit(digits: torch.Tensor) -> torch.distributions.Categorical:
    """[samples, length] -> the distribution that follows each digit."""
    return torch.distributions.Categorical(logits=head(recur(embed(digits.T))[0]).transpose(0, 1))


def digits_of(batch: Batch) -> torch.Tensor:
    return torch.cat([torch.stack(batch[name].rows) for name in (Column.PROMPT, Column.RESPONSE)], 1)


@torch.no_grad()
def generate(batch: Batch) -> dict[str, Ragged]:
    digits = torch.stack(batch[Column.PROMPT].rows)
    for _ in range(LENGTH):
        digits = torch.cat([digits, next_digit(digits).sample()[:, -1:]], 1)
    logprobs = next_digit(digits[:, :-1]).log_prob(digits[:, 1:])
    columns = (digits[:, 1:], logprobs, torch.ones_like(logprobs, dtype=torch.bool))
    return dict(zip(generated, map(Ragged.from_rows, columns), strict=True))


def score(batch: Batch) -> dict[str, Ragged]:
    rewards = (digits_of(batch).diff() % 10 == 1).float().mean(1)
    print(f"reward {rewards.mean():.3f}")
    response = batch[Column.RESPONSE]
    return {Column.ADVANTAGES: response.like(response.spread(group_advantages(rewards, batch.groups)))}


def update(batch: Batch) -> dict[str, Ragged]:
    digits = digits_of(batch)
    logprobs = Ragged.from_rows(next_digit(digits[:, :-1]).log_prob(digits[:, 1:]))
    total, _ = loss(batch.with_columns({Column.LOGPROBS: logprobs}))
    optimiser.zero_grad()
    (total / loss.weight(batch)).backward()
    optimiser.step()
    return {}


for _ in range(STEPS):
    ids = range(PROMPTS * SAMPLES)
    prompts = Ragged.from_scalars(torch.randint(10, [PROMPTS]).repeat_interleave(SAMPLES))
    dock.add(Batch(ids, [i // SAMPLES for i in ids], {Column.PROMPT: prompts}), [s.name for s in stages])
    # Sizes count whole groups. Each stage could as well claim from a thread of its own.
    for work, size in ((generate, PROMPTS), (score, PROMPTS), (update, PROMPTS // 2)):
        while claim := dock.claim(work.__name__, "main", size=size, groups=True):
            batch = dock.read(claim)
            dock.write(claim, Batch(batch.ids, batch.groups, work(batch)))
