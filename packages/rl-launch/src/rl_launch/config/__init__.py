"""A run's config: its schema, and how it is read from YAML. Nothing here imports torch."""

from rl_launch.config.algorithm import AlgorithmConfig as AlgorithmConfig
from rl_launch.config.cluster import Role as Role
from rl_launch.config.loading import load_config as load_config
from rl_launch.config.schema import Config as Config
