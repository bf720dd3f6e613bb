"""The precision probe's files. Every value is stored under a key that no layout, batch or order changes.

A job's folder holds safetensors files from any ranks. In each, the tensor NAME is [n, ...], and `NAME.keys`
says what each of the n is: int64 [n, 3], as in `rl_core.taps`. Gradient norms are scalars and need no keys.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from pathlib import Path

import torch
from torch import Tensor, nn

from rl_core import InputError
from rl_core.records import Batch, Column, Ragged, Shard
from rl_core.taps import PROMPT, RESPONSE
from rl_core.weights import write_shards
from rl_core.weights.collectives import shard_norms
from rl_core.weights.shard_files import save_tensors
from rl_launch.config.observing import MsprobeConfig

FOLDER, FORMAT = "probe", 1
KEYS, GRADIENTS = ".keys", "gradients"

READ, LAYERS, HEAD, NORMS, WROTE = "read", "layers", "head", "gradient_norm", "wrote"
"""The first part of a tensor's name, in the order of computation."""


class ProbeDump:
    """Writes one rank's tensors for one job."""

    def __init__(self, folder: Path, rank: int, place: int, half_precision: bool) -> None:
        self.folder, self._rank, self._numbers = folder, rank, count()
        self._metadata = {"version": FORMAT, "place": place, "half_precision": half_precision}

    def columns(self, part: str, batches: Sequence[Batch]) -> None:
        """Write the columns of these batches into one file."""
        pieces: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for batch in filter(len, batches):
            for name, column in batch.columns.items():
                # Byte columns hold JSON. Old log-probs are zero for skipped samples, so the head's are used.
                if name != Column.OLD_LOGPROBS and any(column.lengths) and column[0].dtype != torch.uint8:
                    pieces.setdefault(f"{part}/{name}", []).append(_keyed(batch, name, column))
        tensors = {}
        for name, found in pieces.items():
            tensors[name], tensors[name + KEYS] = map(torch.cat, zip(*found, strict=True))
        self._save(tensors)

    def layers(self, keys: Tensor, states: Mapping[tuple[int, str], Tensor]) -> None:
        tensors = {}
        for (number, side), values in states.items() if len(keys) else ():
            name = f"{LAYERS}/{number}/{side}"
            tensors[name], tensors[name + KEYS] = values, keys
        self._save(tensors)

    def gradients(self, shards: Sequence[Shard], unclip: float, whole: bool) -> None:
        """Collective. `unclip` undoes clipping, which would spread one weight's error to all the others."""
        norms = shard_norms(shards)
        if whole:
            write_shards(self.folder / GRADIENTS, shards)
        if self._rank == 0:
            scaled = torch.tensor(list(norms.values()), dtype=torch.float64) * unclip
            tensors = {f"{NORMS}/{name}": norm for name, norm in zip(norms, scaled, strict=True)}
            self._save(tensors, unclip=unclip)

    def _save(self, tensors: Mapping[str, Tensor], **extra: float) -> None:
        if tensors:
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self.folder / f"rank-{self._rank}-{next(self._numbers)}.safetensors"
            # safetensors does not keep the tensors' order.
            names = [name for name in tensors if not name.endswith(KEYS)]
            save_tensors(path, tensors, {FOLDER: json.dumps({**self._metadata, **extra, "names": names})})


def _keyed(batch: Batch, name: str, column: Ragged) -> tuple[Tensor, Tensor]:
    part, owners = RESPONSE, batch.ids
    if name in batch.shared:
        firsts = [places[0] for places in batch.members().values()]
        part, owners, column = PROMPT, [batch.groups[place] for place in firsts], column.take(firsts)
    positions = torch.cat([torch.arange(length) for length in column.lengths])
    spread = column.spread(torch.tensor(list(owners)))
    return column.values.detach().cpu(), torch.stack([torch.full_like(spread, part), spread, positions], 1)


class Msprobe:
    """Dumps through msprobe, written against mindstudio-probe 26.2.

    It has one debugger per process, whose hooks are never removed. They are idle between passes.
    """

    def __init__(self, config: MsprobeConfig, folder: Path) -> None:
        try:
            debugger_class = import_module("msprobe.pytorch").PrecisionDebugger
        except ImportError as error:
            raise InputError(
                f"probe.msprobe: msprobe does not load ({error}). Run: pip install mindstudio-probe"
            ) from None
        self._debugger = debugger_class(task=config.task, level=config.level, dump_path=str(folder))
        active = self._debugger.config
        if (active.task, active.level) != (config.task, config.level):
            raise InputError(
                f"probe.msprobe: this process already runs it with task {active.task} at {active.level}"
            )

    @contextmanager
    def dumping(self, model: nn.Module, folder: Path, step: int, rank: int) -> Iterator[None]:
        # It keeps one dump for each step and rank, so each pass is given a folder of its own.
        self._debugger.service.config.dump_path = str(folder)
        self._debugger.set_init_step(step)
        self._debugger.start(model, rank_id=rank)
        try:
            yield
        finally:
            self._debugger.stop()
            self._debugger.step()
