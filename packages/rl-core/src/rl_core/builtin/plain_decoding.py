"""Advancing waiting drafts in a way that suits any causal model."""

from collections import deque
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from rl_core.builtin.picking import Draft, extend
from rl_core.builtin.rotary import RotaryByRow
from rl_core.errors import InputError
from rl_core.notices import say_once


class PlainDecoder:
    """One prompt at a time through `generate`, which knows every kind of cache. We pick the tokens."""

    def __init__(self, model: PreTrainedModel, vocab_size: int, cache_tokens: int) -> None:
        self._model, self._vocab_size, self._cache_tokens = model, vocab_size, cache_tokens
        model.generation_config = GenerationConfig()  # the model's own would add its penalties
        self._thresholds = RotaryByRow(model).thresholds
        self.active: list[Draft] = []  # always empty: a step runs its drafts to their end

    def step(self, waiting: deque[Draft]) -> list[Draft]:
        family = list(takewhile(waiting[0].is_like, islice(waiting, self._cache_tokens)))
        most = max(1, self._cache_tokens // max(draft.limit for draft in family))
        drafts = [waiting.popleft() for _ in family[:most]]
        if drafts[0].request.attachment:
            raise InputError(f"{self._model.config.model_type} runs unpacked, and so can be given no media")
        while unfinished := [draft for draft in drafts if draft.finish is None]:
            self._generate(unfinished)
        start = len(drafts[0].request.prompt)
        end = start + max(len(draft.tokens) for draft in drafts)
        for kind, threshold in self._thresholds.items():
            if threshold < end and (start <= threshold or kind == "dynamic"):
                say_once(
                    f"A sample grew past {threshold} tokens, where this model's RoPE changes its frequencies."
                    " As in transformers, training uses those of the final length for all of its tokens, so"
                    " their log-probs differ from the sampled ones. rollout/logprob_gap shows by how much."
                )
        return drafts

    def clear(self) -> None:
        """Nothing is kept between steps."""

    def _generate(self, drafts: list[Draft]) -> None:
        """Continue drafts of one length to their end, or to where LongRoPE makes the cached keys stale."""

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, draft in enumerate(drafts) if draft.finish is None]
            extend([[drafts[row]] for row in rows], logits[rows, : self._vocab_size])
            picked = torch.tensor([draft.tokens[-1:] for draft in drafts], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, picked, 0.0)

        def is_done(tokens: Tensor, _: Tensor, **__: Any) -> Tensor:
            return torch.tensor([draft.finish is not None for draft in drafts], device=tokens.device)

        prompts = torch.tensor([[*d.request.prompt, *d.tokens] for d in drafts], device=self._model.device)
        end = max(draft.limit for draft in drafts)
        if prompts.shape[1] <= (switch := self._thresholds.get("longrope", 0)):
            end = min(end, switch + 1)
        model: Any = self._model
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=end - prompts.shape[1],
            logits_processor=LogitsProcessorList([pick]),
            stopping_criteria=StoppingCriteriaList([is_done]),
        )
