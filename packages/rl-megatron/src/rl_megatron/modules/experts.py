"""Megatron's layer of experts, with our router and our grouped experts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from rl_core.errors import warn_once
from rl_core.experts import ALIGNMENT, clamped_swiglu, grouped_linear, has_grouped_product, looped_linear
from rl_megatron.blocks import Experts
from rl_megatron.modules.classes import LayerClasses


def experts_spec(block: Experts, classes: LayerClasses) -> ModuleSpec:
    theirs = classes.experts if block.fits_transformer_engine else None
    shared = classes.spec(GatedSharedExperts, block) if block.shared_gate else ModuleSpec(SharedExpertMLP)
    submodules = MoESubmodules(
        experts=theirs or classes.spec(GroupedExperts, block),
        shared_experts=replace(shared, submodules=classes.mlp_linears),
        router=partial(Router, block, classes),
    )
    return ModuleSpec(MoELayer, submodules=submodules)


class GroupedExperts(nn.Module):
    """A rank's routed experts. Each projection is one parameter, and one product."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor

    def __init__(
        self, held: int, config: TransformerConfig, block: Experts, classes: LayerClasses, **unused: Any
    ) -> None:
        super().__init__()
        group = parallel_state.get_expert_tensor_parallel_group()
        self._block, self._config, self._adds_bias = block, config, group.rank() == 0
        width = block.width // group.size()
        self.gate_up_proj = classes.parameter(held, 2 * width, block.hidden)
        self.down_proj = classes.parameter(held, block.hidden, width)
        if block.bias:
            self.gate_up_proj_bias = classes.parameter(held, 2 * width)
            self.down_proj_bias = classes.parameter(held, block.hidden)
        self.fused_activation = classes.activation() if classes.activation else None
        self.lora = nn.ModuleDict()  # an adapter's `Factors`, by the name of the projection
        self._grouped = has_grouped_product(classes.device)
        if self._grouped and (width % ALIGNMENT or block.hidden % ALIGNMENT):
            self._grouped = False  # padding would copy every expert in every pass
            warn_once(
                f"Experts run one by one, since a rank's share of each is {width} by {block.hidden}, and the"
                f" grouped product needs multiples of {ALIGNMENT}."
            )

    def forward(self, inputs: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """inputs [rows, hidden] by expert, the rows of each expert, and the router's weights [rows].

        The result is this rank's term of a sum over the expert tensor-parallel ranks.
        """
        ends, weights = counts.cumsum(0, dtype=torch.int32), weights[:, None]
        if self._grouped:
            product = partial(grouped_linear, ends=ends.to(inputs.device, non_blocking=True))
        else:
            product = partial(looped_linear, ends=ends)

        def project(name: str, rows: Tensor) -> Tensor:
            outputs = product(rows, getattr(self, name))
            factors: Any = self.lora[name] if name in self.lora else None  # noqa: SIM401
            return outputs + factors(rows, product) if factors and factors.enabled else outputs

        # A bias is added as a product, since indexing it would sum its gradient in bfloat16.
        both = project("gate_up_proj", inputs)
        if self._block.bias:
            both = both + product(inputs.new_ones(len(inputs), 1), self.gate_up_proj_bias[..., None])
        outputs = project("down_proj", self._activate(both, weights))
        if self._block.bias:
            # One rank adds it. The others add zero, and get the same gradient.
            bias = self.down_proj_bias
            bias = bias if self._adds_bias else bias - bias.detach()
            outputs = outputs + product(weights.to(bias.dtype), bias[..., None])
        return outputs, None

    def _activate(self, both: Tensor, weights: Tensor) -> Tensor:
        """[rows, 2 * width] -> [rows, width], times the router's `weights`."""
        inner: Tensor
        if clamped := self._block.clamped:
            inner = clamped_swiglu(both, clamped.alpha, clamped.limit)
        elif self.fused_activation:
            inner = self.fused_activation(both)
        elif self._config.bias_activation_fusion and self._config.activation_func is silu:
            inner = weighted_bias_swiglu_impl(both, None, weights)
            return inner
        else:
            gate, up = both.chunk(2, -1)
            inner = self._config.activation_func(gate) * up
        return (inner * weights).to(both.dtype)


class GatedSharedExperts(SharedExpertMLP):  # type: ignore[misc]
    """Megatron's own gate is a bare parameter on the host. Ours is a layer, which can take an adapter."""

    def __init__(self, block: Experts, classes: LayerClasses, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.gate = classes.replicated(block.hidden, 1)
        # `moe_shared_expert_overlap` reads these, and does not call `forward`.
        self.__dict__.update(use_shared_expert_gate=True, gate_weight=self.gate.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = MLP.forward(self, hidden)[0] * self.gate(hidden).sigmoid()
        return output


class Router(nn.Module):
    """Routes each token independently: no token dropping, no load-balancing loss, and a fixed `choice_bias`.

    Megatron's own router also ranks expert groups by a different rule than DeepSeek's.
    """

    choice_bias: Tensor
    rerouted: Tensor
    """bool [tokens]: where it would have chosen other experts than those that it last replayed."""

    def __init__(self, experts: Experts, classes: LayerClasses, **unused: Any) -> None:
        super().__init__()
        self._experts = experts
        self.weight = classes.parameter(experts.count, experts.hidden)
        self.bias = classes.parameter(experts.count) if experts.router_bias else None
        if experts.scores == "sigmoid":
            self.register_buffer(
                "choice_bias", torch.empty(experts.count, dtype=torch.float32, device=classes.device)
            )

    def set_layer_number(self, layer_number: int) -> None:
        """Megatron calls this for its load-balancing losses, which are unused here."""

    def forward(self, hidden: Tensor, replayed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[tokens, 1, hidden] -> float32 weights and bool choices, each [tokens, experts].

        `replayed` has choices to use in place of its own, for the tokens that have any.
        """
        experts = self._experts
        logits = linear(hidden.flatten(0, 1).float(), self.weight.float())
        logits = logits if self.bias is None else logits + self.bias
        scores = logits.softmax(1) if experts.scores == "softmax" else logits.sigmoid()
        ranking = (
            scores if experts.scores == "softmax" else self._within_best_groups(scores + self.choice_bias)
        )
        chosen = _top(ranking, experts.per_token)
        if replayed is not None:
            own, chosen = chosen, replayed.where(replayed.any(1, keepdim=True), chosen)
            self.rerouted = (own != chosen).any(1)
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
