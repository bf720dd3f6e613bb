"""Sequence packing with prefix sharing, and micro-batching by token budget."""

from rl_core.batching.budget import in_batch_order as in_batch_order
from rl_core.batching.budget import packed_micro_batches as packed_micro_batches
from rl_core.batching.budget import padded_micro_batches as padded_micro_batches
from rl_core.batching.packing import Pack as Pack
from rl_core.batching.packing import pack as pack
