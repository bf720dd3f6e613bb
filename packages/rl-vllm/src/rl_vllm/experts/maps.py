"""A model's experts: the tokens that each gets, and their devices, as in vllm-ascend's `expert_map_path`.

Each rank counts into a file of its own, so none waits for another.
"""

from __future__ import annotations

import json
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rl_core.errors import InputError
from rl_core.routing import ExpertShape, expert_shape

if TYPE_CHECKING:
    from rl_core.model import ModelSpec


Placement = tuple[tuple[int, ...], ...]
"""One layer's expert in each slot, as [devices, slots]."""


@dataclass(frozen=True)
class ExpertMap:
    layers: tuple[Placement, ...]
    """For the layers that have experts, in order."""

    @classmethod
    def read(cls, path: Path) -> ExpertMap:
        if path.suffix != ".json":
            raise InputError(f"rollout.expert_map: {path} must end in .json")
        try:
            document = json.loads(path.read_text())
            layers = tuple(
                tuple(tuple(map(operator.index, device["device_expert"])) for device in layer["device_list"])
                for layer in document["layer_list"]
            )
            if document["moe_layer_count"] != len(layers):
                raise ValueError(f"moe_layer_count is not the {len(layers)} layers listed")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"rollout.expert_map: {path} is no expert map: {error!r}") from error
        return cls(layers)

    def write(self, path: Path) -> None:
        layers = [
            {
                "layer_id": layer,
                "device_count": len(devices),
                "device_list": [{"device_id": i, "device_expert": held} for i, held in enumerate(devices)],
            }
            for layer, devices in enumerate(self.layers)
        ]
        path.write_text(json.dumps({"moe_layer_count": len(layers), "layer_list": layers}) + "\n")

    def check(self, shape: ExpertShape, devices: int) -> None:
        if len(self.layers) != len(shape.layers):
            raise InputError(
                f"rollout.expert_map has {len(self.layers)} layers, but the model has {len(shape.layers)} "
                "with experts"
            )
        for layer, placement in enumerate(self.layers):
            where = f"rollout.expert_map, layer {layer}"
            if len(placement) != devices:
                raise InputError(
                    f"{where}: it has {len(placement)} devices, but expert_parallel is {devices}"
                )
            if {len(held) for held in placement} != {len(self.layers[0][0])}:
                raise InputError(f"{where}: every device of every layer must have the same number of slots")
            if any(len(set(held)) < len(held) for held in placement):
                raise InputError(f"{where}: a device holds the same expert twice")
            if odd := {expert for held in placement for expert in held} ^ set(range(shape.experts)):
                raise InputError(f"{where}: experts {sorted(odd)[:8]} are on no device, or not in the model")


Loads = NDArray[np.int64]
"""Tokens, as [expert layers, experts]."""


class LoadRecorder:
    """Counts tokens per expert. It adds to the folder's counts, so that a resumed run continues them."""

    def __init__(self, folder: Path, rank: int, spec: ModelSpec) -> None:
        shape = expert_shape(spec.text_config().get_text_config())
        assert shape is not None, "the config's check refuses a dense model"
        self._path, self._layers = folder / f"loads-{rank}.json", list(shape.layers)
        self._loads = np.zeros((len(shape.layers), shape.experts), np.int64)
        if self._path.exists():
            self._loads += _read(self._path, self._loads.shape)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.write()
        except OSError as error:
            raise InputError(f"rollout.record_expert_loads: cannot write in {folder}: {error}") from error

    def add(self, routes: NDArray[np.integer]) -> None:
        """`routes` is [tokens, all layers, experts per token]."""
        for loads, layer in zip(self._loads, self._layers, strict=True):
            loads += np.bincount(routes[:, layer].ravel(), minlength=len(loads))

    def write(self) -> None:
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps({"tokens": self._loads.tolist()}))
        partial.replace(self._path)


def read_loads(folder: Path) -> Loads:
    """The sum over all ranks."""
    if not (paths := sorted(folder.glob("loads-*.json"))):
        raise InputError(f"{folder} has no loads-*.json: run with rollout.record_expert_loads set to it")
    total = _read(paths[0])
    for path in paths[1:]:
        total += _read(path, total.shape)
    return total


def _read(path: Path, shape: tuple[int, ...] | None = None) -> Loads:
    try:
        loads = np.array(json.loads(path.read_text())["tokens"], np.int64)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} holds no expert loads: {error!r}") from error
    if loads.ndim != 2 or (loads < 0).any():
        raise InputError(f"{path}: `tokens` must be a table of counts, by layer and expert")
    if shape not in (None, loads.shape):
        raise InputError(f"{path} is of another model: its layers and experts are {loads.shape}, not {shape}")
    return loads
