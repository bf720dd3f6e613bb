"""Trace where a vLLM model puts each part of a checkpoint.

A model's `load_weights` takes whole tensors, narrows them to this rank's share and copies that into a view of
a parameter. We run it once on meta tensors and record each copy. The source view's strides give the box that
is read, and the target's give where it goes. Fusing, replicated heads, padding and expert placement thus all
follow from vLLM's own code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rl_core.errors import InputError
from rl_core.media import Naming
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
    model: nn.Module, shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, naming: Naming
) -> dict[str, Trace]:
    """The trace of each tensor that `model.load_weights` writes, by name. No value is changed."""
    tracer = _Tracer(model)
    stand_ins = [
        part
        for name, shape in shapes.items()
        for part in _unstacked(name, tracer.stand_in(name, shape, dtype), naming)
    ]
    try:
        with torch.no_grad(), tracer:
            model.load_weights(stand_ins)  # type: ignore[operator]
    except Exception as error:  # each model's loader fails in its own way
        raise InputError(
            f"model.path: cannot tell which weights vLLM's {type(model).__name__} holds: {error}"
        ) from error
    return tracer.traces


def _unstacked(name: str, tensor: Tensor, naming: Naming) -> Iterator[tuple[str, Tensor]]:
    """A stack of experts as a view for each matrix, which is the form that all of vLLM's loaders take."""
    if not naming.stacks(name):
        yield name, tensor
        return
    experts, _, fused = name.rpartition(".")
    sides = fused.removesuffix("_proj").split("_")
    for expert, matrix in enumerate(tensor.mT if naming.transposes(name) else tensor):
        for side, part in zip(sides, matrix.chunk(len(sides)), strict=True):
            yield f"{experts}.{expert}.{side}_proj.weight", part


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
        self._clones: dict[torch.UntypedStorage, tuple[View, Tensor]] = {}  # with the view that each copies
        self._zeroed: set[torch.UntypedStorage] = set()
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
        if func is _aten.zero_.default and self._is_whole_source(args[0]):
            self._zeroed.add(args[0].untyped_storage())  # a bias that another rank adds
            return args[0]
        if sources := [self._sources[s] for t in tensors if (s := t.untyped_storage()) in self._sources]:
            return self._derive(sources, func, args, kwargs, pure=len(sources) == len(tensors))
        return func(*args, **kwargs)

    def _is_whole_source(self, tensor: Tensor) -> bool:
        source = self._sources.get(tensor.untyped_storage())
        return source is not None and source.compute is None and tensor.shape == source.shape

    def _record(self, trace: Trace, name: str, func: Any, args: Any) -> None:
        target = View.of(args[0])
        if func is _aten.copy_.default and args[1].untyped_storage() in self._sources:
            self._record_copy(trace, args[0], args[1])
        elif func in (_aten.fill_.Scalar, _aten.zero_.default):
            trace.fills.append((target, args[1] if len(args) > 1 else 0))
        else:
            raise ValueError(f"it computes {name} rather than copying it")

    def _record_copy(self, trace: Trace, target: Tensor, values: Tensor) -> None:
        clone, original = self._clones.get(values.untyped_storage(), (None, values))
        if clone == View.of(values):  # or the rank would want all of a tensor for a contiguous copy of a part
            values = original
        source = self._sources[values.untyped_storage()]
        if values.untyped_storage() in self._zeroed:
            trace.fills.append((View.of(target), 0))
        elif target.numel():
            # A layer's experts together may be far larger than a bucket of the transfer.
            stack = ".experts." in source.name and values.ndim == 3 and source.compute is None
            for part, read in zip(target, values, strict=True) if stack else [(target, values)]:
                trace.writes.append(Write(*_reading(source, View.of(read), part.dtype), View.of(part)))

    def _derive(self, sources: list[_Source], func: Any, args: Any, kwargs: Any, pure: bool) -> Tensor:
        """Record an operation on a checkpoint tensor, such as a reordering, to replay at each load."""
        name, shape, _ = sources[0]
        changed = func._schema.is_mutable or any(self._sources[s].name == name for s in self._zeroed)
        if changed or not pure or any(source.name != name for source in sources):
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
        if func is _aten.clone.default:
            self._clones[result.untyped_storage()] = View.of(result), args[0]
        return result


def _reading(source: _Source, view: View, dtype: torch.dtype) -> tuple[Region, Callable[[Tensor], Tensor]]:
    """The smallest region that contains `view`, and a function from that region's values to the view."""
    name, shape, compute = source
    if compute is None and (box := _bounding_box(shape, view)):
        offset, size, steps = box

        def arrange(values: Tensor) -> Tensor:
            return values.as_strided(view.size, [values.stride(axis) * step for axis, step in steps])

        as_it_is = view.size == size and all(
            n == 1 or steps[axis] == (axis, 1) for axis, n in enumerate(size)
        )
        return Region(name, shape, offset, size, dtype), (lambda values: values) if as_it_is else arrange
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
