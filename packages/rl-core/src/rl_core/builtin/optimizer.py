"""AdamW over float32 master weights, with clipping by the global norm."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.builtin.parameters import Slot
from rl_core.config import TrainerConfig


class Optimizer:
    """All state exists from the start, so that it can be offloaded and loaded before the first step."""

    def __init__(self, slots: Mapping[str, Slot], config: TrainerConfig, sharded: bool) -> None:
        self._slots, self._max_norm, self._sharded = slots, config.max_grad_norm, sharded
        self.gradients = {
            name: slot.master.grad for name, slot in slots.items() if slot.master.grad is not None
        }
        masters = [slot.master for slot in slots.values()]
        self._adam = torch.optim.AdamW(
            [
                {"params": [m for m in masters if m.ndim > 1], "weight_decay": config.weight_decay},
                {"params": [m for m in masters if m.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=config.betas,
            eps=config.eps,
            fused=True,
        )
        for master in masters:
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def state(self, kind: str) -> dict[str, Tensor]:
        """Each parameter's `exp_avg`, `exp_avg_sq` or `step`."""
        return {name: self._adam.state[slot.master][kind] for name, slot in self._slots.items()}

    def zero_grad(self) -> None:
        self._adam.zero_grad(set_to_none=False)

    def step(self, lr: float) -> tuple[float, bool]:
        """The gradient's norm before clipping, and whether it was finite and so was applied."""
        square = torch.stack(
            [gradient.flatten().dot(gradient.flatten()) for gradient in self.gradients.values()]
        )
        total = square.cpu().double().sum()
        if self._sharded:
            dist.all_reduce(total)
        norm = math.sqrt(total)
        if not math.isfinite(norm):
            return norm, False
        if self._max_norm is not None and norm > self._max_norm:
            torch._foreach_mul_(list(self.gradients.values()), self._max_norm / (norm + 1e-6))
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self.publish()
        return norm, True

    def publish(self) -> None:
        """Bring the forward pass's weights up to date with the masters."""
        for slot in self._slots.values():
            if slot.compute is not slot.master:
                slot.compute.copy_(slot.master)
