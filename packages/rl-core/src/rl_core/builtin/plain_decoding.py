"""The fallback decoder, for any causal model."""

from collections import deque
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from rl_core.builtin.rotary import RotaryByRow
from rl_core.builtin.routers import RouteRecorder
from rl_core.builtin.sampling import SequenceState, extend
from rl_core.errors import InputError, warn_once
from rl_core.routing import in_order


class PlainDecoder:
    """Runs one prompt at a time through `generate`, which supports every kind of cache, with our sampling."""

    def __init__(
        self, model: PreTrainedModel, vocab_size: int, cache_tokens: int, routers: RouteRecorder | None
    ) -> None:
        self._routers = routers
        self._model, self._vocab_size, self._cache_tokens = model, vocab_size, cache_tokens
        model.generation_config = GenerationConfig()  # the model's own would add its penalties
        self._thresholds = RotaryByRow(model).thresholds
        self.active: list[SequenceState] = []  # always empty: a step runs its sequences to their end

    def enqueue(self, sequences: Sequence[SequenceState], waiting: deque[SequenceState]) -> None:
        if any(sequence.request.continues for sequence in sequences):
            warn_once(
                f"{self._model.config.model_type} runs unpacked, so each turn of an episode computes the"
                " earlier turns again. rollout.backend: vllm may be faster."
            )
        waiting.extend(sequences)

    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        group = list(takewhile(waiting[0].same_prompt, islice(waiting, self._cache_tokens)))
        most = max(1, self._cache_tokens // max(sequence.limit for sequence in group))
        sequences = [waiting.popleft() for _ in group[:most]]
        if sequences[0].request.attachment:
            raise InputError(f"{self._model.config.model_type} runs unpacked, and so can be given no media")
        while unfinished := [sequence for sequence in sequences if sequence.finish is None]:
            self._generate(unfinished)
        start = len(sequences[0].request.prompt)
        end = start + max(len(sequence.tokens) for sequence in sequences)
        for kind, threshold in self._thresholds.items():
            if threshold < end and (start <= threshold or kind == "dynamic"):
                warn_once(
                    f"A sample grew past {threshold} tokens, where this model's RoPE changes its frequencies."
                    " As in transformers, training uses those of the final length for all of its tokens, so"
                    " their log-probs differ from the sampled ones. rollout/logprob_gap shows by how much."
                )
        return sequences

    def clear(self) -> None:
        """Nothing is kept between steps."""

    def _generate(self, sequences: list[SequenceState]) -> None:
        """Continue sequences of equal length to their end, or until LongRoPE makes the cached keys stale."""

        passes: list[Tensor] = []  # the routes of each, [sequences, tokens, layers, experts per token]

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            if self._routers:
                passes.append(self._routers.take().unflatten(0, (len(sequences), -1)))
            rows = [row for row, sequence in enumerate(sequences) if sequence.finish is None]
            extend([[sequences[row]] for row in rows], logits[rows, : self._vocab_size])
            picked = torch.tensor([sequence.tokens[-1:] for sequence in sequences], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, picked, 0.0)

        def is_done(tokens: Tensor, _: Tensor, **__: Any) -> Tensor:
            return torch.tensor([sequence.finish is not None for sequence in sequences], device=tokens.device)

        prompts = torch.tensor([[*d.request.prompt, *d.tokens] for d in sequences], device=self._model.device)
        end = max(sequence.limit for sequence in sequences)
        if prompts.shape[1] <= (switch := self._thresholds.get("longrope", 0)):
            end = min(end, switch + 1)
        model: Any = self._model
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            use_cache=True,
            max_new_tokens=end - prompts.shape[1],
            logits_processor=LogitsProcessorList([pick]),
            stopping_criteria=StoppingCriteriaList([is_done]),
        )
        for sequence, routes in zip(sequences, torch.cat(passes, 1), strict=True) if passes else ():
            sequence.routes = in_order(routes[: sequence.length - 1])
