"""Replace a transformers model's attention with our packed attention, if that gives the same result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from rl_core.attention import Segments, attend, plain
from rl_core.batching import pack
from rl_core.builtin.rotary import scaling_thresholds
from rl_core.errors import warn_once
from rl_core.pretrained import layers_of
from rl_core.records import Batch, Column, Ragged

Attention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""(query, key, value [batch, heads, length, dim], scale) -> [batch, length, heads, dim], once per layer."""

_IMPLEMENTATION = "dockrl"
_WINDOW_FIELDS = ("sliding_window", "attention_chunk_size")
_UNSUPPORTED_ARGUMENTS = ("sliding_window", "softcap", "s_aux", "position_bias", "indices")
_MAX_ROUNDING_ERROR = 0.25  # relative error; a wrong kernel is off by more


class _Unsupported(Exception):
    """The model needs an attention feature that ours lacks."""


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if "attention" not in kwargs or attention_mask is not None:
        raise _Unsupported("its layers arrange their own attention")
    for name in _UNSUPPORTED_ARGUMENTS:
        if kwargs.get(name) is not None:
            raise _Unsupported(f"its attention uses {name}")
    return kwargs["attention"](query, key, value, kwargs.get("scaling")), None


def over_segments(segments: Segments, kernel: Callable[..., Tensor] = attend) -> Attention:
    """Attention for a model whose input is one pack, [1, tokens]."""

    def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        return kernel(query, key, value, segments, scale)[None]

    return attention


def adopt_attention(model: PreTrainedModel) -> bool:
    """Make `model` take an `attention=` argument. If that would change its output, warn and return False."""
    obstacle = declared_obstacle(model.config.get_text_config()) or _observed_obstacle(model)
    if obstacle:
        warn_once(
            f"{model.config.model_type} cannot share a prompt among samples: {obstacle}. It runs unpacked."
        )
    return obstacle is None


def declared_obstacle(config: PreTrainedConfig) -> str | None:
    """Why this text config rules out packed attention, for reasons that a short trial would miss."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if not kinds and any(getattr(config, name, None) for name in _WINDOW_FIELDS):
        return "it has a sliding window"
    if scaling_thresholds(config):
        return "its rotary embedding changes with the length"
    return None


@torch.no_grad()
def _observed_obstacle(model: PreTrainedModel) -> str | None:
    """Why a trial rules out packed attention. If it passes, the model keeps our attention."""
    if not model._can_set_attn_implementation():
        return "its token mixing cannot be replaced"
    original = model.config._attn_implementation
    AttentionInterface.register(_IMPLEMENTATION, _dispatch)
    try:
        shared, alone = _trial(model, attend)
        is_near = (shared - alone).norm() < _MAX_ROUNDING_ERROR * alone.norm()
        if alone.dtype != torch.float32 and is_near and not agree(shared, alone):
            # Rounding differences add up in a deep model, so try again in float32.
            model.set_attn_implementation(original)
            with _in_float32(model):
                shared, alone = _trial(model, plain.attend)
        if not agree(shared, alone):
            raise _Unsupported("a packed trial gave another result")
    except (_Unsupported, TypeError) as error:
        model.set_attn_implementation(original)
        return str(error)
    return None


def _trial(model: PreTrainedModel, kernel: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """A response's hidden states when packed after another, and alone. Any other token mixing shows up."""
    rows = model.config.get_text_config().vocab_size
    prompt, other, response = (torch.arange(a, b) % rows for a, b in ((11, 15), (20, 28), (31, 35)))
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_rows([prompt] * 2),
        Column.RESPONSE: Ragged.from_rows([other, response]),
    }
    packed = pack(Batch([0, 1], [0, 0], columns), "score").to(model.device)
    alone = model.base_model(input_ids=torch.cat([prompt, response])[None].to(model.device), use_cache=False)

    calls: list[tuple[Any, ...]] = []

    def attention(*arguments: Any) -> Tensor:
        calls.append(arguments)
        return over_segments(packed.segments, kernel)(*arguments)

    model.set_attn_implementation(_IMPLEMENTATION)
    shared = model.base_model(
        input_ids=packed.tokens[None], position_ids=packed.positions.T, attention=attention, use_cache=False
    )
    if len(calls) < len(layers_of(model)):
        raise _Unsupported("some of its layers mix tokens without attention")
    return shared[0][0, -len(response) :], alone[0][0, -len(response) :]


@contextmanager
def _in_float32(model: PreTrainedModel) -> Iterator[None]:
    """Run the model in float32, upcasting one layer at a time, since all of them might not fit."""
    stored = {p: p.data for p in model.parameters() if p.is_floating_point()}

    def cast(parameters: Iterable[nn.Parameter], *, wide: bool) -> None:
        for parameter in stored.keys() & parameters:
            parameter.data = stored[parameter].float() if wide else stored[parameter]

    layers = layers_of(model)
    with ExitStack() as stack:
        stack.callback(cast, stored, wide=False)
        cast(set(model.base_model.parameters()).difference(*(own.parameters() for own in layers)), wide=True)
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda m, _: cast(m.parameters(), wide=True)))
            stack.enter_context(layer.register_forward_hook(lambda m, *_: cast(m.parameters(), wide=False)))
        yield


@torch.no_grad()
def has_plain_head(model: PreTrainedModel) -> bool:
    """Whether the logits are the plain output layer's, so that they can be computed in blocks.

    Call it before `adopt_attention`.
    """
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        # Large values, since a soft cap leaves small ones alone.
        trial = torch.linspace(-100, 100, head.in_features, device=model.device, dtype=head.weight.dtype)
        tokens = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        with head_input(model, lambda _: trial[None, None]):
            logits = model(input_ids=tokens, use_cache=False).logits
        if torch.equal(logits.flatten().float(), head(trial[None, None]).flatten().float()):
            return True
    warn_once(f"{model.config.model_type} transforms its logits, so a micro-batch's are held all at once.")
    return False


@contextmanager
def head_input(model: PreTrainedModel, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Feed the output layer `change(hidden)`, which selects positions in any model class."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (change(inputs[0]),)):
        yield


def agree(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())
