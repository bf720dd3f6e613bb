"""Warnings of a run that cannot learn."""

import math

import pytest

from rl_launch.run.diagnosis import Diagnosis

KEYS = {
    "uniform": "reward/uniform_group_share",
    "truncated": "response/truncated_share",
    "entropy": "rollout/entropy",
}
# From runs of the two examples, of 8 prompts a step.
# fmt: off
COUNTING = {
    "uniform": [n / 8 for n in (5, 4, 4, 4, 4, 4, 5, 4, 6, 5, 8, 6, 6, 5, 6, 4, 5, 6, 6, 6)],
    "truncated": [.094, .125, *[0] * 18],
    "entropy": [.602, .731, .278, .156, .236, .3, .123, .163, .106, .063,
                .008, .055, .044, .067, .055, .104, .074, .055, .04, .062],
}
QUICK_START = {  # its first five steps, and the fifth held
    "uniform": [.625, *[.375] * 19],
    "truncated": [.688, .531, .422, .266, *[.141] * 16],
    "entropy": [1.271, 1.465, 1.436, 1.519, *[1.268] * 16],
}
# fmt: on


def findings(prompts=8, within_groups=True, **series):
    diagnosis, found = Diagnosis(prompts, within_groups), []
    assert not list(diagnosis.after({"step": 0, "eval/reward": 0}))
    for step, values in enumerate(zip(*series.values(), strict=True), start=1):
        metrics = {"reward/mean": 0.5, **{KEYS[name]: v for name, v in zip(series, values, strict=True)}}
        found += [(step, finding) for finding in diagnosis.after(metrics)]
    return found


@pytest.mark.parametrize(
    "run",
    [
        COUNTING,
        QUICK_START,
        {"truncated": [0.9 - 0.03 * step for step in range(30)]},  # slow to learn brevity, but learning
        {"truncated": [0.5] * 30},
        {"uniform": [1, 1, 1, 1, 0.875] * 6},
        {"uniform": [1] * 30, "within_groups": False},  # a critic compares across groups
        {"uniform": [1] * 39, "prompts": 1},
        {"entropy": [math.nan, 0] * 15},
    ],
)
def test_a_healthy_run_gets_no_warning(run):
    assert findings(**run) == []


@pytest.mark.parametrize(
    ("run", "step", "words"),
    [
        ({"uniform": [0.5] * 3 + [1] * 30}, 8, "last 40 groups all samples earned the same reward (0.5 on"),
        ({"uniform": [1] * 30, "prompts": 512}, 1, "last 512 groups"),
        ({"truncated": [0.6, 0.8] * 15}, 10, "70% of the responses of the last 10 steps"),
        ({"truncated": [1] * 30, "prompts": 512}, 3, "Raise rollout.max_new_tokens"),
        ({"entropy": [0.7] * 5 + [0.002] * 12 + [0.7] + [0.002] * 12}, 15, "lower trainer.lr"),
    ],
)
def test_a_run_that_cannot_learn_is_told_once(run, step, words):
    ((when, finding),) = findings(**run)
    assert when == step and words in finding


def test_a_run_says_all_three(train, reward, caplog):
    stuck = ["rollout={temperature: 1.0e-4, max_new_tokens: 2, stop_ids: []}", "run.steps=12"]
    train(reward("def score(response, answer): return 0.0"), *stuck)
    for words in ("earned the same reward (0 on average)", "were truncated", "entropy has collapsed"):
        assert caplog.text.count(words) == 1
