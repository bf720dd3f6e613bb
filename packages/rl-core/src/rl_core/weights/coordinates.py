"""Map a transformers model's tensors to their places in its checkpoint.

Some weights have other names and shapes in memory than on disk: a layer's experts are one tensor, for
example. Instead of repeating transformers' rules, we run the conversion of `save_pretrained` once on meta
tensors, with copying turned off. The resulting views' strides show where each stored tensor lies.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_core.errors import InputError
from rl_core.media import Naming
from rl_core.records import Region, Shard
from rl_core.weights.shard_files import bare_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _StoredView(NamedTuple):
    """A box of the stored tensor `name`, as a strided view of a contiguous state-dict entry."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    strides: tuple[int, ...]
    start: int


class Coordinates:
    """Maps a model's state-dict entries to shards under the names that `save_pretrained` writes."""

    names: tuple[str, ...]
    """The entries that are stored: parameters and persistent buffers, and a tied weight once."""

    def __init__(
        self, model: PreTrainedModel, naming: Naming | None = None, extra: Mapping[str, Tensor] | None = None
    ) -> None:
        """`model` may be sharded or on the meta device; its values are not read.

        `extra` holds further entries, which are stored unconverted under their own names.
        """
        self._shapes, own = _stored_shapes(model), naming or Naming()

        def stored(name: str) -> str:
            # transformers 5.5 saves Qwen3.5's language model under the whole model's names.
            return own.stored(bare_name(name) if own.media else name)

        converted = {name: shape for name, shape in self._shapes.items() if not own.stacks(name)}
        self._windows = {
            name: [window._replace(name=stored(window.name)) for window in windows]
            for name, windows in _trace(model, converted).items()
        }
        for name in filter(own.stacks, self._shapes):
            stack = torch.empty(self._shapes[name], device="meta")
            self._windows[name] = [_whole(stored(name), stack.mT if own.transposes(name) else stack)]
        for name, tensor in (extra or {}).items():
            self._shapes[name], self._windows[name] = tuple(tensor.shape), [_whole(name, tensor)]
        self.names = tuple(self._shapes)

    def shards(self, name: str, tensor: Tensor, first_row: int = 0) -> list[Shard]:
        """Views of `tensor`, which is contiguous and shaped like entry `name` or some rows of it."""
        shape = self._shapes[name]
        end_row = first_row + (len(tensor) if tensor.ndim else 1)
        if tensor.numel() == 0 and math.prod(shape) > 0:
            return []
        fits = tensor.ndim == len(shape) and tensor.shape[1:] == shape[1:]
        if not fits or first_row < 0 or end_row > (shape[0] if shape else 1):
            raise ValueError(f"{name} is {shape}, and has no {tuple(tensor.shape)} at row {first_row}")
        if not tensor.is_contiguous():
            raise ValueError(f"the tensor for {name} must be contiguous")
        row = math.prod(shape[1:])
        windows = self._windows[name]
        if tensor.shape != shape:
            windows = [part for w in windows if (part := _clip(w, first_row * row, end_row * row))]
        tensor, origin = tensor.detach(), int(tensor.storage_offset()) - first_row * row
        return [
            Shard(
                Region(w.name, w.shape, w.offset, w.size, tensor.dtype),
                tensor.as_strided(w.size, w.strides, origin + w.start),
            )
            for w in windows
        ]


def _whole(name: str, tensor: Tensor) -> _StoredView:
    shape = tuple(tensor.shape)
    return _StoredView(name, shape, (0,) * len(shape), shape, tensor.stride(), 0)


def _stored_shapes(model: PreTrainedModel) -> dict[str, tuple[int, ...]]:
    dropped = {*getattr(model, "all_tied_weights_keys", ()), *(model._keys_to_ignore_on_save or ())}
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in dropped:
            first_names.setdefault(id(tensor), (name, tensor))
    return {name: tuple(tensor.shape) for name, tensor in first_names.values()}


class _ViewTracer(TorchFunctionMode):
    """Makes `contiguous` a no-op, and records the inputs of each `torch.cat`."""

    def __init__(self) -> None:
        super().__init__()
        self.joined: dict[Tensor, tuple[Sequence[Tensor], int]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.cat:
            self.joined[result] = (list(args[0]), args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0))
        return result


def _trace(model: PreTrainedModel, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[_StoredView]]:
    from transformers.core_model_loading import revert_weight_conversion

    entries = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    owners = {tensor: name for name, tensor in entries.items()}
    try:
        with _ViewTracer() as mode:
            stored = revert_weight_conversion(model, dict(entries))
    except RuntimeError as error:  # a conversion that needs real values, or a real copy
        raise _unsupported(model, "some weights") from error
    windows: dict[str, list[_StoredView]] = defaultdict(list)
    for name, tensor in stored.items():
        parts, axis = mode.joined.get(tensor, ([tensor], 0))
        offset = [0] * tensor.ndim
        for part in parts:
            if (owner := owners.get(part if part._base is None else part._base)) is None:
                raise _unsupported(model, name)
            where = (tuple(part.shape), part.stride(), int(part.storage_offset()))
            windows[owner].append(_StoredView(name, tuple(tensor.shape), tuple(offset), *where))
            if len(parts) > 1:
                offset[axis] += part.shape[axis]
    for name, shape in shapes.items():
        if sum(math.prod(window.size) for window in windows[name]) != math.prod(shape):
            raise _unsupported(model, name)
    return windows


def _unsupported(model: PreTrainedModel, name: str) -> InputError:
    return InputError(
        f"model.path: {type(model).__name__} is not supported: transformers reorders or computes {name} "
        "when it saves, so the stored weights are not slices of those in memory"
    )


def _clip(window: _StoredView, begin: int, end: int) -> _StoredView | None:
    """The part of a window that lies in elements `begin:end` of its entry, cut along its slowest axis."""
    reaches = [(size - 1) * stride for size, stride in zip(window.size, window.strides, strict=True)]
    last = window.start + sum(reaches)
    if last < begin or end <= window.start:
        return None
    if begin <= window.start and last < end:
        return window
    axis = reaches.index(max(reaches))
    stride, rest = window.strides[axis], last - reaches[axis]
    # Each slice along that axis must be wholly inside or outside: select by first element, check the last.
    first, stop = (min(max(-((window.start - at) // stride), 0), window.size[axis]) for at in (begin, end))
    if (first > 0 and rest + (first - 1) * stride >= begin) or rest + (stop - 1) * stride >= end:
        raise InputError(f"cluster.workers: {window.name} cannot be split by rows over this many workers")
    return window._replace(
        offset=(*window.offset[:axis], window.offset[axis] + first, *window.offset[axis + 1 :]),
        size=(*window.size[:axis], stop - first, *window.size[axis + 1 :]),
        start=window.start + first * stride,
    )
