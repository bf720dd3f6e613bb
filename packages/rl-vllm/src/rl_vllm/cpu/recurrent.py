"""The gated delta net on a CPU, over vLLM's paged states."""

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _resolve_layer_name

from rl_core.recurrent import DeltaInputs, DeltaState, log_decay, step


def delta_net(projected: Tensor, strength: Tensor, decay: Tensor, output: Tensor, name: Any) -> None:
    """Advance all of a step's requests together, a token at a time. The signature is that of vLLM's kernel.

    projected [tokens, channels]; strength and decay [tokens, heads], before their activations;
    output [tokens, heads, value_dim].
    """
    context: Any = get_forward_context()
    if context.attn_metadata is None:  # a dummy batch
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    batch = context.attn_metadata[layer.prefix]
    windows, memories = layer.kv_cache
    windows = windows.mT if is_conv_state_dim_first() else windows
    # The longest first, so that the requests that still have a token are a slice.
    counts, order = batch.non_spec_query_start_loc.diff().sort(descending=True)
    starts, blocks = batch.non_spec_query_start_loc[order], batch.non_spec_state_indices_tensor[order]
    state = DeltaState(windows[blocks].to(projected.dtype), memories[blocks].mT.float().contiguous())
    for part in state if batch.has_initial_state is not None else ():
        part[~batch.has_initial_state[order]] = 0
    gates = log_decay(decay, layer.dt_bias, layer.A_log), strength.sigmoid()
    shape = layer.conv1d.weight.flatten(1), layer.num_k_heads // layer.tp_size, layer.head_k_dim
    for place in range(int(counts[0])):
        rows = starts[counts > place] + place
        inputs = DeltaInputs(projected[rows], gates[0][rows], gates[1][rows], *shape)
        output[rows] = step(inputs, DeltaState(*(part[: len(rows)] for part in state)))
    windows[blocks], memories[blocks] = state.window.to(windows.dtype), state.memory.mT.to(memories.dtype)
