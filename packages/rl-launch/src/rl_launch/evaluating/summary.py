"""From marked responses to the figures of each data source."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rl_launch.driver.collector import Sample
from rl_launch.evaluating.estimates import Estimate, mean_of, pass_at, share_of
from rl_launch.evaluating.outcomes import Outcome

Group = Sequence[Sample]
"""One prompt's responses, each with its `outcome`."""


def summarise(greedy: Sequence[Group], sampled: Sequence[Group]) -> dict[str, Any]:
    """`sampled` is empty, or has the same prompts."""
    sides = {"greedy": greedy, "sampled": sampled}
    sources: dict[str, dict[str, list[Group]]] = defaultdict(lambda: {side: [] for side in sides})
    for side, groups in sides.items():
        for group in groups:
            sources[group[0]["data_source"]][side].append(group)
    return {"all": _source(**sides), "sources": {name: _source(**sources[name]) for name in sorted(sources)}}


def _source(greedy: Sequence[Group], sampled: Sequence[Group]) -> dict[str, Any]:
    return {
        "prompts": len(greedy),
        "greedy": _figures(greedy, {"accuracy": _accuracy(greedy)}),
        "sampled": _figures(sampled, _at_k(sampled)) if sampled else None,
    }


def _figures(groups: Sequence[Group], shares: dict[str, Estimate]) -> dict[str, Any]:
    samples = [sample for group in groups for sample in group]
    outcomes = Counter(sample["outcome"] for sample in samples)
    return {
        "reward": _reward(groups),
        **shares,
        "outcomes": {outcome.value: outcomes[outcome] for outcome in Outcome},
        "truncated_share": fmean(sample["finish_reason"] == "length" for sample in samples),
        "tokens_mean": fmean(sample["tokens"] for sample in samples),
    }


def _reward(groups: Sequence[Group]) -> Estimate:
    rewards = [[s["reward"] for s in group if s["reward"] is not None] for group in groups]
    means = [fmean(own) for own in rewards if own]
    binary = all(reward in (0, 1) for own in rewards for reward in own)
    return share_of(means, len(groups[0])) if binary else mean_of(means)


def _accuracy(groups: Sequence[Group]) -> Estimate:
    return share_of([correct / scored for scored, correct in _counts(groups) if scored], len(groups[0]))


def _at_k(groups: Sequence[Group]) -> dict[str, Estimate]:
    """pass@k leaves out a prompt with fewer than k scored samples, whether or not one of them is correct."""
    most, counts = len(groups[0]), _counts(groups)
    figures = {f"mean@{most}": _accuracy(groups)}
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
        chances = [pass_at(k, scored, correct) for scored, correct in counts if scored >= k]
        figures[f"pass@{k}"] = share_of(chances, most // k)
    return figures


def _counts(groups: Sequence[Group]) -> list[tuple[int, int]]:
    """Each prompt's scored and correct samples."""
    tallies = (Counter(sample["outcome"] for sample in group) for group in groups)
    return [(tally.total() - tally[Outcome.UNSCORED], tally[Outcome.CORRECT]) for tally in tallies]
