import math

from rl_core.stats import Stat, merge


def summarise(values):
    return {
        "mean": Stat("mean", sum(values), len(values)),
        "sum": Stat("sum", sum(values)),
        **({"max": Stat("max", max(values))} if values else {}),
    }


def test_the_split_changes_no_metric():
    values = [-4, -1, -2, -9]
    for cut in range(5):
        merged = merge([summarise(values[:cut]), summarise(values[cut:])])
        assert {name: stat.value for name, stat in merged.items()} == {"mean": -4, "sum": -16, "max": -1}


def test_a_mean_of_nothing_is_not_zero():
    assert math.isnan(Stat("mean", 0, 0).value)
