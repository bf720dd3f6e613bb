"""Replace a transformers model's attention with our packed attention, if that gives the same result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask

from rl_core.attention import Options, Segments, attend, plain
from rl_core.batching import pack
from rl_core.builtin.delta_net import adopt_delta_nets, recurrence_over
from rl_core.builtin.rotary import scaling_thresholds
from rl_core.errors import warn_once
from rl_core.hf_config import declared_window, has_delta_nets
from rl_core.pretrained import layers_of
from rl_core.records import Batch, Column, Ragged

Attention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]
"""(query, key, value [batch, heads, length, dim], options) -> [batch, length, heads, dim], once per layer."""

_IMPLEMENTATION, _INSPECTION = "dockrl", "dockrl_inspection"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED_ARGUMENTS = ("position_bias", "indices")
_FAR = 1 << 17  # how deep into a sequence a mask is read, if it names no window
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
    return kwargs["attention"](query, key, value, _options(kwargs)), None


def _options(arguments: dict[str, Any]) -> Options:
    """From the keywords that transformers' layers give their attention function."""
    window, softcap = (arguments.get(name) or None for name in ("sliding_window", "softcap"))
    return Options(arguments.get("scaling"), window, softcap, arguments.get("s_aux"))


def over_segments(segments: Segments, kernel: Any = None) -> Attention:
    """Attention for a model whose input is one pack, [1, tokens]."""

    def attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        return attend(query, key, value, segments, options, kernel)[None]

    return attention


def adopt_attention(model: PreTrainedModel) -> bool:
    """Make `model` take `attention=` and `recurrence=`. If that changes its output, warn and return False."""
    obstacle = declared_obstacle(model.config.get_text_config()) or _observed_obstacle(model)
    if obstacle:
        warn_once(
            f"{model.config.model_type} cannot share a prompt among samples: {obstacle}. It runs unpacked."
        )
    return obstacle is None


def declared_obstacle(config: PreTrainedConfig) -> str | None:
    """Why this text config rules out packed attention, for reasons that a short trial would miss."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - _LAYER_TYPES - ({"linear_attention"} if has_delta_nets(config) else set()):
        return f"it has {', '.join(sorted(others))} layers"
    if not kinds and getattr(config, "attention_chunk_size", None):
        return "it attends in chunks"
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
    adopt_delta_nets(model)
    try:
        layers = _inspect_layers(model)
        if any(layer.options.softcap for layer in layers):
            original = "eager"  # SDPA ignores the cap
        model.set_attn_implementation(original)
        if obstacle := next(filter(None, (layer.obstacle for layer in layers)), None):
            raise _Unsupported(obstacle)
        shared, alone = _trial(model)
        is_near = (shared - alone).norm() < _MAX_ROUNDING_ERROR * alone.norm()
        if alone.dtype != torch.float32 and is_near and not agree(shared, alone):
            # Rounding differences add up in a deep model, so try again in float32.
            model.set_attn_implementation(original)
            with _in_float32(model):
                shared, alone = _trial(model, plain)
        if not agree(shared, alone):
            raise _Unsupported("a packed trial gave another result")
    except (_Unsupported, TypeError) as error:
        model.set_attn_implementation(original)
        return str(error)
    return None


class _Layer(NamedTuple):
    options: Options
    obstacle: str | None


def _inspect_layers(model: PreTrainedModel) -> list[_Layer]:
    """What each layer passes to its attention function, and whether its mask says the same.

    Packed attention gets no mask, and a trial is far shorter than a published window. So a window or a
    chunking that only the mask holds would otherwise be lost without a sign.
    """
    config = model.config.get_text_config()
    masks: list[tuple[Tensor, int | str | None]] = []
    layers: list[_Layer] = []

    def make_mask(**arguments: Any) -> Tensor:
        arguments["allow_is_bidirectional_skip"] = False  # or a two-way mask would be None
        mask: Tensor = eager_mask(**arguments)
        masks.append((mask, _window_of(arguments["mask_function"], arguments.get("local_size"), mask.device)))
        return mask

    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        options = _options(kwargs)
        declared = declared_window(config, getattr(module, "layer_idx", None))
        # The config decides only if the mask does not come straight from transformers.
        window = next((window for mask, window in masks if mask is attention_mask), declared)
        obstacle = window if isinstance(window, str) else None
        if not obstacle and window != options.window:
            obstacle = f"a layer with the window {window} passes {options.window} to its attention function"
        layers.append(_Layer(options, obstacle))
        return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None

    AttentionMaskInterface.register(_INSPECTION, make_mask)
    AttentionInterface.register(_INSPECTION, attention)
    model.set_attn_implementation(_INSPECTION)
    model.base_model(
        input_ids=torch.arange(4, device=model.device)[None] % config.vocab_size, use_cache=False
    )
    found = layers.copy()
    masks.clear()  # transformers keeps the registered functions, and with them whatever they hold
    layers.clear()
    return found


def _window_of(sees: Callable[..., Tensor], size: int | None, device: torch.device) -> int | str | None:
    """The window of a causal mask function, or why it is no such mask."""
    keys = torch.arange((size or _FAR) + 4, device=device)
    queries, zero = keys[-4:-1, None], keys[0]
    expected = (keys <= queries) & (keys > queries - (size or len(keys)))
    try:
        found = sees(zero, zero, queries, keys[None])
    except IndexError:
        return "its attention mask depends on the tokens"
    return size if (found == expected).all() else "its attention mask is neither causal nor a sliding window"


def _trial(model: PreTrainedModel, kernel: Any = None) -> tuple[Tensor, Tensor]:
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

    def counted(mix: Callable[..., Tensor], *arguments: Any) -> Tensor:
        calls.append(arguments)
        return mix(*arguments)

    model.set_attn_implementation(_IMPLEMENTATION)
    shared = model.base_model(
        input_ids=packed.tokens[None],
        position_ids=packed.positions.T,
        attention=partial(counted, over_segments(packed.segments, kernel)),
        recurrence=partial(counted, recurrence_over(packed.segments)),
        use_cache=False,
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
def has_plain_head(model: PreTrainedModel, softcap: float | None) -> bool:
    """Whether the logits are the plain output layer's under `softcap`, and so can be computed in blocks.

    Call it before `adopt_attention`.
    """
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        # Large values, since a soft cap leaves small ones alone.
        trial = torch.linspace(-100, 100, head.in_features, device=model.device, dtype=head.weight.dtype)
        tokens = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        with head_input(model, lambda _: trial[None, None]):
            logits = model(input_ids=tokens, use_cache=False).logits
        expected = head(trial[None, None])
        if softcap is not None:
            expected = (expected / softcap).tanh() * softcap
        if torch.equal(logits.flatten().float(), expected.flatten().float()):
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
