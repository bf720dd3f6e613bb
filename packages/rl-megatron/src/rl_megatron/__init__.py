"""DockRL's trainer on megatron-core. Importing it imports neither torch nor Megatron."""

from rl_megatron.config import MegatronTrainerConfig as MegatronTrainerConfig
