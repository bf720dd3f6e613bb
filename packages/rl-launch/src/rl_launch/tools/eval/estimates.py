"""Means over prompts, with 95% intervals. The samples of one prompt are alike, so a prompt is the unit."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean, variance
from typing import TypedDict

CONFIDENCE = 0.95

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_EXACT_DEGREES = 1000  # past these, Student's quantile changes by a thousandth


class Estimate(TypedDict):
    value: float | None
    low: float | None
    high: float | None
    prompts: int


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a correct one. It is unbiased."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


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
    """The two-sided quantile, by bisection on the angle whose tangent is t over the root of the degrees."""
    degrees, low, high = min(degrees, _EXACT_DEGREES), 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, degrees) < CONFIDENCE else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def _within(angle: float, degrees: int) -> float:
    """Student's central probability, which for whole degrees is a finite series in the cosine."""
    odd, cosine = degrees % 2, math.cos(angle)
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
