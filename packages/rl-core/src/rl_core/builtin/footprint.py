"""The memory of the built-in trainer and sampler, without building either."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from rl_core.adamw import PIECE_ELEMENTS
from rl_core.attention.plain import piece_length, scores_at_once
from rl_core.builtin import norms
from rl_core.builtin.architecture import declared_obstacle
from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.builtin.decoding import CACHED_PER_PREFILLED, PREFILL_TOKENS, SHORTEST_ROW
from rl_core.builtin.drafter import MOST_QUERIES
from rl_core.builtin.operators import PACKED_BYTES
from rl_core.config import Head
from rl_core.hf_config import declared_window
from rl_core.model import ModelSpec
from rl_core.pretrained import is_stored_in_four_bits, refuse_quantised
from rl_core.sizing import Footprint, RankMemory, Workload
from rl_core.sizing.estimates import (
    Activations,
    TensorInfo,
    Widths,
    adapter_tensors,
    embedder_activations,
    embedder_tensors,
    micro_batches,
    model_tensors,
    prompt_key_copies,
)

DEFAULT_CACHE_TOKENS = 65536
_CACHE_SHARE = 0.8  # of the free memory; the rest is for prefill, and for a cache that is being resized
_SAMPLING_BYTES = 12  # for each logit
_SCORE_BYTES = 12  # for each attention score of a chunk, in the plain kernel's backward pass
_LAYER = re.compile(r".*?\.\d+\.")


def trainer_footprint(
    config: TransformersTrainerConfig, spec: ModelSpec, workload: Workload, head: Head, frozen: bool
) -> Footprint:
    refuse_quantised(spec)
    named = {name: tensor for name, tensor in model_tensors(spec, head).items() if not tensor.buffer}
    embedder, workers, itemsize = embedder_tensors(spec), workload.workers, spec.dtype.itemsize
    factors = adapter_tensors(spec, head)
    tensors = [*named.values(), *embedder, *factors]
    trained = [tensor for tensor in tensors if tensor.trained and not frozen]
    loaded = sum(tensor.nbytes(spec.dtype) for tensor in tensors)
    loading, exact = _loading_bytes(spec, tensors), not is_stored_in_four_bits(spec)
    forward, train = _activations(config, spec, workload, head, embedder)
    forward, train = (size + _expanded_bytes(spec, tensors) for size in (forward, train))
    largest = max((tensor.elements for tensor in trained), default=0)
    if workers == 1:
        elements = sum(tensor.elements for tensor in trained)
        masters = sum(tensor.elements for tensor in trained if tensor.itemsize(spec.dtype) < 4)
        # A gradient exists in the compute dtype until it has been added to the float32 one.
        train = train + itemsize * largest if trained else 0
        state = loaded, 4 * elements, 8 * elements + 4 * masters
        memory = RankMemory(
            *state, forward=forward, train=train, loading=loading, adapter=_elements(factors) * 4
        )
        memory = replace(memory, saving=12 * elements)
        return Footprint("whole", 1, (_with_optimizer_placed(config, memory, largest),), exact)

    # FSDP2 keeps the weights outside the layers gathered for a whole pass, and two layers at a time.
    outside, layer = _units(named)
    outside += sum(tensor.elements for tensor in embedder)
    forward += itemsize * (outside + 2 * layer)
    train += itemsize * (outside + 2 * layer) + (itemsize + 4) * (outside + layer)
    fixed = [tensor for tensor in tensors if not tensor.packed and (frozen or not tensor.trained)]
    fixed_shapes, trained_shapes = (Counter(tensor.shape for tensor in some) for some in (fixed, trained))
    # Every rank's rows are padded to the first one's. 4-bit weights are not sharded.
    padded = _own_elements(trained_shapes, 0, workers)
    kept = itemsize * _own_elements(fixed_shapes, 0, workers) + sum(
        t.nbytes(spec.dtype) for t in tensors if t.packed
    )

    def rank(number: int) -> RankMemory:
        if frozen:
            return RankMemory(kept, forward=forward, loading=loading)
        own = _own_elements(trained_shapes, number, workers)
        memory = RankMemory(
            kept + 4 * padded,
            4 * own,
            8 * own,
            saving=12 * own,
            forward=forward,
            train=train,
            loading=loading,
        )
        memory = (
            replace(memory, adapter=4 * padded)
            if factors
            else replace(memory, sync=itemsize * padded * (itemsize < 4))
        )
        return _with_optimizer_placed(config, memory, -(-largest // workers))

    return Footprint("FSDP2", workers, tuple(map(rank, range(workers))), exact)


def _elements(tensors: Sequence[TensorInfo]) -> int:
    return sum(tensor.elements for tensor in tensors)


def _loading_bytes(spec: ModelSpec, tensors: Sequence[TensorInfo]) -> int:
    """A model that is quantised as it is loaded is first read whole."""
    stored = is_stored_in_four_bits(spec)
    return sum((tensor if stored else tensor._replace(packed=False)).nbytes(spec.dtype) for tensor in tensors)


def _expanded_bytes(spec: ModelSpec, tensors: Sequence[TensorInfo]) -> int:
    """A 4-bit weight is expanded to the compute dtype for each product."""
    return spec.dtype.itemsize * max((tensor.elements for tensor in tensors if tensor.packed), default=0)


def trainer_alternatives(config: TransformersTrainerConfig, workload: Workload) -> Iterator[dict[str, Any]]:
    on_host: list[dict[str, Any]] = [] if workload.device == "cpu" else [{"optimizer_on_host": True}]
    for optimizer, recompute in product([{}, *on_host], ("none", "full")):
        yield {**optimizer, "recompute": recompute}
        if config.micro_batch_tokens > workload.sample_tokens:
            yield {**optimizer, "recompute": recompute, "micro_batch_tokens": workload.sample_tokens}


def cache_tokens_within(
    config: TransformersRolloutConfig, widths: Widths, dtype: torch.dtype, free_bytes: int | None
) -> int:
    """The KV cache's token limit. Without `free_bytes`, the default is a constant."""
    if config.cache_tokens or free_bytes is None:
        return config.cache_tokens or DEFAULT_CACHE_TOKENS
    # Each sample also has a row of logits, once in the CUDA graph's pool and once outside it.
    logits = 2 * _SAMPLING_BYTES * widths.vocabulary / config.max_new_tokens
    each = widths.token_bytes(dtype.itemsize) + logits
    return max(1, int(_CACHE_SHARE * free_bytes / each))


def sampler_footprint(config: TransformersRolloutConfig, spec: ModelSpec, workload: Workload) -> Footprint:
    refuse_quantised(spec)
    text, itemsize = spec.text_config().get_text_config(), spec.dtype.itemsize
    widths = Widths.of(text)
    embedder = embedder_tensors(spec)
    language, adapter = list(model_tensors(spec).values()), _elements(adapter_tensors(spec)) * itemsize
    own = [*([] if workload.shares_base else language), *embedder]
    weights = adapter + sum(tensor.nbytes(spec.dtype) for tensor in own)
    shared = (
        sum(tensor.nbytes(spec.dtype) for tensor in language) + 2 * adapter if workload.shares_base else 0
    )
    free = None
    if workload.device != "cpu" and workload.device_bytes and _has_plain_cache(text):
        free = max(0, workload.device_bytes - weights - shared)
    limit = cache_tokens_within(config, widths, spec.dtype, free)
    prompts, rows = _decoded_together(limit, workload, _has_plain_cache(text), widths.state_tokens(itemsize))
    tokens = prompts * workload.prompt_tokens + rows * workload.response_tokens
    prefill = min(prompts * workload.prompt_tokens, PREFILL_TOKENS + workload.prompt_tokens)
    copied = 0
    if workload.multi_turn and _has_plain_cache(text) and not widths.recurrent_layers:
        # Earlier turns may fill whatever the rows leave.
        samples, tokens = workload.share(workload.workers)[1], max(limit, workload.sample_tokens)
        rows = max(1, min(samples, limit // 2 // min(SHORTEST_ROW, workload.response_tokens)))
        prefill = min(rows * workload.sample_tokens, PREFILL_TOKENS + workload.sample_tokens)
        # One layer's cached keys, as they are gathered and as attention copies them.
        copied = 2 * min(rows * workload.sample_tokens, CACHED_PER_PREFILLED * prefill)
    step = Activations(widths, itemsize, max(prefill, rows)).without_gradient
    step += copied * widths.keys_and_values * itemsize
    queries = max(rows, MOST_QUERIES) if config.draft_tokens else rows
    copies = 1 + (config.decoding_on(workload.device) == "graph")
    step += copies * _SAMPLING_BYTES * queries * widths.vocabulary
    step += embedder_activations(embedder, spec, workload.prompt_tokens, kept=False)
    cache = tokens * widths.cached_bytes(itemsize) + rows * widths.state_bytes(itemsize)
    step += _expanded_bytes(spec, language) + 2 * adapter  # the lean step joins copies of the factors
    if config.quantization:
        step += _elements(language)
    elif workload.device == "cpu" and not spec.quantization and _has_plain_cache(text):
        step += min(PACKED_BYTES, _elements(language) * itemsize)
        if config.draft_tokens and spec.dtype == torch.float32 and not adapter:
            step += _elements(language)  # the copy in 8 bits that may guess
    asleep = weights - adapter if spec.frozen_base and workload.device != "cpu" else 0
    memory = RankMemory(
        weights, cache=cache, adapter=adapter, asleep=asleep, forward=step, loading=_loading_bytes(spec, own)
    )
    return Footprint(
        "whole",
        workload.workers,
        (memory,) * workload.workers,
        exact=_has_plain_cache(text)
        and not (getattr(text, "is_heterogeneous", False) or is_stored_in_four_bits(spec)),
        shares_base=workload.shares_base,
        cache_tokens=tokens,
        keeps_cache=False,
    )


def sampler_alternatives(config: TransformersRolloutConfig, workload: Workload) -> Iterator[dict[str, Any]]:
    prompts, samples = workload.share(workload.workers)
    tokens = prompts * workload.prompt_tokens + samples * workload.response_tokens
    tokens = min(
        tokens, config.cache_tokens or (DEFAULT_CACHE_TOKENS if workload.device == "cpu" else tokens)
    )
    while (tokens := tokens // 2) >= workload.sample_tokens:
        yield {"cache_tokens": tokens}


def _with_optimizer_placed(config: TransformersTrainerConfig, memory: RankMemory, largest: int) -> RankMemory:
    """Move the optimiser state to the host if configured. `largest` is the largest local trained tensor."""
    if not config.optimizer_on_host:
        return memory
    visiting = 2 * 12 * min(largest, PIECE_ELEMENTS)  # two pieces are on the device at once
    return replace(memory, optimizer=0, host=memory.optimizer, train=max(memory.train, visiting))


def _decoded_together(
    cache_tokens: int, workload: Workload, shared: bool, state_tokens: int
) -> tuple[int, int]:
    """How many prompts and how many responses the cache holds."""
    prompts, samples = workload.share(workload.workers)
    group = -(-samples // prompts) if shared else 1
    row = workload.response_tokens + state_tokens
    room = (cache_tokens - workload.prompt_tokens) // row
    if room < group:
        return 1, max(1, room)
    fitting = cache_tokens // (workload.prompt_tokens + group * row)
    groups = min(fitting, prompts if shared else samples)
    return groups, min(samples, groups * group)


def _activations(
    config: TransformersTrainerConfig,
    spec: ModelSpec,
    workload: Workload,
    head: Head,
    embedder: Sequence[TensorInfo],
) -> tuple[int, int]:
    """Activation bytes without and with gradients."""
    text = spec.text_config().get_text_config()
    widths = Widths.of(text)
    windows = [declared_window(text, layer) for layer in range(widths.layers)]
    rows = widths.vocabulary if head == "lm" else 1

    def within(budget: int) -> Activations:
        tokens, _ = micro_batches(workload, workload.workers, budget)
        copies = sum(_key_copies(workload, tokens, window) for window in windows) / len(windows)
        fused = text.model_type in norms.FAMILIES
        return Activations(widths, spec.dtype.itemsize, tokens, key_copies=copies, fused_norms=fused)

    forward, train = within(config.forward_budget), within(config.micro_batch_tokens)
    kept = widths.layers * (train.layer if config.recompute == "none" else train.boundary)
    passing = train.without_gradient + (0 if config.recompute == "none" else train.layer)
    scores = 0
    if getattr(text, "attn_logit_softcapping", None):  # no fused kernel takes it
        scores = _SCORE_BYTES * scores_at_once(text.num_attention_heads, workload.sample_tokens)
    media = partial(embedder_activations, embedder, spec, workload.prompt_tokens)
    return (
        max(forward.without_gradient + scores, forward.logits(workload.device, rows), media(kept=False)),
        kept
        + media(kept=config.recompute == "none")
        + max(passing + scores, train.logits(workload.device, rows) + train.kept_logits(rows)),
    )


def _key_copies(workload: Workload, tokens: int, window: int | None) -> float:
    """Keys that one layer stores for each token of a micro-batch."""
    copies = prompt_key_copies(workload, tokens)
    if window is None or window >= workload.sample_tokens:
        return copies
    copies = 1 + (copies - 1) * min(1, window / workload.prompt_tokens)
    if workload.device == "cpu":  # past the first window, each piece has its own copy of the keys before it
        copies += window / piece_length(window) * (1 - window / workload.sample_tokens)
    return copies


def _units(tensors: Mapping[str, TensorInfo]) -> tuple[int, int]:
    """The elements outside the layers, and those of the largest layer."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        sizes[found[0] if (found := _LAYER.match(name)) else ""] += 0 if tensor.packed else tensor.elements
    return sizes.pop("", 0), max(sizes.values(), default=0)


def _own_elements(shapes: Counter[tuple[int, ...]], rank: int, ranks: int) -> int:
    """This rank's elements under FSDP2, which splits by rows and gives the last ranks the remainder."""

    def rows(total: int) -> int:
        each = -(-total // ranks)
        return max(0, min(each, total - each * rank))

    return sum(count * rows(math.prod(shape[:1])) * math.prod(shape[1:]) for shape, count in shapes.items())


def _has_plain_cache(config: Any) -> bool:
    """Whether the config allows batched decoding on our own KV cache."""
    layer = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    return hasattr(layer, "num_key_value_heads") and declared_obstacle(config) is None
