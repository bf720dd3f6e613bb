"""A rollout engine's copy of the model's `Embedder`, updated with each weight sync."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.model import ModelSpec
from rl_core.offload import Offloadable
from rl_core.records import Attachment, Region, Shard


class AttachmentEmbedder:
    def __init__(self, spec: ModelSpec, device: Device) -> None:
        self._module = spec.media.embedder(spec.dtype).requires_grad_(False).to(device.torch)
        self._weights = {
            Region.whole(name, parameter.shape, parameter.dtype): parameter.detach()
            for name, parameter in self._module.stored().items()
        }
        self._memory = Offloadable(self._weights.values())

    def wanted(self) -> list[Region]:
        return list(self._weights)

    def taking_own(self, buckets: Iterable[Sequence[Shard]]) -> Iterator[list[Shard]]:
        """Load the embedder's shards from each bucket, and yield the rest for the engine."""
        self._memory.onload()
        missing = set(self._weights)
        for bucket in buckets:
            yield [shard for shard in bucket if not self._take(shard, missing)]
            del bucket  # free it before the next bucket is built
        if missing:
            raise RunError(f"the engine got no weights for {', '.join(sorted(r.name for r in missing)[:8])}")

    def sleep(self) -> None:
        self._memory.offload(keep=False)

    @torch.no_grad()
    def embed(self, attachment: Attachment) -> Tensor:
        """[slots, hidden]."""
        return self._module.embed([attachment.cell], len(attachment.slots))

    def _take(self, shard: Shard, missing: set[Region]) -> bool:
        if shard.region not in missing:
            return False
        missing.remove(shard.region)
        self._weights[shard.region].copy_(shard.tensor)
        return True
