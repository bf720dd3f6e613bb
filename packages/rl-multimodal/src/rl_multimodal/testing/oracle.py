"""Random media and rows for tests, and reference outputs for them from plain transformers."""

from __future__ import annotations

import wave
from collections.abc import Mapping, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from rl_core.config import Head
from rl_core.records import Batch, Column
from rl_core.testing import Oracle
from rl_multimodal.testing.models import published_weights

if TYPE_CHECKING:
    from rl_multimodal.testing.case import MediaCase


FRAMES_PER_SECOND = 3.0  # so that a temporal step spans a fractional number of positions
# Sizes that no processor rounds. The second and last rows have the same text and the same media size.
_PICTURES = [[], [(16, 40)], [(32, 24), (8, 16)], [(16, 40)]]
SHAPES: dict[str, list[list[tuple[int, ...]]]] = {
    "qwen2_vl": [*_PICTURES[:3], [(4, 16, 24), (24, 8)], _PICTURES[3]],  # type: ignore[list-item]
    "idefics3": [*_PICTURES],  # type: ignore[list-item]
    "qwen2_audio": [[], [(5000,)], [(16000,), (2100,)], [(5000,)]],
}
SHAPES |= dict.fromkeys(
    ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), SHAPES["qwen2_vl"]
)
SHAPES["gemma3"] = SHAPES["idefics3"]
_KINDS = {1: "audio", 2: "image", 3: "video"}


def random_medium(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if len(shape) == 1:
        return random.integers(-8000, 8000, shape, dtype=np.int16)
    return random.integers(0, 256, (*shape, 3), dtype=np.uint8)


def kind_of(medium: np.ndarray) -> str:
    return _KINDS[max(1, medium.ndim - 1)]


def message_parts(media: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    parts = [
        part for medium in media for part in ({"type": kind_of(medium)}, {"type": "text", "text": " and"})
    ]
    return [{"type": "text", "text": "Q "}, *parts, {"type": "text", "text": "?"}]


def saved_row(folder: Path, number: int, media: Sequence[np.ndarray]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "prompt": "".join(p.get("text") or f"<{p['type']}>" for p in message_parts(media)),
        "answer": str(number),
    }
    for place, medium in enumerate(media):
        kind, stem = kind_of(medium), f"{number}-{place}"
        if kind == "audio":
            with wave.open(str(folder / (name := f"{stem}.wav")), "wb") as file:
                file.setparams((1, 2, 16000, 0, "NONE", ""))
                file.writeframes(medium.tobytes())
            row.setdefault("audios", []).append(name)
            continue
        names = [f"{stem}-{index}.png" for index in range(len(medium) if kind == "video" else 1)]
        for name, frame in zip(names, medium if kind == "video" else [medium], strict=True):
            Image.fromarray(frame).save(folder / name)
        row.setdefault(f"{kind}s", []).append(
            {"video": names, "fps": FRAMES_PER_SECOND} if kind == "video" else names[0]
        )
    return row


_TOWERS = ("visual", "vision_model", "vision_tower", "audio_tower")
_PROJECTORS = ("merger", "deepstack_merger_list", "connector", "multi_modal_projector")
PLACES_VIDEOS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
"""Whether transformers computes Qwen video positions correctly. 5.5 gives all frames the same time."""


class MediaOracle(Oracle):
    """The whole transformers model, fed by its own processor from the original, unsaved media."""

    def __init__(self, case: MediaCase, head: Head) -> None:
        folder, config = case.spec.folder, case.spec.hf_config()
        whole = getattr(transformers, (config.architectures or [""])[0])
        self.model = whole.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
        self._head, self._vocab_size, self._frozen = head, case.spec.vocab_size, case.config.frozen
        self._absent = {"tower"} & self._frozen if case.config.reuse_embeddings is not False else set()
        for name, parameter in self.model.named_parameters():
            if not self._is_trained(name):
                parameter.requires_grad_(False)
        if head != "lm":
            self.model.score = torch.nn.Linear(config.get_text_config().hidden_size, 1, bias=False)
            self.model.score.weight.data = load_file(folder / "model.safetensors")["score.weight"].clone()
        processor = transformers.AutoProcessor.from_pretrained(folder, **case.config.processor)
        self.inputs = [_processor_inputs(processor, media) for media in case.media]

    def weights(self) -> dict[str, Tensor]:
        """The weights that a trainer holds."""
        found = published_weights(self.model) or super().weights()
        return {name: t for name, t in found.items() if self._is_held(name)}

    def gradients(self) -> dict[str, Tensor]:
        found = (published_weights(self.model, gradients=True) or super().gradients()).items()
        return {name: t for name, t in found if self._is_held(name) and self._is_trained(name)}

    def row_outputs(self, row: int, response: Tensor, temperature: float) -> dict[str, Tensor]:
        inputs = dict(self.inputs[row])
        predictors = slice(inputs["input_ids"].shape[1] - 1, -1)
        later = {
            "input_ids": response,
            "attention_mask": torch.ones_like(response),
            "mm_token_type_ids": torch.zeros_like(response),
            "token_type_ids": torch.zeros_like(response),
        }
        for name in later.keys() & inputs.keys():
            inputs[name] = torch.cat([inputs[name], later[name][None]], 1)
        if "video_grid_thw" in inputs and not PLACES_VIDEOS and "qwen2" in self.model.config.model_type:
            inputs["position_ids"] = qwen_positions(self.model.config, inputs)
        # Otherwise a text-only row would inherit the previous row's position offset.
        self.model.base_model.rope_deltas = None
        if self._head != "lm":
            scores = self.model.score(self.model.model(**inputs, use_cache=False)[0])[0, :, 0]
            return (
                {Column.VALUES: scores[predictors]} if self._head == "value" else {Column.SCORE: scores[-1:]}
            )
        logits = self.model(**inputs, use_cache=False).logits[0, predictors, : self._vocab_size]
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        return {Column.LOGPROBS: distribution.log_prob(response), Column.ENTROPY: distribution.entropy()}

    def _sample(self, sample: Batch, temperature: float) -> dict[str, Tensor]:
        return self.row_outputs(sample.groups[0], sample[Column.RESPONSE][0], temperature)

    def _is_trained(self, name: str) -> bool:
        """Whisper's position table is fixed, though `from_pretrained` forgets that."""
        return _model_part(name) not in self._frozen and "embed_positions" not in name

    def _is_held(self, name: str) -> bool:
        return _model_part(name) not in self._absent and not (self._head != "lm" and "lm_head" in name)


def qwen_positions(config: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Position ids [3, 1, tokens]: time, height, width. Each span starts after the largest id so far."""
    vision = config.vision_config
    grids = {1: iter(inputs.get("image_grid_thw", ())), 2: iter(inputs.get("video_grid_thw", ()))}
    seconds = iter(inputs.get("second_per_grid_ts", ()))
    positions: list[tuple[int, int, int]] = []
    for kind, tokens in groupby(inputs["mm_token_type_ids"][0].tolist()):
        start = 1 + max(map(max, positions), default=-1)
        if kind == 0:
            positions += [(start + n,) * 3 for n, _ in enumerate(tokens)]
            continue
        steps, height, width = next(grids[kind]).tolist()
        follows_clock = kind == 2 and config.model_type == "qwen2_5_vl"
        interval = vision.tokens_per_second * next(seconds) if follows_clock else 1
        rows, columns = (range(side // vision.spatial_merge_size) for side in (height, width))
        positions += [
            (start + int(step * interval), start + row, start + column)
            for step, row, column in product(range(steps), rows, columns)
        ]
    return torch.tensor(positions).T[:, None]


def _model_part(name: str) -> str:
    words = set(name.split("."))
    found = (
        part
        for part, marks in (("projector", _PROJECTORS), ("tower", _TOWERS), ("score", ["score"]))
        if words.intersection(marks)
    )
    return next(found, "language")


def _processor_inputs(processor: Any, media: Sequence[np.ndarray]) -> Mapping[str, Tensor]:
    text = processor.apply_chat_template(
        [{"role": "user", "content": message_parts(media)}], add_generation_prompt=True, tokenize=False
    )
    given: dict[str, Any] = {}
    if images := [Image.fromarray(medium) for medium in media if kind_of(medium) == "image"]:
        given["images"] = images
    if sounds := [medium.astype(np.float32) / 32768 for medium in media if kind_of(medium) == "audio"]:
        given |= {"audio": sounds, "sampling_rate": 16000}
    if videos := [medium for medium in media if kind_of(medium) == "video"]:
        metadata = [
            {"fps": FRAMES_PER_SECOND, "total_num_frames": len(v), "frames_indices": list(range(len(v)))}
            for v in videos
        ]
        given |= {"videos": videos, "video_metadata": metadata}
    found: Mapping[str, Tensor] = processor(
        text=[text], add_special_tokens=False, return_tensors="pt", **given
    )
    return found
