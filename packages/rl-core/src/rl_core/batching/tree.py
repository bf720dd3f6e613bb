"""Token sequences in one row, in which a beginning that several have in common appears once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rl_core.attention import Segment
from rl_core.attention.segments import Path

_ROOT = -1


class PrefixTree:
    """A trie of token sequences in one row. Attention is causal, so a shared prefix is stored once."""

    def __init__(self, axes: int, *, share: bool = True) -> None:
        self._axes, self._share = axes, share
        self._places: dict[tuple[int, int], int] = {}  # (previous token's index, token key) -> index
        self._tokens: list[int] = []
        self._positions: list[Tensor] = []
        self.segments: list[Segment] = []

    def __len__(self) -> int:
        return len(self._tokens)

    def tokens(self) -> Tensor:
        """int64 [tokens]."""
        return torch.tensor(self._tokens, dtype=torch.int64)

    def positions(self) -> Tensor:
        """int64 [tokens, axes]."""
        return torch.cat(self._positions).long()

    def begin(
        self, tokens: Sequence[int], positions: Tensor | None = None, slots: Tensor | None = None
    ) -> Path:
        """Add a prompt. Prefix sharing stops at its first replaced embedding or non-default position id."""
        counted = self._count(0, len(tokens))
        special = [] if slots is None else slots.tolist()
        if positions is not None:
            special += (positions != counted).any(1).nonzero()[:1, 0].tolist()
        keys = list(tokens)
        if special:
            keys[min(special)] = -1 - len(self)  # a unique key, which matches no token id
        return self._add((), tokens, keys, counted if positions is None else positions.expand_as(counted))

    def extend(self, path: Path, tokens: Sequence[int], position: int) -> Path:
        """Continue a sequence with tokens whose positions count up from `position`."""
        return self._add(path, tokens, tokens, self._count(position, len(tokens)))

    def fill(self, length: int) -> None:
        """Add padding that belongs to no sequence."""
        self._share = False
        self.begin([0] * length)

    def _add(self, path: Path, tokens: Sequence[int], keys: Sequence[int], positions: Tensor) -> Path:
        last, known = path[-1][-1] if path else _ROOT, 0
        while self._share and known < len(keys) and (last, keys[known]) in self._places:
            last, known = self._places[last, keys[known]], known + 1
            path = _joined(path, range(last, last + 1))
        if not (new := range(len(self), len(self) + len(keys) - known)):
            return path
        if self._share:
            self._places.update(zip(zip([last, *new[:-1]], keys[known:], strict=True), new, strict=True))
        if path and not self._share:
            self.segments[-1] = Segment(self.segments[-1].start, self.segments[-1].length + len(new))
        else:
            self.segments.append(Segment(new.start, len(new), path))
        self._tokens += tokens[known:]
        self._positions.append(positions[known:])
        return _joined(path, new)

    def _count(self, first: int, length: int) -> Tensor:
        return torch.arange(first, first + length)[:, None].expand(-1, self._axes)


def _joined(path: Path, run: range) -> Path:
    if path and path[-1].stop == run.start:
        return (*path[:-1], range(path[-1].start, run.stop))
    return (*path, run)
