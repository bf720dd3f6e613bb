"""The blocks that families build their layers from. Nothing here imports Megatron until a module is built."""

from rl_megatron.blocks.attention import Attention as Attention
from rl_megatron.blocks.block import Block as Block
from rl_megatron.blocks.block import Norm as Norm
from rl_megatron.blocks.delta_net import DeltaNet as DeltaNet
from rl_megatron.blocks.experts import Experts as Experts
from rl_megatron.blocks.latent_attention import LatentAttention as LatentAttention
from rl_megatron.blocks.mlp import Mlp as Mlp
