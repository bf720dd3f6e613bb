from typing import Any

import pytest

from rl_core.testing import TrainerContract
from rl_megatron import MegatronTrainerConfig


@pytest.mark.thorough
class TestOneRank(TrainerContract):
    def config(self, **settings: Any) -> MegatronTrainerConfig:
        return MegatronTrainerConfig(**settings)


class TestReplicatedPipelines(TrainerContract):
    ranks = 4

    def config(self, **settings: Any) -> MegatronTrainerConfig:
        return MegatronTrainerConfig(pipeline_parallel=2, **settings)
