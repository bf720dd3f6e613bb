import io
import json

import numpy as np
import pytest
from PIL import Image

from rl_core.config import ModelConfig
from rl_core.data import DataConfig, PromptSet
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_multimodal.testing import tiny_media_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The spec and tokenizer of a family's tiny model, which is made once."""
    folders = {}

    def model(family="qwen2_5_vl", **settings):
        if family not in folders:
            folders[family] = tiny_media_model(tmp_path_factory.mktemp(family), family)
        return load_model_spec(ModelConfig(path=str(folders[family]), dtype="float32", **settings), Device())

    return model


@pytest.fixture
def prompt_set(model, tmp_path):
    """Of a file, or of rows that are written as JSON Lines."""

    def prompt_set(rows, family="qwen2_5_vl", **settings):
        if isinstance(rows, list):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            rows = tmp_path / "rows.jsonl"
        spec, tokenizer = model(family)
        config = DataConfig(train=str(rows), **settings)
        return PromptSet(config, "train", tokenizer, spec.media.reader(config.media))

    return prompt_set


@pytest.fixture
def png():
    def png(height=16, width=24, seed=0):
        pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    return png
