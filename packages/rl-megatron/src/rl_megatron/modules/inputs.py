"""One rank's share of a micro-batch, on its device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from rl_core.attention import Segments
from rl_core.batching import Pack, pack
from rl_core.config import Head
from rl_core.errors import warn_once
from rl_core.records import Batch
from rl_core.routing import Replay
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.modules.context import Context, Ring, Ulysses, Whole, Zigzag
from rl_megatron.rotary import Angles, Rotary


@dataclass(kw_only=True)
class AttentionInputs(PackedSeqParams):  # type: ignore[misc]
    """Attention's inputs and the routes, in the one argument that Megatron passes down unchanged."""

    context: Context
    segments: Segments  # of the whole pack
    angles: Callable[[Rotary], Angles]  # at this rank's tokens, computed once for all layers
    replay: Replay | None = None
    qkv_format: str = "thd"


@dataclass(frozen=True)
class LocalTokens:
    """The entries of a list of tokens that this rank holds. Both are int64 [held]."""

    entries: Tensor  # indices into the list
    tokens: Tensor  # indices into the rank's tokens


@dataclass(frozen=True)
class StageInputs:
    pack: Pack  # the whole micro-batch
    tokens: Tensor  # int64 [local tokens]
    packing: AttentionInputs
    reads: LocalTokens
    embed_slots: LocalTokens  # indexed within this rank's sequence-parallel share of the tokens


def between_layers(context: Context) -> Tensor:
    """Pack indices of the tokens that this rank holds between layers (sequence parallelism)."""
    group = parallel_state.get_tensor_model_parallel_group()
    held: Tensor = context.held.chunk(group.size())[group.rank()]
    return held


@dataclass(frozen=True)
class Packer:
    config: MegatronTrainerConfig
    head: Head
    dtype: torch.dtype
    device: torch.device
    two_way_media: bool

    def __call__(self, samples: Batch, pad_id: int | None) -> StageInputs:
        packed = self._pack(samples)
        if self.head == "score":
            packed = packed.scored_before_padding(pad_id)
        context = self._context(packed)
        indices = torch.full_like(packed.tokens, -1)
        indices[context.held] = torch.arange(len(context.held))

        def local_tokens(tokens: Tensor, part: int = 0, parts: int = 1) -> LocalTokens:
            size = len(context.held) // parts
            local = indices[tokens] - part * size
            entries = ((local >= 0) & (local < size)).nonzero().squeeze(1)
            return LocalTokens(entries.to(self.device), local[entries].to(self.device))

        angles = cache(partial(self._angles, packed.positions[context.held].to(self.device)))
        replay = None if packed.routes is None else Replay(packed, between_layers(context), self.device)
        return StageInputs(
            pack=packed.to(self.device),
            tokens=packed.tokens[context.held].to(self.device),
            packing=AttentionInputs(context=context, segments=packed.segments, angles=angles, replay=replay),
            reads=local_tokens(packed.reads),
            embed_slots=local_tokens(
                packed.embed_slots,
                parallel_state.get_tensor_model_parallel_rank(),
                self.config.tensor_parallel,
            ),
        )

    def _pack(self, samples: Batch) -> Pack:
        config = self.config
        packed = partial(
            pack, samples, self.head, share_prefix=config.shares_prompts, two_way_media=self.two_way_media
        )
        if config.tp_comm_overlap and torch.is_grad_enabled():  # its buffers take one length only
            if len((padded := packed(multiple_of=config.padded_tokens)).tokens) == config.padded_tokens:
                return padded
            warn_once(
                "A sample is longer than trainer.micro_batch_tokens, and so runs without tp_comm_overlap."
            )
        return packed(multiple_of=config.token_multiple)

    def _angles(self, positions: Tensor, rotary: Rotary) -> Angles:
        angles = rotary.at(positions, self.dtype)
        if not self.config.ascend.fused_rotary:
            return angles
        from rl_megatron.modules.ascend import FusedAngles

        return FusedAngles.of(angles)

    def _context(self, packed: Pack) -> Context:
        group = parallel_state.get_context_parallel_group()
        if group.size() == 1:
            return Whole(packed.segments)
        if self.config.context_split == "ulysses":
            return Ulysses(packed.segments, group)
        split = Ring if self.config.context_split == "ring" else Zigzag
        return split(packed.segments, group, self.device)
