"""A rollout engine's copy of the model's `Embedder`, updated with each weight sync."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rl_core.device import Device
from rl_core.lora import adapter_of
from rl_core.lora.layers import adapt_embedder
from rl_core.model import ModelSpec
from rl_core.offload import EngineWeights
from rl_core.pretrained import load_embedder
from rl_core.records import Attachment, Region, Shard


class AttachmentEmbedder:
    def __init__(self, spec: ModelSpec, device: Device) -> None:
        self._module = load_embedder(spec) if spec.frozen_base else spec.media.embedder(spec.dtype)
        self.entry = spec.media.entry
        stored, adapter = self._module.stored(), adapter_of(spec)
        factors = adapt_embedder(self._module, adapter, spec.dtype).values() if adapter else ()
        self._module.requires_grad_(False).to(device.torch)
        if spec.frozen_base:
            self._weights = EngineWeights((s for f in factors for s in f.shards()), stored.values(), device)
        else:
            shards = (Shard(Region.whole(name, p.shape, p.dtype), p.detach()) for name, p in stored.items())
            self._weights = EngineWeights(shards, (), device)

    def wanted(self) -> list[Region]:
        return self._weights.regions

    def taking_own(self, buckets: Iterable[Sequence[Shard]]) -> Iterator[list[Shard]]:
        """Load the embedder's shards from each bucket, and yield the rest for the engine."""
        return self._weights.taking_own(buckets)

    def sleep(self) -> None:
        self._weights.sleep()

    @torch.no_grad()
    def embed(self, attachment: Attachment) -> Tensor:
        """[slots, (1 + `entry.layers`) * hidden]."""
        return self._module.embed([attachment.cell], len(attachment.slots))
