"""Weights as shards in Hugging Face coordinates: moving them between layouts, to files and back."""

from rl_core.weights.export import export_model
from rl_core.weights.geometry import copy_overlap
from rl_core.weights.reading import ShardFiles
from rl_core.weights.transfer import Transfer
from rl_core.weights.writing import write_shards

__all__ = ["ShardFiles", "Transfer", "copy_overlap", "export_model", "write_shards"]
