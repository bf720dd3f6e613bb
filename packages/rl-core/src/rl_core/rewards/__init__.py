"""Rewards: built-in verifiers, users' functions, and the pool of processes that runs them.

Importing this loads neither torch nor math-verify.
"""

from rl_core.rewards.config import RewardConfig as RewardConfig
from rl_core.rewards.config import ScoringConfig as ScoringConfig
from rl_core.rewards.pool import ScoringPool as ScoringPool
from rl_core.rewards.records import Attempt as Attempt
from rl_core.rewards.records import Verdict as Verdict
from rl_core.rewards.verifiers import math_reward as math_reward
