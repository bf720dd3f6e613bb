"""AdamW on float32 master weights, with its state on the device or streamed from the host in pieces."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from rl_core.config import TrainerConfig
from rl_core.errors import InputError
from rl_core.interfaces import StoredTensors
from rl_core.model import ModelSpec
from rl_core.offload import host_buffers
from rl_core.records import Region, Shard
from rl_core.weights.collectives import Peers
from rl_core.weights.shard_files import ShardFiles

MOMENTS = ("exp_avg", "exp_avg_sq")
PIECE_ELEMENTS = 2**25  # a piece's master weights and moments take 384 MiB

State = Mapping[str, Tensor]
"""One parameter's `master`, `exp_avg` and `exp_avg_sq`. In float32 the master is the parameter itself."""


def state_on_device(weights: Sequence[Tensor]) -> list[State]:
    def initial(master: Tensor) -> State:
        return {"master": master, **{name: torch.zeros_like(master) for name in MOMENTS}}

    return [initial(tensor.float()) for tensor in weights]


def state_on_host(weights: Sequence[Tensor]) -> list[State]:
    """Initial state in pinned host memory. A float32 parameter stays its own master, on the device."""
    states = [{"master": tensor} if tensor.dtype == torch.float32 else {} for tensor in weights]
    wanted = [
        (i, name) for i, state in enumerate(states) for name in ("master", *MOMENTS) if name not in state
    ]
    sizes = [4 * weights[i].numel() for i, _ in wanted]
    buffers = host_buffers(sizes, pinned=not all(tensor.is_cpu for tensor in weights))
    for (i, name), buffer in zip(wanted, buffers, strict=True):
        values = buffer.view(torch.float32).view(weights[i].shape)
        states[i][name] = values.copy_(weights[i]) if name == "master" else values.zero_()
    return list(states)


def read_masters(model: ModelSpec, masters: Iterable[Shard]) -> None:
    """Give new master weights the bits of the model's files that the compute dtype has rounded away."""
    if model.dtype == torch.float32 or model.lora or not any(model.folder.glob("*.safetensors")):
        return
    files = ShardFiles(model.folder)
    for shard in masters:
        name = files.find(shard.region.name)
        is_stored = name and files.shapes[name] == shard.region.shape  # a new value head is not
        if name and is_stored and files.dtypes.get(name, model.dtype) != model.dtype:
            files.read_into(shard.renamed(name))


def read_steps(stored: StoredTensors) -> int:
    """Adam's step count in a checkpoint of any backend."""
    steps = torch.zeros(stored.shapes["step"], dtype=torch.int64)
    stored.read_into(Shard(Region.whole("step", steps.shape, steps.dtype), steps))
    return int(steps)


def check_all_read(stored: StoredTensors, state: Iterable[Shard]) -> None:
    """Refuse a checkpoint with more than the ranks' `state`, which has each element once. Collective."""
    own = sum(math.prod(shard.region.size) for shard in state if shard.region.name.startswith("master/"))
    read = sum(count for (count,) in Peers(torch.device("cpu")).gather(own))
    held = sum(math.prod(shape) for name, shape in stored.shapes.items() if name.startswith("master/"))
    if held > read:
        raise InputError(f"the checkpoint holds {held:,} trained parameters, and this model trains {read:,}")


def update(
    states: Sequence[State],
    gradients: Sequence[Tensor],
    config: TrainerConfig,
    step: int,
    lr: float,
    weight_decay: float,
) -> None:
    """Take step number `step`, counted from 1, on tensors of one device."""
    if not states:
        return
    masters, means, squares = ([state[name] for state in states] for name in ("master", *MOMENTS))
    torch._fused_adamw_(
        masters,
        list(gradients),
        means,
        squares,
        [],
        [gradients[0].new_full((), step)] * len(states),
        lr=lr,
        beta1=config.betas[0],
        beta2=config.betas[1],
        weight_decay=weight_decay,
        eps=config.eps,
        amsgrad=False,
        maximize=False,
    )


def update_from_host(
    weights: Tensor,
    state: State,
    gradient: Tensor,
    config: TrainerConfig,
    step: int,
    lr: float,
    weight_decay: float,
) -> None:
    """`update` for `state_on_host`. It also writes `weights`. Synchronise before reading `state`."""
    for first in range(0, gradient.numel(), PIECE_ELEMENTS):
        piece = slice(first, first + PIECE_ELEMENTS)
        stored = {name: values.view(-1)[piece] for name, values in state.items()}
        here = {name: x.to(gradient.device, non_blocking=True, copy=True) for name, x in stored.items()}
        update([here], [gradient.view(-1)[piece]], config, step, lr, weight_decay)
        weights.view(-1)[piece].copy_(here["master"])
        for name, values in here.items():
            stored[name].copy_(values, non_blocking=True)
