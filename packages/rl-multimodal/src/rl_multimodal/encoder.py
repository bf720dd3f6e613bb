"""A model's tower and projector, and encoding media once per prompt, with a frozen tower's output cached."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from rl_core.config import EncoderConfig
from rl_core.device import Device
from rl_core.media import Embedder, Entry
from rl_core.offload import Offloadable
from rl_core.stats import Stat, Stats
from rl_multimodal.family import Family, Prefixes
from rl_multimodal.medium import Item, digest, from_cell, to_cell

FEATURES = "features"


class Tower(nn.Module):
    """A model's vision or audio encoder. Its parameters are uninitialised until the caller loads them."""

    def __init__(self, family: Family, prefix: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._family, self._prefix, self._dtype = family, prefix, dtype
        with no_init_weights():
            self.module = family.tower(dtype).eval()

    def stored(self) -> dict[str, nn.Parameter]:
        return {self._prefix + name: parameter for name, parameter in self.module.named_parameters()}

    def forward(self, inputs: Sequence[Item]) -> Sequence[Tensor]:
        device = next(self.parameters()).device
        moved = [
            {name: t.to(device, self._dtype if t.is_floating_point() else None) for name, t in item.items()}
            for item in inputs
        ]
        return self._family.run_tower(self.module, moved)


class MediaEmbedder(Embedder):
    """The projector, and also the tower unless the dock already holds the tower's output."""

    def __init__(
        self, family: Family, prefixes: Prefixes, dtype: torch.dtype, frozen: Collection[str], *, reuses: bool
    ) -> None:
        super().__init__()
        self._family, self._prefix, self._dtype = family, prefixes.projector, dtype
        self.entry = Entry(family.feature_layers, family.two_way)
        self.tower = None if reuses else Tower(family, prefixes.tower, dtype)
        with no_init_weights():
            self.projector = family.projector().to(dtype)
        for name, part in self.named_children():
            if name in frozen:
                part.requires_grad_(False)
        self.eval()

    def stored(self) -> dict[str, nn.Parameter]:
        own = {self._prefix + name: parameter for name, parameter in self.projector.named_parameters()}
        return {**(self.tower.stored() if self.tower else {}), **own}

    def recompute_layers(self) -> None:
        if self.tower:
            for layers in self.tower.modules():
                for layer in layers if isinstance(layers, nn.ModuleList) else ():
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, cells: Sequence[Tensor]) -> Tensor:
        items = [item for cell in cells for item in from_cell(cell)]
        device = next(self.projector.parameters()).device
        features = self.tower(items) if self.tower else [i[FEATURES].to(device, self._dtype) for i in items]
        return torch.cat([self._family.project(self.projector, each) for each in features])


Process = Callable[[Item], Item]
"""Turns one medium of a MEDIA cell into the tower's input."""

_THREADS = 4


def _process_in_threads(process: Process, items: Sequence[Item], ahead: int) -> Iterator[Item]:
    """Process the items in order. Threads work ahead, so that the tower does not wait for them."""
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="media") as threads:
        started: deque[Future[Item]] = deque()
        for item in items:
            started.append(threads.submit(process, item))
            if len(started) > ahead + _THREADS:
                yield started.popleft().result()
        yield from (future.result() for future in started)


class ProcessingEncoder:
    """Runs only the processor, for models that run their own tower in every forward pass."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def encode(self, cells: Sequence[Tensor]) -> tuple[list[Tensor], Stats]:
        prompts = [from_cell(cell) for cell in cells]
        inputs = _process_in_threads(self._process, [item for items in prompts for item in items], 0)
        encoded = [to_cell(list(islice(inputs, len(items)))) for items in prompts]
        return encoded, {"encoder/media": Stat("sum", sum(map(len, prompts)))}


class ReusingEncoder:
    """Runs the processor and the frozen tower. Features are cached by content hash, so rows share them."""

    def __init__(
        self, process: Process, tower: Tower, config: EncoderConfig, device: Device, *, stays: bool
    ) -> None:
        self._process, self._config, self._device, self._stays_on_device = process, config, device, stays
        self._tower = tower.requires_grad_(False).to(device.torch)
        self._memory = Offloadable(tower.parameters(), frozen=True)
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._offload()

    def encode(self, cells: Sequence[Tensor]) -> tuple[list[Tensor], Stats]:
        prompts = [[(digest(item), item) for item in from_cell(cell)] for cell in cells]
        items = {key: item for prompt in prompts for key, item in prompt}
        features = {key: self._cache[key] for key in items if key in self._cache}
        computed = self._run_tower({key: item for key, item in items.items() if key not in features})
        features |= computed
        self._update_cache(features)
        encoded = [to_cell([{FEATURES: features[key]} for key, _ in prompt]) for prompt in prompts]
        return encoded, {
            "encoder/media": Stat("sum", sum(map(len, prompts))),
            "perf/tower_media": Stat("sum", len(computed)),
            "memory/encoder_cache_bytes": Stat("max", self._cached_bytes),
        }

    @torch.no_grad()
    def _run_tower(self, items: Mapping[bytes, Item]) -> dict[bytes, Tensor]:
        if not items:
            return {}
        size, found = self._config.batch_media, list[Tensor]()
        inputs = _process_in_threads(self._process, list(items.values()), size)
        self._memory.onload()
        while batch := list(islice(inputs, size)):
            found += [features.to("cpu", copy=True) for features in self._tower(batch)]
        self._offload()
        return dict(zip(items, found, strict=True))

    def _update_cache(self, features: Mapping[bytes, Tensor]) -> None:
        """Add the features to the cache, and evict the least recently used."""
        for key, tensor in features.items():
            self._cached_bytes += 0 if key in self._cache else tensor.nbytes
            self._cache[key] = tensor
            self._cache.move_to_end(key)
        while self._cached_bytes > self._config.cache_bytes:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes

    def _offload(self) -> None:
        if not self._stays_on_device:
            self._memory.offload()
            self._device.release_cache()
