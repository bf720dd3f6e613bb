"""What a backend tells `rl-launch plan` about its memory, from a model's config alone."""

from rl_core.sizing.records import Footprint, RankMemory, Workload

__all__ = ["Footprint", "RankMemory", "Workload"]
