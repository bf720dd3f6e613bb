"""Contract suites for backends, tiny random models, and forked ranks. Needs the `test` extra."""

import pytest

pytest.register_assert_rewrite("rl_core.testing.rollout_contract", "rl_core.testing.trainer_contract")

from rl_core.testing.models import tiny_model, tiny_tokenizer  # noqa: E402
from rl_core.testing.oracle import Oracle  # noqa: E402
from rl_core.testing.ranks import run_ranks  # noqa: E402
from rl_core.testing.rollout_contract import RolloutContract  # noqa: E402
from rl_core.testing.trainer_contract import TrainerContract, check_trainer  # noqa: E402

__all__ = [
    "Oracle",
    "RolloutContract",
    "TrainerContract",
    "check_trainer",
    "run_ranks",
    "tiny_model",
    "tiny_tokenizer",
]
