"""TRL's `log_metric` and `log_extra`."""

import textwrap

import pytest

from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool, Verdict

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


def test_an_object_is_logged_as_text_and_a_huge_integer_whole(score):
    [[first, second]] = score("log_extra('a', [{1}, 10**400]); log_extra('b', [10**5000, 1])")
    assert (first.notes, second.notes) == ({"own/a": "{1}", "own/b": None}, {"own/a": 10**400, "own/b": 1})
    assert first.reward == 1


def test_a_bad_value_is_left_out_with_one_warning_and_costs_no_sample(tmp_path, capfd):
    programs = [
        "log_metric('m', 'high')",
        "log_metric('m', [1, 2])",
        "log_metric('m', None)",
        "log_metric('m', float('inf'))",
        "log_metric('m', 10**400)",
        "log_metric(0.5, 'm')",
        "log_extra('c', [1, 2, 3])",
        "log_extra('c', 'ab')",
    ]
    (tmp_path / "reward.py").write_text(
        "def score(completions, log_metric, log_extra):\n    exec(completions[0])\n    return [1, 0]"
    )
    with ScoringPool([RewardConfig(path=tmp_path / "reward.py", function="score")], ScoringConfig()) as pool:
        groups = pool.score([[Attempt("?", program), Attempt("?", "")] for program in programs])
    assert groups == [[Verdict(1, {"score": 1}), Verdict(0, {"score": 0})]] * len(programs)
    assert capfd.readouterr().err.splitlines() == [
        "The reward score gave log_metric a value for 'm' that is no finite number. That is not logged",
        "The reward score gave log_extra 3 values of 'c' for 2 sample(s). That is not logged",
    ]
