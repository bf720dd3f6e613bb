"""A test case of rows with zero, one and two media, for comparing a backend with plain transformers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rl_core.config import EncoderConfig, Head, ModelConfig, TrainerConfig
from rl_core.data import DataConfig, PromptSet
from rl_core.device import Device
from rl_core.interfaces import Rollout
from rl_core.model import load_model_spec
from rl_core.records import Attachment, Batch, Column, Completion, Ragged, Request, Sampling
from rl_core.testing import check_trainer
from rl_core.testing.oracle import generate, load_weights
from rl_core.testing.training import random_batch
from rl_multimodal.testing.models import tiny_media_model
from rl_multimodal.testing.oracle import SHAPES, MediaOracle, random_medium, saved_row


class MediaCase:
    """Writes `model/` and `rows.jsonl` to a folder. Extra keyword arguments go to `ModelConfig`."""

    def __init__(
        self, folder: Path, family: str = "qwen2_5_vl", fields: Mapping[str, Any] | None = None, **model: Any
    ) -> None:
        self.config = ModelConfig(
            path=str(tiny_media_model(folder / "model", family, **(fields or {}))),
            **{"dtype": "float32", "media": True, **model},
        )
        self.spec, self.tokenizer = load_model_spec(self.config, Device())
        random = np.random.default_rng(0)
        self.media = [[random_medium(shape, random) for shape in shapes] for shapes in SHAPES[family]]
        self.data = DataConfig(train=str(folder / "rows.jsonl"))
        rows = (saved_row(folder, number, media) for number, media in enumerate(self.media))
        Path(str(self.data.train)).write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.prompts = list(
            PromptSet(self.data, "train", self.tokenizer, self.spec.media.reader(self.data.media))
        )
        encoder = self.spec.media.encoder(
            EncoderConfig(), self.data.media, self.spec.dtype, Device(), stays=True
        )
        self.embeds = encoder.encode([prompt.cells[Column.MEDIA] for prompt in self.prompts])[0]

    def add_score_head(self) -> None:
        """Save a random score head, so that the model can be a critic or a reward model."""
        path, hidden = self.spec.folder / "model.safetensors", self.spec.text_config().hidden_size
        stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
        score = 0.2 * torch.randn(1, hidden, generator=torch.Generator().manual_seed(0))
        save_file({**stored, "score.weight": score}, path, {"format": "pt"})
        config = self.spec.hf_config()
        config.num_labels = 1
        config.save_pretrained(self.spec.folder)

    def oracle(self, head: Head = "lm") -> MediaOracle:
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
        """Three requests per row, the last a continuation. `id // 10` is the row's number."""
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
        # Put similar requests next to each other.
        return sorted(requests, key=lambda request: request.id % 10 == 2)

    def check_rollout(self, engine: Rollout, oracle: MediaOracle) -> list[Completion]:
        completions = generate(engine, self.requests())
        self.check_completions(completions, oracle)
        return completions

    @torch.no_grad()
    def check_completions(self, completions: Sequence[Completion], oracle: MediaOracle) -> None:
        """The completions of `requests()` must have the log-probs of the oracle's current weights."""
        for request, completion in zip(self.requests(), completions, strict=True):
            row = request.id // 10
            response = torch.tensor([*request.prompt[len(self.prompts[row].ids) :], *completion.tokens])
            expected = oracle.row_outputs(row, response, request.sampling.temperature)[Column.LOGPROBS]
            found = torch.tensor(completion.logprobs)
            torch.testing.assert_close(found, expected[-len(found) :], rtol=0, atol=1e-4)

    def check_follows(self, engine: Rollout, changed: str) -> None:
        """Check that no cache survives an update of the weights whose names contain `changed`."""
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
        """Check that placeholders are never sampled, even when one is by far the likeliest token."""
        oracle, banned = self.oracle(), self.spec.media.placeholder_ids
        with torch.no_grad():
            rows = oracle.model.lm_head.weight
            for token, factor in zip(sorted(banned), (12, -12), strict=False):
                rows[token] = factor * rows[7]
        load_weights(engine, oracle.weights())
        free = [replace(request, sampling=Sampling()) for request in self.requests()]
        greedy = [replace(r, sampling=replace(r.sampling, temperature=0)) for r in self.requests()]
        found = [generate(engine, free), generate(engine, greedy), self.check_rollout(engine, oracle)]
        sampled = [bool(banned & {t for c in each for t in c.tokens}) for each in found]
        if sampled != [True, False, False]:
            raise AssertionError(f"placeholders when free, greedy and sampled: {sampled}")
