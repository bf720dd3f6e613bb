"""Exact speculative decoding: one pass runs each sample's newest token and a tree of guesses after it.

At every node a token is drawn with the uniform number of the node's position, as it would be without drafts.
A guess is accepted if it is the token that was drawn at its parent.

Tokens that are known early wait in `SequenceState.ahead`, and a step hands out only as many as it would
without drafts. Steps that find their tokens waiting need no pass. So samples end, pause and make room for
others at the same steps as without drafts, and nothing outside this file depends on what was guessed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from rl_core.builtin.drafter import MOST_QUERIES, QUANTILES, Drafter, Integers, PassCost, Stem, Text, Tree
from rl_core.builtin.eight_bit_drafter import EightBitDrafter, nearby
from rl_core.builtin.sampling import SequenceState
from rl_core.builtin.tree_pass import DecodeBatch, Drawn, Row, TreePasses
from rl_core.records import Request

_MOST_AHEAD = 64  # a sample that is so many tokens ahead waits for the others
_HALF_URGENT = 16  # at this lead its tokens are worth half, since the slowest sample decides the passes
_SKIPS_AFTER_LOSING = 3


class Hardware(NamedTuple):
    cost: PassCost
    most_rows: int  # a larger batch decodes without the drafter

    @classmethod
    def of(cls, device: torch.device, *, int8: bool) -> "Hardware":
        if device.type != "cpu":  # it has room for more, but would wait for the host to look them up
            return cls(PassCost(MOST_QUERIES, 0), 16)
        # Passes that are too full for guesses still teach the drafter.
        return cls(PassCost(2, 4), 8) if int8 else cls(PassCost(10, 8), 24)


class Speculator:
    def __init__(
        self, draft_tokens: int, passes: TreePasses, hardware: Hardware, eight_bits: EightBitDrafter | None
    ) -> None:
        self._draft_tokens, self._hardware = draft_tokens, hardware
        self._passes, self._eight_bits = passes, eight_bits
        self._drafter, self._look_ups_to_skip = Drafter(hardware.cost), 0
        self._texts: dict[SequenceState, tuple[Text, int]] = {}  # with its length before the tokens ahead

    def clear(self, *, forget: bool) -> None:
        """No sequence is active, and the weights may change. `forget` also drops what earlier ones taught."""
        self._texts.clear()
        if self._eight_bits:
            self._eight_bits.forget_weights()
        if forget:
            self._drafter = Drafter(self._hardware.cost)

    def drop_steps(self) -> None:
        self._passes.drop_steps()

    def finish(self, sequences: Sequence[SequenceState]) -> None:
        for sequence in sequences:
            self._texts.pop(sequence, None)
            prompt, resumed = _split_prompt(sequence.request)
            self._drafter.keep_response(prompt, chain(resumed, sequence.tokens))

    def advance(self, batch: DecodeBatch, tokens: int) -> bool:
        """Add so many tokens to each sequence, or end it. False, and nothing added, if the batch is large."""
        sequences = [sequence for row in batch.rows for sequence in row.sequences]
        if len(batch.rows) > self._hardware.most_rows:
            for sequence in sequences:
                sequence.ahead.clear()
            return False
        while any(row.lead < tokens and row.left for row in batch.rows):
            self._run_ahead(batch)
        for sequence in sequences:
            due, sequence.ahead = sequence.ahead[:tokens], sequence.ahead[tokens:]
            sequence.take([token for token, _ in due], [logprob for _, logprob in due])
        return True

    def _run_ahead(self, batch: DecodeBatch) -> None:
        capacity = batch.cache.responses.shape[1]
        self._texts = {row.sequences[0]: self._text_of(row.sequences[0]) for row in batch.rows}
        running = {
            number: row
            for number, row in enumerate(batch.rows)
            if row.left and row.lead < _MOST_AHEAD and row.root < capacity
        }
        least = min(row.lead for row in running.values())
        stems = [self._stem(row, capacity - row.root - 1, row.lead - least) for row in running.values()]
        trees = self._propose(stems, partial(self._draw_roughly, batch, list(running)))
        every = {number: (tree, range(len(tree.nodes))) for number, tree in zip(running, trees, strict=True)}
        results = self._passes.run(batch, every, lambda own: np.tile(QUANTILES, (len(own), 1)))

        first, moves, drawn = 0, [], []
        for (number, row), tree in zip(running.items(), trees, strict=True):
            branch = _accept(row, tree, results, first)
            first += len(tree.nodes) * len(row.sequences)
            drawn.append([token for token, _ in row.sequences[0].ahead[-len(branch) - 1 :]])
            root = row.root - len(branch) - 1
            moves += [(number, root + n, root + depth) for depth, n in enumerate(branch, 1) if n != depth]
        if moves:
            batch.cache.responses.move(*torch.tensor(moves, device=self._passes.device).T)
        self._drafter.learn(trees, drawn, results.others, results.logits)
        if self._eight_bits:
            self._eight_bits.learn(trees, drawn)

    def _propose(
        self, stems: Sequence[Stem], draw_roughly: Callable[[Mapping[int, Tree]], Integers]
    ) -> list[Tree]:
        """By the drafter that promises more tokens for the time. Look-ups that keep losing are tried less."""
        copy = self._eight_bits
        rate = copy.rate(stems) if copy else 0.0
        if self._look_ups_to_skip and rate > self._hardware.cost.rate(list(map(Tree.root_of, stems))):
            self._look_ups_to_skip -= 1
        else:
            trees = self._drafter.propose(stems, [text for text, _ in self._texts.values()])
            wins = self._hardware.cost.rate(trees) >= rate
            self._look_ups_to_skip = 0 if wins else _SKIPS_AFTER_LOSING
            if wins:
                return trees
        assert copy
        return copy.propose(stems, draw_roughly)

    def _draw_roughly(self, batch: DecodeBatch, rows: Sequence[int], tips: Mapping[int, Tree]) -> Integers:
        """Run each tree's newest node in 8 bits. The pass that checks it overwrites its key and value."""
        assert self._eight_bits
        newest = {rows[number]: (tree, [len(tree.nodes) - 1]) for number, tree in tips.items()}
        return self._passes.run(
            batch._replace(next_logits=self._eight_bits.next_logits, only_guesses=True), newest, nearby
        ).others

    def _text_of(self, sequence: SequenceState) -> tuple[Text, int]:
        """Brought up to date. Tokens that were ahead may have been dropped since."""
        if sequence in self._texts:
            text, settled = self._texts[sequence]
            del text.tokens[settled:]
            text.tokens.extend(sequence.tokens[settled - text.start :])
        else:
            prompt, resumed = _split_prompt(sequence.request)
            text = self._drafter.follow(prompt, resumed)
            text.tokens.extend(sequence.tokens)
        settled = len(text.tokens)
        text.tokens.extend(token for token, _ in sequence.ahead)
        return text, settled

    def _stem(self, row: Row, spare_places: int, lead: int) -> Stem:
        leader, most = row.sequences[0], min(self._draft_tokens, spare_places)
        sampling = leader.request.sampling
        # The token that ends a sample is never run, so guessing it gains nothing.
        uniforms = leader.uniforms(min(most, row.left - 1))
        excluded = sampling.stop_ids | sampling.banned_ids
        return Stem(self._texts[leader][0], uniforms, most, 0.5 ** (lead / _HALF_URGENT), excluded)


def _accept(row: Row, tree: Tree, results: Drawn, first: int) -> list[int]:
    """Follow the drawn tokens from the root, and put them `ahead`. Returns the guesses that were right."""
    branch, node = list[int](), 0
    while True:
        for draw, sequence in enumerate(row.sequences, first + node * len(row.sequences)):
            sequence.ahead.append((results.tokens[draw], results.logprobs[draw]))
        if not row.left or not (node := tree.children.get((node, row.sequences[0].ahead[-1][0]), 0)):
            break
        branch.append(node)
    for sequence in row.sequences:
        sequence.drafted += len(tree.nodes) - 1
        sequence.accepted += len(branch)
    return branch


def _split_prompt(request: Request) -> tuple[Sequence[int], Sequence[int]]:
    """The prompt itself, and the response up to its last pause."""
    end = len(request.prompt) - request.resumed_tokens
    return request.prompt[:end], request.prompt[end:]
