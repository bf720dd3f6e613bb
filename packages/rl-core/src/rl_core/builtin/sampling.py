"""Sampling the next token of each unfinished sequence."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_core import gpu
from rl_core.records import Completion, Finish, Request, Sampling
from rl_core.stop_strings import StopWatcher

_BLOCK = 128  # divides most vocabularies
_SPARE_UNIFORMS = 32


class SequenceState:
    """A request's tokens so far. It has its own random generator, so it is independent of its batch."""

    def __init__(self, request: Request, watcher: StopWatcher | None = None) -> None:
        self.request = request
        self._watcher, self._met_stop_string = watcher, False
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.routes: Tensor | None = None  # with routing replay, once it has finished
        self.ahead: list[tuple[int, float]] = []  # next tokens and log-probs that drafts have given early
        self.drafted = self.accepted = 0
        self._random, self._uniforms = np.random.default_rng(request.seed), list[float]()
        self._first_position = len(request.prompt) + (request.attachment.shift if request.attachment else 0)

    @property
    def context(self) -> tuple[int, ...]:
        """The prompt and the tokens so far."""
        return (*self.request.prompt, *self.tokens) if self.tokens else self.request.prompt

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def position(self) -> int:
        """The position id of the newest token."""
        return self._first_position + len(self.tokens) - 1

    @property
    def finish(self) -> Finish | None:
        if self._met_stop_string or (self.tokens and self.tokens[-1] in self.request.sampling.stop_ids):
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) >= self.request.max_new_tokens else None

    def uniforms(self, count: int) -> list[float]:
        """The numbers that draw the next unknown tokens. Each depends only on the seed and its position."""
        first = len(self.tokens) + len(self.ahead)
        if (missing := first + count - len(self._uniforms)) > 0:
            self._uniforms += self._random.random(missing + _SPARE_UNIFORMS).tolist()
        return self._uniforms[first : first + count]

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self._watcher:
            self._met_stop_string = self._watcher.stops_at(token)

    def take(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Append tokens, up to the first stop id, stop string or `max_new_tokens`."""
        stop_ids = self.request.sampling.stop_ids
        end = next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
        end = min(end, self.request.max_new_tokens - len(self.tokens))
        if self._watcher and (met := self._watcher.find(tokens[:end])):
            end, self._met_stop_string = met, True
        self.tokens += tokens[:end]
        self.logprobs += logprobs[:end]

    def same_prompt(self, other: "SequenceState") -> bool:
        """Whether both have the same prompt and media."""
        ours, theirs = self.request, other.request
        return ours.attachment is theirs.attachment and ours.prompt == theirs.prompt

    @property
    def limit(self) -> int:
        """The longest that prompt and response together can get."""
        return len(self.request.prompt) + self.request.max_new_tokens

    def completion(self, version: int) -> Completion:
        finish = Finish.ABORTED if self.finish is None else self.finish
        tokens, logprobs = tuple(self.tokens), tuple(self.logprobs)
        drafts = self.drafted, self.accepted
        return Completion(self.request.id, tokens, logprobs, finish, version, self.routes, *drafts)


def extend(decode_rows: Sequence[Sequence[SequenceState]], logits: Tensor) -> None:
    """Sample one token for each sequence. Each of `decode_rows` has a row of logits [rows, vocabulary]."""
    by_sampling: defaultdict[Sampling, dict[SequenceState, int]] = defaultdict(dict)
    for row, decode_row in enumerate(decode_rows):
        for sequence in decode_row:
            by_sampling[sequence.request.sampling][sequence] = row
    for sampling, members in by_sampling.items():
        rows = torch.tensor(list(members.values()), device=logits.device)
        uniforms = torch.tensor([sequence.uniforms(1)[0] for sequence in members], device=logits.device)
        if len(by_sampling) == 1:
            tokens, logprobs = sample_next_tokens(logits, sampling, uniforms, rows)
        else:
            tokens, logprobs = sample_next_tokens(logits[rows], sampling, uniforms)
        for sequence, token, logprob in zip(members, tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.append(token, logprob)


def sample_next_tokens(
    logits: Tensor, sampling: Sampling, uniforms: Tensor, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Sample by inverse CDF, one token per uniform number. Returns tokens and log-probs, shaped alike.

    `uniforms` is [draws] or [draws, numbers]. `rows` gives each draw's row of `logits`; by default its own.
    """
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    numbers = uniforms.view(len(rows), -1)
    if _is_plain(sampling) and gpu.has_kernels(logits.device):
        from rl_core.gpu.logits import draw

        tokens, logprobs = draw(logits, sampling.temperature, numbers, rows)
        return tokens.view_as(uniforms), logprobs.view_as(uniforms)
    tempered, allowed = _tempered(logits, sampling)
    probs = allowed.softmax(1, dtype=torch.float32)
    if sampling.temperature == 0:
        tokens = allowed.argmax(1)[rows, None].expand_as(numbers)
    else:
        tokens = _invert(_truncate(probs, sampling), rows, numbers)
    if sampling.banned_ids:  # banned ids keep their probability, as in the trainer
        logprobs = tempered.log_softmax(1, dtype=torch.float32)[rows[:, None], tokens]
    else:
        logprobs = probs[rows[:, None], tokens].log()
    return tokens.view_as(uniforms), logprobs.view_as(uniforms)


def guess_next_tokens(logits: Tensor, sampling: Sampling, uniforms: Tensor, rows: Tensor) -> Tensor:
    """Those of `sample_next_tokens` for [draws, numbers], up to rounding, with far fewer operators."""
    _, allowed = _tempered(logits, sampling)
    if sampling.temperature == 0:
        return allowed.argmax(1)[rows, None].expand_as(uniforms)
    ends = _truncate(allowed.softmax(1), sampling).cumsum_(1).index_select(0, rows)
    return torch.searchsorted(ends, uniforms * ends[:, -1:]).clamp_(max=ends.shape[1] - 1)


def _is_plain(sampling: Sampling) -> bool:
    """Whether it draws from the whole tempered distribution."""
    truncates = sampling.top_k is not None or sampling.top_p < 1 or sampling.min_p > 0
    return sampling.temperature > 0 and not truncates and not sampling.banned_ids


def _tempered(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """With and without the banned ids."""
    tempered = logits if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    if not sampling.banned_ids:
        return tempered, tempered
    return tempered, tempered.index_fill(1, _on_device(sampling.banned_ids, logits.device), -torch.inf)


@cache  # a CUDA graph cannot upload, and keeps this tensor's address
def _on_device(ids: frozenset[int], device: torch.device) -> Tensor:
    return torch.tensor(sorted(ids), device=device)


def _invert(weights: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Pick a block, then a token in it. A cumulative sum over the whole vocabulary is slow and less exact."""
    size = weights.shape[1]
    blocks = pad(weights, (0, -size % _BLOCK)) if size % _BLOCK else weights
    blocks = blocks.unflatten(1, (-1, _BLOCK))
    ends = _running_sum(blocks.sum(2))[rows]
    block, drawn = _locate(ends, uniforms * ends[:, -1:])
    rest = drawn - pad(ends, (1, 0)).gather(1, block)
    within, _ = _locate(_running_sum(blocks[rows[:, None], block].flatten(0, 1)), rest.view(-1, 1))
    return (block * _BLOCK + within.view_as(block)).clamp_(max=size - 1)


def _running_sum(weights: Tensor) -> Tensor:
    """A cumulative sum in which a zero weight gets no interval, despite an accelerator's rounding."""
    return weights.cumsum(1).where(weights > 0, 0).cummax(1).values


def _locate(ends: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
    """The interval of each row that holds `drawn` [rows, n], and `drawn` clamped below the row's total."""
    # Stay strictly below the total, so that rounding cannot select an empty interval. This replaces
    # `nextafter`, which an NPU would run on the host.
    drawn = drawn.minimum(ends[:, -1:] * (1 - 2**-24))
    return torch.searchsorted(ends, drawn, right=True).clamp_(max=ends.shape[1] - 1), drawn


def _truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero what top-k, then top-p, then min-p remove. Tokens that tie with the last one kept stay."""
    if sampling.top_k is not None or sampling.top_p < 1:
        best = probs.topk(min(sampling.top_k or probs.shape[1], probs.shape[1])).values
        if sampling.top_p < 1:
            before = best.cumsum(1) - best
            best = best.where(before < sampling.top_p * best.sum(1, keepdim=True), torch.inf)
        probs = probs * (probs >= best.amin(1, keepdim=True))
    if sampling.min_p > 0:
        probs = probs * (probs >= sampling.min_p * probs.amax(1, keepdim=True))
    return probs
