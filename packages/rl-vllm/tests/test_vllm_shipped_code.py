from dataclasses import replace

import pytest

from rl_core import InputError
from rl_core.testing import tiny_model
from rl_vllm import VllmRolloutConfig
from rl_vllm.arguments import engine_arguments


def test_only_the_models_own_setting_lets_vllm_run_its_code(tmp_path):
    spec, config = tiny_model(tmp_path), VllmRolloutConfig(max_new_tokens=8)
    assert engine_arguments(config, spec, "cuda", 8)["trust_remote_code"] is False
    assert (
        engine_arguments(config, replace(spec, trust_remote_code=True), "cuda", 8)["trust_remote_code"]
        is True
    )
    with pytest.raises(InputError, match=r"use model\.trust_remote_code"):
        VllmRolloutConfig(max_new_tokens=8, engine_args={"trust_remote_code": True}).check(spec, 1, "cpu")
