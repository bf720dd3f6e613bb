"""Contract suites for backends, tiny random models, and forked ranks. Only the suites need pytest."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from rl_core.testing.models import tiny_model as tiny_model
from rl_core.testing.models import tiny_tokenizer as tiny_tokenizer
from rl_core.testing.oracle import Oracle as Oracle
from rl_core.testing.ranks import run_ranks as run_ranks
from rl_core.testing.training import check_trainer as check_trainer

if TYPE_CHECKING:
    from rl_core.testing.rollout_contract import RolloutContract as RolloutContract
    from rl_core.testing.trainer_contract import TrainerContract as TrainerContract


_SUITES = {
    "RolloutContract": "rl_core.testing.rollout_contract",
    "TrainerContract": "rl_core.testing.trainer_contract",
}

if _pytest := sys.modules.get("pytest"):
    _pytest.register_assert_rewrite(*_SUITES.values())


def __getattr__(name: str) -> Any:
    if name not in _SUITES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_SUITES[name]), name)
