"""What one layer's attention does besides a causal softmax."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Options:
    scale: float | None = None
    """The factor on each score. By default, dim ** -0.5."""
    window: int | None = None
    """How many tokens back a query sees, itself included. It counts along the sample, not by position id."""
    softcap: float | None = None
    """Each scaled score becomes softcap * tanh(score / softcap)."""
    sinks: Tensor | None = None
    """[query heads]: one more logit in each softmax, whose share of the weight is dropped."""

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"a window of {self.window} tokens leaves a query nothing to attend to")

    def scale_for(self, query: Tensor) -> float:
        return query.shape[-1] ** -0.5 if self.scale is None else self.scale
