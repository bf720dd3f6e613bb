"""`Weight`: where one of Megatron's parameters lies in a Hugging Face checkpoint.

Loading, weight sync, checkpoints, export, LoRA and memory planning all work from a map of these.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Weight:
    """A parameter made of the `stored` tensors concatenated by rows, and tensor-parallel along `split`.

    With `interleave` above 1, the tensors are interleaved in that many chunks: q, k, v, q, k, v, ...
    If the first of them is itself fused, `sections` are the row counts of its parts, which interleave too.
    """

    stored: Mapping[str, tuple[int, ...]]
    split: Literal["rows", "columns"] | None = None
    interleave: int | Literal["per rank"] = 1
    expert: bool = False  # split over the expert tensor-parallel ranks
    buffer: bool = False  # float32, and never trained
    sections: tuple[int, ...] = ()

    def elements(self, ranks: int) -> int:
        """How many each of the tensor-parallel ranks holds."""
        shapes = list(self.stored.values())
        rows, row = sum(shape[0] for shape in shapes), math.prod(shapes[0][1:])
        if self.split == "rows":
            return -(-rows // ranks) * row  # the vocabulary is padded
        return rows * row // (ranks if self.split else 1)

    def splits_evenly(self, ranks: int) -> bool:
        """Whether all ranks hold equally much of each stored tensor."""
        fused = self.split == "rows" and len(self.stored) > 1
        return not fused or self.interleave == "per rank" or self.interleave % ranks == 0


WeightMap = dict[str, Weight]
"""By parameter name."""


def within(module: str, stored_module: str, weights: WeightMap) -> WeightMap:
    """Put these prefixes before the parameters' names and the stored names."""
    return {
        module + name: replace(w, stored={stored_module + key: shape for key, shape in w.stored.items()})
        for name, w in weights.items()
    }


def column_parallel(
    module: str,
    rows: Mapping[str, int],
    inputs: int,
    interleave: int | Literal["per rank"] = 1,
    *,
    bias: bool = False,
) -> WeightMap:
    """A linear layer whose outputs are split. It fuses the stored layers that `rows` names."""
    weights = {"weight": {f"{name}.weight": (count, inputs) for name, count in rows.items()}}
    biases = {"bias": {f"{name}.bias": (count,) for name, count in rows.items()}} if bias else {}
    parts: dict[str, Mapping[str, tuple[int, ...]]] = {**weights, **biases}
    return {f"{module}.{part}": Weight(stored, "rows", interleave) for part, stored in parts.items()}


def row_parallel(module: str, stored: str, outputs: int, inputs: int, *, bias: bool = False) -> WeightMap:
    """A linear layer whose inputs are split. Every rank holds the whole bias."""
    weights = replicated(module, stored, outputs, inputs, bias=bias)
    return weights | {f"{module}.weight": replace(weights[f"{module}.weight"], split="columns")}


def replicated(module: str, stored: str, *shape: int, bias: bool = False) -> WeightMap:
    """A norm or a linear layer that every rank holds whole."""
    weights = {f"{module}.weight": Weight({f"{stored}.weight": shape})}
    return weights | ({f"{module}.bias": Weight({f"{stored}.bias": shape[:1]})} if bias else {})
