from typing import Any

from rl_core.testing import TrainerContract
from rl_megatron import MegatronTrainerConfig


class TestOneRank(TrainerContract):
    def config(self, **settings: Any) -> MegatronTrainerConfig:
        return MegatronTrainerConfig(**settings)


class TestReplicatedPipelines(TrainerContract):
    ranks = 4

    def config(self, **settings: Any) -> MegatronTrainerConfig:
        return MegatronTrainerConfig(pipeline_parallel=2, **settings)
