"""Qwen2-VL and Qwen2.5-VL: images and video, with position ids for time, height and width (M-RoPE)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, PreTrainedConfig, Qwen2Config
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen2_5_vl
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl

from rl_multimodal.family import Family, Prefixes, Processed, load_preprocessor
from rl_multimodal.medium import Item, Medium

_BOUNDS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


def pixel_bounds(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `min_pixels` and `max_pixels` that a processor's settings give, in either spelling."""
    sized = {_BOUNDS[key]: value for key, value in (settings.get("size") or {}).items() if key in _BOUNDS}
    return sized | {key: settings[key] for key in _BOUNDS.values() if settings.get(key) is not None}


class PatchGrouper(nn.Module):
    """Replaces the tower's merger and only groups each token's patches. The tower still reorders tokens."""

    def __init__(self, patches: int) -> None:
        super().__init__()
        self._patches = patches

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.view(-1, self._patches, hidden.shape[1])


class Qwen2VL(Family):
    checkpoints: ClassVar[Sequence[Prefixes]] = (
        Prefixes("model.", "lm_head.", "visual.", "visual.merger."),
        Prefixes("model.language_model.", "lm_head.", "model.visual.", "model.visual.merger."),
        Prefixes("model.", "lm_head.", "model.visual.", "model.visual.merger."),  # saved by transformers 5.5
    )
    axes = 3
    _tower: Any = qwen2_vl.Qwen2VisionTransformerPretrainedModel

    def __init__(self, config: Any) -> None:
        self._vision = config.vision_config
        self.patches_per_token = self._vision.spatial_merge_size**2
        self.placeholders = {"image": config.image_token_id, "video": config.video_token_id}
        self.markers = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in self.placeholders}

    def load_processor(self, folder: Path, settings: Mapping[str, Any], tokenizer: Any) -> None:
        # Otherwise the pixel bounds in the model's files would override a configured size.
        self.preprocessor = load_preprocessor(
            AutoImageProcessor, folder, {**pixel_bounds(settings), **settings}
        )

    def text_config(self, config: Any) -> PreTrainedConfig:
        fields = config.text_config.to_dict()
        rope = {key: value for key, value in fields.pop("rope_parameters").items() if key != "type"}
        sections = rope.pop("mrope_section", [16, 24, 24])
        text: Any = Qwen2Config(
            **{k: v for k, v in fields.items() if k != "model_type"}, rope_parameters=rope
        )
        text.ignore_keys_at_rope_validation = {"mrope_section"}
        text.rope_parameters["mrope_section"] = sections
        return text  # type: ignore[no-any-return]

    def process(self, medium: Medium) -> Processed:
        inputs = self._patches(medium)
        steps, *sides = inputs["grid"][0].tolist()
        rows, columns = (torch.arange(side // self._vision.spatial_merge_size) for side in sides)
        positions = torch.cartesian_prod(self._time_positions(steps, medium), rows, columns)
        return Processed(inputs, [self.placeholders[medium.kind]] * len(positions), positions)

    def _patches(self, medium: Medium, **settings: Any) -> Item:
        """Videos use the image processor too: the frame copies in each patch become consecutive frames."""
        vision = self._vision
        span = vision.temporal_patch_size if medium.kind == "video" else 1
        frames = list(medium.values.numpy()) if medium.kind == "video" else [medium.values.numpy()]
        frames += frames[-1:] * (-len(frames) % span)
        found = self.preprocessor(
            images=frames, input_data_format="channels_last", return_tensors="pt", **settings
        )
        pixels, (_, height, width) = found["pixel_values"], found["image_grid_thw"][0].tolist()
        if span > 1:
            single = pixels.view(-1, span, height * width, vision.in_channels, span, vision.patch_size**2)[
                ..., 0, :
            ]
            pixels = single.permute(0, 2, 3, 1, 4).reshape(-1, pixels.shape[1])
        return {"pixels": pixels, "grid": torch.tensor([[len(frames) // span, height, width]])}

    def tower(self, dtype: torch.dtype) -> nn.Module:
        tower: nn.Module = self._tower._from_config(self._vision, dtype=dtype)
        tower.merger = PatchGrouper(self._vision.spatial_merge_size**2)
        return tower

    def projector(self) -> nn.Module:
        vision = self._vision
        return qwen2_vl.PatchMerger(vision.hidden_size, vision.embed_dim, vision.spatial_merge_size)

    def run_tower(self, tower: Any, inputs: Sequence[Item]) -> Sequence[Tensor]:
        pixels, grids = (torch.cat([item[name] for item in inputs]) for name in ("pixels", "grid"))
        features: Tensor = tower(pixels, grid_thw=grids).pooler_output
        return features.split_with_sizes((grids.prod(1) // features.shape[1]).tolist())

    def _time_positions(self, steps: int, medium: Medium) -> Tensor:
        return torch.arange(steps)


class Qwen25VL(Qwen2VL):
    _tower = qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel

    def projector(self) -> nn.Module:
        vision = self._vision
        return qwen2_5_vl.Qwen2_5_VLPatchMerger(
            vision.out_hidden_size, vision.hidden_size, vision.spatial_merge_size
        )

    def _time_positions(self, steps: int, medium: Medium) -> Tensor:
        """Temporal positions are proportional to the time in seconds."""
        seconds = torch.tensor(self._vision.temporal_patch_size / medium.rate if medium.rate else 0.0)
        times: Tensor = torch.arange(steps) * (self._vision.tokens_per_second * seconds)
        return times.long()
