"""From graded responses to the figures of each data source."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from rl_launch.results import with_lowest_rewards
from rl_launch.tools.eval.estimates import Estimate, mean_of, pass_at, share_of
from rl_launch.tools.eval.outcomes import GradedSample, ResponseOutcome

PromptResponses = Sequence[GradedSample]
"""One prompt's responses, each with its `outcome`."""


def summarise(
    greedy: Sequence[PromptResponses], sampled: Sequence[PromptResponses], *, decided: bool = True
) -> dict[str, Any]:
    """`sampled` is empty, or has the same prompts. Unless it is `decided` what is correct, only rewards."""
    sides = {"greedy": _counted(greedy), "sampled": _counted(sampled)}
    sources: dict[str, dict[str, list[PromptResponses]]] = defaultdict(lambda: {side: [] for side in sides})
    for side, groups in sides.items():
        for group in groups:
            sources[group[0].data_source][side].append(group)
    return {
        "all": _source(decided, **sides),
        "sources": {name: _source(decided, **sources[name]) for name in sorted(sources)},
    }


def _counted(groups: Sequence[PromptResponses]) -> list[PromptResponses]:
    samples = iter(with_lowest_rewards([sample for group in groups for sample in group]))
    return [list(islice(samples, len(group))) for group in groups]


def _source(
    decided: bool, greedy: Sequence[PromptResponses], sampled: Sequence[PromptResponses]
) -> dict[str, Any]:
    return {
        "prompts": len(greedy),
        "greedy": _figures(greedy, {"accuracy": _accuracy(greedy)} if decided else {}),
        "sampled": _figures(sampled, _at_k(sampled) if decided else {}) if sampled else None,
    }


def _figures(groups: Sequence[PromptResponses], shares: dict[str, Estimate]) -> dict[str, Any]:
    samples = [sample for group in groups for sample in group]
    labels = dict.fromkeys(label for sample in samples for label in sample.rewards)
    outcomes = Counter(sample.outcome for sample in samples)
    possible = (
        [o for o in ResponseOutcome if o != ResponseOutcome.SCORED]
        if shares
        else [ResponseOutcome.SCORED, ResponseOutcome.UNSCORED]
    )
    return {
        "reward": _mean([[s.reward for s in group] for group in groups]),
        "rewards": {name: _mean([[s.rewards.get(name) for s in g] for g in groups]) for name in labels},
        **shares,
        "outcomes": {outcome.value: outcomes[outcome] for outcome in possible},
        "truncated_share": fmean(sample.finish_reason == "length" for sample in samples),
        "tokens_mean": fmean(sample.tokens for sample in samples),
    }


def _mean(by_prompt: Sequence[Sequence[float | None]]) -> Estimate:
    rewards = [[reward for reward in own if reward is not None] for own in by_prompt]
    means = [fmean(own) for own in rewards if own]
    binary = all(reward in (0, 1) for own in rewards for reward in own)
    return share_of(means, len(by_prompt[0])) if binary else mean_of(means)


def _accuracy(groups: Sequence[PromptResponses]) -> Estimate:
    return share_of([_correct(group) / len(group) for group in groups], len(groups[0]))


def _at_k(groups: Sequence[PromptResponses]) -> dict[str, Estimate]:
    size, counts = len(groups[0]), list(map(_correct, groups))
    figures = {f"mean@{size}": _accuracy(groups)}
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        figures[f"pass@{k}"] = share_of([pass_at(k, size, correct) for correct in counts], size // k)
    return figures


def _correct(group: PromptResponses) -> int:
    return sum(sample.outcome == ResponseOutcome.CORRECT for sample in group)
