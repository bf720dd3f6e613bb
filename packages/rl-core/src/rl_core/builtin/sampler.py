"""The `Rollout` on plain transformers."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from rl_core import gpu
from rl_core.attachments import AttachmentEmbedder
from rl_core.builtin.architecture import adopt_attention
from rl_core.builtin.config import TransformersRolloutConfig
from rl_core.builtin.cpu_kernels import CpuOperators
from rl_core.builtin.decoding import BatchedDecoder
from rl_core.builtin.footprint import DEFAULT_CACHE_TOKENS, cache_tokens_within
from rl_core.builtin.gpu_layers import fuse_layers
from rl_core.builtin.graphs import CudaRecorder
from rl_core.builtin.norms import fuse_norms
from rl_core.builtin.operators import Operators
from rl_core.builtin.plain_decoding import PlainDecoder
from rl_core.builtin.routers import RouteRecorder
from rl_core.builtin.sampling import SequenceState
from rl_core.builtin.static_decoding import StaticDecoder
from rl_core.device import Device
from rl_core.errors import InputError, RunError
from rl_core.interfaces import Topology
from rl_core.lora import adapter_of
from rl_core.lora.layers import adapt_language
from rl_core.model import ModelSpec
from rl_core.offload import EngineWeights
from rl_core.pretrained import load_pretrained, move_to
from rl_core.quantization import packed_tensors
from rl_core.records import Completion, Region, Request, Shard
from rl_core.sizing.estimates import Widths
from rl_core.stop_strings import StopMatcher
from rl_core.weights.coordinates import Coordinates


class TransformersRollout:
    """Under LoRA it receives only the factors. The frozen weights are `shared` with a trainer, or its own."""

    def __init__(
        self,
        config: TransformersRolloutConfig,
        spec: ModelSpec,
        device: Device,
        shared: PreTrainedModel | None = None,
    ) -> None:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.topology = Topology(rank, ranks, (rank,))
        self._device = device
        model = shared or load_pretrained(spec, "lm", device.torch)
        if shared is None:
            move_to(model, device.torch)
        adapter = adapter_of(spec)
        factors = adapt_language(model, adapter, spec.dtype).values() if adapter else ()
        model.requires_grad_(False).to(device.torch)
        self._embedder = AttachmentEmbedder(spec, device)
        self._operators = _operators(config, spec, device)
        self._decoder = _decoder(config, spec, device, model, self._embedder, self._operators)
        if gpu.has_kernels(device.torch):  # only now, so that the decoder's trials ran transformers' code
            fuse_norms(model)
            fuse_layers(model)
        shards = [shard for factor in factors for shard in factor.shards()]
        if not spec.frozen_base:
            coordinates, state = Coordinates(model, spec.media.naming), model.state_dict()
            shards = [shard for name in coordinates.names for shard in coordinates.shards(name, state[name])]
        base = set(model.parameters()) - {factor.parameter for factor in factors}
        kept = [*base, *packed_tensors(model)] if spec.frozen_base and shared is None else []
        self._weights = EngineWeights(shards, kept, device)
        self._stop_matcher = StopMatcher(spec.load_tokenizer)
        self._version: int | None = None
        self._waiting: deque[SequenceState] = deque()
        self._empty: list[SequenceState] = []  # requests with max_new_tokens of 0

    @property
    def pending(self) -> int:
        return len(self._empty) + len(self._waiting) + len(self._decoder.active)

    def add(self, requests: Sequence[Request]) -> None:
        self._loaded_version()
        if empty := [request.id for request in requests if not request.prompt]:
            raise ValueError(f"requests {empty} have an empty prompt")
        sequences = [SequenceState(request, self._stop_matcher.watch(request)) for request in requests]
        self._empty += [sequence for sequence in sequences if sequence.finish is not None]
        self._decoder.enqueue([sequence for sequence in sequences if sequence.finish is None], self._waiting)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        finished, self._empty = self._empty, []
        if self.pending:
            finished += self._decoder.step(self._waiting)
        if not all(math.isfinite(sum(sequence.logprobs)) for sequence in finished):
            raise RunError(f"the model's logits are not finite under weight version {self._version}")
        return [sequence.completion(self._loaded_version()) for sequence in finished]

    def abort(self) -> list[Completion]:
        sequences = [*self._empty, *self._decoder.active, *self._waiting]
        self._empty, self._waiting = [], deque()
        self._decoder.clear()
        return [sequence.completion(self._loaded_version()) for sequence in sequences]

    def wanted(self) -> list[Region]:
        return [*self._weights.regions, *self._embedder.wanted()]

    def load(self, buckets: Iterable[Sequence[Shard]], version: int) -> None:
        self._require_idle("take new weights")
        self._version = None
        self._decoder.clear()
        self._operators.forget_weights()
        for bucket in self._weights.taking_own(self._embedder.taking_own(buckets)):
            if bucket:
                raise RunError(f"the sampler did not ask for {bucket[0].region}, or has it already")
        self._version = version

    def sleep(self) -> None:
        self._require_idle("sleep")
        self._version = None
        self._decoder.clear()
        self._operators.forget_weights()
        self._weights.sleep()
        self._embedder.sleep()
        self._device.release_cache()

    def _loaded_version(self) -> int:
        if self._version is None:
            raise RunError("the sampler has no weights: call load() first")
        return self._version

    def _require_idle(self, action: str) -> None:
        if self.pending:
            raise RunError(f"the sampler cannot {action} while {self.pending} requests are pending")


def _operators(config: TransformersRolloutConfig, spec: ModelSpec, device: Device) -> Operators:
    int8 = config.quantization == "int8"
    if gpu.has_kernels(device.torch):
        from rl_core.builtin.gpu_operators import GpuOperators

        return GpuOperators(int8=int8)
    takes_kernels = device.kind == "cpu" and config.decoding_on(device.kind) == "dynamic"
    return (takes_kernels and CpuOperators.of(spec.dtype, int8=int8)) or Operators(int8=int8)


def _decoder(
    config: TransformersRolloutConfig,
    spec: ModelSpec,
    device: Device,
    model: PreTrainedModel,
    embedder: AttachmentEmbedder,
    operators: Operators,
) -> BatchedDecoder | PlainDecoder:
    is_packed = adopt_attention(model)
    routers = RouteRecorder(model) if config.routing_replay is True else None
    if not is_packed:
        if config.decoding in ("static", "graph"):
            raise InputError(
                f"rollout.decoding: {model.config.model_type} runs unpacked, through transformers' generate,"
                f" and so cannot be {config.decoding}"
            )
        if operators.int8:
            raise InputError(
                f"rollout.quantization: {model.config.model_type} runs unpacked, through transformers'"
                " generate, and so cannot use 8-bit weights"
            )
        if config.draft_tokens:
            raise InputError(
                f"rollout.draft_tokens: {model.config.model_type} runs unpacked, through transformers'"
                " generate, and so cannot check drafts. Set it to 0"
            )
        return PlainDecoder(model, spec.vocab_size, config.cache_tokens or DEFAULT_CACHE_TOKENS, routers)
    config.check_drafts(spec)
    widths = Widths.of(model.config.get_text_config())

    def cache_tokens() -> int:
        # The cache decides which samples share a batch, and so their rounding.
        fixed = device.kind == "cpu" or torch.are_deterministic_algorithms_enabled()
        return cache_tokens_within(config, widths, spec.dtype, None if fixed else device.free_bytes())

    if (decoding := config.decoding_on(device.kind)) == "dynamic":
        return BatchedDecoder(
            model, embedder, spec.vocab_size, cache_tokens, routers, operators, config.draft_tokens
        )
    recorder = CudaRecorder(device.torch) if decoding == "graph" else None
    return StaticDecoder(
        model, embedder, spec.vocab_size, cache_tokens, routers, operators, config.draft_tokens, recorder
    )
