"""Rows with none, one and two media, as DockRL reads them and as plain transformers does."""

import json
import wave
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from rl_core.config import EncoderConfig, Head, ModelConfig, TrainerConfig
from rl_core.data import DataConfig, PromptSet
from rl_core.device import Device
from rl_core.interfaces import Rollout
from rl_core.model import load_model_spec
from rl_core.records import Attachment, Batch, Column, Completion, Ragged, Request, Sampling
from rl_core.testing import Oracle, check_trainer
from rl_core.testing.generating import generate, load_weights
from rl_core.testing.samples import random_batch
from rl_multimodal.testing.models import tiny_media_model

_FRAMES_PER_SECOND = 3.0  # so that a step of the grid is no whole number of positions
# Sizes that no processor has to round. The second and the last row have one text, and media of one size.
_PICTURES = [[], [(16, 40)], [(32, 24), (8, 16)], [(16, 40)]]
_SHAPES: dict[str, list[list[tuple[int, ...]]]] = {
    "qwen2_vl": [*_PICTURES[:3], [(4, 16, 24), (24, 8)], _PICTURES[3]],  # type: ignore[list-item]
    "idefics3": [*_PICTURES],  # type: ignore[list-item]
    "qwen2_audio": [[], [(5000,)], [(16000,), (2100,)], [(5000,)]],
}
_SHAPES["qwen2_5_vl"] = _SHAPES["qwen2_vl"]
_KINDS = {1: "audio", 2: "image", 3: "video"}
_TOWERS, _PROJECTORS = (
    ("visual", "vision_model", "audio_tower"),
    ("merger", "connector", "multi_modal_projector"),
)


class MediaCase:
    """A folder with `model/` and `rows.jsonl`. `model` holds further keys of the config's section."""

    def __init__(
        self, folder: Path, family: str = "qwen2_5_vl", fields: Mapping[str, Any] | None = None, **model: Any
    ) -> None:
        self.config = ModelConfig(
            path=str(tiny_media_model(folder / "model", family, **(fields or {}))),
            **{"dtype": "float32", **model},
        )
        self.spec, self.tokenizer = load_model_spec(self.config, Device())
        random = np.random.default_rng(0)
        self.media = [[_random_medium(shape, random) for shape in shapes] for shapes in _SHAPES[family]]
        self.data = DataConfig(train=str(folder / "rows.jsonl"))
        rows = (_saved_row(folder, number, media) for number, media in enumerate(self.media))
        Path(str(self.data.train)).write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.prompts = list(
            PromptSet(self.data, "train", self.tokenizer, self.spec.media.reader(self.data.media))
        )
        encoder = self.spec.media.encoder(
            EncoderConfig(), self.data.media, self.spec.dtype, Device(), stays=True
        )
        self.embeds = encoder.encode([prompt.cells[Column.MEDIA] for prompt in self.prompts])[0]

    def add_score_head(self) -> None:
        """Store a random one, so that the model can be a critic or a reward model."""
        path, hidden = self.spec.folder / "model.safetensors", self.spec.text_config().hidden_size
        stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
        score = 0.2 * torch.randn(1, hidden, generator=torch.Generator().manual_seed(0))
        save_file({**stored, "score.weight": score}, path, {"format": "pt"})
        config = self.spec.hf_config()
        config.num_labels = 1
        config.save_pretrained(self.spec.folder)

    def oracle(self, head: Head = "lm") -> "MediaOracle":
        return MediaOracle(self, head)

    def batch(self, rows: Sequence[int] | None = None) -> Batch:
        """Shuffled groups of random responses. A group's id is its row's number."""
        batch = random_batch([(3, 2, 3, 1, 2)[number] for number in range(len(self.prompts))])
        shared: dict[str, list[Tensor]] = {
            Column.PROMPT: [torch.tensor(prompt.ids) for prompt in self.prompts],
            Column.EMBEDS: self.embeds,
            **{
                name: [p.cells[name] for p in self.prompts] for name in (Column.EMBED_SLOTS, Column.POSITIONS)
            },
        }
        columns = {name: Ragged.from_rows(cells).take(batch.groups) for name, cells in shared.items()}
        batch = replace(batch.with_columns(columns), shared=frozenset(shared))
        return batch.take([i for i, group in enumerate(batch.groups) if rows is None or group in rows])

    def check_trainer(
        self, config: TrainerConfig, ranks: int = 1, *, head: Head = "lm", batch: Batch | None = None
    ) -> None:
        """Outputs, gradients and weight changes must be those of plain transformers."""
        check_trainer(
            config, self.spec, ranks, head=head, batch=batch or self.batch(), oracle=self.oracle(head)
        )

    def requests(self, tokens: int = 6) -> list[Request]:
        """Three for each row, the last a continuation. An id, divided by ten, is the number of the row."""
        sampling, requests = Sampling(0.8, banned_ids=self.spec.media.placeholder_ids), []
        for number, (prompt, cell) in enumerate(zip(self.prompts, self.embeds, strict=True)):
            slots = prompt.cells[Column.EMBED_SLOTS]
            attachment = Attachment(cell, slots, prompt.cells[Column.POSITIONS]) if len(slots) else None
            for turn, so_far in enumerate([(), (), (40, 41, 42)]):
                requests.append(
                    Request(
                        10 * number + turn,
                        (*prompt.ids, *so_far),
                        tokens,
                        10 * number + turn,
                        sampling,
                        attachment,
                    )
                )
        return sorted(
            requests, key=lambda request: request.id % 10 == 2
        )  # rows that look alike, side by side

    def check_rollout(self, engine: Rollout, oracle: "MediaOracle") -> list[Completion]:
        completions = generate(engine, self.requests())
        self.check_completions(completions, oracle)
        return completions

    @torch.no_grad()
    def check_completions(self, completions: Sequence[Completion], oracle: "MediaOracle") -> None:
        """Those of `requests` must have the log-probs of the oracle's current weights."""
        for request, completion in zip(self.requests(), completions, strict=True):
            row = request.id // 10
            response = torch.tensor([*request.prompt[len(self.prompts[row].ids) :], *completion.tokens])
            expected = oracle.row_outputs(row, response, request.sampling.temperature)[Column.LOGPROBS]
            found = torch.tensor(completion.logprobs)
            torch.testing.assert_close(found, expected[-len(found) :], rtol=0, atol=1e-4)

    def check_follows(self, engine: Rollout, changed: str) -> None:
        """No cache may outlive a change of the weights that have `changed` in their names."""
        oracle = self.oracle()
        load_weights(engine, oracle.weights())
        self.check_rollout(engine, oracle)
        with torch.no_grad():
            for name, parameter in oracle.model.named_parameters():
                parameter *= -1.5 if changed in name else 1
        try:
            self.check_rollout(engine, oracle)
        except AssertionError:
            pass
        else:
            raise AssertionError(f"changing {changed} changed no log-prob, so this would prove nothing")
        load_weights(engine, oracle.weights(), 1)
        self.check_rollout(engine, oracle)
        engine.sleep()
        load_weights(engine, oracle.weights(), 2)
        self.check_rollout(engine, oracle)

    def check_bans_placeholders(self, engine: Rollout) -> None:
        """Whatever the input, one of two placeholders is made the likeliest token by far."""
        oracle, (first, second) = self.oracle(), sorted(self.spec.media.placeholder_ids)
        with torch.no_grad():
            rows = oracle.model.lm_head.weight
            rows[first], rows[second] = 12 * rows[7], -12 * rows[7]
        load_weights(engine, oracle.weights())
        free = [replace(request, sampling=Sampling()) for request in self.requests()]
        greedy = [replace(r, sampling=replace(r.sampling, temperature=0)) for r in self.requests()]
        found = [generate(engine, free), generate(engine, greedy), self.check_rollout(engine, oracle)]
        sampled = [bool({first, second} & {t for c in each for t in c.tokens}) for each in found]
        if sampled != [True, False, False]:
            raise AssertionError(f"placeholders when free, greedy and sampled: {sampled}")


class MediaOracle(Oracle):
    """The whole model, given its own processor's output for the media as they were before they were saved."""

    def __init__(self, case: MediaCase, head: Head) -> None:
        folder, config = case.spec.folder, case.spec.hf_config()
        whole = getattr(transformers, (config.architectures or [""])[0])
        self.model = whole.from_pretrained(folder, dtype=torch.float32).eval()
        self._head, self._vocab_size, self._frozen = head, case.spec.vocab_size, case.config.frozen
        self._absent = {"tower"} & self._frozen if case.config.reuse_embeddings is not False else set()
        for name, parameter in self.model.named_parameters():
            if not self._is_trained(name):
                parameter.requires_grad_(False)
        if head != "lm":
            self.model.score = torch.nn.Linear(config.get_text_config().hidden_size, 1, bias=False)
            self.model.score.weight.data = load_file(folder / "model.safetensors")["score.weight"].clone()
        processor = transformers.AutoProcessor.from_pretrained(folder, **case.config.processor)
        self.inputs = [_processed(processor, media) for media in case.media]

    def weights(self) -> dict[str, Tensor]:
        """Those that a trainer holds."""
        return {name: t for name, t in super().weights().items() if self._is_held(name)}

    def gradients(self) -> dict[str, Tensor]:
        found = super().gradients().items()
        return {name: t for name, t in found if self._is_held(name) and self._is_trained(name)}

    def row_outputs(self, row: int, response: Tensor, temperature: float) -> dict[str, Tensor]:
        inputs = dict(self.inputs[row])
        predictors = slice(inputs["input_ids"].shape[1] - 1, -1)
        later = {
            "input_ids": response,
            "attention_mask": torch.ones_like(response),
            "mm_token_type_ids": torch.zeros_like(response),
        }
        for name in later.keys() & inputs.keys():
            inputs[name] = torch.cat([inputs[name], later[name][None]], 1)
        self.model.model.rope_deltas = None  # or a text row would be shifted as the row before it was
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
        return _part(name) not in self._frozen and "embed_positions" not in name

    def _is_held(self, name: str) -> bool:
        return _part(name) not in self._absent and not (self._head != "lm" and "lm_head" in name)


def _part(name: str) -> str:
    words = set(name.split("."))
    found = (
        part
        for part, marks in (("projector", _PROJECTORS), ("tower", _TOWERS), ("score", ["score"]))
        if words.intersection(marks)
    )
    return next(found, "language")


def _random_medium(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if len(shape) == 1:
        return random.integers(-8000, 8000, shape, dtype=np.int16)
    return random.integers(0, 256, (*shape, 3), dtype=np.uint8)


def _kind(medium: np.ndarray) -> str:
    return _KINDS[max(1, medium.ndim - 1)]


def _text(media: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    parts = [part for medium in media for part in ({"type": _kind(medium)}, {"type": "text", "text": " and"})]
    return [{"type": "text", "text": "Q "}, *parts, {"type": "text", "text": "?"}]


def _saved_row(folder: Path, number: int, media: Sequence[np.ndarray]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "prompt": "".join(p.get("text") or f"<{p['type']}>" for p in _text(media)),
        "answer": str(number),
    }
    for place, medium in enumerate(media):
        kind, stem = _kind(medium), f"{number}-{place}"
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
            {"video": names, "fps": _FRAMES_PER_SECOND} if kind == "video" else names[0]
        )
    return row


def _processed(processor: Any, media: Sequence[np.ndarray]) -> Mapping[str, Tensor]:
    text = processor.apply_chat_template(
        [{"role": "user", "content": _text(media)}], add_generation_prompt=True, tokenize=False
    )
    given: dict[str, Any] = {}
    if images := [Image.fromarray(medium) for medium in media if _kind(medium) == "image"]:
        given["images"] = images
    if sounds := [medium.astype(np.float32) / 32768 for medium in media if _kind(medium) == "audio"]:
        given |= {"audio": sounds, "sampling_rate": 16000}
    if videos := [medium for medium in media if _kind(medium) == "video"]:
        metadata = [
            {"fps": _FRAMES_PER_SECOND, "total_num_frames": len(v), "frames_indices": list(range(len(v)))}
            for v in videos
        ]
        given |= {"videos": videos, "video_metadata": metadata}
    found: Mapping[str, Tensor] = processor(
        text=[text], add_special_tokens=False, return_tensors="pt", **given
    )
    return found
