"""A stage's layers: Megatron's `TransformerLayer` around each `Layer`'s blocks and norms."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from rl_megatron.architecture import Architecture, Layer
from rl_megatron.modules.classes import LayerClasses


def decoder_spec(model: Architecture, numbers: range, classes: LayerClasses) -> TransformerBlockSubmodules:
    norm = classes.class_of(model.norm)
    normed_add = ModuleSpec(_NormedAdd, params={"model": model, "classes": classes})

    def spec(number: int) -> ModuleSpec:
        layer = model.layers[number]
        submodules = TransformerLayerSubmodules(
            input_layernorm=norm if layer.before_attention else IdentityOp,
            self_attention=layer.attention.module(classes),
            self_attn_bda=normed_add if layer.after_attention else get_bias_dropout_add,
            pre_mlp_layernorm=norm if layer.before_mlp else IdentityOp,
            mlp=layer.mlp.module(classes),
            mlp_bda=normed_add if layer.after_mlp else get_bias_dropout_add,
        )
        routed_before = sum(bool(earlier.mlp.routed_experts) for earlier in model.layers[:number])
        params = {"layer": layer, "routed_before": routed_before}
        return ModuleSpec(DecoderLayer, params=params, submodules=submodules)

    return TransformerBlockSubmodules(list(map(spec, numbers)), layer_norm=norm)


class DecoderLayer(TransformerLayer):  # type: ignore[misc]
    """Megatron's modules read their sizes from the config, so each layer has a copy with its own."""

    def __init__(self, layer: Layer, routed_before: int, config: TransformerConfig, **arguments: Any) -> None:
        """`routed_before` counts the model's earlier layers with experts."""
        config = copy(config)
        vars(config).update(layer.attention.settings() | layer.mlp.settings())
        super().__init__(config=config, **arguments)
        self._experts, self._routed_before = layer.mlp.routed_experts, routed_before

    def forward(
        self, *args: Any, context: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`context` is media's features [tokens, layers, hidden], which are added after the first layers.

        Megatron passes that argument through its recomputation, so that it gets its gradient once.
        """
        if replay := kwargs["packed_seq_params"].replay if self._experts else None:
            # This argument alone reaches the router in every kind of recomputation. Megatron transposes it.
            kwargs["padding_mask"] = _as_mask(replay.experts(self._routed_before), self._experts).T
        hidden, _ = super().forward(*args, **kwargs)
        if replay:
            replay.note(self.mlp.router.rerouted)
        if context is not None and self.layer_number <= context.shape[1]:
            hidden = hidden + context[:, self.layer_number - 1, None]
        return hidden, context


def _as_mask(chosen: Tensor, experts: int) -> Tensor:
    """int64 [tokens, experts per token] -> bool [tokens, experts], in which -1 marks nothing."""
    mask = chosen.new_zeros(len(chosen), 1 + experts, dtype=torch.bool)
    return mask.scatter_(1, chosen + 1, True)[:, 1:]


class _NormedAdd(nn.Module):
    """Takes the place of Megatron's `get_bias_dropout_add`, and norms a block's output before adding it."""

    def __init__(self, model: Architecture, classes: LayerClasses) -> None:
        super().__init__()
        self.norm = classes.norm(model.norm, model.hidden)

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        return self._add

    def _add(self, output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
        output, bias = output_and_bias
        normed: Tensor = self.norm(output if bias is None else output + bias)
        return residual + normed
