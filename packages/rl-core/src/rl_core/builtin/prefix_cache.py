"""Keys and values of earlier turns, kept for the requests that extend them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import torch

from rl_core.attention.segments import Path, indices_of
from rl_core.builtin.kv_cache import Rows, power_of_two

Keys = tuple[Hashable, ...]
"""One for each token of a sequence. Sequences have the same states for as long as their keys agree."""

_AFTER_EVICTION = 0.75  # of the room stays in use, since each eviction moves all that is kept


@dataclass(eq=False)
class _Node:
    keys: Keys
    start: int  # its first token's slot; the others follow
    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    last_use: int = 0
    ends_prompt: bool = False

    @property
    def slots(self) -> range:
        return range(self.start, self.start + len(self.keys))

    def split(self, length: int) -> None:
        """Keep the first `length` tokens, and move the others to a child."""
        rest = _Node(self.keys[length:], self.start + length, self.children, self.last_use, self.ends_prompt)
        self.keys, self.children, self.ends_prompt = self.keys[:length], {rest.keys[0]: rest}, False


class RadixTree:
    """Gives each token a slot, which the sequences that begin alike share. New tokens get the next slots."""

    def __init__(self) -> None:
        self.size = 0
        self._root, self._clock = _Node((), 0), 0

    def find(self, keys: Keys) -> Path:
        """The slots of the longest known beginning."""
        return tuple(node.slots[:length] for node, length in self._walk(keys))

    def known(self, keys: Keys) -> int:
        return sum(length for _, length in self._walk(keys))

    def prompt_length(self, keys: Keys) -> int:
        """The length of the longest beginning that was added as a prompt, or 0."""
        found = end = 0
        for node, length in self._walk(keys):
            end += length
            found = end if node.ends_prompt and length == len(node.keys) else found
        return found

    def add(self, keys: Keys, *, is_prompt: bool = False) -> Path:
        """Returns the slots of the beginning that was known already."""
        last, known = self._root, []
        for last, length in self._walk(keys):
            if length < len(last.keys):
                last.split(length)
            known.append(last.slots)
        if new := keys[sum(map(len, known)) :]:
            last = last.children.setdefault(new[0], _Node(new, self.size, last_use=self._clock))
            self.size += len(new)
        last.ends_prompt |= is_prompt
        return tuple(known)

    def evict(self, most: int) -> Path:
        """Keep at most `most` tokens, the latest used, in the first slots. Returns their former slots."""
        nodes = [self._root]
        for node in nodes:
            nodes += node.children.values()
        # The sort is stable, and a use of a node is one of its parent, so parents stay ahead.
        ranked = sorted(nodes[1:], key=lambda node: -node.last_use)
        ends = list(takewhile(lambda end: end <= most, accumulate(len(node.keys) for node in ranked)))
        kept = ranked[: len(ends)]
        former, staying = tuple(node.slots for node in kept), set(kept)
        for node in (self._root, *kept):
            node.children = {key: child for key, child in node.children.items() if child in staying}
        for node, end in zip(kept, ends, strict=True):
            node.start = end - len(node.keys)
        self.size = max(ends, default=0)
        return former

    def _walk(self, keys: Keys) -> list[tuple[_Node, int]]:
        """The nodes along the longest known beginning, and how many tokens of each. It counts as a use."""
        self._clock += 1
        steps, node, done = [], self._root, 0
        while done < len(keys) and (child := node.children.get(keys[done])):
            node, given = child, keys[done : done + len(child.keys)]
            length = len(given) if given == node.keys else sum(1 for _ in _agreeing(given, node.keys))
            node.last_use, done = self._clock, done + length
            steps.append((node, length))
            if length < len(node.keys):
                break
        return steps


def _agreeing(first: Keys, second: Keys) -> Iterator[tuple[Hashable, Hashable]]:
    return takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))


class PrefixCache:
    """Holds what sequences have in common once. It grows as needed, and evicts the least recently used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tree = RadixTree()
        self.states = Rows()  # one row, with a token for each slot
        self._room = 0

    def limit_to(self, tokens: int) -> None:
        self._room = max(0, tokens)
        if self._capacity > self._room:
            self._evict(self._room)
            self.states.resize(1, self._room)

    def keep(self, rows: Rows, sequences: Sequence[tuple[int, int, Keys]], *, are_prompts: bool) -> None:
        """Copy in what is new and fits. A sequence is (row, first, keys): its row starts at `first`."""
        wanted = sum(len(keys) - self.tree.known(keys) for _, _, keys in sequences)
        if self.tree.size + wanted > self._room:
            self._evict(max(int(_AFTER_EVICTION * self._room) - wanted, self._room // 2))
        start, places = self.tree.size, []
        for row, first, keys in sequences:
            known = self.tree.known(keys)
            if known >= first and self.tree.size + len(keys) - known <= self._room:
                self.tree.add(keys, is_prompt=are_prompts)
                places += [(row, token - first) for token in range(known, len(keys))]
        if self.tree.size > self._capacity:
            self.states.resize(1, min(self._room, power_of_two(self.tree.size)))
        if places:
            from_rows, from_tokens = torch.tensor(places, device=self._device).T
            for number, layer in enumerate(rows.layers):
                for kept, stored in zip(self.states.layer(number, *layer), layer, strict=True):
                    kept[0, :, start : self.tree.size] = stored[from_rows, :, from_tokens].transpose(0, 1)

    @property
    def _capacity(self) -> int:
        return self.states.shape[1]

    def _evict(self, most: int) -> None:
        if self.tree.size > most and (former := self.tree.evict(most)):
            slots = indices_of(former).to(self._device)
            for layer in self.states.layers:
                for kept in layer:
                    kept[:, :, : len(slots)] = kept.index_select(2, slots)
