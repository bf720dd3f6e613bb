"""Gemma 3: an image is a fixed number of tokens, which all attend to one another."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, SiglipVisionModel
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from rl_core.errors import InputError
from rl_multimodal.family import Family, Prefixes, Processed, load_preprocessor
from rl_multimodal.medium import Item, Medium


class Gemma3(Family):
    # The published names come first. The others are what the versions of transformers 5 save.
    checkpoints = tuple(
        Prefixes(body, head, f"{outer}vision_tower.{inner}", f"{outer}multi_modal_projector.")
        for body, head in [
            ("language_model.model.", "language_model.lm_head."),
            ("model.language_model.", "lm_head."),
            ("model.language_model.model.", "language_model.lm_head."),
        ]
        for outer in ("", "model.")
        for inner in ("vision_model.", "")
    )
    two_way = True

    def __init__(self, config: Any) -> None:
        self._config, self.placeholders = config, {"image": config.image_token_id}
        side = config.vision_config.image_size // config.vision_config.patch_size
        self.patches_per_token = side**2 // config.mm_tokens_per_image
        if config.image_token_id >= config.text_config.vocab_size:
            raise InputError(
                f"model.path: its embedding has no row for the image token, {config.image_token_id}. Add one"
                " with transformers' resize_token_embeddings"
            )

    def load_processor(self, folder: Path, settings: Mapping[str, Any], tokenizer: Any) -> None:
        if key := next((key for key, value in settings.items() if value and "pan_and_scan" in key), None):
            raise InputError(f"model.processor.{key}: Gemma 3's pan and scan is not supported")
        config = self._config
        self.preprocessor = load_preprocessor(AutoImageProcessor, folder, settings)
        ids = [config.boi_token_id, config.image_token_id, config.eoi_token_id]
        start, placeholder, end = tokenizer.convert_ids_to_tokens(ids)
        self.markers, self._image = {"image": start}, f"\n\n{start}{placeholder}{end}\n\n"
        self._marker = re.compile(f"{re.escape(start)}(?!{re.escape(placeholder)})")

    def rendered(self, text: str) -> str:
        """The newlines around an image merge with those of the template into one token."""
        return self._marker.sub(lambda _: self._image, text)

    def process(self, medium: Medium) -> Processed:
        found = self.preprocessor(
            images=[medium.values.numpy()],
            input_data_format="channels_last",
            do_pan_and_scan=False,
            return_tensors="pt",
        )
        pixels, side = found["pixel_values"], self._config.vision_config.image_size
        if pixels.shape[2:] != (side, side):
            raise ValueError(f"the tower takes {side} x {side} pixels, not {tuple(pixels.shape[2:])}")
        return Processed({"pixels": pixels}, [self.placeholders["image"]] * self._config.mm_tokens_per_image)

    def tower(self, dtype: torch.dtype) -> nn.Module:
        whole: Any = SiglipVisionModel._from_config(self._config.vision_config, dtype=dtype)
        tower: nn.Module = getattr(whole, "vision_model", whole)  # transformers 5.5 has one more level
        return tower

    def projector(self) -> nn.Module:
        return Gemma3MultiModalProjector(self._config)

    def run_tower(self, tower: Any, inputs: Sequence[Item]) -> Sequence[Tensor]:
        features: Tensor = tower(torch.cat([item["pixels"] for item in inputs])).last_hidden_state
        return list(features[:, None])
