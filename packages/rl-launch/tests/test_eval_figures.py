"""The arithmetic of `rl-launch eval`, against tables, enumeration and simulation."""

import random
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest

from rl_core import InputError
from rl_launch import Config
from rl_launch.tools.eval.outcomes import GradedSample, Grader
from rl_launch.tools.eval.summary import mean_of, pass_at, share_of, summarise


def grader(*rewards, **options):
    config = Config(model={"path": "m"}, data={"train": "t"}, rewards=list(rewards))
    return Grader(config, **options)


def sample(response="", finish="stop", answer="7", **rewards):
    return GradedSample(
        prompt="",
        response=response,
        finish_reason=finish,
        answer=answer,
        reward=sum(rewards.values()) if rewards else None,
        rewards=rewards,
        data_source="a",
        tokens=1,
        version=0,
        failure=None if rewards else "error",
    )


def group(marks, source="a"):
    """1 is correct, 0 wrong, and x a failure of the scorer."""
    kinds = {"1": (1.0, "correct", None), "0": (0.0, "wrong", None), "x": (None, "unscored", "error")}
    return [
        replace(sample(), data_source=source, reward=reward, outcome=outcome, failure=failure)
        for reward, outcome, failure in map(kinds.get, marks)
    ]


def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample():
    for correct in range(7):
        for k in range(1, 7):
            subsets = combinations([True] * correct + [False] * (6 - correct), k)
            assert pass_at(k, 6, correct) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize(
    ("correct", "prompts", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)],
)
def test_one_response_for_each_prompt_gives_wilson_s_interval(correct, prompts, low, high):
    """The examples of Newcombe (1998), Statistics in Medicine 17."""
    found = share_of([1.0] * correct + [0.0] * (prompts - correct))
    assert (found["low"], found["high"]) == pytest.approx((low, high), abs=1e-4)


@pytest.mark.parametrize(("degrees", "t"), [(1, 12.706), (2, 4.303), (3, 3.182), (10, 2.228), (99, 1.984)])
def test_a_graded_reward_gets_student_s_interval(degrees, t):
    found = mean_of([degrees + 1.0] + [0.0] * degrees)  # whose mean and standard error are 1
    assert (found["low"], found["high"]) == pytest.approx((1 - t, 1 + t), abs=1e-3)


def test_copies_of_a_sample_do_not_narrow_the_interval():
    greedy = [group(mark) for mark in "1100010010"]
    found = summarise(greedy, [own * 16 for own in greedy])["all"]
    assert found["sampled"]["mean@16"] == found["sampled"]["pass@16"] == found["greedy"]["accuracy"]


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.2, 2), (20, 20)], ids=["all or none", "hard", "alike"])
def test_intervals_cover_the_truth_however_alike_a_prompt_s_samples_are(a, b):
    draw, covered = random.Random(0), []
    for _ in range(400):
        chances = [draw.betavariate(a, b) for _ in range(30)]
        found = share_of([fmean(draw.random() < chance for _ in range(8)) for chance in chances], 8)
        covered.append(found["low"] <= a / (a + b) <= found["high"])
    assert 0.92 < fmean(covered) < 0.99


def test_an_unscored_response_is_not_correct_and_sources_are_apart():
    sampled = [group("1x0x"), group("xxxx"), group("0000", "b"), group("1000", "b")]
    found = summarise([group("1"), group("x"), group("0", "b"), group("0", "b")], sampled)

    def values(source):
        figures = source["sampled"].items()
        return {name: (figure["value"], figure["prompts"]) for name, figure in figures if "@" in name}

    a, b = found["sources"]["a"], found["sources"]["b"]
    assert values(a) == values(b)
    assert values(b) == {"mean@4": (1 / 8, 2), "pass@1": (1 / 8, 2), "pass@2": (1 / 4, 2), "pass@4": (0.5, 2)}
    assert values(found["all"])["mean@4"] == (1 / 8, 4)
    assert (a["greedy"]["accuracy"]["value"], a["greedy"]["reward"]["value"]) == (0.5, 0.5)
    assert a["sampled"]["outcomes"] == {
        "correct": 1,
        "wrong": 1,
        "truncated": 0,
        "bad_format": 0,
        "unscored": 6,
    }


MATH, BOXED = {"name": "math"}, {"name": "format", "style": "boxed"}
THINK = {"name": "format", "style": "think"}
PATTERN = {"name": "regex", "pattern": r"A=(?P<answer>\d+)"}
OWN, OTHER = ({"path": "own.py", "function": name} for name in ("own", "other"))


@pytest.mark.parametrize(
    ("rewards", "response", "outcome"),
    [
        ([MATH], sample("It is 7", math=1), "correct"),
        ([MATH], sample("It is 7, since", "length", math=1), "correct"),
        ([MATH], sample("It is 8", math=0), "wrong"),
        ([MATH], sample("First 3 and", "length", math=0), "truncated"),
        ([MATH], sample("Who knows?", math=0), "bad_format"),
        ([MATH], sample("Who knows?", "length"), "unscored"),
        ([BOXED, MATH], sample(r"\boxed{8}", format=1, math=0), "wrong"),
        ([BOXED, MATH], sample("It is 8", format=0, math=0), "bad_format"),
        ([BOXED, MATH], sample("It is 7", format=0, math=1), "correct"),
        ([THINK, MATH], replace(sample("Hm.</think> 8", format=1, math=0), prompt="a:<think>"), "wrong"),
        ([PATTERN], sample("A=8", regex=0), "wrong"),
        ([PATTERN], sample("7", regex=0), "bad_format"),
        ([{"name": "exact"}], sample(" ", exact=0), "bad_format"),
        ([BOXED, OWN], sample(r"\boxed{8}", format=1, own=0), "wrong"),
        ([OWN, MATH], sample("It is 8", own=1, math=0), "wrong"),
        ([{**OTHER, "weight": -1}, OWN], sample(other=1, own=0), "wrong"),
        ([OWN, OTHER], replace(sample(other=1), failure="error", failed=["other"]), "unscored"),
        ([OWN, MATH], replace(sample("7", own=0, math=1), failure="error", failed=["own"]), "correct"),
        ([OWN, OTHER], sample(other=1), "correct"),
    ],
)
def test_each_response_has_one_outcome(rewards, response, outcome):
    assert grader(*rewards).grade([response]).doubt is None
    assert response.outcome == outcome


@pytest.mark.parametrize(
    ("rewards", "options", "response", "advice"),
    [
        ([OWN, OTHER], {}, sample(own=1, other=0), "any of own, other"),
        ([OWN, OTHER], {"threshold": 1}, sample(own=1, other=0), "any of own, other"),
        ([MATH, {"name": "exact"}], {}, sample(math=1, exact=0), "any of math, exact"),
        ([BOXED], {}, sample(format=1), "no reward checks the answer"),
        ([OWN], {}, sample(own=1.5), "--correct-from"),
        ([OWN, OTHER], {"label": "reward"}, sample(own=1, other=1), "--correct-from"),
    ],
)
def test_nothing_is_correct_while_the_deciding_reward_is_in_doubt(rewards, options, response, advice):
    assert advice in grader(*rewards, **options).grade([response]).doubt
    assert response.outcome == "scored"


def test_the_user_can_say_what_is_correct():
    graded = sample(own=0.5, other=0.25)
    for label, outcome in (("own", "wrong"), ("reward", "correct"), ("own/acc", "unscored")):
        grader(OWN, OTHER, label=label, threshold=0.75).grade([graded])
        assert graded.outcome == outcome
    with pytest.raises(InputError, match="no response has a 'own/acc'"):
        grader(OWN, label="own/acc").check([graded])
