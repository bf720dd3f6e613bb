"""Weights as shards in Hugging Face coordinates: moving them between layouts, to files and back."""

from rl_core.weights.export import export_model as export_model
from rl_core.weights.geometry import copy_overlap as copy_overlap
from rl_core.weights.shard_files import ShardFiles as ShardFiles
from rl_core.weights.shard_files import begin_shards as begin_shards
from rl_core.weights.shard_files import write_shards as write_shards
from rl_core.weights.transfer import Transfer as Transfer
