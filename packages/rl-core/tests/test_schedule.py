import pytest
from pydantic import ValidationError

from rl_core.builtin import TransformersTrainerConfig


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [8] * 6),
        ({"warmup_steps": 4}, [2, 4, 6, 8, 8, 8]),
        ({"warmup_steps": 2, "decay": "linear"}, [4, 8, 8, 6, 4, 2]),
        ({"decay": "linear", "decay_steps": 3, "min_lr": 2}, [8, 6, 4, 2, 2, 2]),
        ({"warmup_steps": 1, "decay": "cosine", "decay_steps": 4}, [8, 8, 6, 2, 0, 0]),
        ({"warmup_steps": 8, "decay": "cosine"}, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_learning_rate_of_each_step(settings, rates):
    config = TransformersTrainerConfig(lr=8, **settings)
    assert [config.lr_at(step, 6) for step in range(1, 7)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_lr": 1e-7}, "take effect only with decay"),
        ({"decay_steps": 5}, "take effect only with decay"),
        ({"decay": "linear", "min_lr": 1}, "above lr"),
        ({"decay": "linear", "decay_steps": 4, "warmup_steps": 4}, "must exceed warmup_steps"),
        ({"lr": float("inf")}, "finite"),
        ({"warmup": 4}, "Extra inputs"),
    ],
)
def test_a_schedule_that_cannot_take_effect_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        TransformersTrainerConfig(**settings)
