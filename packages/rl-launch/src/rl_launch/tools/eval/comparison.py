"""The difference between two evaluations of the same prompts, with its confidence interval."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from rl_launch.safe_text import escape_controls
from rl_launch.sources.held_out import RowLoss
from rl_launch.tools.eval.outcomes import GradedSample, ResponseOutcome
from rl_launch.tools.eval.summary import (
    Estimate,
    PromptResponses,
    criterion_line,
    kind_titles,
    mean_of,
    pass_at,
    pass_sizes,
    source_blocks,
    weights_line,
)
from rl_launch.tools.table import aligned


class Difference(Estimate):
    """Its `value` is `mean` less `against`."""

    mean: float | None
    against: float | None
    better: int
    worse: int


def difference_of(pairs: Sequence[tuple[float, float]], *, lower_is_better: bool = False) -> Difference:
    """Student's interval on the differences within the pairs.

    If two differences are equal, the figure takes few values, and a rare large change may not have shown
    at all: with no change, Student's interval would be a point. One imaginary pair that rose and one that
    fell are then added, as Bonett and Price do for paired shares.
    """
    if not pairs:
        return Difference(**mean_of([]), mean=None, against=None, better=0, worse=0)
    changes, values = [own - other for own, other in pairs], [value for pair in pairs for value in pair]
    are_shares = all(0 <= value <= 1 for value in values)
    interval = mean_of(changes)
    if len({round(change, 12) for change in changes}) < len(changes):
        span = 1.0 if are_shares else max(0.0, *values) - min(0.0, *values)
        # They are as large as a typical change that was seen; the fewer were, the nearer to the whole span.
        tied = changes.count(0) / len(changes)
        squares = [change**2 for change in changes if change]
        size = math.sqrt((tied * span**2 + sum(squares)) / (tied + len(squares)))
        interval = mean_of([*changes, size, -size])
    low, high = interval["low"], interval["high"]
    if low is not None and high is not None and are_shares:
        low, high = max(low, -1.0), min(high, 1.0)
    rose, fell = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    return Difference(
        value=fmean(changes),
        low=low,
        high=high,
        prompts=len(pairs),
        mean=fmean(own for own, _ in pairs),
        against=fmean(other for _, other in pairs),
        better=fell if lower_is_better else rose,
        worse=rose if lower_is_better else fell,
    )


class Responses(NamedTuple):
    """One side's responses, by prompt. `sampled` may be empty."""

    greedy: Sequence[PromptResponses]
    sampled: Sequence[PromptResponses]


class _Figure(NamedTuple):
    pairs: Sequence[tuple[float | None, float | None]]
    """For each prompt. None where the figure does not apply."""
    lower_is_better: bool = False

    def over(self, places: Sequence[int]) -> Difference:
        chosen = (self.pairs[place] for place in places)
        both = [(own, other) for own, other in chosen if own is not None and other is not None]
        return difference_of(both, lower_is_better=self.lower_is_better)


_Pairs = Sequence[tuple[PromptResponses, PromptResponses]]


def compare_responses(
    own: Responses, other: Responses, penalties: Sequence[str] = (), *, decided: bool = True
) -> dict[str, Any]:
    """`penalties` are the labels of rewards with a negative weight. `decided` is as in `summarise`."""
    everything = [sample for side in (own, other) for kind in side for group in kind for sample in group]
    # A reward's extra values are left out, since nothing says which way is better.
    labels = dict.fromkeys(label for sample in everything for label in sample.rewards if "/" not in label)

    def kind(name: str) -> Callable[[Sequence[int]], dict[str, Any] | None]:
        if not (pairs := list(zip(getattr(own, name), getattr(other, name), strict=True))):
            return lambda places: None
        total = _rewards(pairs, everything, None)
        rewards = {label: _rewards(pairs, everything, label, label in penalties) for label in labels}
        shares = _shares(pairs, name == "greedy") if decided else {}
        return lambda places: {
            "reward": total.over(places),
            "rewards": {label: figure.over(places) for label, figure in rewards.items()},
            **{name: figure.over(places) for name, figure in shares.items()},
        }

    kinds = {name: kind(name) for name in Responses._fields}
    return _by_source(
        [group[0].data_source for group in own.greedy],
        lambda places: {"prompts": len(places), **{name: over(places) for name, over in kinds.items()}},
    )


def _rewards(
    pairs: _Pairs, everything: Sequence[GradedSample], label: str | None, lower_is_better: bool = False
) -> _Figure:
    """Of one reward, or without a `label` of their sum.

    A failure counts against the weights that are evaluated: as the worst value on their side, and as the
    best on the other. The value that a reward sets for its failures could flatter either.
    """

    def value(sample: GradedSample) -> float | None:
        return sample.reward if label is None else sample.rewards.get(label)

    def failed(sample: GradedSample) -> bool:
        return bool(sample.failure) if label is None else sample.has_failed(label)

    def mean(group: PromptResponses, if_failed: float | None) -> float | None:
        values = (if_failed if failed(sample) else value(sample) for sample in group)
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    seen = [found for sample in everything if (found := value(sample)) is not None]
    # On a scale that may be a share's, the ends are 0 and 1 even if no response has reached them.
    ends = (min(0.0, *seen), max(float(all(0 <= v <= 1 for v in seen)), *seen)) if seen else (None, None)
    worst, best = reversed(ends) if lower_is_better else ends
    return _Figure([(mean(own, worst), mean(other, best)) for own, other in pairs], lower_is_better)


def _shares(pairs: _Pairs, greedy: bool) -> dict[str, _Figure]:
    """A response that a failure left unscored is wrong on the evaluated side, and correct on the other."""

    def correct(group: PromptResponses, if_failed: bool) -> int:
        lost = sum(s.outcome == ResponseOutcome.UNSCORED and bool(s.failure) for s in group)
        return sum(s.outcome == ResponseOutcome.CORRECT for s in group) + lost * if_failed

    size, counts = len(pairs[0][0]), [(correct(own, False), correct(other, True)) for own, other in pairs]
    shares: dict[str, Callable[[int], float]] = {"accuracy" if greedy else f"mean@{size}": lambda n: n / size}
    if not greedy:
        shares |= {f"pass@{k}": partial(pass_at, k, size) for k in pass_sizes(size)}
    return {name: _Figure([(of(own), of(other)) for own, other in counts]) for name, of in shares.items()}


def compare_losses(own: Sequence[RowLoss], other: Sequence[RowLoss]) -> dict[str, Any]:
    pairs = list(zip(own, other, strict=True))
    return _by_source([row.source for row in own], lambda places: _losses([pairs[n] for n in places]))


def _losses(pairs: Sequence[tuple[RowLoss, RowLoss]]) -> Difference:
    """A loss may be a mean over tokens, so that long rows weigh more. The delta method allows for that."""
    if not (pairs := [pair for pair in pairs if all(row.loss.count for row in pair)]):
        return difference_of([])

    def linearised(rows: Sequence[RowLoss]) -> list[float]:
        count = fmean(row.loss.count for row in rows)
        mean = fmean(row.loss.total for row in rows) / count
        return [mean + (row.loss.total - mean * row.loss.count) / count for row in rows]

    own, other = (linearised(rows) for rows in zip(*pairs, strict=True))
    found = difference_of(list(zip(own, other, strict=True)))
    found["better"] = sum(a.loss.value < b.loss.value for a, b in pairs)
    found["worse"] = sum(a.loss.value > b.loss.value for a, b in pairs)
    return found


def _by_source(sources: Sequence[str], over: Callable[[Sequence[int]], Any]) -> dict[str, Any]:
    places = defaultdict(list)
    for place, source in enumerate(sources):
        places[source].append(place)
    return {
        "all": over(range(len(sources))),
        "sources": {name: over(places[name]) for name in sorted(places)},
    }


_COLUMNS = ("against", "this", "difference", "interval", "better", "worse")


def describe_comparison(result: Mapping[str, Any]) -> str:
    other, difference = result["against"], result["difference"]
    lines = [f"This:    {weights_line(result)}", f"Against: {weights_line(other)}"]
    if "sampling" in result:
        lines += [criterion_line(result)]
    lines += [
        f"The intervals are {result['confidence']:.0%}, paired by prompt."
        " The last two columns count the prompts that changed."
    ]
    if "held_out" in difference:
        lines += ["", *_held_out_lines(result, other, difference["held_out"])]
    if "sampling" in result:
        if any(unscored := difference["unscored"].values()):
            lines += [
                "",
                "Scoring failed for {} of this side's responses, which count as the worst, and for {} of the"
                " other's, which count as the best.".format(*unscored),
            ]
        for heading, source in source_blocks(difference):
            rows = [[heading, *_COLUMNS]]
            for kind, title in kind_titles(result).items():
                rows += (
                    [[f"  {title}"], *_response_rows(source[kind], source["prompts"])] if source[kind] else []
                )
            lines += ["", *aligned(rows)]
    return escape_controls("\n".join(lines))


def _held_out_lines(own: Mapping[str, Any], other: Mapping[str, Any], paired: Mapping[str, Any]) -> list[str]:
    rows = [["Held out", *_COLUMNS]]
    for name in own["held_out"]:
        if name == paired["metric"] and not paired["unpaired"]:
            by_source = paired["sources"].items() if len(paired["sources"]) > 1 else ()
            rows += [[f"  {name}", *_cells(paired["all"], 4)]]
            rows += [[f"    {source}", *_cells(figure, 4)] for source, figure in by_source]
        else:
            values = (side.get(name) for side in (other, own))
            rows += [[f"  {name}", *("not finite" if value is None else f"{value:.4f}" for value in values)]]
    unpaired = [f"{paired['metric']} has no paired difference: {paired['unpaired']}."]
    return aligned(rows) + (unpaired if paired["unpaired"] else [])


def _response_rows(figures: Mapping[str, Any], prompts: int) -> Iterator[list[str]]:
    named = [("reward", figures["reward"])]
    named += [(f"  {label}", figure) for label, figure in figures["rewards"].items() if figure["prompts"]]
    for name, figure in [*named, *((n, f) for n, f in figures.items() if not n.startswith("reward"))]:
        fewer = f" ({figure['prompts']:,} of the prompts)" if figure["prompts"] != prompts else ""
        yield [f"    {name}{fewer}", *_cells(figure, 3)]


def _cells(figure: Difference, digits: int) -> list[str]:
    if figure["value"] is None:
        return []
    low, high = figure["low"], figure["high"]
    return [
        f"{figure['against']:.{digits}f}",
        f"{figure['mean']:.{digits}f}",
        f"{figure['value']:+.{digits}f}",
        "" if low is None else f"[{low:+.{digits}f}, {high:+.{digits}f}]",
        f"{figure['better']:,}",
        f"{figure['worse']:,}",
    ]
