"""Direct preference optimisation on a dataset of pairs. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rl_launch.config.algorithm import DatasetAlgorithmConfig, RowKind
from rl_launch.config.cluster import Role

if TYPE_CHECKING:
    from rl_core.interfaces import Loss
    from rl_launch.algorithms.base import Algorithm
    from rl_launch.config import Config


class OfflineDpoConfig(DatasetAlgorithmConfig):
    """Direct preference optimisation on rows with a chosen and a rejected response."""

    default_lr: ClassVar[float] = 1e-6
    row_kind: ClassVar[RowKind] = "preference"

    name: Literal["offline_dpo"] = "offline_dpo"
    """Selects DPO on the data's pairs. `dpo` makes its pairs from generated responses instead."""
    samples_per_prompt: int = 2
    """Always 2: the row's chosen and rejected response."""
    beta: float = Field(0.1, gt=0)
    """The factor on each response's log-ratio to the reference. A higher value keeps the model closer to the
    reference."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """DPO's logistic loss, or IPO's squared loss on the log-ratios per token."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """For `sigmoid`: the probability that a pair's labels are the wrong way round."""
    sft_coef: float = Field(0.0, ge=0)
    """The weight of an added cross-entropy on the chosen responses, averaged over their tokens."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError("label_smoothing takes effect only with loss: sigmoid")
        return self

    @property
    def roles(self) -> Sequence[Role]:
        return (Role.REFERENCE,)

    @property
    def compares_within_groups(self) -> bool:
        return True

    def objective(self, first_tokens_mean: float) -> Loss:
        from rl_core.algorithms import OfflinePreferenceLoss

        return OfflinePreferenceLoss(
            self.beta, self.loss, self.label_smoothing, self.sft_coef, chosen_tokens_mean=first_tokens_mean
        )

    def build(self, config: Config) -> Algorithm:
        from rl_launch.algorithms.dataset import DatasetAlgorithm

        return DatasetAlgorithm(self, config)
