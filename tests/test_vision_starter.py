"""`rl-launch init --starter vision`, which needs rl-multimodal."""

import json

import numpy as np
import pytest
from PIL import Image

from rl_core import InputError
from rl_core.testing import tiny_model
from rl_launch import launch, load_config
from rl_launch.testing import FinishedRun
from rl_launch.tools.init import write_project
from rl_multimodal.testing.models import tiny_media_model


def test_it_trains_and_each_picture_has_as_many_shapes_as_its_answer(tmp_path):
    model, folder = tiny_media_model(tmp_path / "model", "idefics3"), tmp_path / "project"
    write_project(folder, "vision", str(model), device="cpu")
    for row in map(json.loads, (folder / "test.jsonl").read_text().splitlines()):
        pixels = np.asarray(Image.open(folder / row["images"][0]))
        centres = pixels[85::171, 85::171]  # of the nine cells
        assert (centres != 255).any(axis=-1).sum() == int(row["answer"])
    config = load_config(folder / "config.yaml", ["run.steps=1", "run.prompts_per_step=2", "data.eval=null"])
    samples = FinishedRun(launch.train(config), model).samples()
    assert len(samples) == 16 and all(len(sample["media"]) == 1 for sample in samples)


def test_a_text_model_is_refused(tmp_path):
    tiny_model(tmp_path / "model")
    with pytest.raises(InputError, match="does not read pictures"):
        write_project(tmp_path / "project", "vision", str(tmp_path / "model"))
