"""Megatron's layer of experts, with our router."""

from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_megatron.blocks import Experts
from rl_megatron.modules.classes import LayerClasses


def experts_spec(experts: Experts, classes: LayerClasses) -> ModuleSpec:
    submodules = MoESubmodules(
        experts=classes.experts,
        shared_experts=ModuleSpec(SharedExpertMLP, submodules=classes.mlp_linears),
        router=partial(Router, experts, classes.device),
    )
    return ModuleSpec(MoELayer, submodules=submodules)


class Router(nn.Module):
    """Routes each token independently: no token dropping, no load-balancing loss, and a fixed bias.

    Megatron's own router also ranks expert groups by a different rule than DeepSeek's.
    """

    choice_bias: Tensor

    def __init__(
        self, experts: Experts, device: torch.device, config: TransformerConfig, **unused: Any
    ) -> None:
        super().__init__()
        self._experts = experts
        self.weight = nn.Parameter(
            torch.empty(experts.count, config.hidden_size, dtype=config.params_dtype, device=device)
        )
        if experts.scores == "sigmoid":
            self.register_buffer(
                "choice_bias", torch.empty(experts.count, dtype=torch.float32, device=device)
            )

    def set_layer_number(self, layer_number: int) -> None:
        """Megatron calls this for its load-balancing losses, which are unused here."""

    def forward(self, hidden: Tensor, padding_mask: None = None) -> tuple[Tensor, Tensor]:
        """[tokens, 1, hidden] -> float32 weights and bool choices, each [tokens, experts]."""
        experts = self._experts
        logits = linear(hidden.flatten(0, 1).float(), self.weight.float())
        scores = logits.softmax(1) if experts.scores == "softmax" else logits.sigmoid()
        ranking = (
            scores if experts.scores == "softmax" else self._within_best_groups(scores + self.choice_bias)
        )
        chosen = _top(ranking, experts.per_token)
        weights = scores * chosen
        if experts.normalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * experts.scale, chosen

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Mask all but the best groups. A group's score is the sum of its two best experts."""
        grouped = scores.unflatten(1, (self._experts.groups, -1))
        best = _top(grouped.topk(2).values.sum(2), self._experts.groups_per_token)
        within: Tensor = grouped.masked_fill(~best[:, :, None], -torch.inf).flatten(1)
        return within


def _top(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)
