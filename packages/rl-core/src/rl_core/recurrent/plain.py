"""The gated delta rule for any device, in float32 or wider, a chunk of tokens at a time.

Within a chunk that starts from the state S, let `since[i]` be the decay up to token i, and `between[i, j]`
that from token j to token i. The tokens' updates U then solve a triangular system:

    U = (inverse(1 + strength * below_diagonal(K @ K.T)) * between) @ (strength * (V - since * K @ S))

The decay is applied after the inverse, and no decay is ever divided by, so a strong one cannot overflow.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rl_core.recurrent.tree import Level

_NORM_EPS = 1e-6
_FORGOTTEN = -30.0  # a stronger log decay counts as total, since denormal numbers are very slow on a CPU


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    strength: Tensor,
    initial: Tensor | None,
    level: Level,
) -> tuple[Tensor, Tensor]:
    """The outputs of a level's runs, [tokens, heads, value_dim], and the state after each.

    query, key [tokens, key_heads, key_dim]; value [tokens, heads, value_dim];
    decay, strength [tokens, heads]; states [runs, heads, key_dim, value_dim].
    """
    arguments = query, key, value, decay, strength, initial, level
    if not torch.is_grad_enabled():
        return _scan(*arguments)
    # Its intermediates would take more memory than all the rest of a layer, so the backward pass redoes them.
    outputs: tuple[Tensor, Tensor] = checkpoint(
        _scan, *arguments, use_reentrant=False, preserve_rng_state=False
    )
    return outputs


def _scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    strength: Tensor,
    initial: Tensor | None,
    level: Level,
) -> tuple[Tensor, Tensor]:
    chunks, dtype, (_, heads, value_dim) = level.chunks, value.dtype, value.shape
    wide = torch.promote_types(dtype, torch.float32)

    def chunked(tensor: Tensor) -> Tensor:
        """[tokens, heads, ...] -> [chunks, heads, size, ...]."""
        taken: Tensor = tensor.index_select(0, chunks.tokens.flatten()).unflatten(0, chunks.tokens.shape)
        return taken.transpose(1, 2).contiguous().to(wide)

    # Padding neither decays the state nor writes to it.
    decay, strength = (chunked(gate) * chunks.real[:, None] for gate in (decay, strength))
    query, key = _normalised(chunked(query), chunked(key))
    since, between = _decays(decay)
    scores, overlaps = (_per_head(states @ key.mT, heads) for states in (query, key))
    query, key = _per_head(query, heads), _per_head(key, heads)
    identity = torch.eye(decay.shape[2], dtype=wide, device=decay.device)
    inverse = torch.linalg.solve_triangular(
        overlaps * strength[..., None], identity, upper=False, unitriangular=True
    )
    solver = inverse * between * strength[:, :, None]

    shape = (len(level.lengths), heads, key.shape[3], value_dim)
    state = key.new_zeros(shape) if initial is None else initial
    outputs, finished = [], []
    parts = (
        query,
        key,
        chunked(value),
        since[..., None],
        between[:, :, -1, :, None],
        solver,
        scores * between,
    )
    for q, k, v, from_start, to_end, solve, mix in zip(
        *(part.split_with_sizes(chunks.counts) for part in parts), strict=True
    ):
        if len(k) < len(state):
            state, done = state.split_with_sizes([len(k), len(state) - len(k)])
            finished.append(done)
        updates = solve @ v.addcmul(k @ state, from_start, value=-1)
        outputs.append((mix @ updates).addcmul(q @ state, from_start))
        state = (k.mT @ (updates * to_end)).addcmul(state, from_start[:, :, -1:])
    output = torch.cat(outputs).to(dtype).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return output, torch.cat([state, *reversed(finished)])


def step(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, state: Tensor) -> Tensor:
    """One token for each state, which is updated in place. The shapes are those of `scan`."""
    normalised = _normalised(query.to(state.dtype), key.to(state.dtype))
    query, key = (_per_head(states, value.shape[1]) for states in normalised)
    state.mul_(_factor(decay)[..., None, None])
    # The state is most of what a step reads, so it is read once for both.
    seen, predicted = (torch.stack([query, key], 2) @ state).unbind(2)
    update = (value - predicted) * strength[..., None]
    state.addcmul_(key[..., None], update[:, :, None])
    return seen.addcmul(update, (query * key).sum(2, keepdim=True)).to(value.dtype)


def _normalised(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    query_scale, key_scale = ((x.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt() for x in (query, key))
    return query * (query_scale * query.shape[-1] ** -0.5), key * key_scale


def _per_head(states: Tensor, heads: int) -> Tensor:
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], 1)


def _decays(decay: Tensor) -> tuple[Tensor, Tensor]:
    """Logarithms [..., size] -> the factors `since` [..., size] and `between` [..., size, size]."""
    # Each span is summed by itself. A difference of running sums would lose a weak decay after a strong one.
    spans = decay[..., None].expand(*decay.shape, decay.shape[-1]).tril(-1).cumsum(-2)
    return _factor(decay.cumsum(-1)), _factor(spans).tril()


def _factor(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(min=_FORGOTTEN).exp() * (logarithm > _FORGOTTEN)
