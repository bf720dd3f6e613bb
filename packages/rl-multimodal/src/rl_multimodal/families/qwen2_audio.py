"""Qwen2-Audio: clips of up to 30 seconds, through a Whisper encoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoFeatureExtractor, Qwen2AudioProcessor
from transformers.models.qwen2_audio import modeling_qwen2_audio as modeling

from rl_multimodal.family import Family, Prefixes, Processed, load_preprocessor
from rl_multimodal.medium import Item, Medium


class Qwen2Audio(Family):
    checkpoints = (
        Prefixes(
            "language_model.model.", "language_model.lm_head.", "audio_tower.", "multi_modal_projector."
        ),
        Prefixes("model.language_model.", "lm_head.", "model.audio_tower.", "model.multi_modal_projector."),
        Prefixes(  # saved by transformers 5.17
            "language_model.model.model.", "language_model.lm_head.", "audio_tower.", "multi_modal_projector."
        ),
    )

    def __init__(self, config: Any) -> None:
        self._config, self.patches_per_token = config, 2
        self.placeholders = {"audio": config.audio_token_id}
        self.markers = {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"}

    def load_processor(self, folder: Path, settings: Mapping[str, Any], tokenizer: Any) -> None:
        self.preprocessor = load_preprocessor(AutoFeatureExtractor, folder, settings)
        self.default_template = vars(Qwen2AudioProcessor)["default_chat_template"].fget(None)
        self.sample_rate = self.preprocessor.sampling_rate

    def unfit(self, medium: Medium) -> str | None:
        return "audio_too_long" if len(medium.values) > self.preprocessor.n_samples else None

    def process(self, medium: Medium) -> Processed:
        found = self.preprocessor(
            medium.values.numpy(),
            sampling_rate=self.sample_rate,
            padding="max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        steps = (found["attention_mask"].sum(1) + 1) // 2  # the tower halves the frames, and then its output
        inputs = {"spectrum": found["input_features"], "steps": steps}
        return Processed(inputs, [self.placeholders["audio"]] * (int(steps) // 2))

    def tower(self, dtype: torch.dtype) -> nn.Module:
        tower: nn.Module = modeling.Qwen2AudioEncoder._from_config(self._config.audio_config, dtype=dtype)
        return tower

    def projector(self) -> nn.Module:
        return modeling.Qwen2AudioMultiModalProjector(self._config)

    def run_tower(self, tower: Any, inputs: Sequence[Item]) -> Sequence[Tensor]:
        spectra, steps = (torch.cat([item[name] for item in inputs]) for name in ("spectrum", "steps"))
        padding = torch.arange(tower.max_source_positions, device=steps.device) >= steps[:, None, None, None]
        mask = torch.zeros_like(padding, dtype=spectra.dtype).masked_fill_(padding, -torch.inf)
        hidden = tower(spectra, attention_mask=mask).last_hidden_state
        return [each[: length // 2] for each, length in zip(hidden, steps.tolist(), strict=True)]
