"""Reading version 0.1's checkpoints of Gemma 3 and Qwen3.5 under the base model's own names and shapes.

That version trained transformers' whole class, and stored its tensors as the installed transformers saved
them. That gave them other prefixes, a tower that was never trained, or a tensor for each expert.
"""

from __future__ import annotations

import re
from collections import defaultdict

import torch

from rl_core.interfaces import StoredTensors
from rl_core.language_part import VISION_PARTS
from rl_core.media import Media
from rl_core.records import Region, Shard
from rl_core.weights.geometry import copy_overlap

_LANGUAGE_WEIGHT = re.compile(
    r"(?:model\.|language_model\.)*(?:(lm_head\..*)|((?:embed_tokens|layers|norm)\..*))"
)
_ONE_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")
_SCORE = "score.weight"


def migrated(stored: StoredTensors, media: Media) -> StoredTensors:
    """A checkpoint of any version as this model names it, and without the parts for media that it lacks."""
    if not media.naming.media:
        return stored
    renamed = _WithOneScore(_Renamed(stored, media))
    return _Stacked(renamed) if media.naming.experts == "stacked" else renamed


class _Renamed:
    def __init__(self, stored: StoredTensors, media: Media) -> None:
        self._stored, self._keys, naming = stored, dict[str, str](), media.naming
        for key in stored.shapes:
            kind, slash, name = key.rpartition("/")
            if media.kinds and name.startswith(naming.media):
                self._keys[key] = key
            elif not name.startswith(VISION_PARTS):
                if found := _LANGUAGE_WEIGHT.fullmatch(name):
                    name = naming.stored(found[1] or f"model.{found[2]}")
                self._keys[kind + slash + name] = key
        self.shapes = {name: stored.shapes[key] for name, key in self._keys.items()}

    def read_into(self, shard: Shard) -> None:
        self._stored.read_into(shard.renamed(self._keys.get(shard.region.name, shard.region.name)))


class _Stacked:
    """transformers 5.27 saved each expert by itself if the base model stores its `mtp.` layer's that way."""

    def __init__(self, stored: StoredTensors) -> None:
        self._stored, self.shapes = stored, dict(stored.shapes)
        self._parts: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in sorted(stored.shapes):  # so that an expert's gate comes before its up
            if found := _ONE_EXPERT.fullmatch(name):
                stack = found[1] + ("down_proj" if found[3] == "down" else "gate_up_proj")
                experts, (rows, columns) = self._parts[stack], self.shapes.pop(name)
                (parts := experts[int(found[2])]).append(name)
                self.shapes[stack] = len(experts), len(parts) * rows, columns

    def read_into(self, shard: Shard) -> None:
        region = shard.region
        if region.name not in self._parts or region.shape != self.shapes[region.name]:
            self._stored.read_into(shard)
            return
        (first, row, column), (_, rows, _) = region.offset, region.size
        for expert, matrix in enumerate(shard.tensor, first):
            for number, name in enumerate(self._parts[region.name][expert]):
                shape = self._stored.shapes[name]
                start = number * shape[0]
                if (low := max(row, start)) < (high := min(row + rows, start + shape[0])):
                    part = matrix[low - row : high - row]
                    box = (low - start, column), tuple(part.shape)
                    self._stored.read_into(Shard(Region(name, shape, *box, part.dtype), part))


class _WithOneScore:
    """Under transformers 5.5, Qwen3.5's critic had two outputs, and its value was the second less the first.

    That difference has the gradient of the second, and so takes its moments.
    """

    def __init__(self, stored: StoredTensors) -> None:
        self._stored = stored
        self._doubled = {n: s for n, s in stored.shapes.items() if n.endswith(f"/{_SCORE}") and s[0] == 2}
        self.shapes = {**stored.shapes, **{name: (1, width) for name, (_, width) in self._doubled.items()}}

    def read_into(self, shard: Shard) -> None:
        region = shard.region
        if (shape := self._doubled.get(region.name)) is None:
            self._stored.read_into(shard)
            return
        both = torch.empty(shape, dtype=torch.float32)
        self._stored.read_into(Shard(Region.whole(region.name, shape, both.dtype), both))
        one = both[1:] - both[:1] if region.name.startswith("master/") else both[1:]
        copy_overlap(Shard(Region.whole(region.name, one.shape, one.dtype), one), shard)
