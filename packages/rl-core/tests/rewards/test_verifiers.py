import pytest

from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool, Verdict

VERIFIERS = [
    RewardConfig(name="exact"),
    RewardConfig(name="regex", label="has_digits", pattern=r"\d\d"),
    RewardConfig(name="regex", label="choice", pattern=r"Choice: (?P<answer>\w)"),
    RewardConfig(name="format"),
    RewardConfig(name="format", label="think", style="think"),
    RewardConfig(name="format", label="boxed", style="boxed"),
]


@pytest.fixture(scope="module")
def pool():
    with ScoringPool(VERIFIERS, ScoringConfig()) as pool:
        yield pool


@pytest.mark.parametrize(
    ("response", "passed"),
    [
        (" B\n", {"exact"}),
        ("b", set()),
        ("B.", set()),
        ("from 42 on", {"has_digits"}),
        ("Choice: A. No, Choice: B", {"choice"}),
        ("Choice: B. No, Choice: A", set()),
        ("<think>a\nb</think>\n<answer>c</answer>\n", {"format", "think"}),
        ("<think>a</think><answer>c</answer> and more", {"think"}),
        ("<think>a</think><answer>c</answer><answer>d</answer>", {"think"}),
        ("<think>a</think><answer> </answer>", {"think"}),
        ("<think> </think><answer>c</answer>", set()),
        ("<think>a</think><think>b</think>c", set()),
        ("<think>a</think>", set()),
        ("<answer>c</answer>", set()),
        (r"so \boxed{\frac{a}{b}}.", {"boxed"}),
        (r"\boxed{} or \boxed{\frac{a}{b}", set()),
    ],
)
def test_each_verifier_passes_only_what_it_asks_for(pool, response, passed):
    [[verdict]] = pool.score([[Attempt("?", response, answer="B")]])
    assert verdict.parts == {config.label: float(config.label in passed) for config in VERIFIERS}


def test_a_missing_gold_answer_is_a_failure_and_not_a_wrong_answer(pool):
    [verdicts] = pool.score([[Attempt("?", "", answer=None), Attempt("?", "", answer=" ")]])
    assert [(v.reward, v.failure) for v in verdicts] == [(None, "error")] * 2
    assert "exact needs a gold answer" in verdicts[0].message


def test_no_attempts_give_no_verdicts(pool):
    assert pool.score([]) == []
    assert pool.score([[]]) == [[]]


def test_the_reward_is_the_weighted_sum():
    rewards = [RewardConfig(name="math", weight=2), RewardConfig(name="format", style="boxed", weight=-0.25)]
    with ScoringPool(rewards, ScoringConfig()) as pool:
        [verdicts] = pool.score([[Attempt("?", text, answer="4") for text in (r"\boxed{4}", "4", "5")]])
    assert verdicts == [
        Verdict(1.75, {"math": 1.0, "format": 1.0}),
        Verdict(2.0, {"math": 1.0, "format": 0.0}),
        Verdict(0.0, {"math": 0.0, "format": 0.0}),
    ]
