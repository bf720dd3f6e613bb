"""A product with 8-bit weights, which are widened after they have been read."""

import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES = 2**14  # of the inputs
_COLUMNS, _WARPS, _STAGES = 32, 4, 4


def product(inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """inputs [rows, width], int8 weight [features, width], float32 scales [features] -> [rows, features]."""
    (rows, width), features = inputs.shape, len(weight)
    outputs, tile = inputs.new_empty(rows, features), 16 if rows <= 16 else 64
    _product[triton.cdiv(rows, tile), triton.cdiv(features, _COLUMNS)](
        *(inputs.contiguous(), weight, scales, outputs, rows, width, features),
        *(tile, _COLUMNS, min(512, _TILE_BYTES // tile) // inputs.itemsize),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    return outputs


@triton.jit(do_not_specialize=["count"])
def _product(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    count: int,
    width: int,
    features: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, width, DEPTH):
        along = start + tl.arange(0, DEPTH)
        left = tl.load(inputs + rows * width + along[None, :], (rows < count) & (along[None, :] < width), 0.0)
        right = tl.load(
            weight + columns * width + along[:, None], (columns < features) & (along[:, None] < width), 0
        )
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    total *= tl.load(scales + columns, columns < features)
    tl.store(outputs + rows * features + columns, total, (rows < count) & (columns < features))
