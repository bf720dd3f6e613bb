"""A backend's memory estimates for `rl-launch plan`, computed from the model's config alone."""

from rl_core.sizing.records import Footprint as Footprint
from rl_core.sizing.records import RankMemory as RankMemory
from rl_core.sizing.records import Workload as Workload
