"""From graded responses to each data source's figures and their confidence intervals, as JSON and text."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from statistics import NormalDist, fmean, variance
from typing import Any, TypedDict

from mpmath import betainc, findroot

from rl_launch.results import with_lowest_rewards
from rl_launch.safe_text import escape_controls
from rl_launch.tools.eval.outcomes import GradedSample, ResponseOutcome

CONFIDENCE = 0.95

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_EXACT_DEGREES = 1000  # past these, Student's quantile changes by a thousandth


class Estimate(TypedDict):
    """A mean with its interval. The samples of one prompt are alike, so a prompt is the unit."""

    value: float | None
    low: float | None
    high: float | None
    prompts: int


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a correct one. It is unbiased."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def pass_sizes(samples: int) -> list[int]:
    """The k for which pass@k is given."""
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


def mean_of(values: Sequence[float]) -> Estimate:
    """Student's interval, which takes two values."""
    if len(values) < 2:
        return Estimate(value=values[0] if values else None, low=None, high=None, prompts=len(values))
    mean, reach = fmean(values), _student(len(values) - 1) * math.sqrt(variance(values) / len(values))
    return Estimate(value=mean, low=mean - reach, high=mean + reach, prompts=len(values))


def share_of(values: Sequence[float], samples: int = 1) -> Estimate:
    """For values from 0 to 1, each made from so many samples. Wilson's interval, which holds at both ends.

    Its size is that of independent trials whose mean would be as precise: from one for each prompt, as when
    all values are 0 or 1, to one for each sample.
    """
    if not (count := len(values)):
        return mean_of(values)
    mean, size = fmean(values), float(count)
    if count > 1 and (spread := variance(values)):
        worth = count * mean * (1 - mean) / spread * (_Z / _student(count - 1)) ** 2
        size = min(max(count, worth), count * samples)
    pull = _Z**2 / size
    centre = (mean + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    low, high = (0.0 if mean == 0 else centre - reach), (1.0 if mean == 1 else centre + reach)
    return Estimate(value=mean, low=low, high=high, prompts=count)


@cache
def _student(degrees: int) -> float:
    """Student's two-sided quantile."""
    degrees = min(degrees, _EXACT_DEGREES)

    def excess(t: float) -> Any:
        return betainc(degrees / 2, 0.5, 0, degrees / (degrees + t**2), regularized=True) - (1 - CONFIDENCE)

    return float(findroot(excess, _Z))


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
    impossible = {ResponseOutcome.SCORED}
    if all(sample.messages is None for sample in samples):
        impossible.add(ResponseOutcome.OUT_OF_TURNS)
    possible = (
        [o for o in ResponseOutcome if o not in impossible]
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
    for k in pass_sizes(size):
        figures[f"pass@{k}"] = share_of([pass_at(k, size, correct) for correct in counts], size // k)
    return figures


def _correct(group: PromptResponses) -> int:
    return sum(sample.outcome == ResponseOutcome.CORRECT for sample in group)


def describe(result: Mapping[str, Any]) -> str:
    lines, names = [weights_line(result)], result.get("held_out", ())
    for name in names:
        value = "not finite" if result[name] is None else f"{result[name]:.4f}"
        lines += [f"  {name:<{max(map(len, names))}}  {value}"]
    return escape_controls("\n".join(lines + (_responses(result) if "sampling" in result else [])))


def weights_line(result: Mapping[str, Any]) -> str:
    weights = result["weights"]
    return f"{'Model' if weights['step'] is None else 'Checkpoint'} {weights['path']}"


def criterion_line(result: Mapping[str, Any]) -> str:
    if (correct := result["correct"])["doubt"]:
        return f"No response is called correct: {correct['doubt']}."
    return f"Correct means {' or '.join(correct['by'])} >= {correct['from']:g}."


def kind_titles(result: Mapping[str, Any]) -> dict[str, str]:
    sampling = result["sampling"]
    sampled = f"{sampling['samples_per_prompt']} per prompt at temperature {sampling['temperature']:g}"
    return {"greedy": "greedy", "sampled": sampled}


def source_blocks(figures: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each source's heading and figures, and those of all together if there are several."""
    blocks = list(figures["sources"].items())
    for name, source in blocks + [("All sources", figures["all"])] * (len(blocks) > 1):
        yield f"{name}: {source['prompts']:,} prompt{'s' * (source['prompts'] != 1)}", source


def _responses(result: Mapping[str, Any]) -> list[str]:
    lines = [criterion_line(result), f"In brackets: {result['confidence']:.0%} intervals over prompts."]
    for heading, source in source_blocks(result):
        lines += ["", heading]
        for side, title in kind_titles(result).items():
            if source[side]:
                lines += _side(title, source[side], source["prompts"])
    return lines


def _side(title: str, figures: Mapping[str, Any], prompts: int) -> Iterator[str]:
    counts = (f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in figures["outcomes"].items())
    yield f"  {title}: {', '.join(counts)}"
    rows = [
        ("reward", figures["reward"]),
        *((f"  {label}", figure) for label, figure in figures["rewards"].items()),
        *((name, figure) for name, figure in figures.items() if name == "accuracy" or "@" in name),
    ]
    width = max(9, *(len(name) for name, _ in rows))
    for name, figure in rows:
        yield f"    {name:<{width}} {_estimate(figure, prompts)}"


def _estimate(estimate: Estimate, prompts: int) -> str:
    if estimate["value"] is None:
        return "no response was scored"
    interval = "" if estimate["low"] is None else f"  [{estimate['low']:.3f}, {estimate['high']:.3f}]"
    fewer = "" if estimate["prompts"] == prompts else f"  from {estimate['prompts']:,} of the prompts"
    return f"{estimate['value']:.3f}{interval}{fewer}"
