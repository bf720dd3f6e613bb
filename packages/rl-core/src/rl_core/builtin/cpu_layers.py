"""All layers of a float32 lean step in one call of the CPU kernels.

On a few rows, calling each operator from Python would cost a sixth of the step, or a third in 8 bits.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_core.attention import Options
from rl_core.builtin.cpu_kernels import NO_WINDOW, PANEL, CpuOperators, Matrix
from rl_core.builtin.kv_cache import KernelAttention
from rl_core.builtin.operators import Operators, Product, Projection


class LayerParts(NamedTuple):
    projections: Sequence[Product]  # QKV, attention's output, gate and up, down
    norms: Sequence[Any]  # before attention, before the MLP, and perhaps of the queries and the keys
    heads: int
    kv_heads: int
    options: Options


class CpuLayers:
    @classmethod
    def of(cls, layers: Sequence[LayerParts], operators: Operators) -> "CpuLayers | None":
        """None without the float32 kernels, and for layers with adapters or 4-bit weights."""
        plain = all(isinstance(p, Projection) and not p.adapted for one in layers for p in one.projections)
        fits = plain and isinstance(operators, CpuOperators) and operators.dtype == torch.float32
        return cls(layers, operators) if fits else None

    def __init__(self, layers: Sequence[LayerParts], operators: Any) -> None:
        self._layers, self._operators = layers, operators

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, attention: KernelAttention) -> Tensor:
        """hidden [rows, width], which it may overwrite; cos, sin [rows, 1, 1, dim], the signs in sin."""
        layers, widest = self._operators.derived(self, self._describe)
        hidden, cos, sin = hidden.contiguous(), cos.contiguous(), sin.contiguous()
        (rows, width), threads = hidden.shape, torch.get_num_threads()
        cached = zip(attention.prompts.layers, attention.responses.layers, strict=True)
        addresses = [stored.data_ptr() for prompts, responses in cached for stored in (*prompts, *responses)]
        spare = *hidden.new_empty(2, rows, widest), hidden.new_empty(threads, widest, PANEL)
        places, paths = attention.tables()
        self._operators.library.layers(
            *(threads, layers, struct.pack(f"{len(addresses)}Q", *addresses), len(self._layers)),
            *(tensor.data_ptr() for tensor in (hidden, *spare, cos, sin, places, paths)),
            *(paths.shape[1], attention.prompts.shape[1], attention.responses.shape[1]),
            *(rows, width, cos.shape[-1]),
        )
        return hidden

    def _describe(self) -> tuple[bytes, int]:
        """Each as a `Layer` of the C file, and the most outputs of any product."""
        fields, widest = list[bytes](), 0
        for layer in self._layers:
            for projection in layer.projections:
                assert isinstance(projection, Projection)
                matrix = projection.product
                assert isinstance(matrix, Matrix)
                stored = (
                    0 if t is None else t.data_ptr() for t in (matrix.weight, matrix.scales, projection.bias)
                )
                fields.append(struct.pack("5Q", *stored, matrix.features, matrix.weight.ndim == 3))
                widest = max(widest, matrix.features)
            fields += [
                struct.pack("Qd", norm.weight.data_ptr(), norm.variance_epsilon) for norm in layer.norms
            ]
            fields += [struct.pack("Qd", 0, 0)] * (4 - len(layer.norms))
            window = layer.options.window or NO_WINDOW
            fields.append(struct.pack("3Qd", layer.heads, layer.kv_heads, window, layer.options.scale))
        return b"".join(fields), widest
