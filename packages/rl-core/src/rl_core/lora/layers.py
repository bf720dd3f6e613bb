"""Attaching an adapter to transformers' modules. Their names and their own weights stay as they are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_core.experts import use_grouped_forward
from rl_core.lora.adapter import Adapter, Target
from rl_core.media import Embedder
from rl_core.records import Region, Shard


class Factor(NamedTuple):
    """A parameter that holds one stored factor, or a stack of one for each expert."""

    parameter: nn.Parameter
    stored: Sequence[str]
    stacked: bool

    def shards(self, values: Tensor | None = None, first_row: int = 0) -> list[Shard]:
        """Views in Hugging Face coordinates: of the parameter, or of `values`, which are some of its rows."""
        values = (self.parameter if values is None else values).detach()
        if self.stacked:
            own = zip(self.stored[first_row:], values, strict=False)
            return [Shard(Region.whole(name, one.shape, one.dtype), one) for name, one in own]
        shape, offset = tuple(self.parameter.shape), (first_row, *[0] * (values.ndim - 1))
        region = Region(self.stored[0], shape, offset, tuple(values.shape), values.dtype)
        return [Shard(region, values)] if len(values) else []


class Factors(nn.Module):
    """The adapter of one parameter: a B for each of its parts, and an A for each or one for all."""

    def __init__(self, a: Sequence[nn.Parameter], b: Sequence[nn.Parameter], scale: float) -> None:
        super().__init__()
        self.a, self.b = nn.ParameterList(a), nn.ParameterList(b)
        self.scale, self.enabled = scale, True

    def forward(self, inputs: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """What it adds to the outputs. `product` multiplies inputs by a factor, as `linear` does."""
        lows = [self.scale * product(inputs, a.to(inputs.dtype)) for a in self.a]
        parts = [product(lows[number % len(lows)], b.to(inputs.dtype)) for number, b in enumerate(self.b)]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def adapt_language(model: nn.Module, adapter: Adapter, dtype: torch.dtype) -> dict[str, Factor]:
    """Attach the language model's factors, on the host. They are returned by their parameters' names."""
    paths = {
        t.matrix.parameter: t.matrix.parameter.rpartition(".")[0]
        for t in adapter.targets.values()
        if t.matrix.language
    }
    return adapt_modules({name: model.get_submodule(path) for name, path in paths.items()}, adapter, dtype)


def adapt_embedder(embedder: Embedder, adapter: Adapter, dtype: torch.dtype) -> dict[str, Factor]:
    """The same for a tower and a projector, by the names that `Embedder.stored` will give them."""
    owners = {parameter: module for module in embedder.modules() for parameter in module.parameters(False)}
    modules = {name: owners[weight] for name, weight in embedder.stored().items() if name in adapter.targets}
    return adapt_modules(modules, adapter, dtype)


def adapt_modules(
    modules: Mapping[str, nn.Module], adapter: Adapter, dtype: torch.dtype
) -> dict[str, Factor]:
    """`modules` are keyed by the `Matrix.parameter` that each holds whole."""
    return dict(_attach(modules, adapter, dtype))


def _attach(modules: Mapping[str, Any], adapter: Adapter, dtype: torch.dtype) -> Iterator[tuple[str, Factor]]:
    def factor(names: Sequence[str], stacked: bool) -> Factor:
        values = torch.stack(list(map(adapter.initial, names))) if stacked else adapter.initial(names[0])
        parameter = nn.Parameter(values.to(dtype, copy=True, memory_format=torch.contiguous_format))
        return Factor(parameter, names, stacked)

    for name, module in modules.items():
        parts, (path, _, leaf) = adapter.by_parameter[name], name.rpartition(".")
        first: Target = parts[0][0]
        stacked = first.matrix.expert is not None
        a = [factor(names, stacked) for names in dict.fromkeys(tuple(t.a for t in part) for part in parts)]
        b = [factor([target.b for target in part], stacked) for part in parts]
        own = Factors([f.parameter for f in a], [f.parameter for f in b], first.scale)
        module.lora = nn.ModuleDict({**getattr(module, "lora", {}), leaf: own})
        if first.matrix.kind == "experts":
            use_grouped_forward(module)
        elif first.matrix.kind == "router":
            module.register_forward_pre_hook(_shadow_weight)
            module.register_forward_hook(_unshadow_weight, always_call=True)
        elif type(module) is nn.Linear:
            module.__class__ = AdaptedLinear
        else:
            module.register_forward_hook(_add_update)
        for side, factors in (("a", a), ("b", b)):
            yield from ((f"{path}.lora.{leaf}.{side}.{n}", one) for n, one in enumerate(factors))


class AdaptedLinear(nn.Linear):
    lora: Any

    def forward(self, input: Tensor) -> Tensor:
        if not (factors := self.lora["weight"]).enabled:
            return linear(input, self.weight, self.bias)
        a, b = factors.a[0].to(input.dtype), factors.b[0].to(input.dtype)
        product: Callable[..., Tensor] = _AdaptedProduct.apply
        output = product(input.reshape(-1, self.in_features), self.weight, self.bias, a, b, factors.scale)
        return output.view(*input.shape[:-1], self.out_features)


class _AdaptedProduct(torch.autograd.Function):
    """A frozen linear layer and its adapter. Both passes add in place, where autograd would copy."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        low = linear(inputs, a)
        ctx.save_for_backward(inputs, weight, a, b, low)
        ctx.scale = scale
        return linear(inputs, weight, bias).addmm_(low, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, a, b, low = ctx.saved_tensors
        d_low = (d_output @ b).mul_(ctx.scale)
        d_inputs = (d_output @ weight).addmm_(d_low, a) if ctx.needs_input_grad[0] else None
        return d_inputs, None, None, d_low.T @ inputs, (d_output.T @ low).mul_(ctx.scale), None


def _add_update(module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """For any other layer, such as one in 4 bits."""
    if not (factors := module.lora["weight"]).enabled:
        return output
    inputs = arguments[0].reshape(-1, arguments[0].shape[-1])
    low, b = linear(inputs, factors.a[0].to(inputs.dtype)), factors.b[0].to(inputs.dtype)
    return output.reshape(len(inputs), len(b)).addmm(low, b.T, alpha=factors.scale).view_as(output)


def _shadow_weight(router: Any, _: Any) -> None:
    """A router uses its weight in its own way, so it gets a merged copy for the call, as it does in PEFT."""
    if (factors := router.lora["weight"]).enabled:
        update = factors.scale * factors.b[0].float() @ factors.a[0].float()
        vars(router)["weight"] = (router.weight + update).to(router.weight.dtype)


def _unshadow_weight(router: Any, *_: Any) -> None:
    vars(router).pop("weight", None)
