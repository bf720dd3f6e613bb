import pytest

from rl_core.testing import RolloutContract, tiny_model
from rl_vllm import VllmRolloutConfig


class TestDefaults(RolloutContract):
    def config(self, **settings):
        return VllmRolloutConfig(**settings)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _closed(cls, built):
        yield
        built[1].close()


@pytest.mark.thorough
class TestExpertsInSmallSteps(TestDefaults):
    """Prompts are prefilled in chunks, requests queue, and the cache is so small that some are preempted."""

    def config(self, **settings):
        cache = {"num_gpu_blocks_override": 9}
        return VllmRolloutConfig(max_sequences=16, max_batch_tokens=24, engine_args=cache, **settings)

    def model(self, folder):
        return tiny_model(folder, "qwen3_moe", vocab_size=112, max_position_embeddings=256)


class TestSchedulingAhead(TestDefaults):
    """As on an accelerator, a step is in flight when requests stop, are preempted or are aborted."""

    def config(self, **settings):
        passed = {"num_gpu_blocks_override": 9, "async_scheduling": True}
        return VllmRolloutConfig(max_sequences=16, max_batch_tokens=24, engine_args=passed, **settings)

    def model(self, folder):
        return tiny_model(folder, vocab_size=112, max_position_embeddings=256)


@pytest.mark.thorough
class TestDrafts(TestDefaults):
    def config(self, **settings):
        return VllmRolloutConfig(draft_tokens=4, **settings)
