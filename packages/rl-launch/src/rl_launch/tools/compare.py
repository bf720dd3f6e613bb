"""`rl-launch compare`: compares two runs' probe dumps, tensor by tensor in the order of computation."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rl_core import InputError
from rl_core.records import Region, Shard
from rl_core.taps import PROMPT
from rl_core.weights import ShardFiles
from rl_launch.observing.dump import FOLDER, FORMAT, GRADIENTS, HEAD, KEYS, LAYERS, NORMS, READ, WROTE

_RTOL = {False: 1e-4, True: 0.25}  # by whether either run computed in bfloat16
_ATOL = 1e-7
_FULL_GRADIENT = "gradient"
_PARTS = (READ, LAYERS, HEAD, _FULL_GRADIENT, WROTE)


@dataclass(frozen=True)
class Divergence:
    step: int
    job: str
    tensor: str
    detail: str

    def __str__(self) -> str:
        return f"step {self.step}, {self.job}, {self.tensor}: {self.detail}"


@dataclass
class Comparison:
    agreeing: int = 0
    largest_error: float = 0.0
    """The largest relative error beyond `atol`, among the tensors that agree."""
    divergences: list[Divergence] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    """Jobs and tensors that only one of the dumps has."""


def compare(
    a: Path, b: Path, *, rtol: float | None = None, atol: float | None = None, every: bool = False
) -> Comparison:
    """Stops at the first divergence, unless `every` one is wanted."""
    ours, theirs, result = _jobs(a), _jobs(b), Comparison()
    for step, name in sorted(ours.keys() ^ theirs.keys()):
        result.unmatched.append(f"step {step}, {name}")
    for step, name in sorted(ours.keys() & theirs.keys(), key=lambda job: (job[0], ours[job].place)):
        one, other = ours[step, name], theirs[step, name]
        relative = _RTOL[one.half_precision or other.half_precision] if rtol is None else rtol
        limits = (relative, _ATOL if atol is None else atol)
        result.unmatched += [f"step {step}, {name}, {t}" for t in sorted(one.tensors ^ other.tensors)]
        for tensor in (tensor for tensor in one.in_order() if tensor in other.tensors):
            error, detail = _difference(tensor, one.read(tensor), other.read(tensor), *limits)
            if detail is None:
                result.agreeing += 1
                result.largest_error = max(result.largest_error, error)
                continue
            result.divergences.append(Divergence(step, name, tensor, detail))
            if not every:
                return result
    if not result.agreeing and not result.divergences:
        raise InputError(
            f"the dumps of {a} and {b} have no tensor in common: probe the same steps and stages"
        )
    return result


class _JobDump:
    def __init__(self, folder: Path, paths: list[Path]) -> None:
        self._folder, self._unclip = folder, 1.0
        self._files: dict[str, list[Path]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    metadata = json.loads(file.metadata()[FOLDER])
                if metadata["version"] > FORMAT:
                    raise InputError(f"{path} was written by a later version of DockRL: upgrade it")
                self.place, self.half_precision = int(metadata["place"]), bool(metadata["half_precision"])
                self._unclip = metadata.get("unclip", self._unclip)
                for name in metadata["names"]:
                    self._files.setdefault(name, []).append(path)
            except (OSError, SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
                raise InputError(f"{path} is damaged, or is no probe dump: {error}") from None
        if (folder / GRADIENTS).is_dir():
            norms = [name for name in self._files if name.startswith(NORMS)]
            self._files |= {_FULL_GRADIENT + name.removeprefix(NORMS): [] for name in norms}
        self.tensors = set(self._files)

    def in_order(self) -> list[str]:
        return sorted(self._files, key=_computation_order)

    def read(self, name: str) -> tuple[Tensor | None, Tensor]:
        """Keys [n, 3] if it has any, and values [n, ...]."""
        part, _, weight = name.partition("/")
        if part == _FULL_GRADIENT:
            whole = torch.empty(self._gradients.shapes[weight])
            self._gradients.read_into(Shard(Region.whole(weight, whole.shape, whole.dtype), whole))
            return None, torch.atleast_2d(whole.mul_(self._unclip))
        if part == NORMS:
            return None, self._joined(name, name)
        return self._joined(name, name + KEYS), self._joined(name, name)

    @cached_property
    def _gradients(self) -> ShardFiles:
        return ShardFiles(self._folder / GRADIENTS)

    def _joined(self, name: str, stored: str) -> Tensor:
        def pieces() -> Iterator[Tensor]:
            for path in self._files[name]:
                with safe_open(path, "pt") as file:
                    yield torch.atleast_1d(file.get_tensor(stored))

        return torch.cat(list(pieces()))


def _jobs(given: Path) -> dict[tuple[int, str], _JobDump]:
    """The dumps by step and job name. `given` is a run folder, its `probe` folder, or one step's folder."""
    root = given / FOLDER if (given / FOLDER).is_dir() else given
    jobs = {}
    for step in [root.absolute(), *root.glob("step-*")]:
        if number := re.fullmatch(r"step-(\d+)", step.name):
            for folder in step.glob("*/"):
                if paths := sorted(folder.glob("rank-*.safetensors")):
                    jobs[int(number[1]), folder.name] = _JobDump(folder, paths)
    if not jobs:
        raise InputError(f"{given} holds no probe dump. A run writes one with probe.first_step=1")
    return jobs


def _computation_order(name: str) -> tuple[int, float, str]:
    """Layers from first to last, then gradients in reverse. Columns keep their stored order."""
    part, _, rest = name.partition("/")
    if part == LAYERS:
        number, side = rest.split("/")
        return _PARTS.index(part), int(number), side
    if part not in (NORMS, _FULL_GRADIENT):
        return _PARTS.index(part), 0, ""
    if re.search("vision|visual|audio|connector|projector", rest):
        depth = -2.0
    elif layer := re.search(r"\.(\d+)\.", rest):
        depth = int(layer[1]) + (0.5 if re.search(r"\.mlp\.|post_attention", rest) else 0)
    else:
        depth = -1 if re.search(r"embed|\bw[tp]e\b", rest) else torch.inf
    last = "~" if "layernorm" in rest else ""
    return _PARTS.index(_FULL_GRADIENT), -depth, f"{last}{rest} {part}"


def _difference(
    name: str, a: tuple[Tensor | None, Tensor], b: tuple[Tensor | None, Tensor], rtol: float, atol: float
) -> tuple[float, str | None]:
    """The largest relative error, and what diverges if anything does."""
    (keys, ours), (other_keys, theirs), unpaired = a, b, None
    if ours.shape[1:] != theirs.shape[1:] or (keys is None and len(ours) != len(theirs)):
        return torch.inf, f"its shape is {list(ours.shape)} in A, and {list(theirs.shape)} in B"
    if keys is not None and other_keys is not None:
        keys, ours, theirs, unpaired = _paired(keys, ours, other_keys, theirs)
    exact = not ours.is_floating_point()
    if exact:
        errors = (ours != theirs).reshape(len(ours), ours.shape[1:].numel()).any(1).double()
    else:
        # A log-prob's distance is already the relative error of its probability.
        errors = _relative_errors(ours, theirs, atol, min_size=float(name.endswith("logprobs")))
    if len(over := (errors > (0 if exact else rtol)).nonzero()):
        first = int(over[0])
        detail = (
            f"{ours[first].item():.7g} in A, and {theirs[first].item():.7g} in B" if ours.ndim == 1 else ""
        )
        if len(errors) > 1 or keys is not None:
            where = f"row {first}" if keys is None else _describe_key(keys[first])
            detail = f"{len(over)} of {len(errors)} differ, first {where}" + (detail and f": {detail}")
        size = "" if exact else f"off by up to {errors.max():.2g} of its size, where rtol is {rtol:g}"
        return errors.max().item(), "; ".join(filter(None, (detail, size)))
    # Which samples a trainer skips as idle depends on its replicas, so only columns must be complete.
    if unpaired and name.partition("/")[0] in (READ, WROTE):
        return torch.inf, unpaired
    return errors.max().item() if len(errors) else 0.0, None


def _paired(
    keys: Tensor, ours: Tensor, other_keys: Tensor, theirs: Tensor
) -> tuple[Tensor, Tensor, Tensor, str | None]:
    """The values whose key is in both dumps, sorted by key, and a description of the first unpaired key.

    A prompt may have been computed several times. Each of its copies is paired with the other side's first.
    """
    both = torch.cat([keys, other_keys])
    owners = both[:, 1].unique(return_inverse=True)[1]
    flat = (both[:, 0] * len(both) + owners) * (both[:, 2].max() + 1) + both[:, 2]
    distinct, numbers = flat.unique(return_inverse=True)
    sides = numbers.split_with_sizes([len(keys), len(other_keys)])
    firsts = [
        torch.full((len(distinct),), -1).scatter_reduce(
            0, side, torch.arange(len(side)), "amin", include_self=False
        )
        for side in sides
    ]
    copies = firsts[1][sides[1]] != torch.arange(len(other_keys))
    left = torch.cat([torch.arange(len(keys)), firsts[0][sides[1][copies]]])
    right = torch.cat([firsts[1][sides[0]], copies.nonzero().squeeze(1)])
    left, right = (side[(left >= 0) & (right >= 0)] for side in (left, right))
    order = sides[0][left].argsort(stable=True)
    left, right, unpaired = left[order], right[order], None
    for number in ((firsts[0] < 0) | (firsts[1] < 0)).nonzero()[:1]:
        holder = "A" if firsts[0][number] >= 0 else "B"
        unpaired = f"only {holder} has {_describe_key(both[numbers == number][0])}"
    return keys[left], ours[left], theirs[right], unpaired


def _relative_errors(ours: Tensor, theirs: Tensor, atol: float, min_size: float) -> Tensor:
    """[n, ...] -> [n]. The distance beyond `atol`, over the larger of that entry's size and the typical one.

    This way one wrong token stands out among many, and rounding in an entry near zero does not.
    """
    ours, theirs = (side.reshape(len(side), side.shape[1:].numel()).float() for side in (ours, theirs))
    alike = (ours == theirs) | (ours.isnan() & theirs.isnan())
    distances: Tensor = (ours - theirs).masked_fill_(alike, 0).norm(dim=1).nan_to_num(torch.inf, torch.inf)
    sizes = torch.maximum(*(side.nan_to_num(0, 0, 0).norm(dim=1) for side in (ours, theirs)))
    if not sizes.any():
        return distances
    # The median, since a language model's first token can be a thousand times larger than the rest.
    return (distances - atol).clamp(min=0) / sizes.clamp(min=max(min_size, sizes[sizes > 0].median().item()))


def _describe_key(key: Tensor) -> str:
    part, owner, position = key.tolist()
    return f"{f'the prompt of group {owner}' if part == PROMPT else f'sample {owner}'} at position {position}"
