"""Pass media to vLLM's language model as prompt embeddings and position ids.

vLLM's own multimodal models would run the tower again, and accept embeddings only for some families.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rl_core.errors import InputError
from rl_core.records import Attachment, Request


class PromptBuilder:
    """Builds vLLM's prompt inputs, and gives its model runner their mRoPE position ids."""

    def __init__(self, runner: Any, embed: Callable[[Attachment], Tensor]) -> None:
        self._embed, self._axes = embed, len(runner.mrope_positions.cpu) if runner.uses_mrope else 1
        self._latest: tuple[Attachment, Tensor] | None = None  # a group's requests are consecutive
        self._requests: dict[str, Request] = {}  # by vLLM's own id
        runner._init_mrope_positions = self._set_positions

    def of(self, request: Request) -> dict[str, Any]:
        tokens, attachment = list(request.prompt), request.attachment
        if attachment is None:
            return {"type": "token", "prompt_token_ids": tokens}
        counted = bool((attachment.positions == torch.arange(len(attachment.positions))[:, None]).all())
        if not counted and (self._axes == 1 or attachment.positions.shape[1] not in (1, self._axes)):
            raise InputError(f"request {request.id} has position ids that vLLM cannot give this model")
        is_token = torch.ones(len(tokens), dtype=torch.bool).index_fill_(0, attachment.slots, False)
        prompt = {
            "type": "embeds",
            "prompt_token_ids": tokens,
            "is_token_ids": is_token.tolist(),
            "prompt_embeds": self._spread(attachment, len(tokens))[: len(tokens)],
        }
        if not counted:  # the prefix cache ignores position ids, in which two videos may differ
            prompt["cache_salt"] = hashlib.sha256(attachment.positions.numpy().tobytes()).hexdigest()
        return prompt

    def added(self, request: Request, own_id: str) -> None:
        self._requests[own_id] = request

    def clear(self) -> None:
        """Drop cached embeddings. Called when nothing is pending, and so before the weights change."""
        self._latest, self._requests = None, {}

    def _spread(self, attachment: Attachment, tokens: int) -> Tensor:
        """Embeddings with a row for every token, as vLLM needs. A group's requests share one tensor."""
        if self._latest is None or self._latest[0] is not attachment:
            embeds = self._embed(attachment).cpu()
            rows = embeds.new_zeros(tokens, embeds.shape[1]).index_copy_(0, attachment.slots, embeds)
            self._latest = attachment, rows
        elif (missing := tokens - len(self._latest[1])) > 0:  # a later turn
            self._latest = attachment, pad(self._latest[1], (0, 0, 0, missing))
        return self._latest[1]

    def _set_positions(self, state: Any) -> None:
        request = self._requests[state.req_id]
        positions, shift = torch.arange(len(request.prompt))[:, None], 0
        if attachment := request.attachment:
            positions, shift = attachment.positions_of(len(request.prompt)), attachment.shift
        state.mrope_positions, state.mrope_position_delta = positions.T.expand(self._axes, -1), shift
