"""The trainer and sampler on plain transformers: the default backends, and the oracle for all others."""

from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig

__all__ = ["TransformersRolloutConfig", "TransformersTrainerConfig"]
