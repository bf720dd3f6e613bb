"""Picking the next token of each unfinished sample."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_core.records import Completion, Finish, Request, Sampling


class Draft:
    """A request's tokens so far. It has its own random stream, so its batch-mates cannot change it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.random = np.random.default_rng(request.seed)
        self.shift = request.attachment.shift if request.attachment else 0

    @property
    def finish(self) -> Finish | None:
        if self.tokens and self.tokens[-1] in self.request.sampling.stop_ids:
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) >= self.request.max_new_tokens else None

    def is_like(self, other: "Draft") -> bool:
        """Whether the two have one prompt."""
        ours, theirs = self.request, other.request
        return ours.attachment is theirs.attachment and ours.prompt == theirs.prompt

    @property
    def limit(self) -> int:
        """The most tokens that it will ever hold, with the prompt."""
        return len(self.request.prompt) + self.request.max_new_tokens

    def completion(self, version: int) -> Completion:
        finish = Finish.ABORTED if self.finish is None else self.finish
        return Completion(self.request.id, tuple(self.tokens), tuple(self.logprobs), finish, version)


def extend(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Add one token to each draft, given logits [drafts, real vocabulary]."""
    by_sampling: dict[Sampling, list[int]] = {}
    for row, draft in enumerate(drafts):
        by_sampling.setdefault(draft.request.sampling, []).append(row)
    for sampling, rows in by_sampling.items():
        uniforms = torch.tensor([drafts[row].random.random() for row in rows], device=logits.device)
        tokens, logprobs = pick(logits if len(rows) == len(drafts) else logits[rows], sampling, uniforms)
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            drafts[row].tokens.append(token)
            drafts[row].logprobs.append(logprob)


def pick(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Invert each row's distribution at its uniform number. Returns tokens and their log-probs, [rows]."""
    logits = logits.float()
    probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).softmax(1)
    allowed = probs
    if sampling.banned_ids:
        banned = torch.tensor(sorted(sampling.banned_ids), device=logits.device)
        logits, allowed = logits.index_fill(1, banned, -torch.inf), probs.index_fill(1, banned, 0)
    if sampling.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        cumulative = _truncate(allowed, sampling).cumsum(1)
        total = cumulative[:, -1:]
        # Strictly below the total, so that rounding cannot select a token of probability 0. This is
        # `nextafter`, which an NPU would run on the host.
        drawn = (uniforms[:, None] * total).minimum(total * (1 - 2**-24))
        tokens = torch.searchsorted(cumulative, drawn, right=True).clamp_(max=probs.shape[1] - 1)
    return tokens.squeeze(1), probs.gather(1, tokens).log().squeeze(1)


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
