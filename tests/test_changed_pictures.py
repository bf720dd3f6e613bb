"""A picture that a row only names is part of a run's training data."""

import pytest
from PIL import Image, ImageOps

from rl_core import InputError
from rl_launch import train
from rl_multimodal.testing import MediaCase


def test_a_resume_refuses_a_changed_picture(tmp_path):
    case = MediaCase(tmp_path)
    settings = {
        "model": {"path": case.spec.folder, "dtype": "float32"},
        "data": {"train": tmp_path / "rows.jsonl"},
        "rewards": [{"name": "exact"}],
        "algorithm": {"samples_per_prompt": 2},
        "rollout": {"max_new_tokens": 2},
        "cluster": {"device": "cpu"},
        "run": {"dir": tmp_path / "run", "steps": 1, "prompts_per_step": 1},
    }
    train(settings)
    picture = min(tmp_path.glob("*.png"))
    ImageOps.invert(Image.open(picture).convert("RGB")).save(picture)
    settings["run"]["steps"] = 2
    with pytest.raises(InputError, match=r"the files of data\.train was"):
        train(settings)
