"""The attention and MLP modules of Llama-like models, with Triton kernels between their linear layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from rl_core import gpu
from rl_core.attention import Options

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")  # as the names of transformers' classes begin


def fuse_layers(model: nn.Module) -> None:
    """The modules keep transformers' code on other devices, and for any attention but the packed one."""
    forwards: dict[str, Callable[..., Any]] = {f"{name}Attention": _attention for name in _FAMILIES}
    forwards |= {f"{name}MLP": _mlp for name in _FAMILIES}
    for module in model.modules():
        if type(module).__name__ in forwards and type(module).__module__.startswith("transformers."):
            module.forward = partial(forwards[type(module).__name__], module, module.forward)


def attention_options(attention: Any) -> Options:
    # Qwen's layers each have a window or None. Mistral's read it from the config, and Llama's never do.
    source = attention.config if type(attention).__name__ == "MistralAttention" else attention
    return Options(attention.scaling, getattr(source, "sliding_window", None) or None)


def _attention(module: Any, plain: Any, *unnamed: Any, **arguments: Any) -> Any:
    """transformers' layers name every argument. `hidden_states` is [batch, length, width]."""
    if unnamed or "attention" not in arguments or not gpu.has_kernels(arguments["hidden_states"].device):
        return plain(*unnamed, **arguments)
    from rl_core.gpu.layers import rotated

    hidden_states = arguments["hidden_states"]
    shape, dim = hidden_states.shape[:2], module.head_dim
    cos, sin = (table.expand(*shape, dim).flatten(0, 1) for table in arguments["position_embeddings"])

    def positioned(projection: nn.Module, norm: Any) -> Tensor:
        heads = projection(hidden_states).reshape(len(cos), -1, dim)
        return rotated(heads, cos, sin, *((norm.weight, norm.variance_epsilon) if norm else (None, 0.0)))

    query = positioned(module.q_proj, getattr(module, "q_norm", None))
    key = positioned(module.k_proj, getattr(module, "k_norm", None))
    states = (s.reshape(*shape, -1, dim).transpose(1, 2) for s in (query, key, module.v_proj(hidden_states)))
    return module.o_proj(arguments["attention"](*states, attention_options(module)).flatten(2)), None


def _mlp(module: Any, plain: Any, states: Tensor) -> Any:
    if module.config.hidden_act != "silu" or not gpu.has_kernels(states.device):
        return plain(states)
    from rl_core.gpu.layers import swiglu

    gate, up = module.gate_proj(states), module.up_proj(states)
    return module.down_proj(swiglu(gate.flatten(0, -2), up.flatten(0, -2)).view_as(gate))
