"""Encoding media once per prompt: the processor and, if it is frozen, the tower, whose output is cached."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from rl_core.config import EncoderConfig
from rl_core.device import Device
from rl_core.offload import Offloadable
from rl_core.stats import Stat, Stats
from rl_multimodal.cells import Item, digest, items_of, to_cell
from rl_multimodal.parts import FEATURES, Tower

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
        prompts = [items_of(cell) for cell in cells]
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
        prompts = [[(digest(item), item) for item in items_of(cell)] for cell in cells]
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
