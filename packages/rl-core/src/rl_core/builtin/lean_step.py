"""A decoding step for Llama-like models with few operators, since their overhead dominates small batches."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import PreTrainedModel

from rl_core.attention import Options
from rl_core.builtin.architecture import Attention, agree
from rl_core.builtin.cpu_layers import CpuLayers, LayerParts
from rl_core.builtin.gpu_layers import attention_options
from rl_core.builtin.kv_cache import KernelAttention
from rl_core.builtin.operators import Operators, Projection
from rl_core.errors import warn_once

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class LeanStep:
    """Runs on the model's own weights, and fuses QKV and gate/up in place."""

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel, operators: Operators) -> "LeanStep | None":
        """The lean step, or None with a notice if it differs from the model. Call after `adopt_attention`."""
        if obstacle := _declared_obstacle(model) or _observed_obstacle(model):
            warn_once(f"{model.config.model_type} decodes without the faster, lean step: {obstacle}.")
            return None
        return cls(model, operators)

    def __init__(self, model: Any, operators: Operators) -> None:
        self._base, self._operators = model.base_model, operators
        self._head = _projection([model.get_output_embeddings()], operators)
        self._layers = [_LeanLayer(layer, operators) for layer in self._base.layers]
        self.in_one_call = CpuLayers.of([layer.parts for layer in self._layers], operators)
        in_four_bits = any(hasattr(module, "packed") for module in model.modules())
        self.batch_invariant = operators.batch_invariant and not in_four_bits

    @torch.inference_mode()
    def __call__(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """tokens, positions [rows, 1] -> logits [rows, vocabulary]."""
        hidden = self._base.embed_tokens(tokens)
        cos, sin = _rotation(*self._base.rotary_emb(hidden, positions))
        hidden = hidden[:, 0]
        if self.in_one_call and isinstance(attention, KernelAttention):
            hidden = self.in_one_call(hidden, cos, sin, attention)
        else:
            for layer in self._layers:
                hidden = layer(hidden, cos, sin, attention)
        return self._head(self._operators.normed(hidden, self._base.norm))


class _LeanLayer:
    def __init__(self, layer: Any, operators: Operators) -> None:
        self_attn = layer.self_attn
        inputs = self_attn.q_proj, self_attn.k_proj, self_attn.v_proj
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = [
            getattr(self_attn, name) for name in ("q_norm", "k_norm") if hasattr(self_attn, name)
        ]
        self._heads = [p.out_features // self_attn.head_dim for p in inputs]
        self._options, self._operators = attention_options(self_attn), operators
        self._projections = [_projection(linears, operators) for linears in _projections(layer)]

    @property
    def parts(self) -> LayerParts:
        norms = [*self._norms, *self._head_norms]
        return LayerParts(self._projections, norms, self._heads[0], self._heads[1], self._options)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        """hidden [rows, width], which it may overwrite; cos, sin as `_rotation` gives them."""
        rows, dim, (queries, keys, _) = cos.shape[0], cos.shape[-1], self._heads
        (qkv, out, gate_up, down), operators = self._projections, self._operators
        states = qkv(operators.normed(hidden, self._norms[0])).view(rows, -1, 1, dim)
        query_key, value = states.split_with_sizes([queries + keys, keys], 1)
        query_key = operators.positioned(query_key, queries, self._head_norms, cos, sin)
        query, key = query_key.split_with_sizes([queries, keys], 1)
        hidden = out(attention(query, key, value, self._options).reshape(rows, -1), hidden)
        return down(operators.swiglu(gate_up(operators.normed(hidden, self._norms[1]))), hidden)


def _projection(linears: Sequence[Any], operators: Operators) -> Callable[..., Tensor]:
    def one_by_one(inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        outputs = torch.cat([one(inputs) for one in linears], 1)
        return outputs if residual is None else outputs.add_(residual)

    weight, bias = _fuse_linears(linears)
    return one_by_one if weight is None else Projection(linears, weight, bias, operators)


def fuse_projections(model: Any) -> None:
    """Lay the weights out as the lean step will, if it applies."""
    if not _declared_obstacle(model):
        for layer in model.base_model.layers:
            for linears in _projections(layer):
                _fuse_linears(linears)


def _projections(layer: Any) -> list[list[Any]]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _fuse_linears(linears: Sequence[Any]) -> tuple[Tensor | None, Tensor | None]:
    """Their joint weight and bias. There are none if a weight is in 4 bits."""
    if any(hasattr(one, "packed") for one in linears):
        return None, None
    bias = None if linears[0].bias is None else _fuse([one.bias for one in linears])
    return _fuse([one.weight for one in linears]), bias


def _declared_obstacle(model: PreTrainedModel) -> str | None:
    config = model.config
    if config.model_type not in _FAMILIES or not type(model).__module__.startswith("transformers."):
        return f"that is written for transformers' {', '.join(_FAMILIES)}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    return next((f"it has {key}" for key in ("attention_bias", "mlp_bias") if getattr(config, key, 0)), None)


def _observed_obstacle(model: Any) -> str | None:
    """Compare each layer separately in float32, since bfloat16 rounding adds up over a whole model."""
    base, numbers = model.base_model, torch.tensor([[1], [2], [3]], device=model.device)
    tokens, positions = numbers % model.config.vocab_size, 5 * numbers
    hidden = base.embed_tokens(tokens)
    tables = base.rotary_emb(hidden, positions)
    cos, sin = (table.float() for table in tables)
    for number, layer in enumerate(base.layers):
        wide, given = deepcopy(layer).float(), hidden.float()
        expected = wide(given, position_embeddings=(cos, sin), attention=_fake_attention)
        found = _LeanLayer(wide, Operators())(given[:, 0], *_rotation(cos, sin), _fake_attention)
        if not agree(found - given[:, 0], (expected - given)[:, 0]):
            return f"a trial of layer {number} gave another result"
        hidden = layer(hidden, position_embeddings=tables, attention=_fake_attention)
    expected = model(
        input_ids=tokens, position_ids=positions, attention=_fake_attention, use_cache=False
    ).logits
    found = linear(Operators().normed(hidden, base.norm), model.get_output_embeddings().weight)
    return None if agree(found, expected) else "a trial of the parts around its layers gave another result"


def _fake_attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """A stand-in for attention in the trial. With one token, the real one would only read the value."""
    mixed = query.tanh() * key.tanh().mean(1, keepdim=True) + value.mean(1, keepdim=True)
    return (mixed if options.window is None else -mixed).transpose(1, 2)


def _rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, 1, dim] -> [rows, 1, 1, dim], with the rotation's signs in `sin`."""
    first, second = sin.chunk(2, -1)
    return cos[:, None], torch.cat([-first, second], -1)[:, None]


def _fuse(parameters: list[Tensor]) -> Tensor:
    """Concatenate the parameters, and make each a view of the result, unless they already are."""
    first = parameters[0].detach()
    if len({parameter.untyped_storage().data_ptr() for parameter in parameters}) == 1:
        return first.as_strided((sum(map(len, parameters)), *first.shape[1:]), first.stride())
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, part in zip(parameters, joined.split_with_sizes(list(map(len, parameters))), strict=True):
        parameter.data = part
    return joined
