"""Supervised fine-tuning: cross-entropy on the assistant's tokens. Importing this loads no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from rl_launch.config.algorithm import DatasetAlgorithmConfig, RowKind

if TYPE_CHECKING:
    from rl_core.interfaces import Loss
    from rl_launch.algorithms.base import Algorithm
    from rl_launch.config import Config


class SftConfig(DatasetAlgorithmConfig):
    """Supervised fine-tuning on conversations, completions or plain text."""

    default_lr: ClassVar[float] = 2e-5
    row_kind: ClassVar[RowKind] = "sft"

    name: Literal["sft"] = "sft"
    """Selects supervised fine-tuning."""
    samples_per_prompt: int = 1
    """Always 1: the row's own response."""

    @property
    def max_group_size(self) -> int:
        """A chat template that rewrites earlier turns makes a sample of each turn."""
        return 16

    def objective(self, first_tokens_mean: float) -> Loss:
        from rl_core.algorithms import CrossEntropyLoss

        return CrossEntropyLoss()

    def build(self, config: Config) -> Algorithm:
        from rl_launch.algorithms.dataset import DatasetAlgorithm

        return DatasetAlgorithm(self, config)
