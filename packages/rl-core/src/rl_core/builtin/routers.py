"""Hooks on transformers' layers of experts, which record the sampler's routes and replay them in training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from rl_core.routing import Replay, expert_shape


def _expert_blocks(model: nn.Module) -> list[Any]:
    """In order. Each calls its `experts` with hidden states, the chosen experts and their weights."""
    return [module for module in model.modules() if "experts" in module._modules]


class RouteRecorder:
    def __init__(self, model: PreTrainedModel) -> None:
        shape = expert_shape(model.config.get_text_config())
        assert shape is not None, "a dense model has no routes"
        self._dtype, self._chosen = shape.dtype, dict[int, Tensor]()
        for layer, block in enumerate(_expert_blocks(model)):
            block.experts.register_forward_pre_hook(partial(self._record, layer))

    def take(self) -> Tensor:
        """The routes of the latest pass, [tokens, layers, experts per token], on the model's device."""
        chosen, self._chosen = self._chosen, {}
        return torch.stack(list(chosen.values()), 1)

    def _record(self, layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._chosen[layer] = inputs[1].to(self._dtype)


@contextmanager
def replaying(model: nn.Module, replay: Replay | None) -> Iterator[None]:
    """Keep it open over the backward pass too, which may run the layers again."""
    with ExitStack() as hooks:
        for layer, block in enumerate(_expert_blocks(model) if replay else ()):
            assert replay is not None
            hook = _ReplayedBlock(block, replay, layer)
            # First, since a later hook takes an adapter's update off the router's weight.
            hooks.enter_context(hook.router.register_forward_hook(hook.keep_logits, prepend=True))
            hooks.enter_context(block.experts.register_forward_pre_hook(hook.reroute))
        yield


class _ReplayedBlock:
    """Lets a router choose, and then hands the experts the replayed choice, weighted by its logits."""

    def __init__(self, block: Any, replay: Replay, layer: int) -> None:
        self.router = block.gate if hasattr(block, "gate") else block.router
        self._replay, self._layer = replay, layer
        self._is_sigmoid = hasattr(self.router, "e_score_correction_bias")
        # transformers 5.5 keeps DeepSeek's settings on the block.
        settings = block if hasattr(block, "norm_topk_prob") else self.router
        self._normalises = getattr(settings, "norm_topk_prob", True)
        self._scale = getattr(settings, "routed_scaling_factor", 1.0)
        self._logits: list[Tensor] = []

    def keep_logits(self, router: Any, inputs: tuple[Tensor, ...], _: Any) -> None:
        """They are computed anew, since some versions of a router return probabilities in their place."""
        hidden, weight = inputs[0].flatten(0, -2), router.weight
        if self._is_sigmoid:
            hidden, weight = hidden.float(), weight.float()
        self._logits.append(linear(hidden, weight, getattr(router, "bias", None)).float())

    def reroute(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, own, own_weights = inputs
        given, logits = self._replay.experts(self._layer), self._logits.pop()
        chosen = given.where(given >= 0, own)
        self._replay.note((own[:, :, None] != chosen[:, None]).all(2).any(1))
        if self._is_sigmoid:
            weights = logits.sigmoid().gather(1, chosen)
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if self._normalises else weights
        elif self._normalises:
            weights = logits.gather(1, chosen).softmax(1)
        else:
            weights = logits.softmax(1).gather(1, chosen)
        return hidden, chosen, (weights * self._scale).to(own_weights.dtype)
