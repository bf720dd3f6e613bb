"""The operators of a decoding step in plain torch, and the linear layers that run on them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from rl_core.device import Device
from rl_core.lora.layers import AdaptedLinear

Product = Callable[[Tensor], Tensor]
"""Multiplies by one weight: [rows, inputs] -> [rows, outputs]."""
_Derived = TypeVar("_Derived")
PACKED_BYTES = 2**31  # the most that a CPU spends on packed copies of the weights
_ROUNDED_TOGETHER = 2**20  # weights, so that the temporary copies are small


class Operators:
    """With `int8`, products use copies of the weights in 8 bits."""

    batch_invariant = False
    """Whether a row's results have the same bits whatever the other rows are."""

    def __init__(self, *, int8: bool = False) -> None:
        self.int8 = int8
        self._derived: dict[Hashable, Any] = {}
        self._packed_bytes = 0

    def derived(self, key: Hashable, make: Callable[[], _Derived]) -> _Derived:
        """Something that is made from the weights when it is first needed, and kept until they change."""
        if key not in self._derived:
            self._derived[key] = make()
        found: _Derived = self._derived[key]
        return found

    def forget_weights(self) -> None:
        self._derived.clear()
        self._packed_bytes = 0

    def may_pack(self, weight: Tensor) -> bool:
        """Whether a packed copy of it is within the limit, against which it is then counted."""
        fits = self._packed_bytes + weight.nbytes <= PACKED_BYTES
        self._packed_bytes += weight.nbytes * fits
        return fits

    def product(self, weight: Tensor) -> Product:
        if self.int8:
            rounded, scales = in_eight_bits(weight)
            if weight.shape[1] % 32:  # torch's kernel reads whole vectors
                return partial(linear, weight=(rounded * scales).to(weight.dtype))
            scales = scales.flatten().to(weight.dtype)
            return lambda inputs: torch._weight_int8pack_mm(inputs.contiguous(), rounded, scales)
        if (
            weight.is_cpu
            and weight.dtype == torch.bfloat16
            and _onednn_has_bfloat16()
            and self.may_pack(weight)
        ):
            return packed_product(weight)
        return partial(linear, weight=weight)

    def added(self, product: Product, inputs: Tensor, addend: Tensor) -> Tensor:
        """The product plus a bias [outputs], or plus a residual [rows, outputs], which it may overwrite."""
        return product(inputs).add_(addend)

    def linear(self, inputs: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
        """With a small weight, which is never rounded or packed."""
        return linear(inputs, weight) if add_to is None else add_to.addmm_(inputs, weight.T)

    def normed(self, states: Tensor, norm: Any) -> Tensor:
        return rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return silu(gate, inplace=True).mul_(up)

    def positioned(
        self, query_key: Tensor, queries: int, norms: Sequence[Any], cos: Tensor, sin: Tensor
    ) -> Tensor:
        """So many heads of `queries` and then the keys, after the two `norms`, if any, and `rotated`."""
        if norms:
            parts = query_key.tensor_split([queries], 1)
            query_key = torch.cat(list(map(self.normed, parts, norms)), 1)
        return self.rotated(query_key, cos, sin)

    def rotated(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """May overwrite states [rows, heads, 1, dim]. cos, sin [rows, 1, 1, dim], the signs in sin."""
        return (states * cos).addcmul_(states.roll(states.shape[-1] // 2, -1), sin)


def in_eight_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in int8, and float32 scales [outputs, 1] that put each output's largest weight at 127."""
    rounded, scales = torch.empty_like(weight, dtype=torch.int8), []
    rows = max(1, _ROUNDED_TOGETHER // weight.shape[1])
    for part, target in zip(weight.split(rows), rounded.split(rows), strict=True):
        scales.append(
            part.abs().amax(1, keepdim=True).float().div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
        )
        target.copy_((part / scales[-1]).round_())
    return rounded, torch.cat(scales)


def _onednn_has_bfloat16() -> bool:
    available = torch.backends.mkldnn.is_available() and Device().has_bfloat16
    return available and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def packed_product(weight: Tensor) -> Product:
    """oneDNN's product, which would otherwise pack the weight again in every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach())
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")


class _Block(NamedTuple):
    """A scaled B, with the ranks of the stacked A that it reads and the outputs that it adds to."""

    b: Tensor
    ranks: slice
    columns: slice


class Projection:
    """Linear layers with one input as one product, and their adapters' A as another.

    `weight` and `bias` are theirs, side by side.
    """

    def __init__(
        self, linears: Sequence[Any], weight: Tensor, bias: Tensor | None, operators: Operators
    ) -> None:
        self._linears, self.bias, self._operators = linears, bias, operators
        self.adapted = any(hasattr(one, "lora") for one in linears)
        self._prepare = lambda: (operators.product(weight), self._joined_factors() if self.adapted else None)

    @property
    def product(self) -> Product:
        """With the weight alone. It is valid until the weights change."""
        return self._operators.derived(self, self._prepare)[0]

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]. Without a bias it may add a `residual`, and overwrite that."""
        product, factors = self._operators.derived(self, self._prepare)
        addend = self.bias if residual is None or factors else residual
        outputs = product(inputs) if addend is None else self._operators.added(product, inputs, addend)
        if not factors:
            return outputs
        a, blocks = factors
        low = self._operators.linear(inputs, a)
        for b, ranks, columns in blocks:
            self._operators.linear(low[:, ranks], b, add_to=outputs[:, columns])
        # The residual comes last, since bfloat16 would round a small update away beside it.
        return outputs if residual is None else outputs.add_(residual)

    def _joined_factors(self) -> tuple[Tensor, list[_Block]]:
        """All A stacked, and a block for each B. On a GPU one launch costs more than a diagonal's zeros."""
        own = [one.lora["weight"] if hasattr(one, "lora") else None for one in self._linears]
        a = torch.cat([factors.a[0] for factors in own if factors])
        scaled = [
            factors.scale * factors.b[0] if factors else a.new_empty(one.out_features, 0)
            for one, factors in zip(self._linears, own, strict=True)
        ]
        blocks, rank, column = [], 0, 0
        for b in scaled if a.is_cpu else [torch.block_diag(*scaled)]:
            ranks, columns = slice(rank, rank := rank + b.shape[1]), slice(column, column := column + len(b))
            blocks += [_Block(b, ranks, columns)] if b.numel() else []
        return a, blocks


class LinearLayers:
    """A model's ordinary linear layers, for a decoding step that runs transformers' own code."""

    def __init__(self, model: nn.Module, operators: Operators) -> None:
        self._forwards = {
            module: partial(_of_any_shape, Projection([module], module.weight, module.bias, operators))
            for module in model.modules()
            if isinstance(module, nn.Linear) and type(module) in (nn.Linear, AdaptedLinear)
        }

    @contextmanager
    def on_operators(self) -> Iterator[None]:
        """Only for the step, since a prefill's products are large and a trainer may share the model."""
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module in self._forwards:
                del vars(module)["forward"]


def _of_any_shape(projection: Projection, inputs: Tensor) -> Tensor:
    outputs = projection(inputs.reshape(-1, inputs.shape[-1]))
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])
