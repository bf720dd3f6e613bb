"""Filling a rank's parameters from a Hugging Face folder, reading only the slices that it holds."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.weights import ShardFiles
from rl_megatron.architecture import Architecture
from rl_megatron.coordinates import Placed
from rl_megatron.weight_map import SCORE, weight_map


def open_pretrained(folder: Path, model: Architecture, head: Head) -> ShardFiles:
    """Open and check the weights. Every rank checks the whole model, so all fail or none does."""
    files = ShardFiles(folder)
    needed = {name: shape for w in weight_map(model, head).values() for name, shape in w.stored.items()}
    missing = needed.keys() - files.shapes.keys() - ({SCORE} if head == "value" else set())
    spare = files.shapes.keys() - needed.keys() - {model.lm_head}  # a tied copy, or replaced by another head
    unused = {name for name in spare if not any(fnmatchcase(name, pattern) for pattern in model.ignored)}
    misshapen = {
        f"{name} is {files.shapes[name]}, not {shape}"
        for name, shape in needed.items()
        if files.shapes.get(name, shape) != shape
    }
    for problem, names in [
        ("lacks weights", missing),
        ("has weights that the model does not use", unused),
        ("has weights of the wrong shape", misshapen),
    ]:
        if names:
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            raise InputError(f"model.path: {folder} {problem}: {', '.join(sorted(names)[:8])}{more}")
    return files


def fill(tensors: Iterable[Placed], files: ShardFiles) -> None:
    """Load this rank's slices. Vocabulary padding and a new value head are not stored, and start at zero."""
    for placed in tensors:
        placed.tensor.detach().zero_()
        for shard in placed.shards():
            if shard.region.name in files.shapes:
                files.read_into(shard)
