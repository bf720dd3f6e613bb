"""The operators of a decoding step on a GPU, where the number of launches counts as much as their work."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rl_core.builtin.operators import Operators, Product, in_eight_bits
from rl_core.gpu import eight_bits, layers


@dataclass(frozen=True)
class _Dense:
    weight: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight)


class GpuOperators(Operators):
    def product(self, weight: Tensor) -> Product:
        if not self.int8:
            return _Dense(weight)
        rounded, scales = in_eight_bits(weight)
        return partial(eight_bits.product, weight=rounded, scales=scales.flatten())

    def added(self, product: Product, inputs: Tensor, addend: Tensor) -> Tensor:
        if not isinstance(product, _Dense):
            return super().added(product, inputs, addend)
        in_place = addend.ndim == 2  # a residual, and not a bias
        return torch.addmm(addend, inputs, product.weight.T, out=addend if in_place else None)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return layers.swiglu(*gate_up.chunk(2, 1))

    def positioned(
        self, query_key: Tensor, queries: int, norms: Sequence[Any], cos: Tensor, sin: Tensor
    ) -> Tensor:
        weights, epsilon = [norm.weight for norm in norms], norms[0].variance_epsilon if norms else 0.0
        return layers.rotated_together(query_key[:, :, 0], cos, sin, queries, weights, epsilon)[:, :, None]
