"""Speculative decoding that changes no sample: `rollout.draft_tokens`.

vLLM schedules the drafts, runs them and takes back those that fail. Its own rejection sampler would draw
other random numbers than a step without drafts, and has neither our log-probs nor min-p and banned ids. So
each position draws its token as it would anyway, and a draft is accepted only if it equals that token.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from rl_core.builtin.sampling import sample_next_tokens
from rl_core.records import Request, Sampling
from rl_core.seeds import derive_seed
from rl_vllm.sampling import on_device, uniforms

_LONG_MATCH, _SHORT_MATCH = 6, 3  # in tokens. A short match drafts no more tokens than it has matched
_REJECTED = -1  # as vLLM marks the unused places of a step's output


@dataclass
class _Group:
    """What the samples of one prompt, finished or not, have in common."""

    followers: dict[int, tuple[list[int], int]] = field(default_factory=dict)
    """By the hash of a run of tokens: the first text that had it, and where that went on."""
    unfinished: int = 0

    def note(self, text: list[int], start: int) -> None:
        """Take in the tokens of `text` from `start` on."""
        for size in (_LONG_MATCH, _SHORT_MATCH):
            for end in range(max(start, size), len(text)):
                self.followers.setdefault(hash(tuple(text[end - size : end])), (text, end))

    def guess(self, text: list[int], limit: int) -> list[int]:
        for size, most in ((_LONG_MATCH, limit), (_SHORT_MATCH, min(limit, _SHORT_MATCH))):
            if found := self.followers.get(hash(tuple(text[-size:]))):
                other, start = found
                return other[start : start + most]
        return []


@dataclass
class _Sample:
    request: Request
    seed: int
    text: list[int]  # the prompt, and the response so far
    group: _Group
    drafted: int = 0
    accepted: int = 0


class Drafter:
    """vLLM's proposer, which also takes over its model runner's sampling. vLLM builds it by name."""

    def __init__(self, vllm_config: Any) -> None:
        self._draft_tokens = vllm_config.speculative_config.num_speculative_tokens
        self._batch_size = vllm_config.scheduler_config.max_num_seqs
        self._samples: dict[str, _Sample] = {}  # by vLLM's own id
        self._own_ids: dict[int, str] = {}
        self._groups: dict[tuple[int, ...], _Group] = {}

    def load_model(self, target: Any) -> None:
        """vLLM calls it, for a proposer that has weights."""

    def attach(self, runner: Any, vocab_size: int) -> None:
        self._runner, self._vocab_size = runner, vocab_size
        runner._sample = self._sample
        # Or vLLM would give every sample a full draft of zeros as soon as one nears the longest length.
        runner.effective_drafter_max_model_len = runner.max_model_len + 2 * self._draft_tokens + 2

    def add(self, own_id: str, request: Request) -> None:
        text = list(request.prompt)
        if (group := self._groups.get(request.prompt)) is None:
            group = self._groups[request.prompt] = _Group()
            group.note(text, 0)
        group.unfinished += 1
        self._samples[own_id] = _Sample(request, derive_seed(request.seed), text, group)
        self._own_ids[request.id] = own_id

    def remove(self, request: Request) -> tuple[int, int]:
        """Returns how many tokens were drafted for it, and how many of those were accepted."""
        sample = self._samples.pop(self._own_ids.pop(request.id))
        sample.group.unfinished -= 1
        if not sample.group.unfinished:  # so no draft depends on an earlier step, which a resumed run lacks
            del self._groups[request.prompt]
        return sample.drafted, sample.accepted

    def propose(self, sampled: Sequence[list[int]], *_: Any, **__: Any) -> list[list[int]]:
        """Each running sample's draft, given its new tokens. It has none while its prompt is being computed.

        Drafts take only the places of the batch that no sample has, where the device would be idle.
        """
        samples = self._running()
        for sample, tokens in zip(samples, sampled, strict=True):
            sample.text += tokens
            sample.accepted += max(0, len(tokens) - 1)
            sample.group.note(sample.text, len(sample.text) - len(tokens))
        limit = min(self._draft_tokens, self._batch_size // len(samples) - 1)

        def draft(sample: _Sample) -> list[int]:
            left = len(sample.request.prompt) + sample.request.max_new_tokens - len(sample.text)
            return sample.group.guess(sample.text, max(0, min(limit, left - 1)))

        return [draft(sample) if tokens else [] for sample, tokens in zip(samples, sampled, strict=True)]

    def _running(self) -> list[_Sample]:
        return [self._samples[own_id] for own_id in self._runner.input_batch.req_ids]

    def _sample(self, logits: Tensor, drafts: Any) -> SamplerOutput:
        """`logits` has, for each sample in turn, a row for its latest token and one for each of its draft."""
        samples = self._running()
        counts = np.array(drafts.num_draft_tokens if drafts else [0] * len(samples))
        for sample, count in zip(samples, counts.tolist(), strict=True):
            sample.drafted += count
        tokens, logprobs = self._draw(logits[:, : self._vocab_size], samples, counts)

        # From here on [samples, longest draft + 1], in which a shorter draft repeats its last row.
        places = np.minimum(np.arange(counts.max() + 1), counts[:, None])
        rows = on_device((np.cumsum(counts + 1) - counts - 1)[:, None] + places, logits.device)
        tokens, logprobs = tokens[rows].int(), logprobs[rows]
        kept = tokens
        if drafts:
            fed = self._runner.input_ids.gpu[drafts.logits_indices][rows]
            agrees = (fed[:, 1:] == tokens[:, :-1]) & (rows[:, 1:] != rows[:, :-1])
            kept = tokens.clone()
            kept[:, 1:].masked_fill_((~agrees).cumsum(1) > 0, _REJECTED)
        ranks = torch.zeros_like(tokens).flatten()  # nothing reads them
        return SamplerOutput(kept, LogprobsTensors(tokens.view(-1, 1), logprobs.view(-1, 1), ranks))

    def _draw(self, logits: Tensor, samples: Sequence[_Sample], counts: Any) -> tuple[Tensor, Tensor]:
        """Each row's token and log-prob, from the number that a step without drafts has at its position."""
        ends = np.cumsum(counts + 1)
        lengths = self._runner.optimistic_seq_lens_cpu[: len(samples)].numpy()  # with the drafts
        positions = np.repeat(lengths - ends + 1, counts + 1) + np.arange(len(logits))
        seeds = np.repeat(np.array([sample.seed for sample in samples], np.uint64), counts + 1)
        numbers = on_device(uniforms(seeds, positions.astype(np.uint64)), logits.device)

        by_sampling: dict[Sampling, list[int]] = defaultdict(list)
        rows = iter(range(len(logits)))
        for sample, count in zip(samples, counts.tolist(), strict=True):
            by_sampling[sample.request.sampling] += islice(rows, count + 1)
        if len(by_sampling) == 1:
            return sample_next_tokens(logits, samples[0].request.sampling, numbers)
        tokens, logprobs = torch.empty_like(numbers, dtype=torch.int64), torch.empty_like(numbers)
        for sampling, members in by_sampling.items():
            own = on_device(np.array(members), logits.device)
            tokens[own], logprobs[own] = sample_next_tokens(logits[own], sampling, numbers[own])
        return tokens, logprobs
