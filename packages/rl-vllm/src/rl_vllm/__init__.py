"""DockRL's rollout engine on vLLM. Importing this module loads neither torch nor vLLM."""

from rl_vllm.config import VllmRolloutConfig as VllmRolloutConfig
