"""The gated delta net between Megatron's linear layers. Its own takes no packed samples."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn
from torch.nn.functional import silu

from rl_core.attention import Segments
from rl_core.recurrent import DeltaInputs, log_decay, scan
from rl_megatron.blocks import DeltaNet
from rl_megatron.modules.attention import run_core
from rl_megatron.modules.classes import LayerClasses
from rl_megatron.modules.context import Ulysses, zigzag_holdings
from rl_megatron.modules.inputs import AttentionInputs


class DeltaNetModule(nn.Module):
    def __init__(self, block: DeltaNet, classes: LayerClasses, **unused: Any) -> None:
        super().__init__()
        self._block, self._config = block, classes.config
        self._context_group = parallel_state.get_context_parallel_group()
        ranks = parallel_state.get_tensor_model_parallel_world_size()
        self._channels = [count // ranks for count in block.channels]
        self._rows = [count // ranks for count in block.rows.values()]
        self.dt_bias = classes.parameter(block.heads // ranks)
        self.A_log = classes.parameter(block.heads // ranks)
        self.filters = classes.parameter(sum(self._channels), 1, block.conv_width)
        self.linear_in = classes.column(block.hidden, sum(block.rows.values()))
        self.norm = classes.norm(block.norm, block.value_dim)
        self.linear_proj = classes.row(block.heads * block.value_dim, block.hidden)

    def forward(
        self, hidden: Tensor, packed_seq_params: AttentionInputs, **unused: Any
    ) -> tuple[Tensor, Tensor | None]:
        """[tokens / tensor-parallel ranks, 1, hidden] -> the same, and no bias."""
        projected, gate, strength, decay = self.linear_in(hidden)[0].squeeze(1).split(self._rows, 1)
        decay = log_decay(decay, self.dt_bias, self.A_log)
        core = partial(self._mix, packed_seq_params)
        mixed = run_core(self._config, core, projected, decay, strength.sigmoid(), self.filters[:, 0])
        gated = (self.norm(mixed).flatten(1) * silu(gate.float())).to(mixed.dtype)
        output: tuple[Tensor, Tensor | None] = self.linear_proj(gated[:, None])
        return output

    def _mix(
        self, inputs: AttentionInputs, projected: Tensor, decay: Tensor, strength: Tensor, filters: Tensor
    ) -> Tensor:
        """[local tokens, heads, value_dim]. A context-parallel rank scans all tokens of some heads."""
        group, key_dim = self._context_group, self._block.key_dim
        ranks, segments = group.size(), inputs.segments
        key_heads = self._channels[0] // key_dim // ranks
        if ranks == 1:
            return scan(DeltaInputs(projected, decay, strength, filters, key_heads, key_dim), segments)

        def by_rank(values: Tensor, widths: list[int]) -> Tensor:
            """[rows, columns] -> [ranks, rows, columns / ranks], with a share of each of these parts."""
            shares = [part.unflatten(1, (ranks, -1)) for part in values.split_with_sizes(widths, 1)]
            return torch.cat(shares, 2).transpose(0, 1)

        held, places = segments.plan(_arrivals, ranks, isinstance(inputs.context, Ulysses), decay.device)
        projected, decay, strength = (
            all_to_all(group, by_rank(values, widths).flatten(0, 1)).index_select(0, places)
            for values, widths in [
                (projected, self._channels),
                (decay, [decay.shape[1]]),
                (strength, [strength.shape[1]]),
            ]
        )
        filters = by_rank(filters.T, self._channels)[group.rank()].T
        mixed = scan(DeltaInputs(projected, decay, strength, filters, key_heads, key_dim), segments)
        returned: Tensor = all_to_all(group, mixed.index_select(0, held)).unflatten(0, (ranks, -1))
        return returned.transpose(0, 1).flatten(1, 2)


def _arrivals(segments: Segments, ranks: int, in_order: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens of one context-parallel rank after another, and each token's place among them."""
    held = torch.arange(segments.tokens) if in_order else torch.cat(zigzag_holdings(segments.tokens, ranks))
    return held.to(device), held.argsort().to(device)
