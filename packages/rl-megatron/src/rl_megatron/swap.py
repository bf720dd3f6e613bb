"""`trainer.ascend.swap_optimizer`: AdamW whose state lives on the host, and visits the device in pieces."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rl_megatron.config import MegatronTrainerConfig

_PIECE = 2**25  # elements; a piece's master weights and moments take 384 MiB


def state_on_host(master: Tensor, parameter: Tensor) -> dict[str, Tensor]:
    """Flat master weights and zero moments. The device's masters are freed, unless they are the parameter."""

    def zeros() -> Tensor:
        return torch.zeros(master.numel(), dtype=master.dtype, device="cpu", pin_memory=not master.is_cpu)

    state = {"master": master.view(-1), "exp_avg": zeros(), "exp_avg_sq": zeros()}
    if master.dtype != parameter.dtype:
        state["master"] = zeros().copy_(state["master"])
        master.untyped_storage().resize_(0)
    return state


def update(
    weights: Tensor,
    gradient: Tensor,
    state: Mapping[str, Tensor],
    config: MegatronTrainerConfig,
    step: int,
    lr: float,
    weight_decay: float,
) -> None:
    """Step `step`, from 1, on flat tensors. Synchronise the device before reading `state`."""
    count = gradient.new_full((), step)
    for first in range(0, len(gradient), _PIECE):
        piece = slice(first, first + _PIECE)
        stored = [state[name][piece] for name in ("master", "exp_avg", "exp_avg_sq")]
        master, mean, square = here = [x.to(gradient.device, non_blocking=True, copy=True) for x in stored]
        torch._fused_adamw_(
            [master],
            [gradient[piece]],
            [mean],
            [square],
            [],
            [count],
            lr=lr,
            beta1=config.betas[0],
            beta2=config.betas[1],
            weight_decay=weight_decay,
            eps=config.eps,
            amsgrad=False,
            maximize=False,
        )
        weights[piece].copy_(master)
        for target, source in zip(stored, here, strict=True):
            target.copy_(source, non_blocking=True)
