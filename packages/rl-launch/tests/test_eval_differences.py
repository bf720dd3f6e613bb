"""The arithmetic of `eval --against`, against a textbook, a published formula and simulation."""

import math
import random
from itertools import product
from statistics import fmean

import pytest

from rl_core.stats import Stat
from rl_launch.sources.held_out import RowLoss
from rl_launch.tools.eval.comparison import Responses, compare_losses, compare_responses, difference_of
from rl_launch.tools.eval.outcomes import GradedSample


def test_a_graded_figure_gets_the_paired_t_interval():
    """Student's (1908) hours of sleep under two drugs, whose interval is in any textbook."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    second[2] += 1e-6  # two of the differences are equal otherwise
    found = difference_of(list(zip(second, first, strict=True)))
    assert (found["value"], found["low"], found["high"]) == pytest.approx((1.58, 0.7001, 2.4599), abs=1e-4)
    assert (found["better"], found["worse"], found["mean"]) == (9, 0, pytest.approx(2.33))


@pytest.mark.parametrize(("rose", "fell"), [(0, 0), (1, 0), (40, 25), (3, 90)])
def test_shares_get_the_interval_of_bonett_and_price(rose, fell):
    count = 500
    found = difference_of([(1, 0)] * rose + [(0, 1)] * fell + [(1, 1)] * (count - rose - fell))
    up, down = (rose + 1) / (count + 2), (fell + 1) / (count + 2)
    reach = 1.96 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    assert (found["high"] + found["low"]) / 2 == pytest.approx(up - down)
    assert (found["high"] - found["low"]) / 2 == pytest.approx(reach, rel=0.005)  # Student's t, not 1.96
    assert (found["value"], found["better"], found["worse"]) == ((rose - fell) / count, rose, fell)


@pytest.mark.parametrize(
    "pairs",
    [[(0, 0)] * 20, [(1, 0)] * 20, [(5.0, 5.0)] * 20, [(0.3, 0.1)] * 20, [(0.5001, 0.5)] + [(0, 0)] * 19],
)
def test_the_interval_is_no_point_when_the_pairs_are_alike(pairs):
    found = difference_of(pairs)
    assert found["low"] <= found["value"] <= found["high"] and found["high"] - found["low"] > 0.05


def _shares(rose, fell):
    return lambda draw: draw.choices([(1, 0), (0, 1), (1, 1)], [rose, fell, 1 - rose - fell])[0], rose - fell


def _eight_samples(draw):
    chance = draw.betavariate(0.5, 0.5)
    return tuple(fmean(draw.random() < p for _ in range(8)) for p in (0.1 + 0.9 * chance, chance))


CASES = {
    "many change": _shares(0.25, 0.1),
    "few change": _shares(0.03, 0),
    "eight samples": (_eight_samples, 0.05),
    "graded": (lambda draw: ((base := draw.gauss(0, 5)) + draw.gauss(0.2, 0.3), base), 0.2),
    "graded, mostly the same": (lambda draw: (3 + (draw.random() < 0.1) * draw.gauss(1, 1), 3), 0.1),
}


@pytest.mark.parametrize("case", CASES)
def test_the_interval_covers_the_true_difference(case):
    (pair, truth), draw = CASES[case], random.Random(0)
    found = [difference_of([pair(draw) for _ in range(30)]) for _ in range(500)]
    covered = fmean(one["low"] <= truth <= one["high"] for one in found)
    assert 0.93 < covered <= (1 if case in ("few change", "graded, mostly the same") else 0.98)


def test_a_loss_weighs_rows_by_their_tokens_and_its_interval_covers():
    draw, covered = random.Random(0), []
    for _ in range(400):
        lengths = [draw.choice([5, 45]) for _ in range(40)]
        before = [RowLoss("a", Stat("mean", n * draw.gauss(3, 1), n)) for n in lengths]
        gains = [draw.gauss(0.5 if n == 45 else -0.5, 0.3) * n for n in lengths]  # 0.4 for each token
        after = [
            RowLoss("a", row.loss + Stat("mean", -gain, 0)) for row, gain in zip(before, gains, strict=True)
        ]
        found = compare_losses(after, before)["all"]
        covered.append(found["low"] <= -0.4 <= found["high"])
    assert found["value"] == pytest.approx(-sum(gains) / sum(lengths))
    assert found["better"] == sum(gain > 0 for gain in gains) == 40 - found["worse"]
    assert 0.92 < fmean(covered) < 0.98


def responses(marks, on_failure=None):
    """1 is correct, 0 wrong, and x a failure of the scorer. `cost` is a wrong answer's penalty."""

    def sample(mark):
        value = on_failure if mark == "x" else float(mark)
        return GradedSample(
            **dict.fromkeys(("prompt", "response", "finish_reason", "answer", "data_source"), ""),
            reward=value,
            rewards={} if value is None else {"right": value, "cost": 1 - value},
            tokens=1,
            version=0,
            failure="error" if mark == "x" else None,
            failed=["right", "cost"] if mark == "x" else [],
            outcome={"1": "correct", "0": "wrong", "x": "unscored"}[mark],
        )

    return Responses([[sample(own[0])] for own in marks], [list(map(sample, own)) for own in marks])


def gains(own, other, on_failure=None):
    found = compare_responses(responses(own, on_failure), responses(other, on_failure), ["cost"])["all"]
    return {
        (kind, name): figure["value"] * (-1 if name == "cost" else 1)
        for kind in ("greedy", "sampled")
        for name, figure in (found[kind] | found[kind]["rewards"]).items()
        if name != "rewards"
    }


@pytest.mark.parametrize("on_failure", [None, 0.0, 1.0])
def test_a_failure_gives_the_smallest_gain_that_its_true_score_could_have(on_failure):
    def sides(a, b, c):
        return [f"{a}0", "00", "00"], ["00", f"{b}0", f"0{c}"]

    found, possible = gains(*sides(*"xxx"), on_failure), [gains(*sides(*m)) for m in product("01", repeat=3)]
    assert len(found) == 10
    assert found == pytest.approx({name: min(one[name] for one in possible) for name in found})


def test_a_prompt_to_which_the_deciding_reward_does_not_apply_is_no_loss():
    side = responses(["0"])
    side.greedy[0][0].outcome = "unscored"
    assert compare_responses(side, side)["all"]["greedy"]["accuracy"]["value"] == 0


def test_less_of_a_penalty_is_better():
    found = compare_responses(responses(["1", "1"]), responses(["0", "1"]), ["cost"])["all"]["greedy"]
    assert [(f["value"], f["better"], f["worse"]) for f in found["rewards"].values()] == [
        (0.5, 1, 0),
        (-0.5, 1, 0),
    ]
