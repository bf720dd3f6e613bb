import json
import sys

from transformers import dynamic_module_utils

from rl_core import InputError
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_multimodal.testing import tiny_media_model


def test_a_processors_own_code_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.input", lambda question: "y")  # transformers asks when it is not told
    folder = tiny_media_model(tmp_path / "model", "qwen2_5_vl")
    settings = {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    try:
        load_model_spec(ModelConfig(path=str(folder)), Device())
    except InputError as error:  # whether transformers falls back on its own class depends on its version
        if "trust_remote_code" not in str(error):
            raise
    assert not (tmp_path / "ran").exists()
