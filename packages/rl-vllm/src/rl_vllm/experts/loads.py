"""Counting the tokens that each expert gets. Each rank has its own file, so none waits for another."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_vllm.experts.maps import expert_shape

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
