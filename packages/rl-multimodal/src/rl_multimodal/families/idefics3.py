"""Idefics3 and SmolVLM: an image is one square tile, or several and an overview."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, Idefics3Processor
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from rl_multimodal.family import Family, Prefixes, Processed, load_preprocessor
from rl_multimodal.medium import Item, Medium


class Idefics3(Family):
    checkpoints = (Prefixes("model.text_model.", "lm_head.", "model.vision_model.", "model.connector."),)

    def __init__(self, config: Any) -> None:
        self._config, self.patches_per_token = config, config.scale_factor**2
        self.placeholders, self.markers = {"image": config.image_token_id}, {"image": "<image>"}

    def load_processor(self, folder: Path, settings: Mapping[str, Any], tokenizer: Any) -> None:
        config = self._config
        self.preprocessor = load_preprocessor(AutoImageProcessor, folder, settings)
        side = self.preprocessor.max_image_size["longest_edge"] // config.vision_config.patch_size
        # Copy the tokenizer, because the processor modifies it and uses it from other threads.
        self._processor: Any = Idefics3Processor(
            self.preprocessor, deepcopy(tokenizer), image_seq_len=(side // config.scale_factor) ** 2
        )

    def process(self, medium: Medium) -> Processed:
        found = self._processor(
            text="<image>",
            images=[medium.values.numpy()],
            input_data_format="channels_last",
            add_special_tokens=False,
            return_tensors="pt",
        )
        return Processed({"pixels": found["pixel_values"][0]}, found["input_ids"][0].tolist())

    def tower(self, dtype: torch.dtype) -> nn.Module:
        tower: nn.Module = Idefics3VisionTransformer._from_config(self._config.vision_config, dtype=dtype)
        return tower

    def projector(self) -> nn.Module:
        return Idefics3Connector(self._config)

    def run_tower(self, tower: Any, inputs: Sequence[Item]) -> Sequence[Tensor]:
        features: list[Tensor] = []
        for _, same_size in groupby((item["pixels"] for item in inputs), lambda tiles: tiles.shape[1:]):
            images = list(same_size)
            features += tower(torch.cat(images)).last_hidden_state.split_with_sizes(list(map(len, images)))
        return features
