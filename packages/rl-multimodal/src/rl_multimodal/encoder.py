"""The work on media that is done once: the processor, and a frozen tower whose output is kept."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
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
"""One medium of a MEDIA cell -> the tower's input."""

_THREADS = 4


def _processed(process: Process, items: Sequence[Item], ahead: int) -> Iterator[Item]:
    """In order. Threads work some items ahead, so that the tower does not wait for them."""
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="media") as threads:
        started: deque[Future[Item]] = deque()
        for item in items:
            started.append(threads.submit(process, item))
            if len(started) > ahead + _THREADS:
                yield started.popleft().result()
        yield from (future.result() for future in started)


class ProcessingEncoder:
    """Where each pass runs a tower of its own."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def encode(self, cells: Sequence[Tensor]) -> tuple[list[Tensor], Stats]:
        prompts = [items_of(cell) for cell in cells]
        inputs = _processed(self._process, [item for items in prompts for item in items], 0)
        encoded = [to_cell(list(islice(inputs, len(items)))) for items in prompts]
        return encoded, {"encoder/media": Stat("sum", sum(map(len, prompts)))}


class ReusingEncoder:
    """A medium is known by its content, so that rows which share one share its features too."""

    def __init__(
        self, process: Process, tower: Tower, config: EncoderConfig, device: Device, *, stays: bool
    ) -> None:
        self._process, self._config, self._device, self._stays = process, config, device, stays
        self._tower = tower.requires_grad_(False).to(device.torch)
        self._memory = Offloadable(tower.parameters(), frozen=True)
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._leave_device()

    def encode(self, cells: Sequence[Tensor]) -> tuple[list[Tensor], Stats]:
        prompts = [[(digest(item), item) for item in items_of(cell)] for cell in cells]
        items = {key: item for prompt in prompts for key, item in prompt}
        features = {key: self._cache[key] for key in items if key in self._cache}
        fresh = self._run({key: item for key, item in items.items() if key not in features})
        features |= fresh
        self._keep(features)
        encoded = [to_cell([{FEATURES: features[key]} for key, _ in prompt]) for prompt in prompts]
        return encoded, {
            "encoder/media": Stat("sum", sum(map(len, prompts))),
            "perf/tower_media": Stat("sum", len(fresh)),
            "memory/encoder_cache_bytes": Stat("max", self._cached_bytes),
        }

    @torch.no_grad()
    def _run(self, items: Mapping[bytes, Item]) -> dict[bytes, Tensor]:
        if not items:
            return {}
        size, found = self._config.batch_media, list[Tensor]()
        inputs = _processed(self._process, list(items.values()), size)
        with self._on_device():
            while batch := list(islice(inputs, size)):
                found += [features.to("cpu", copy=True) for features in self._tower(batch)]
        return dict(zip(items, found, strict=True))

    def _keep(self, features: Mapping[bytes, Tensor]) -> None:
        """What was used longest ago makes room."""
        for key, tensor in features.items():
            self._cached_bytes += 0 if key in self._cache else tensor.nbytes
            self._cache[key] = tensor
            self._cache.move_to_end(key)
        while self._cached_bytes > self._config.cache_bytes:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        self._memory.onload()
        yield
        self._leave_device()

    def _leave_device(self) -> None:
        if not self._stays:
            self._memory.offload()
            self._device.release_cache()
