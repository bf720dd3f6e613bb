"""Each rank's memory by vLLM's rules, without importing vLLM, and layouts for `rl-launch plan` to try."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from rl_core.errors import InputError
from rl_core.hf_config import declared_window
from rl_core.model import ModelSpec
from rl_core.routing import expert_shape
from rl_core.sizing import Footprint, RankMemory, Workload
from rl_core.sizing.estimates import (
    Activations,
    TensorInfo,
    Widths,
    adapter_tensors,
    embedder_activations,
    embedder_tensors,
    model_tensors,
)
from rl_vllm.arguments import is_recurrent, keeps_whole_samples, longest_sequence, step_tokens
from rl_vllm.ascend import sleep_level
from rl_vllm.checks import check_rollout
from rl_vllm.config import CPU_BLOCK_TOKENS, CPU_CACHE_BYTES, MEMORY_FRACTION, VllmRolloutConfig
from rl_vllm.experts.maps import ExpertMap
from rl_vllm.fp8 import FP8_LAYERS

_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("deepseek_v3", "glm4_moe", "gemma3_text", "gpt_oss"),
)
# vLLM gives each stage the embedding, the last norm and the head.
_EMBEDDING_ON_EVERY_STAGE = ("qwen3_moe", "gemma3_text", "gpt_oss")
_BLOCK_TOKENS = {"cpu": CPU_BLOCK_TOKENS, "cuda": 16, "npu": 128}
_VOCABULARY_ALIGNMENT = 64
_LAYER = re.compile(r".*?\.(\d+)\.(.*)")
_BY_COLUMNS = ("o_proj", "out_proj", "down_proj", "w2")
_WHOLE = re.compile(
    r"norm|(^|\.)(gate|router|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa)\.|(o|down)_proj\.bias"
)


def footprint(config: VllmRolloutConfig, spec: ModelSpec, workload: Workload) -> Footprint:
    config = config.alone_on(workload.device) if workload.alone else config
    text, tensors = spec.text_config().get_text_config(), model_tensors(spec)
    stages = _stage_layers(text.num_hidden_layers, config.pipeline_parallel)
    layers = _layer_bytes(config, text, tensors, spec.dtype)
    embedder, itemsize = embedder_tensors(spec), spec.dtype.itemsize
    beside = itemsize * sum(tensor.elements for tensor in embedder)
    weights = [
        sum(layers.get(layer, 0) for layer in own) + _end_bytes(config, text, tensors, spec.dtype, stage)
        for stage, own in enumerate(stages)
    ]
    length = longest_sequence(config, spec, workload.prompt_tokens) or workload.sample_tokens
    tokens = step_tokens(config, spec, length)
    step = _step_bytes(config, text, tokens, itemsize, workload.device)
    beside_step = embedder_activations(embedder, spec, workload.prompt_tokens, kept=False)
    # Each layer holds its factors with B as blocks on a diagonal.
    adapter = itemsize * sum(tensor.elements for tensor in adapter_tensors(spec)) // len(stages)
    step += 2 * adapter
    step += spec.media.entry.layers * tokens * text.hidden_size * itemsize
    pages = _Pages.of(config, text, length, tokens, itemsize, workload.device)

    # As the engine decides: equally many blocks on all ranks, and no more than running samples can use.
    limits = []
    for own, taken in zip(stages, weights, strict=True):
        limits.append((config.max_sequences + 1) * pages.most(own) // len(own))
        if (room := _cache_room(config, workload, taken + step)) is not None:
            limits.append(room // (pages.nbytes * len(own)))
    blocks, obstacle = min(limits), None
    if given := config.engine_args.get("num_gpu_blocks_override"):
        blocks = int(given) * pages.group(stages[0]) // len(stages[0])
    # vLLM keeps one block empty.
    if blocks < (least := max(math.ceil(pages.most(own) / len(own)) for own in stages) + 1):
        blocks = least
        obstacle = "rollout.memory_fraction leaves too little for the key-value cache of the longest sample"

    claim = 0 if workload.device == "cpu" else _allowance(config, workload) or 0
    asleep = workload.device == "npu" and sleep_level(text) == 1  # the weights then wait on the host
    keeps = spec.lora is not None and workload.device != "cpu" and not asleep
    by_stage = [
        RankMemory(
            taken + beside,
            cache=pages.cache_bytes(blocks, own),
            forward=step + beside_step,
            claim=claim,
            host=taken * asleep,
            adapter=adapter,
            asleep=(taken + beside) * keeps,
        )
        for own, taken in zip(stages, weights, strict=True)
    ]
    ranks = (by_stage[rank // config.tensor_parallel % len(stages)] for rank in range(workload.workers))
    sizes = {axis: getattr(config, f"{axis}_parallel") for axis in ("tensor", "pipeline", "expert")}
    return Footprint(
        ", ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1) or "whole",
        workload.workers // config.replica_workers,
        tuple(ranks),
        exact=text.model_type in _FAMILIES and not getattr(text, "use_sliding_window", False),
        cache_tokens=pages.cache_tokens(blocks, stages[0]),
        obstacle=obstacle,
    )


def _stage_layers(layers: int, stages: int) -> list[range]:
    """Each stage's layers. As in vLLM, the remainder goes to the stages just before the last."""
    each, spare = divmod(layers, stages)
    counts = [each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]


def _layer_bytes(
    config: VllmRolloutConfig, text: Any, tensors: Mapping[str, TensorInfo], dtype: torch.dtype
) -> dict[int, int]:
    found: dict[int, int] = {}
    shares: dict[str, tuple[int, int]] = {}
    for name, tensor in tensors.items():
        if found_layer := _LAYER.match(name):
            layer, inner = int(found_layer[1]), found_layer[2]
            held, of = shares.get(inner) or shares.setdefault(inner, _share(config, text, inner))
            # A router's bias is a float32 buffer.
            itemsize = tensor.itemsize(dtype) if tensor.buffer else dtype.itemsize
            if inner.endswith("A_log") or (text.model_type == "glm4_moe" and inner.startswith("mlp.gate.")):
                itemsize = torch.float32.itemsize
            scales = _fp8_scales(config, inner, tensor.shape, held, of) if config.quantization else 0
            nbytes = tensor.elements * held // of * (1 if scales else itemsize) + 4 * scales
            found[layer] = found.get(layer, 0) + nbytes
    return found


def _fp8_scales(config: VllmRolloutConfig, name: str, shape: tuple[int, ...], held: int, of: int) -> int:
    """How many rows of a layer's tensor a rank holds in FP8, whole or in part. Each has a scale."""
    matrix, is_expert = name.removesuffix(".weight").rpartition(".")[2], ".experts." in name
    if len(shape) < 2 or not (is_expert or FP8_LAYERS.fullmatch(matrix)):
        return 0
    is_split_by_columns = matrix in _BY_COLUMNS and not (is_expert and config.expert_parallel > 1)
    rows = math.prod(shape[:-1])
    return rows if is_split_by_columns else rows * held // of


def _share(config: VllmRolloutConfig, text: Any, name: str) -> tuple[int, int]:
    """The fraction of a layer's tensor that one rank holds."""
    if _WHOLE.search(name) or (name.endswith(".down_proj_bias") and config.expert_parallel == 1):
        return 1, 1
    if ".shared_expert" in name and config.attention_groups > 1 and text.model_type != "glm4_moe":
        return 1, 1  # across several groups, the shared experts split the tokens instead
    if ".experts." in name and config.expert_map and (shape := expert_shape(text)):
        return len(ExpertMap.read(Path(config.expert_map)).layers[0][0]), shape.experts
    if ".experts." in name:
        return 1, config.tensor_parallel * config.attention_groups
    if ".k_proj." in name or ".v_proj." in name:  # with fewer heads than ranks, each has a copy of one
        return 1, min(config.tensor_parallel, _kv_heads(text))
    return 1, config.tensor_parallel


def _end_bytes(
    config: VllmRolloutConfig, text: Any, tensors: Mapping[str, TensorInfo], dtype: torch.dtype, stage: int
) -> int:
    """The embedding, the head, and what else lies outside the layers."""
    rows = (
        math.ceil(text.vocab_size / _VOCABULARY_ALIGNMENT) * _VOCABULARY_ALIGNMENT // config.tensor_parallel
    )
    outside = [tensor for name, tensor in tensors.items() if not _LAYER.match(name)]
    tables = [tensor for tensor in outside if tensor.shape == (text.vocab_size, text.hidden_size)]
    everywhere = text.model_type in _EMBEDDING_ON_EVERY_STAGE
    first, last = everywhere or stage == 0, everywhere or stage == config.pipeline_parallel - 1
    rest = sum(tensor.elements for tensor in outside if tensor not in tables) if last else 0
    return int((min(len(tables), first + last) * rows * int(text.hidden_size) + rest) * dtype.itemsize)


class _Layer(NamedTuple):
    """The pages that the longest sample takes in one layer."""

    kind: str
    most: int
    decoding: int


@dataclass(frozen=True)
class _Pages:
    """vLLM's cache. All layers draw on one pool of equal pages, each of some tokens or one state."""

    nbytes: int
    sample_tokens: int
    """The longest sample, rounded up to whole pages."""
    layers: tuple[_Layer, ...]

    @classmethod
    def of(
        cls, config: VllmRolloutConfig, text: Any, length: int, step_tokens: int, itemsize: int, device: str
    ) -> Self:
        token = _token_bytes(config, text, itemsize, device)
        block = int(config.engine_args.get("block_size") or _BLOCK_TOKENS[device])
        if is_recurrent(text):
            block *= -(-_state_bytes(config, text, itemsize) // (block * token))
        ahead = config.engine_args.get("async_scheduling", device != "cpu" and not config.lockstep_setting)
        windows = hasattr(type(text), "sliding_window") and not keeps_whole_samples(
            text, config.pipeline_parallel
        )

        def pages(tokens: int) -> int:
            return -(-min(tokens, length) // block)

        def layer(index: int) -> _Layer:
            if is_recurrent(text) and text.layer_types[index] == "linear_attention":
                states = 1 + config.prefix_caching  # the second is the one at the last page's end
                return _Layer("state", states, states)
            if window := windows and declared_window(text, index):  # which need not begin with a page
                most = pages(window - 1 + step_tokens * (1 + bool(ahead))) + 1
                return _Layer("window", most, min(pages(window) + 1, pages(length)))
            return _Layer("whole", pages(length), pages(length))

        return cls(block * token, block * pages(length), tuple(map(layer, range(text.num_hidden_layers))))

    def most(self, stage: range) -> int:
        """The pages that one sample may need in these layers."""
        return sum(self.layers[index].most for index in stage)

    def group(self, stage: range) -> int:
        """vLLM sorts the layers into equal groups of one kind, and gives out a page for each of a group."""
        counts = Counter(self.layers[index].kind for index in stage).values()
        return max(counts) if max(counts) < 1.5 * min(counts) else min(counts)

    def cache_bytes(self, blocks: int, stage: range) -> int:
        """For a pool of `blocks` pages a layer."""
        return blocks * len(stage) // self.group(stage) * self.group(stage) * self.nbytes

    def cache_tokens(self, blocks: int, stage: range) -> int:
        """The tokens of the longest samples that can decode together in such a pool."""
        return blocks * len(stage) * self.sample_tokens // sum(self.layers[index].decoding for index in stage)


def _kv_heads(text: Any) -> int:
    return int(getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1))


def _token_bytes(config: VllmRolloutConfig, text: Any, itemsize: int, device: str) -> int:
    """One token's keys and values in one layer."""
    if str(config.engine_args.get("kv_cache_dtype")).startswith("fp8"):
        itemsize = 1
    heads = max(1, _kv_heads(text) // config.tensor_parallel)
    if not getattr(text, "kv_lora_rank", None):
        return Widths.of(text).keys_and_values // _kv_heads(text) * heads * itemsize
    if device == "cpu":  # it runs as ordinary attention, with values as wide as keys
        return int(2 * heads * (text.qk_nope_head_dim + text.qk_rope_head_dim) * itemsize)
    return int((text.kv_lora_rank + text.qk_rope_head_dim) * itemsize)  # whole on every rank


def _state_bytes(config: VllmRolloutConfig, text: Any, itemsize: int) -> int:
    """One sample's state in one layer of the gated delta net: the convolution's window, and the memory."""
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    values = text.linear_num_value_heads * text.linear_value_head_dim
    window = (2 * keys + values) * (text.linear_conv_kernel_dim - 1) * itemsize
    return int(window + 4 * values * text.linear_key_head_dim) // config.tensor_parallel


def _step_bytes(config: VllmRolloutConfig, text: Any, tokens: int, itemsize: int, device: str) -> int:
    """An estimate for the largest step: one layer's activations, and the sampler's copies of the logits."""
    widths = Widths.of(text)
    layer = Activations(widths, itemsize, tokens, config.tensor_parallel).without_gradient
    # The residual stream is not split, and groups that share the experts gather each other's tokens.
    stream = (2 + 2 * config.attention_groups) * tokens * widths.hidden * itemsize
    absorbed = 0
    if device != "cpu" and getattr(text, "kv_lora_rank", None):  # a rearranged copy of the up-projection
        rows = text.num_attention_heads * (text.qk_nope_head_dim + text.v_head_dim)
        absorbed = widths.layers * rows * text.kv_lora_rank * itemsize // config.tensor_parallel
    return layer + stream + absorbed + 12 * config.max_sequences * widths.vocabulary


def _cache_room(config: VllmRolloutConfig, workload: Workload, taken: int) -> int | None:
    """The most that the cache may take, if that is known."""
    if given := config.engine_args.get("kv_cache_memory_bytes"):
        return int(given)
    allowance = _allowance(config, workload)
    if workload.device == "cpu":
        return allowance if config.memory_fraction else CPU_CACHE_BYTES
    return None if allowance is None else allowance - taken


def _allowance(config: VllmRolloutConfig, workload: Workload) -> int | None:
    return workload.device_bytes and int((config.memory_fraction or MEMORY_FRACTION) * workload.device_bytes)


_FRACTIONS = (0.5, 0.7, 0.85)
_USEFUL_SAMPLES = 16  # an engine whose cache holds fewer full-length samples is slow


def alternatives(config: VllmRolloutConfig, spec: ModelSpec, workload: Workload) -> Iterator[dict[str, Any]]:
    """Layouts for `rl-launch plan` to try: small replicas first, and those with a small KV cache last."""
    sizes = [size for size in range(1, workload.workers + 1) if workload.workers % size == 0]
    tensor = [size for size in sizes if size <= workload.devices_per_node]
    if expert_shape(spec.text_config().get_text_config()) is None:
        layouts = [(tp, pp, 1) for tp, pp in product(tensor, sizes) if pp == 1 or tp > 1]
    else:
        layouts = [(tp, 1, ep) for tp, ep in product(tensor, sizes) if ep % tp == 0]
    fractions = [config.memory_fraction]
    if workload.device != "cpu":
        settled = config.alone_on(workload.device) if workload.alone else config
        present = settled.memory_fraction or MEMORY_FRACTION
        fractions += [size for size in _FRACTIONS if size > present]
        if present > _FRACTIONS[0]:  # a large fraction may be what crowds out the other roles
            yield {"memory_fraction": _FRACTIONS[0]}
    cramped = []
    for tp, pp, ep in sorted(
        layouts, key=lambda sizes: (max(sizes[0] * sizes[1], sizes[2]), sizes[1], sizes[0])
    ):
        changes: dict[str, Any] = {"tensor_parallel": tp, "pipeline_parallel": pp, "expert_parallel": ep}
        try:
            check_rollout(config.model_copy(update=changes), spec, workload.workers, workload.device)
        except InputError:
            continue
        for fraction in fractions:
            changes = {**changes, "memory_fraction": fraction}
            found = footprint(config.model_copy(update=changes), spec, workload)
            if found.cache_tokens >= min(_USEFUL_SAMPLES, config.max_sequences) * workload.sample_tokens:
                yield changes
                break
            elif not found.obstacle:
                cramped.append(changes)
    yield from cramped
