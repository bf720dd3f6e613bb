"""Which layers of a model have experts, and how many."""

from typing import Any, NamedTuple


class ExpertShape(NamedTuple):
    layers: tuple[int, ...]
    experts: int


def expert_shape(model: Any) -> ExpertShape | None:
    """From a text config, by the fields that DeepSeek, Qwen and Mixtral use. None for a dense model."""
    counts = (getattr(model, name, None) for name in ("n_routed_experts", "num_experts", "num_local_experts"))
    if not (experts := next(filter(None, counts), None)):
        return None
    dense, every = getattr(model, "mlp_only_layers", None) or (), getattr(model, "decoder_sparse_step", 1)
    layers = range(getattr(model, "first_k_dense_replace", 0), model.num_hidden_layers)
    sparse = tuple(i for i in layers if i not in dense and (i + 1) % every == 0)
    return ExpertShape(sparse, experts) if sparse else None
