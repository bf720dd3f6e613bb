"""A model's tensors, found by building it on the meta device, and estimates of its activation memory.

The estimates suit any decoder whose attention does not store the score matrix.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.logprobs import KEPT_LOGITS, block_logits
from rl_core.lora import adapter_of
from rl_core.model import ModelSpec
from rl_core.pretrained import empty_model
from rl_core.quantization import quantizable
from rl_core.sizing import Workload
from rl_core.weights.four_bit import packed_bytes


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    trained: bool
    buffer: bool = False
    float32: bool = False  # whatever the model's dtype
    packed: bool = False  # in 4 bits

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def itemsize(self, dtype: torch.dtype) -> int:
        return 4 if self.float32 else dtype.itemsize

    def nbytes(self, dtype: torch.dtype) -> int:
        return packed_bytes(self.elements) if self.packed else self.elements * self.itemsize(dtype)


_known: dict[tuple[Any, ...], Mapping[str, TensorInfo]] = {}  # a layout search repeats these look-ups


def model_tensors(spec: ModelSpec, head: Head = "lm") -> Mapping[str, TensorInfo]:
    """The language model's tensors by `state_dict` name, with tied weights listed once."""
    config, trains = spec.text_config(), spec.media.trains_language and not spec.lora
    if (key := (config.to_json_string(use_diff=False), head, trains, spec.quantization)) not in _known:
        try:
            model = empty_model(spec, head)
        except Exception as error:  # each model class fails in its own way
            cause = str(error).partition("\n")[0]
            raise InputError(f"model.path: cannot build the model in {spec.folder}: {cause}") from error
        _known[key] = _tensors(model, trains, quantizable(model) if spec.quantization else ())
    return _known[key]


def embedder_tensors(spec: ModelSpec) -> list[TensorInfo]:
    """The `Embedder`'s parameters, in module order."""
    with torch.device("meta"):
        return [
            TensorInfo(tuple(p.shape), p.requires_grad and not spec.lora)
            for p in spec.media.embedder(spec.dtype).parameters()
        ]


def adapter_tensors(spec: ModelSpec, head: Head = "lm") -> list[TensorInfo]:
    """The factors as the built-in backends hold them, with a layer's experts stacked."""
    adapter, found = adapter_of(spec, head), []
    for parts in adapter.by_parameter.values() if adapter else ():
        experts = () if parts[0][0].matrix.expert is None else (len(parts[0]),)
        shapes = {name: shape for part in parts for name, shape in part[0].shapes.items()}
        found += [TensorInfo((*experts, *shape), True, float32=True) for shape in shapes.values()]
    return found


def count_parameters(spec: ModelSpec, head: Head = "lm") -> int:
    """The whole model's parameter count, including media parts."""
    tensors = [*model_tensors(spec, head).values(), *embedder_tensors(spec)]
    return sum(tensor.elements for tensor in tensors) + spec.media.encoder_parameters


def _tensors(module: nn.Module, trains: bool, packed: Collection[str]) -> dict[str, TensorInfo]:
    precise = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    found: dict[int, tuple[str, TensorInfo]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        buffer, float32 = not isinstance(tensor, nn.Parameter), any(part in name for part in precise)
        trained = not buffer and (trains or name.startswith("score."))
        found.setdefault(
            id(tensor), (name, TensorInfo(tuple(tensor.shape), trained, buffer, float32, name in packed))
        )
    return dict(found.values())


_LIVE_WITHOUT_GRADIENT = 0.75  # share of the activations that a layer saves for backward
_COPIES_OF_LOGITS = 3  # float32 copies alive during a block's backward pass
_MATRICES_PER_LAYER = 5


@dataclass(frozen=True)
class Widths:
    """Activation elements per token in one layer."""

    layers: int
    hidden: int
    vocabulary: int
    queries: int
    keys_and_values: int  # as attention sees them
    outputs: int  # of attention
    latents: int  # latent attention's low-rank query and key-value states
    mlp: int  # summed over a token's active experts
    routes: int  # routed experts per token
    recurrent_layers: int  # those with a gated delta net in attention's place
    convolved: int  # its queries, keys and values
    recurrent_outputs: int
    window: int  # elements of the convolution's input that a sequence keeps
    state: int  # float32 elements that a sequence keeps

    @classmethod
    def of(cls, config: Any) -> Widths:
        """Read a text config. Missing fields default to a plain transformer's.

        Where layers differ, as Gemma 4's heads do, the widest counts.
        """
        layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

        def field(name: str, default: int = 0) -> int:
            values = [getattr(layer, name, None) for layer in layers]
            return max((value for value in values if isinstance(value, int) and value), default=default)

        hidden, heads = field("hidden_size"), field("num_attention_heads", 1)
        key = value = field("head_dim", hidden // heads)
        if field("kv_lora_rank"):
            key, value = field("qk_nope_head_dim") + field("qk_rope_head_dim"), field("v_head_dim")
        mlp = field("intermediate_size", 4 * hidden)
        if routes := field("num_experts_per_tok"):
            mlp = (routes + field("n_shared_experts")) * field("moe_intermediate_size", mlp)
            mlp += field("shared_expert_intermediate_size")
        values = field("linear_num_value_heads") * field("linear_value_head_dim")
        convolved = 2 * field("linear_num_key_heads") * field("linear_key_head_dim") + values
        kinds = (getattr(config, "layer_types", None) or [])[: field("num_hidden_layers")]
        return cls(
            layers=field("num_hidden_layers", 1),
            hidden=hidden,
            vocabulary=field("vocab_size"),
            queries=heads * key,
            keys_and_values=field("num_key_value_heads", heads) * (key + value),
            outputs=heads * value,
            latents=field("kv_lora_rank") + field("q_lora_rank"),
            mlp=mlp,
            routes=routes,
            recurrent_layers=kinds.count("linear_attention") if values else 0,
            convolved=convolved,
            recurrent_outputs=values,
            window=(field("linear_conv_kernel_dim", 1) - 1) * convolved,
            state=field("linear_key_head_dim") * values,
        )

    def cached_bytes(self, itemsize: int) -> int:
        """Of one token's keys and values in all layers."""
        return (self.layers - self.recurrent_layers) * self.keys_and_values * itemsize

    def state_bytes(self, itemsize: int) -> int:
        """Of one sequence's states in all recurrent layers."""
        return self.recurrent_layers * (self.window * itemsize + self.state * 4)

    def token_bytes(self, itemsize: int) -> int:
        """The unit in which a cache is sized: a token's keys and values, in one layer at least."""
        return self.cached_bytes(itemsize) or self.keys_and_values * itemsize

    def state_tokens(self, itemsize: int) -> int:
        """How many cached tokens take as much memory as one sequence's states."""
        return -(-self.state_bytes(itemsize) // self.token_bytes(itemsize))


@dataclass(frozen=True)
class Activations:
    """Activation bytes of a micro-batch of `tokens`, of which a rank holds 1 / `split`."""

    widths: Widths
    itemsize: int
    tokens: int
    split: int = 1
    key_copies: float = 1.0
    """Keys stored per token. Each response copies its prompt's keys, and gathered keys are not split."""
    fused_norms: bool = False

    @property
    def boundary(self) -> int:
        """A layer's input, which is all that is saved under full recomputation."""
        return self._bytes(self.widths.hidden)

    @property
    def attention(self) -> int:
        """Saved by the attention kernel."""
        w = self.widths
        return self._bytes(w.queries + self.key_copies * w.keys_and_values + w.outputs)

    @property
    def layer(self) -> int:
        """Saved by one layer for its backward pass, on average."""
        w = self.widths
        # An unfused norm also keeps its input in float32.
        norms = (2 * w.hidden + w.latents) * (2 + (0 if self.fused_norms else 4 / self.itemsize))
        routing = (2 * w.routes + 4 / self.itemsize) * w.hidden if w.routes else 0  # so does the router
        # The convolution keeps its input and two outputs, and the gated norm four tensors in float32.
        recurrent = self._bytes(3 * w.convolved + (2 + 16 / self.itemsize) * w.recurrent_outputs)
        share = w.recurrent_layers / w.layers
        mixing = (1 - share) * (self.attention + self._bytes(w.outputs)) + share * recurrent
        return int(mixing) + self._bytes(norms + 4 * w.mlp + routing)

    @property
    def without_gradient(self) -> int:
        return int(_LIVE_WITHOUT_GRADIENT * self.layer) + self.boundary

    def logits(self, device: str, rows: int) -> int:
        """The output layer's temporary memory, when this rank holds `rows` of the vocabulary."""
        block = min(self.tokens * rows, block_logits(device))
        return 4 * (_COPIES_OF_LOGITS * block + self.tokens * self.widths.hidden)

    def kept_logits(self, rows: int) -> int:
        """Saved by the output layer for its backward pass."""
        return 4 * min(self.tokens * rows, KEPT_LOGITS)

    def _bytes(self, width: float) -> int:
        return int(self.tokens * width * self.itemsize / self.split)


def embedder_activations(
    tensors: Sequence[TensorInfo], spec: ModelSpec, prompt_tokens: int, *, kept: bool
) -> int:
    """Bytes for all-media prompts: inputs and outputs of every trained matrix if `kept`, else one layer's."""
    matrices = [(t.shape[0] + t.elements // t.shape[0], t.trained) for t in tensors if len(t.shape) > 1]
    passing = sum(sorted(width for width, _ in matrices)[-_MATRICES_PER_LAYER:])
    held = sum(width for width, trained in matrices if trained) if kept else 0
    return max(passing, held) * spec.dtype.itemsize * prompt_tokens * spec.media.patches_per_token


def micro_batches(workload: Workload, replicas: int, budget: int) -> tuple[int, int]:
    """The largest micro-batch's tokens, and the micro-batches per replica. A long sample runs alone."""
    prompts, samples = workload.share(replicas)
    total = prompts * workload.prompt_tokens + samples * workload.response_tokens
    tokens = min(total, max(budget, workload.sample_tokens))
    return tokens, min(samples, -(-samples * workload.sample_tokens // tokens) if total > tokens else 1)


def prompt_key_copies(workload: Workload, tokens: int) -> float:
    """Keys stored per token in a pack of one prompt and its responses."""
    responses = min(
        workload.samples_per_prompt, (tokens - workload.prompt_tokens) // workload.response_tokens
    )
    packed = workload.prompt_tokens + responses * workload.response_tokens
    return 1 + responses * workload.prompt_tokens / packed
