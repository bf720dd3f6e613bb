import subprocess
import sys

import pytest
from pydantic import ValidationError

from rl_core import InputError
from rl_core.rewards import RewardConfig, ScoringConfig, ScoringPool


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "maths"}, "did you mean 'math'"),
        ({"name": "gsm8k"}, "math, exact, regex, format, code"),
        ({}, "either name"),
        ({"name": "math", "path": "a.py", "function": "f"}, "either name"),
        ({"path": "a.py"}, "path and function go together"),
        ({"name": "math", "function": "f"}, "path and function go together"),
        ({"name": "regex"}, "pattern go together"),
        ({"name": "math", "pattern": "a"}, "pattern go together"),
        ({"name": "regex", "pattern": "("}, "not a regular expression"),
        ({"name": "exact", "style": "boxed"}, "style takes effect only"),
        ({"name": "math", "kwargs": {"a": 1}}, "kwargs take effect only"),
        ({"name": "math", "label": "a/b"}, "holds a '/'"),
        ({"name": "math", "weight": float("nan")}, "finite"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        RewardConfig(**settings)


@pytest.mark.parametrize(
    ("settings", "label", "needs_answer"),
    [
        ({"name": "math"}, "math", True),
        ({"name": "exact", "label": "same"}, "same", True),
        ({"name": "format"}, "format", False),
        ({"name": "regex", "pattern": r"(\d+)"}, "regex", False),
        ({"name": "regex", "pattern": r"(?P<answer>\d+)"}, "regex", True),
        ({"path": "a.py", "function": "score"}, "score", False),
    ],
)
def test_label_and_need_of_an_answer_survive_saving(settings, label, needs_answer):
    config = RewardConfig.model_validate_json(RewardConfig(**settings).model_dump_json())
    assert (config.label, config.needs_answer) == (label, needs_answer)


def test_the_pool_needs_rewards_with_labels_of_their_own():
    with pytest.raises(InputError, match="at least one"):
        ScoringPool([], ScoringConfig())
    with pytest.raises(InputError, match="2 are labelled 'math'"):
        ScoringPool([RewardConfig(name="math"), RewardConfig(name="exact", label="math")], ScoringConfig())


def test_plain_numbers_are_scored_without_heavy_imports():
    program = (
        "import sys, rl_core.rewards.scorer_main, rl_core.rewards.functions;"
        "from rl_core.rewards import math_reward;"
        "print([math_reward(text, '9') for text in ('47 - 38 = 9', 'The answer is -3.', 'So the')]);"
        "print({'torch', 'numpy', 'transformers', 'sympy', 'math_verify'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines() == ["[1.0, 0.0, 0.0]", "set()"]
