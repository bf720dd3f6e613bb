"""Routing replay: a trainer gives each token the experts that the engine gave it.

A sequence's *routes* are [tokens - 1, layers with experts, experts per token]. Its last token has none, since
it was sampled and never run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_core.batching import Pack, shared_rows
from rl_core.stats import Stat, Stats

FAMILIES = (
    *("deepseek_v3", "glm4_moe", "gpt_oss", "mixtral", "olmoe"),
    *("qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next"),
)
"""The language models whose layers of experts and whose routers' weights are known."""


class ExpertShape(NamedTuple):
    layers: tuple[int, ...]
    experts: int
    per_token: int = 1

    @property
    def dtype(self) -> torch.dtype:
        """Of its routes."""
        return torch.uint8 if self.experts <= 256 else torch.int16


def expert_shape(model: Any) -> ExpertShape | None:
    """From a text config, by the fields that DeepSeek, Qwen and Mixtral use. None for a dense model."""
    counts = (getattr(model, name, None) for name in ("n_routed_experts", "num_experts", "num_local_experts"))
    if not (experts := next(filter(None, counts), None)):
        return None
    dense, every = getattr(model, "mlp_only_layers", None) or (), getattr(model, "decoder_sparse_step", 1)
    layers = range(getattr(model, "first_k_dense_replace", 0), model.num_hidden_layers)
    sparse = tuple(i for i in layers if i not in dense and (i + 1) % every == 0)
    return ExpertShape(sparse, experts, getattr(model, "num_experts_per_tok", 1)) if sparse else None


def family_obstacle(model: Any) -> str | None:
    """Why no backend can replay the routes of the model with this text config."""
    if expert_shape(model) is None:
        return "the model has no experts"
    if model.model_type not in FAMILIES:
        return f"it is written for {', '.join(FAMILIES)}, and the model is a {model.model_type}"
    if not type(model).__module__.startswith("transformers."):
        return "the model comes with code of its own, whose routers are not known"
    return None


def in_order(routes: Tensor) -> Tensor:
    """On the host, with each token's experts sorted, so that the same choice always has the same bytes."""
    return routes.cpu().sort(2).values


@dataclass
class RouteChain:
    """The routes of several sequences. Each is stored without the beginning that it shares with the last."""

    last: Tensor | None = None
    """The routes that the next sequence is compared with."""
    links: list[tuple[int, Tensor]] = field(default_factory=list)
    """For each sequence, how many routes it keeps of the one before it, and its further routes."""

    def add(self, routes: Tensor) -> None:
        kept = 0 if self.last is None else shared_rows(self.last, routes)
        self.links.append((kept, routes[kept:].clone()))
        self.last = routes

    def whole(self, first: Tensor | None = None) -> Iterator[Tensor]:
        """Each sequence's routes. `first` is what `last` was at the start."""
        before = first
        for kept, further in self.links:
            yield (before := torch.cat([before[:kept], further]) if kept and before is not None else further)


class Replay:
    """A micro-batch's routes, at the tokens that this rank's routers see."""

    def __init__(self, pack: Pack, held: Tensor, device: torch.device) -> None:
        """`pack` is on the host. `held` has each such token's index in it, or -1 for padding."""
        assert pack.routes is not None
        self._routes, self._held = pack.routes[held].to(device), held.to(device)
        self._tokens = len(pack.tokens)
        outputs = pack.reads[pack.outputs[pack.outputs < len(pack.reads)]]
        self._counted = outputs[pack.routes[outputs, 0, 0] >= 0].to(device)
        self._differs = torch.zeros(len(held), dtype=torch.bool, device=device)

    def experts(self, layer: int) -> Tensor:
        """int64 [tokens, experts per token], with -1 for the tokens that have no route."""
        return self._routes[:, layer].long()

    def note(self, differs: Tensor) -> None:
        """bool [tokens]: where one layer's router would have chosen other experts."""
        self._differs |= differs

    def rerouted(self) -> Tensor:
        """bool, for each output that has a route: whether that was noted of the token which predicts it."""
        whole = self._differs.new_zeros(self._tokens + 1)  # padding lands on the last
        whole[self._held] = self._differs
        return whole[self._counted]


def rerouted_stats(rerouted: Tensor) -> Stats:
    """The metric, from `Replay.rerouted` over all layers and ranks."""
    return {"rerouted_share": Stat("mean", int(rerouted.sum()), len(rerouted))} if len(rerouted) else {}
