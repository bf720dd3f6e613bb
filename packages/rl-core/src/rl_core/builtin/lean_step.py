"""A decoding step for Llama-like models with few operators, since their overhead dominates small batches."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm, silu
from transformers import PreTrainedModel

from rl_core.attention import Options
from rl_core.builtin.architecture import Attention, agree
from rl_core.errors import warn_once

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_MKL_ROWS = 16  # MKL's kernels are no slower for a multiple of this many rows than for fewer
_HEAD_BLOCK = 2048


class LeanStep:
    """Runs on the model's own weights, and fuses QKV and gate/up in place."""

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel) -> "LeanStep | None":
        """The lean step, or None with a notice if it differs from the model. Call after `adopt_attention`."""
        if obstacle := _declared_obstacle(model) or _observed_obstacle(model):
            warn_once(f"{model.config.model_type} decodes without the faster, lean step: {obstacle}.")
            return None
        return cls(model)

    def __init__(self, model: Any) -> None:
        self._base, self._head = model.base_model, model.get_output_embeddings()
        self._layers = [_LeanLayer(layer) for layer in self._base.layers]

    def clear(self) -> None:
        """Drop what was derived from an adapter, which may change before the next step."""
        for layer in self._layers:
            for projection in layer.projections:
                projection.clear()

    @torch.inference_mode()
    def __call__(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """tokens, positions [rows, 1] -> logits [rows, vocabulary]."""
        hidden, rows = self._base.embed_tokens(tokens), len(tokens)
        cos, sin = _rotation(*self._base.rotary_emb(hidden, positions))
        hidden = hidden[:, 0]
        if _runs_on_mkl(hidden):
            hidden = pad(hidden, (0, 0, 0, -rows % (_MKL_ROWS if rows > 8 else 4)))
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, attention)
        return _logits(_normed(hidden, self._base.norm), self._head.weight, rows)


class _LeanLayer:
    def __init__(self, layer: Any) -> None:
        self_attn = layer.self_attn
        inputs = self_attn.q_proj, self_attn.k_proj, self_attn.v_proj
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = [
            getattr(self_attn, name) for name in ("q_norm", "k_norm") if hasattr(self_attn, name)
        ]
        self._heads = [p.out_features // self_attn.head_dim for p in inputs]
        # Qwen's layers each have a window or None. Mistral's read it from the config, and Llama's never do.
        source = self_attn.config if self_attn.config.model_type == "mistral" else self_attn
        self._options = Options(self_attn.scaling, getattr(source, "sliding_window", None))
        self.projections = [_Projection(linears) for linears in _projections(layer)]

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        """hidden [rows and padding, width]; cos, sin as `_rotation` gives them."""
        rows, dim, (queries, keys, _) = len(cos), cos.shape[-1], self._heads
        qkv, out, gate_up, down = self.projections
        states = qkv(_normed(hidden, self._norms[0]))[:rows].contiguous().view(rows, -1, 1, dim)
        query_key, value = states.split_with_sizes([queries + keys, keys], 1)
        if self._head_norms:
            query_key = torch.cat(list(map(_normed, query_key.split(queries, 1), self._head_norms)), 1)
        rotated = (query_key * cos).addcmul_(query_key.roll(dim // 2, -1), sin)
        query, key = rotated.split_with_sizes([queries, keys], 1)
        mixed = attention(query, key, value, self._options).reshape(rows, -1)
        if rows < len(hidden):
            mixed = pad(mixed, (0, 0, 0, len(hidden) - rows))
        hidden = out(mixed).add_(hidden)
        gate, up = gate_up(_normed(hidden, self._norms[1])).chunk(2, 1)
        return down(silu(gate, inplace=True).mul_(up)).add_(hidden)


class _Block(NamedTuple):
    """A scaled, transposed B, with the ranks of the stacked A that it reads and the outputs it adds to."""

    b: Tensor
    ranks: slice
    columns: slice


class _Projection:
    """Linear layers with one input as one product, and their adapters' A as another."""

    def __init__(self, linears: Sequence[Any]) -> None:
        self._linears = linears
        self._weight, self._bias = _fuse_linears(linears)
        self._adapted = any(hasattr(one, "lora") for one in linears)
        self._factors: tuple[Tensor, list[_Block]] | None = None

    def clear(self) -> None:
        self._factors = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._weight is None:
            return torch.cat([one(inputs) for one in self._linears], 1)
        outputs = _project(inputs, self._weight)
        if self._bias is not None:
            outputs.add_(self._bias)
        if self._adapted:
            a, blocks = self._factors = self._factors or self._joined_factors()
            low = _project(inputs, a)
            for b, ranks, columns in blocks:
                outputs[:, columns].addmm_(low[:, ranks], b)
        return outputs

    def _joined_factors(self) -> tuple[Tensor, list[_Block]]:
        """All A stacked, and a block for each B. On a GPU one launch costs more than a diagonal's zeros."""
        own = [one.lora["weight"] if hasattr(one, "lora") else None for one in self._linears]
        a = torch.cat([factors.a[0] for factors in own if factors])
        scaled = [
            factors.scale * factors.b[0] if factors else a.new_empty(one.out_features, 0)
            for one, factors in zip(self._linears, own, strict=True)
        ]
        blocks, rank, column = [], 0, 0
        for b in scaled if a.is_cpu else [torch.block_diag(*scaled)]:
            ranks, columns = slice(rank, rank := rank + b.shape[1]), slice(column, column := column + len(b))
            blocks += [_Block(b.T, ranks, columns)] if b.numel() else []
        return a, blocks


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
        found = _LeanLayer(wide)(given[:, 0], *_rotation(cos, sin), _fake_attention)
        if not agree(found - given[:, 0], (expected - given)[:, 0]):
            return f"a trial of layer {number} gave another result"
        hidden = layer(hidden, position_embeddings=tables, attention=_fake_attention)
    expected = model(
        input_ids=tokens, position_ids=positions, attention=_fake_attention, use_cache=False
    ).logits
    found = linear(_normed(hidden, base.norm), model.get_output_embeddings().weight)
    return None if agree(found, expected) else "a trial of the parts around its layers gave another result"


def _fake_attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """A stand-in for attention in the trial. With one token, the real one would only read the value."""
    mixed = query.tanh() * key.tanh().mean(1, keepdim=True) + value.mean(1, keepdim=True)
    return (mixed if options.window is None else -mixed).transpose(1, 2)


def _rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, 1, dim] -> [rows, 1, 1, dim], with the rotation's signs in `sin`."""
    first, second = sin.chunk(2, -1)
    return cos[:, None], torch.cat([-first, second], -1)[:, None]


def _normed(states: Tensor, norm: Any) -> Tensor:
    return rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)


def _project(inputs: Tensor, weight: Tensor) -> Tensor:
    """`linear`. On few rows MKL is a third faster with the weights first, and prefers row-major inputs."""
    if not _runs_on_mkl(weight):
        return linear(inputs, weight)
    return weight.mm((inputs if len(inputs) >= _MKL_ROWS else inputs.contiguous()).T).T


def _logits(hidden: Tensor, weight: Tensor, rows: int) -> Tensor:
    """The first `rows`, row-major. MKL's transposed product is turned in blocks, while it is in the cache."""
    if not _runs_on_mkl(weight):
        return linear(hidden, weight)
    logits = hidden.new_empty(rows, len(weight))
    for block, part in zip(weight.split(_HEAD_BLOCK), logits.split(_HEAD_BLOCK, 1), strict=True):
        part.copy_(_project(hidden, block)[:rows])
    return logits


def _runs_on_mkl(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkl.is_available()


def _fuse(parameters: list[Tensor]) -> Tensor:
    """Concatenate the parameters, and make each a view of the result, unless they already are."""
    first = parameters[0].detach()
    if len({parameter.untyped_storage().data_ptr() for parameter in parameters}) == 1:
        return first.as_strided((sum(map(len, parameters)), *first.shape[1:]), first.stride())
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, part in zip(parameters, joined.split_with_sizes(list(map(len, parameters))), strict=True):
        parameter.data = part
    return joined
