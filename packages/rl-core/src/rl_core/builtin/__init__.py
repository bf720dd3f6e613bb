"""The trainer and sampler on plain transformers: the default backends, and the oracle for all others."""

from rl_core.builtin.config import TransformersRolloutConfig as TransformersRolloutConfig
from rl_core.builtin.config import TransformersTrainerConfig as TransformersTrainerConfig
