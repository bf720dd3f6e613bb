"""The routes of an episode's turns, which its record keeps."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from rl_core.agents.service import Turn
from rl_core.routing import RouteChain


@dataclass
class TurnRoutes:
    """For each finished turn, those of its context and its tokens. What turns share is stored once."""

    keys: list[str] = field(default_factory=list)
    """The turns' names in the record, in the order of the chain."""
    chain: RouteChain = field(default_factory=RouteChain)

    def add(self, key: str, turn: Turn, routes: Tensor, ended: Mapping[str, Turn]) -> None:
        """`ended` has the turns before it.

        An engine may run an earlier turn's tokens again, and round differently. Under the same weights they
        keep the routes that they were sampled with. Under newer weights they take the new ones.
        """
        routes = routes[: len(turn.context) + len(turn.sampled.tokens) - 1]
        earlier = ended.get(self.keys[-1]) if self.keys else None
        if earlier and self.chain.last is not None and _continues(turn, earlier):
            routes = torch.cat([self.chain.last, routes[len(self.chain.last) :]])
        self.keys.append(key)
        self.chain.add(routes)

    def whole(self) -> dict[str, Tensor]:
        return dict(zip(self.keys, self.chain.whole(), strict=True))

    def as_json(self) -> dict[str, Any]:
        tensors = {key: further for key, (_, further) in zip(self.keys, self.chain.links, strict=True)}
        kept = [kept for kept, _ in self.chain.links]
        return {"keys": self.keys, "kept": kept, "further": base64.b64encode(save(tensors)).decode()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> TurnRoutes:
        tensors, chain = load(base64.b64decode(saved["further"])), RouteChain()
        chain.links = [(kept, tensors[key]) for key, kept in zip(saved["keys"], saved["kept"], strict=True)]
        for routes in chain.whole():
            chain.last = routes
        return cls(saved["keys"], chain)


def _continues(turn: Turn, earlier: Turn) -> bool:
    """Whether it extends the earlier turn, under the same weights."""
    held = (*earlier.context, *earlier.sampled.tokens)
    same_weights = turn.sampled.versions[-1] == earlier.sampled.versions[-1]
    return same_weights and turn.media is earlier.media and turn.context[: len(held)] == held
