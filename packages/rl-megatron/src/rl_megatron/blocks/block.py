"""`Block`: all that the trainer knows about one half of a layer, such as its attention or its MLP."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rl_core.media import Naming
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.weight_map import WeightMap

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules.classes import LayerClasses


@dataclass(frozen=True)
class Saved:
    """The activations that are kept for the backward pass, as elements per token over all ranks."""

    elements: float = 0  # in the model's dtype
    float32: float = 0
    keys: float = 0  # attention's keys and values, of which each response keeps a copy of its prompt's

    def __add__(self, other: Saved) -> Saved:
        return Saved(self.elements + other.elements, self.float32 + other.float32, self.keys + other.keys)


@dataclass(frozen=True)
class Norm:
    """RMSNorm. If it is `zero_centred`, it multiplies by one plus its weight."""

    eps: float
    zero_centred: bool = False

    def saved(self, width: int) -> Saved:
        return Saved(2 * width, float32=width)


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """Subclass it as a frozen dataclass. Blocks that are equal are checked and sized only once."""

    hidden: int
    stored_as: str
    """The name of its module within a layer of the checkpoint."""

    @abstractmethod
    def weights(self) -> WeightMap:
        """Its module's parameters and buffers, with stored names that begin within `stored_as`.

        List the parameters in the order of `named_parameters`, which decides the optimiser's shards.
        """

    @abstractmethod
    def module(self, classes: LayerClasses) -> ModuleSpec:
        """What Megatron builds. Import it here, since planning runs without Megatron.

        The module maps [tokens / tensor-parallel ranks, 1, hidden] to the same shape and a bias or None.
        In attention's place, it also gets `AttentionInputs` as the keyword `packed_seq_params`.
        """

    @abstractmethod
    def saved(self) -> Saved:
        """An estimate, for memory planning."""

    @abstractmethod
    def layout_problems(self, config: MegatronTrainerConfig) -> Iterator[str]:
        """Why it cannot run in this parallel layout. The nearest layouts without a problem are suggested."""

    def unusable_options(self, config: MegatronTrainerConfig) -> Iterator[str]:
        """Why it cannot run with the trainer's other options, in any layout."""
        return iter(())

    def settings(self) -> dict[str, Any]:
        """The fields of Megatron's `TransformerConfig` that its module reads."""
        return {}

    @property
    def routed_experts(self) -> int:
        """How many experts there are for expert parallelism to share out."""
        return 0

    def as_stored(self, naming: Naming) -> Self:
        """This MLP as one checkpoint stores it, if its family's checkpoints differ in that."""
        return self

    def on_expert_rank(self, rank: int, ranks: int) -> Self:
        """This block with only the `weights` that one expert-parallel rank holds."""
        return self


def must_divide(config: MegatronTrainerConfig, count: int, what: str, *keys: str) -> Iterator[str]:
    """A layout problem, unless the product of these parallel sizes divides `count`."""
    sizes = {key: size for key in keys if (size := getattr(config, key)) > 1}
    if count % math.prod(sizes.values()):
        named = " x ".join(f"trainer.{key} ({size})" for key, size in sizes.items())
        yield f"{named} must divide {what} ({count})"


def must_divide_heads(config: MegatronTrainerConfig, heads: int, what: str) -> Iterator[str]:
    """Tensor parallelism splits the heads, and Ulysses splits each rank's share again."""
    keys = ["tensor_parallel", *(["context_parallel"] if config.context_split == "ulysses" else [])]
    return must_divide(config, heads, what, *keys)
