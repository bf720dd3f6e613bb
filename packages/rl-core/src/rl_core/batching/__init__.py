"""Packing samples with shared prompts, and splitting them by tokens."""

from rl_core.batching.budget import in_batch_order, packed_micro_batches, padded_micro_batches
from rl_core.batching.packing import Pack, pack

__all__ = ["Pack", "in_batch_order", "pack", "packed_micro_batches", "padded_micro_batches"]
