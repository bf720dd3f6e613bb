"""Trace where a vLLM model puts each part of a checkpoint.

A model's `load_weights` takes whole tensors, narrows them to this rank's share and copies that into a view of
a parameter. We run it once on meta tensors and record each copy. The source view's strides give the box that
is read, and the target's give where it goes. Fusing, replicated heads, padding and expert placement thus all
follow from vLLM's own code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rl_core.errors import InputError
from rl_core.records import Region

_aten = torch.ops.aten


class View(NamedTuple):
    """A strided view of a contiguous tensor."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def within(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.size, self.strides, tensor.storage_offset() + self.start)


class Write(NamedTuple):
    """`arrange` turns the values of `region` into those of the `target` view of a parameter."""

    region: Region
    arrange: Callable[[Tensor], Tensor]
    target: View


@dataclass
class Trace:
    """What loading does to one parameter or buffer."""

    writes: list[Write] = field(default_factory=list)
    fills: list[tuple[View, float]] = field(default_factory=list)  # padding


def trace_loading(
    model: nn.Module, shapes: Mapping[str, Sequence[int]], dtype: torch.dtype
) -> dict[str, Trace]:
    """The trace of each tensor that `model.load_weights` writes, by name. No value is changed."""
    tracer = _Tracer(model)
    stand_ins = [(name, tracer.stand_in(name, shape, dtype)) for name, shape in shapes.items()]
    try:
        with torch.no_grad(), tracer:
            model.load_weights(stand_ins)  # type: ignore[operator]
    except Exception as error:  # each model's loader fails in its own way
        raise InputError(
            f"model.path: cannot tell which weights vLLM's {type(model).__name__} holds: {error}"
        ) from error
    return tracer.traces


class _Source(NamedTuple):
    """A checkpoint's tensor, or the result of `compute` on it."""

    name: str
    shape: tuple[int, ...]
    compute: Callable[[Tensor], Tensor] | None = None


class _Tracer(TorchDispatchMode):
    """Records the loader's copies. It identifies tensors by storage, which all their views share."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.traces: dict[str, Trace] = {}
        self._sources: dict[torch.UntypedStorage, _Source] = {}
        # A parameter comes last, so that it wins over a buffer that is a view of it.
        tensors = [*model.named_buffers(), *model.named_parameters()]
        self._targets = {tensor.untyped_storage(): name for name, tensor in tensors}

    def stand_in(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._sources[tensor.untyped_storage()] = _Source(name, tuple(shape))
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func._schema.is_mutable and (name := self._targets.get(tensors[0].untyped_storage())):
            self._record(self.traces.setdefault(name, Trace()), name, func, args)
            return args[0]
        if sources := [self._sources[s] for t in tensors if (s := t.untyped_storage()) in self._sources]:
            return self._derive(sources, func, args, kwargs, pure=len(sources) == len(tensors))
        return func(*args, **kwargs)

    def _record(self, trace: Trace, name: str, func: Any, args: Any) -> None:
        target = View.of(args[0])
        if func is _aten.copy_.default and (source := self._sources.get(args[1].untyped_storage())):
            if args[0].numel():
                trace.writes.append(Write(*_reading(source, View.of(args[1]), args[0].dtype), target))
        elif func in (_aten.fill_.Scalar, _aten.zero_.default):
            trace.fills.append((target, args[1] if len(args) > 1 else 0))
        else:
            raise ValueError(f"it computes {name} rather than copying it")

    def _derive(self, sources: list[_Source], func: Any, args: Any, kwargs: Any, pure: bool) -> Tensor:
        """Record an operation on a checkpoint tensor, such as a reordering, to replay at each load."""
        name, shape, _ = sources[0]
        if func._schema.is_mutable or not pure or any(source.name != name for source in sources):
            raise ValueError(f"it changes {name}, or combines it with another tensor, in {func}")

        def compute(whole: Tensor) -> Tensor:
            def value(stand_in: Tensor) -> Tensor:
                earlier = self._sources[stand_in.untyped_storage()].compute
                return View.of(stand_in).within(earlier(whole) if earlier else whole)

            computed: Tensor = func(*tree_map_only(Tensor, value, args), **kwargs)
            return computed

        result: Tensor = func(
            *args, **{**kwargs, **({"device": args[0].device} if "device" in kwargs else {})}
        )
        # `reshape` ends in an operator that is not marked as a view, though it shares its input's storage.
        self._sources.setdefault(result.untyped_storage(), _Source(name, shape, compute))
        return result


def _reading(source: _Source, view: View, dtype: torch.dtype) -> tuple[Region, Callable[[Tensor], Tensor]]:
    """The smallest region that contains `view`, and a function from that region's values to the view."""
    name, shape, compute = source
    if compute is None and (box := _bounding_box(shape, view)):
        offset, size, steps = box

        def arrange(values: Tensor) -> Tensor:
            return values.as_strided(view.size, [values.stride(axis) * step for axis, step in steps])

        return Region(name, shape, offset, size, dtype), arrange
    prepare = compute or (lambda whole: whole)
    return Region.whole(name, shape, dtype), lambda values: view.within(prepare(values.contiguous()))


def _bounding_box(
    shape: tuple[int, ...], view: View
) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]]] | None:
    """The box's offset and size, and for each axis of the view, the axis of `shape` and the step along it.

    None if an axis of the view spans several, as in a flattened view.
    """
    if not shape:
        return None
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offset = tuple(view.start // stride % length for stride, length in zip(strides, shape, strict=True))
    size, steps = [1] * len(shape), []
    for length, stride in zip(view.size, view.strides, strict=True):
        stride = stride if length > 1 else 0
        axis = next((axis for axis, unit in enumerate(strides) if unit <= stride), 0)
        if stride % strides[axis]:
            return None
        steps.append((axis, stride // strides[axis]))
        size[axis] += (length - 1) * (stride // strides[axis])
    fits = all(start + span <= length for start, span, length in zip(offset, size, shape, strict=True))
    return (offset, tuple(size), steps) if fits else None
