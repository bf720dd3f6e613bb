"""The `Rollout` on plain transformers."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from rl_core.attachments import AttachmentEmbedder
from rl_core.builtin.architecture import adopt_attention
from rl_core.builtin.config import TransformersRolloutConfig
from rl_core.builtin.decoding import BatchedDecoder
from rl_core.builtin.footprint import DEFAULT_CACHE_TOKENS, cache_tokens_within
from rl_core.builtin.graphs import CudaRecorder
from rl_core.builtin.plain_decoding import PlainDecoder
from rl_core.builtin.sampling import SequenceState
from rl_core.builtin.static_decoding import StaticDecoder
from rl_core.device import Device
from rl_core.errors import InputError, RunError
from rl_core.interfaces import Topology
from rl_core.model import ModelSpec
from rl_core.offload import Offloadable
from rl_core.pretrained import load_pretrained, move_to
from rl_core.records import Completion, Region, Request, Shard
from rl_core.sizing.estimates import Widths
from rl_core.weights.coordinates import Coordinates


class TransformersRollout:
    def __init__(self, config: TransformersRolloutConfig, spec: ModelSpec, device: Device) -> None:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.topology = Topology(rank, ranks, (rank,))
        self._device = device
        model = load_pretrained(spec, "lm").requires_grad_(False)
        move_to(model, device.torch)
        self._embedder = AttachmentEmbedder(spec, device)
        self._decoder = _decoder(config, spec, device, model, self._embedder)
        coordinates, state = Coordinates(model, spec.media.naming), model.state_dict()
        self._weights = {
            s.region: s.tensor for name in coordinates.names for s in coordinates.shards(name, state[name])
        }
        self._memory = Offloadable(self._weights.values())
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
        for sequence in map(SequenceState, requests):
            (self._waiting if sequence.finish is None else self._empty).append(sequence)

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
        return [*self._weights, *self._embedder.wanted()]

    def load(self, buckets: Iterable[Sequence[Shard]], version: int) -> None:
        self._require_idle("take new weights")
        self._version = None
        self._memory.onload()
        missing = set(self._weights)
        for bucket in self._embedder.taking_own(buckets):
            self._take(bucket, missing)
            del bucket  # free it before the next bucket is built
        if missing:
            raise RunError(f"the sampler got no weights for {', '.join(sorted(r.name for r in missing)[:8])}")
        self._version = version

    def sleep(self) -> None:
        self._require_idle("sleep")
        self._version = None
        self._memory.offload(keep=False)
        self._embedder.sleep()
        self._device.release_cache()

    def _take(self, bucket: Sequence[Shard], missing: set[Region]) -> None:
        for shard in bucket:
            if shard.region not in missing:
                raise RunError(f"the sampler did not ask for {shard.region}, or has it already")
            missing.remove(shard.region)
            self._weights[shard.region].copy_(shard.tensor)

    def _loaded_version(self) -> int:
        if self._version is None:
            raise RunError("the sampler has no weights: call load() first")
        return self._version

    def _require_idle(self, action: str) -> None:
        if self.pending:
            raise RunError(f"the sampler cannot {action} while {self.pending} requests are pending")


def _decoder(
    config: TransformersRolloutConfig,
    spec: ModelSpec,
    device: Device,
    model: PreTrainedModel,
    embedder: AttachmentEmbedder,
) -> BatchedDecoder | PlainDecoder:
    if not adopt_attention(model):
        if config.decoding in ("static", "graph"):
            raise InputError(
                f"rollout.decoding: {model.config.model_type} runs unpacked, through transformers' generate,"
                f" and so cannot be {config.decoding}"
            )
        return PlainDecoder(model, spec.vocab_size, config.cache_tokens or DEFAULT_CACHE_TOKENS)
    widths = Widths.of(model.config.get_text_config())

    def cache_tokens() -> int:
        # The cache decides which samples share a batch, and so their rounding.
        fixed = device.kind == "cpu" or torch.are_deterministic_algorithms_enabled()
        return cache_tokens_within(config, widths, spec.dtype, None if fixed else device.free_bytes())

    if (decoding := config.decoding_on(device.kind)) == "dynamic":
        return BatchedDecoder(model, embedder, spec.vocab_size, cache_tokens)
    recorder = CudaRecorder(device.torch) if decoding == "graph" else None
    return StaticDecoder(model, embedder, spec.vocab_size, cache_tokens, recorder)
