"""An episode is one sample for the loss, and a tree of rows for the trainer."""

import random

import pytest
import torch

from rl_core.agents.rows import EpisodeRows, EpisodeTrainer, episode_cells
from rl_core.agents.service import Sampled, Turn
from rl_core.algorithms import PolicyLoss, group_advantages
from rl_core.batching import pack
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged, Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import assemble, assert_agree

PROMPTS = {0: (1, 10, 11, 12), 1: (1, 10, 20)}


def turn(context, tokens):
    return Turn(
        tuple(context), 9, 0, Sampling(), Sampled(list(tokens), [-1.0] * len(tokens), [0] * len(tokens))
    )


def random_episode(rng, prompt):
    """Each context extends the turn before, drops some of it, or has nothing in common with it."""
    turns, held = [], list(prompt)
    for _ in range(rng.randrange(1, 8)):
        kept = rng.choice([len(held), len(held), rng.randrange(len(held)), 0])
        context = held[:kept] + rng.choices(range(4, 8), k=rng.randrange(0 if kept else 1, 4))
        turns.append(turn(context, rng.choices(range(4, 100), k=rng.randrange(1, 5))))
        held = [*context, *turns[-1].sampled.tokens]
    return turns


def batch_of(episodes, groups):
    cells = [episode_cells(PROMPTS[group], turns)[0] for group, turns in zip(groups, episodes, strict=True)]
    columns = {name: Ragged.from_rows(own[name] for own in cells) for name in cells[0]}
    columns[Column.PROMPT] = Ragged.from_lists([PROMPTS[group] for group in groups], torch.int64)
    return Batch(range(-2, len(groups) - 2), groups, columns)


def logprobs_of(oracle, turns):
    """One turn at a time."""
    parts = [torch.zeros(0)]
    for each in turns:
        tokens = each.sampled.tokens
        parts.append(oracle.next_logprobs(each.context, tokens, 0.7)[range(len(tokens)), tokens])
    return torch.cat(parts)


@pytest.mark.parametrize(
    ("family", "average", "budget"),
    [("qwen2", "token", 512), ("qwen2", "sequence", 8), ("gpt2", "sequence", 64), ("gemma2", "token", 24)],
)
def test_the_gradient_is_that_of_plain_transformers_on_one_turn_at_a_time(family, average, budget, tmp_path):
    spec, rng = tiny_model(tmp_path, family), random.Random(budget)
    groups = [0, 1, 0, 0, 1, 1, 0, 1]
    episodes = [random_episode(rng, PROMPTS[group]) for group in groups[:-1]] + [[]]
    advantages = group_advantages(torch.tensor([rng.random() for _ in groups]), groups)
    batch = batch_of(episodes, groups)
    mask = batch[Column.LOSS_MASK]
    batch = batch.with_columns({Column.ADVANTAGES: mask.like(mask.spread(advantages))})
    assert max(batch[Column.ROWS].lengths) > 2

    oracle = Oracle(spec)
    expected = [logprobs_of(oracle, turns) for turns in episodes]
    terms = [-a * values for a, values in zip(advantages, expected, strict=True) if len(values)]
    loss = torch.cat(terms).mean() if average == "token" else torch.stack([t.mean() for t in terms]).mean()
    loss.backward()

    config = TransformersTrainerConfig(micro_batch_tokens=budget, max_grad_norm=None)
    trainer = EpisodeTrainer(config.build(spec, Device()))
    found = trainer.forward(batch, temperature=0.7)[Column.LOGPROBS]
    assert found.lengths == mask.lengths
    torch.testing.assert_close(found.values[mask.values], torch.cat(expected).detach(), atol=1e-5, rtol=0)
    trainer.step(batch, PolicyLoss(average=average), lr=0.0, temperature=0.7)
    assert_agree(assemble([trainer.gradients()]), oracle.gradients(), 1e-4)


def test_forks_count_once_in_their_group_and_share_their_prefix():
    prompt = PROMPTS[0]
    forked = [turn(prompt, [30, 31]), turn([*prompt, 31, 5], [32]), turn([*prompt, 31, 5, 6], [33, 34])]
    straight = [turn(prompt, [40]), turn([*prompt, 40, 5], [41])]
    assert [episode_cells(prompt, turns)[1] for turns in (forked, straight)] == [2, 0]
    batch = batch_of([forked, straight], [0, 0])
    assert batch[Column.LOSS_MASK][1].tolist() == [True, False, True]
    assert group_advantages(torch.tensor([1.0, 0.0]), batch.groups, scale=False).tolist() == [0.5, -0.5]
    rows = EpisodeRows(batch)
    assert rows.of_episode == [[0, 1, 2], [3]]
    assert pack(rows.batch).tokens.tolist() == [*prompt, 30, 31, 5, 6, 33, 40, 5]


def test_a_replica_without_episodes_still_steps(tmp_path):
    trainer = EpisodeTrainer(TransformersTrainerConfig().build(tiny_model(tmp_path), Device()))
    for batch in (batch_of([[]], [0]), batch_of([[]], [0]).take([])):
        batch = batch.with_columns({Column.ADVANTAGES: batch[Column.SAMPLING_LOGPROBS]})
        assert trainer.forward(batch)[Column.LOGPROBS].lengths == (0,) * len(batch)
        assert trainer.step(batch, PolicyLoss(), lr=0.1).grad_norm == 0
