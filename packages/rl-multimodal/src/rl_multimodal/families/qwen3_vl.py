"""Qwen3-VL and Qwen3.5, dense or with experts. A video is a series of pictures, each after its timestamp."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

from rl_core.errors import InputError
from rl_multimodal.families.qwen_vl import PatchGrouper, Qwen2VL, pixel_bounds
from rl_multimodal.family import Family, Prefixes, Processed, concatenate_positions, text_positions
from rl_multimodal.medium import Item, Medium

_START, _PAD, _END = "<|vision_start|>", "<|video_pad|>", "<|vision_end|>"
_VIDEO = re.compile(f"{re.escape(_START + _PAD + _END)}|{re.escape(_PAD)}")
_VIDEO_PIXELS = {"min_pixels": 128 * 32 * 32, "max_pixels": 768 * 32 * 32}  # transformers' defaults


class _Mergers(nn.Module):
    """The projector: a merger for the tower's output, and one for each inner layer that is read."""

    def __init__(self, vision: Any, inner: int) -> None:
        super().__init__()
        self.merger = qwen3_vl.Qwen3VLVisionPatchMerger(vision)
        self.deepstack_merger_list = nn.ModuleList(
            qwen3_vl.Qwen3VLVisionPatchMerger(vision, use_postshuffle_norm=True) for _ in range(inner)
        )

    def forward(self, features: Tensor) -> Tensor:
        """[tokens, 1 + inner, patches, width] -> [tokens, (1 + inner) * hidden]."""
        levels = zip((self.merger, *self.deepstack_merger_list), features.unbind(1), strict=True)
        return torch.cat([merger(level.flatten(0, 1)) for merger, level in levels], 1)


class Qwen35(Qwen2VL):
    checkpoints = tuple(
        Prefixes("model.language_model.", "lm_head.", tower, tower)
        for tower in ("model.visual.", "model.language_model.visual.")  # transformers 5.5 saves the second
    )
    _tower: Any = qwen3_5.Qwen3_5VisionModel

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._start, self._end = config.vision_start_token_id, config.vision_end_token_id

    def load_processor(self, folder: Path, settings: Mapping[str, Any], tokenizer: Any) -> None:
        super().load_processor(folder, settings, tokenizer)
        self._video_pixels = _VIDEO_PIXELS | pixel_bounds(_video_settings(folder)) | pixel_bounds(settings)
        self._tokenizer = deepcopy(tokenizer)  # it is used from other threads

    def text_config(self, config: Any) -> PreTrainedConfig:
        return Family.text_config(self, config)

    def rendered(self, text: str) -> str:
        """The first timestamp's bracket may merge with the text before it. A digit follows, which cannot."""
        return _VIDEO.sub(f"<{_PAD}{_END}", text)

    def process(self, medium: Medium) -> Processed:
        if medium.kind == "image":
            return super().process(medium)
        span, frames = self._vision.temporal_patch_size, len(medium.values)
        padded = frames + -frames % span
        least, most = self._video_pixels["min_pixels"], self._video_pixels["max_pixels"]  # of all frames
        size = {"shortest_edge": -(-least // padded), "longest_edge": max(1, most // padded)}
        inputs = self._patches(medium, size=size)
        sides = (side // self._vision.spatial_merge_size for side in inputs["grid"][0, 1:].tolist())
        picture = torch.cartesian_prod(torch.arange(1), *map(torch.arange, sides))
        ids, positions = list[int](), list[Tensor]()
        for first in range(0, frames, span):
            seconds = (first / medium.rate + min(first + span - 1, frames - 1) / medium.rate) / 2
            stamp = self._tokenizer.encode(
                f"{'<' * bool(ids)}{seconds:.1f} seconds>", add_special_tokens=False
            )
            text = [*[self._end] * bool(ids), *stamp, self._start]
            ids += text + [self.placeholders["video"]] * len(picture)
            positions += [text_positions(len(text), self.axes), picture]
        return Processed(inputs, ids, concatenate_positions(positions))

    def projector(self) -> nn.Module:
        return _Mergers(self._vision, self.feature_layers)

    def run_tower(self, tower: Any, inputs: Sequence[Item]) -> Sequence[Tensor]:
        """Each medium's features are [tokens, 1 + `feature_layers`, patches, width]."""
        pixels, grids = (torch.cat([item[name] for item in inputs]) for name in ("pixels", "grid"))
        output = tower(pixels, grid_thw=grids)
        features = torch.stack([output.pooler_output, *getattr(output, "deepstack_features", ())], 1)
        return features.split_with_sizes((grids.prod(1) // features.shape[2]).tolist())


class Qwen3VL(Qwen35):
    _tower = qwen3_vl.Qwen3VLVisionModel

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        read = list(self._vision.deepstack_visual_indexes)
        self.feature_layers = len(read)
        if read != sorted(set(read) & set(range(self._vision.depth))):
            raise InputError(
                f"model.path: deepstack_visual_indexes {read} are not the tower's layers, in order"
            )
        if len(read) > config.text_config.num_hidden_layers:
            raise InputError(f"model.path: image features enter {len(read)} layers, and the model has fewer")

    def tower(self, dtype: torch.dtype) -> nn.Module:
        tower, patches = super().tower(dtype), self._vision.spatial_merge_size**2
        tower.deepstack_merger_list = nn.ModuleList(PatchGrouper(patches) for _ in range(self.feature_layers))
        return tower


def _video_settings(folder: Path) -> Mapping[str, Any]:
    """Read where transformers looks. Its video processor itself would need torchvision."""

    def read(name: str) -> Any:
        path = folder / f"{name}_config.json"
        return json.loads(path.read_bytes()) if path.is_file() else {}

    found: Mapping[str, Any] = (
        read("processor").get("video_processor") or read("video_preprocessor") or read("preprocessor")
    )
    return found
