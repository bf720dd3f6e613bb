"""Rewards: built-in verifiers, users' functions, and the pool of processes that runs them.

Importing this loads neither torch nor math-verify.
"""

from rl_core.rewards.config import RewardConfig, ScoringConfig
from rl_core.rewards.grading import math_reward
from rl_core.rewards.pool import ScoringPool
from rl_core.rewards.records import Attempt, Verdict

__all__ = ["Attempt", "RewardConfig", "ScoringConfig", "ScoringPool", "Verdict", "math_reward"]
