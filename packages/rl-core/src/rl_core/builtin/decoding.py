"""Two ways to advance waiting drafts: continuous batching, and a plain one that suits any causal model."""

from collections import deque
from itertools import accumulate, islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from rl_core.attachments import AttachmentEmbedder
from rl_core.attention import Segment, Segments
from rl_core.builtin.architecture import head_input
from rl_core.builtin.kv_cache import KVCache
from rl_core.builtin.picking import Draft, extend
from rl_core.errors import InputError
from rl_core.records import Request

PREFILL_TOKENS = 4096


def _next_family(waiting: deque[Draft], cache_tokens: int) -> list[Draft]:
    """The first waiting draft and those behind it with the same prompt, as many as an empty cache holds."""
    family = list(takewhile(waiting[0].is_like, islice(waiting, cache_tokens)))
    return family[: max(1, cache_tokens // max(draft.limit for draft in family))]


class BatchedDecoder:
    """A prompt is computed once for its samples, and a finished sample leaves the batch at once."""

    def __init__(
        self, model: PreTrainedModel, embedder: AttachmentEmbedder, vocab_size: int, cache_tokens: int
    ) -> None:
        self._model, self._vocab_size, self._cache_tokens = model, vocab_size, cache_tokens
        self._embedder, self._cache = embedder, KVCache()
        self.active: list[Draft] = []  # in the order of the cache's rows

    def step(self, waiting: deque[Draft]) -> list[Draft]:
        """Start what fits, or else decode one token. Returns the drafts that finished."""
        if families := self._admit(waiting):
            self._prefill(families)
        else:
            self._decode()
        finished = self._retire()
        if not self.active and not waiting:
            self.clear()
        return finished

    def clear(self) -> None:
        self.active, self._cache = [], KVCache()

    def _admit(self, waiting: deque[Draft]) -> list[list[Draft]]:
        families: list[list[Draft]] = []
        rows, tokens = len(self.active), 0
        length = max((draft.limit for draft in self.active), default=0)
        while waiting and tokens < PREFILL_TOKENS:
            family = _next_family(waiting, self._cache_tokens)
            longest = max(length, *(draft.limit for draft in family))
            if rows and (rows + len(family)) * longest > self._cache_tokens:
                break
            families.append([waiting.popleft() for _ in family])
            rows, length, tokens = rows + len(family), longest, tokens + len(family[0].request.prompt)
        if rows > self._cache.rows or length > self._cache.length:
            self._cache.resize(max(rows, min(rows + len(waiting), self._cache_tokens // length)), length)
        return families

    def _prefill(self, families: list[list[Draft]]) -> None:
        requests = [family[0].request for family in families]
        prompts = [request.prompt for request in requests]
        ends = list(accumulate(map(len, prompts)))
        segments = Segments(Segment(end - len(p), len(p)) for p, end in zip(prompts, ends, strict=True))
        owners = []
        for family in families:
            owners.append(range(len(self.active), len(self.active) + len(family)))
            self.active += family
        with head_input(self._model, lambda hidden: hidden[:, [end - 1 for end in ends]]):
            logits = self._logits(**self._packed(requests), attention=self._cache.prefill(segments, owners))
        extend(
            self.active[owners[0].start :],
            logits.repeat_interleave(self._tensor(list(map(len, families))), 0),
        )

    def _packed(self, requests: list[Request]) -> dict[str, Tensor]:
        """The model's arguments for these prompts, laid end to end."""
        tokens = self._tensor([[token for request in requests for token in request.prompt]])
        rows = [
            r.attachment.positions_of(len(r.prompt)) if r.attachment else torch.arange(len(r.prompt))[:, None]
            for r in requests
        ]
        axes = max(row.shape[1] for row in rows)
        positions = torch.cat([row.expand(-1, axes) for row in rows]).T.to(tokens.device)
        if not any(request.attachment for request in requests):
            return {"input_ids": tokens, "position_ids": positions}
        embedded = self._model.get_input_embeddings()(tokens)
        for request, own in zip(requests, embedded[0].split(list(map(len, rows))), strict=True):
            if request.attachment:
                own[request.attachment.slots.to(own.device)] = self._embedder.embed(request.attachment).to(
                    own
                )
        return {"inputs_embeds": embedded, "position_ids": positions}

    def _decode(self) -> None:
        written = self._written()
        attention = self._cache.decode(self._tensor(written), max(written) + 1, self._model.dtype)
        tokens = self._tensor([draft.tokens[-1:] for draft in self.active])
        positions = self._tensor([[n + draft.shift] for n, draft in zip(written, self.active, strict=True)])
        extend(self.active, self._logits(input_ids=tokens, position_ids=positions, attention=attention))

    def _retire(self) -> list[Draft]:
        """Fill the rows of finished drafts from the back, so that few rows move."""
        done = [draft.finish is not None for draft in self.active]
        finished = [draft for draft, is_done in zip(self.active, done, strict=True) if is_done]
        left = len(done) - len(finished)
        holes = [row for row in range(left) if done[row]]
        movers = [row for row in range(left, len(done)) if not done[row]]
        self._cache.move(movers, holes, max(self._written()))
        for hole, mover in zip(holes, movers, strict=True):
            self.active[hole] = self.active[mover]
        del self.active[left:]
        return finished

    def _written(self) -> list[int]:
        """Cached tokens in each row: all but the newest."""
        return [len(draft.request.prompt) + len(draft.tokens) - 1 for draft in self.active]

    def _logits(self, **inputs: Any) -> Tensor:
        output = self._model(**inputs, use_cache=False)
        logits: Tensor = output.logits.flatten(0, 1)[:, : self._vocab_size]
        return logits

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.device)


class PlainDecoder:
    """One prompt at a time through `generate`, which knows every kind of cache. We pick the tokens."""

    def __init__(self, model: PreTrainedModel, vocab_size: int, cache_tokens: int) -> None:
        self._model, self._vocab_size, self._cache_tokens = model, vocab_size, cache_tokens
        model.generation_config = GenerationConfig()  # the model's own would add its penalties
        self.active: list[Draft] = []  # always empty: a step runs its drafts to their end

    def step(self, waiting: deque[Draft]) -> list[Draft]:
        drafts = [waiting.popleft() for _ in _next_family(waiting, self._cache_tokens)]
        if drafts[0].request.attachment:
            raise InputError(f"{self._model.config.model_type} runs unpacked, and so can be given no media")

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, draft in enumerate(drafts) if draft.finish is None]
            extend([drafts[row] for row in rows], logits[rows, : self._vocab_size])
            picked = torch.tensor([draft.tokens[-1:] for draft in drafts], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, picked, 0.0)

        def is_done(tokens: Tensor, _: Tensor, **__: Any) -> Tensor:
            return torch.tensor([draft.finish is not None for draft in drafts], device=tokens.device)

        prompts = torch.tensor([drafts[0].request.prompt] * len(drafts), device=self._model.device)
        model: Any = self._model
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=max(draft.request.max_new_tokens for draft in drafts),
            logits_processor=LogitsProcessorList([pick]),
            stopping_criteria=StoppingCriteriaList([is_done]),
        )
        return drafts

    def clear(self) -> None:
        """Nothing is kept between steps."""
