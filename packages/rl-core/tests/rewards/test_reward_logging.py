"""TRL's `log_metric` and `log_extra`."""

import textwrap

import pytest

from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool

# The first response is code to run.
SOURCE = """
    import asyncio, fractions, numpy

    async def score(completions, log_metric, log_extra):
        await asyncio.sleep(0.01)
        try:
            exec(completions[0])
        except Exception:
            return [0, 0]
        await asyncio.sleep(0.01)
        return [1, None]
"""


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    path = tmp_path_factory.mktemp("logging") / "reward.py"
    path.write_text(textwrap.dedent(SOURCE))
    rewards = [RewardConfig(path=path, function="score", label="own"), RewardConfig(name="exact", weight=0)]
    with ScoringPool(rewards, ScoringConfig()) as pool:
        yield lambda *programs: pool.score(
            [[Attempt("?", text, answer="-") for text in (program, "")] for program in programs]
        )


def test_a_metric_is_the_mean_of_its_values_even_where_the_reward_does_not_apply(score):
    [[scored, skipped]] = score("for x in (1, numpy.float32(4), float('nan')): log_metric('size', x)")
    assert scored.parts == {"own": 1, "own/size": 2.5, "exact": 0}
    assert skipped.parts == {"own/size": 2.5, "exact": 0}


def test_concurrent_calls_keep_their_extras_apart(score):
    groups = score(*(f"log_extra('n', ['{n}']); log_extra('n', [{{'next': [{n + 1}]}}])" for n in range(8)))
    assert [[verdict.notes for verdict in group] for group in groups] == [
        [{"own/n": str(n)}, {"own/n": {"next": [n + 1]}}] for n in range(8)
    ]


def test_extras_become_json_data(score):
    [[first, second]] = score(
        "log_extra('a', numpy.array([1.5, numpy.nan]))"
        "; log_extra('b', (numpy.int64(2), fractions.Fraction(1, 4)))"
    )
    assert (first.notes, second.notes) == ({"own/a": 1.5, "own/b": 2}, {"own/a": None, "own/b": 0.25})


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("log_metric('m', 'high')", "gave log_metric('m') 'high', not a finite number"),
        ("log_metric('m', [1, 2])", "gave log_metric('m') [1, 2], not a finite number"),
        ("log_metric('m', float('inf'))", "gave log_metric('m') inf, not a finite number"),
        ("log_metric(0.5, 'm')", "gave log_metric 0.5, not a name"),
        ("log_extra('c', 'ab')", "gave log_extra('c') 'ab', not a list with a value for each completion"),
        ("log_extra('c', [1, 2, 3])", "gave log_extra('c') 3 values for 2 completions"),
        ("log_extra('c', [{1}, 2])", "gave log_extra('c') [{1}, 2], not JSON data"),
    ],
)
def test_a_bad_value_is_a_failure_that_names_the_function(score, program, cause):
    for verdict in score(program)[0]:
        assert (verdict.reward, verdict.failure) == (None, "error")
        assert verdict.message.startswith("the reward own (score in ")
        assert verdict.message.endswith(cause)
