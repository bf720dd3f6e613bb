import importlib

import pytest

from rl_core.device import Device
from rl_vllm import VllmRolloutConfig
from rl_vllm.process import prepare_process


@pytest.fixture(scope="session", autouse=True)
def _imported():
    """Once, before any rank is forked."""
    prepare_process("cpu")
    for module in (
        "rl_vllm.rollout",
        "vllm.model_executor.models.deepseek_v2",
        "vllm.model_executor.models.qwen3_moe",
        "vllm.model_executor.models.qwen3_5",
    ):
        importlib.import_module(module)


@pytest.fixture
def build():
    """Builds engines in the test's own process, and leaves no process group for later forks to inherit."""
    engines = []

    def build(spec, max_prompt_tokens=None, **settings):
        config = VllmRolloutConfig(**{"max_new_tokens": 32, **settings})
        engines.append(config.build(spec, Device(), max_prompt_tokens=max_prompt_tokens))
        return engines[-1]

    yield build
    for engine in engines:
        engine.close()
