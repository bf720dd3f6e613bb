"""Running megatron-core 0.16 on the CPU, over gloo. It assumes CUDA throughout.

Megatron's modules are given a stand-in for `torch` in which "cuda" means the CPU. torch itself is left as
it is, so transformers and vLLM can share the process.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import layers, random
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor


def adapt_to_cpu() -> None:
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=_nothing,
        Stream=_Stream,
        current_stream=_Stream,
        stream=nullcontext,
        random=_Overlay(torch.cuda.random, get_rng_state=_nothing),
    )
    stand_in = _Overlay(
        torch,
        cuda=cuda,
        distributed=_Overlay(dist, all_gather=_uneven_all_gather, reduce_scatter=_uneven_reduce_scatter),
        tensor=partial(_on_cpu, torch.tensor),
        zeros=partial(_on_cpu, torch.zeros),
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    layers.linear_with_grad_accumulation_and_async_allreduce.warned = True  # of a CUDA setting
    random._set_cuda_rng_state = _nothing
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host


@contextmanager
def cuda_type_names(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Make `type()` return CUDA's names, the only ones by which Megatron's optimisers know dtypes."""
    on_cpu = [parameter for parameter in parameters if parameter.is_cpu]
    for parameter in on_cpu:
        vars(parameter)["type"] = partial(str.replace, parameter.type(), "torch.", "torch.cuda.")
    try:
        yield
    finally:
        for parameter in on_cpu:
            del vars(parameter)["type"]


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **names: object) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class _Stream:
    """A no-op stream or event, since CPU work is synchronous."""

    wait_stream = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


def _on_cpu(create: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("device") == "cuda":
        kwargs["device"] = "cpu"
    return create(*args, **kwargs)


def _to_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and isinstance(value, Tensor) else value


def _uneven_all_gather(outputs: list[Tensor], tensor: Tensor, group: dist.ProcessGroup) -> None:
    """All-gather for the unequal token counts of experts. gloo's own needs equal sizes."""
    outputs[group.rank()].copy_(tensor)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def _uneven_reduce_scatter(output: Tensor, inputs: list[Tensor], group: dist.ProcessGroup) -> None:
    total = torch.cat(inputs)
    dist.all_reduce(total, group=group)
    output.copy_(total.split_with_sizes([len(part) for part in inputs])[group.rank()])
