"""Guessing a sample's next tokens from what followed similar contexts. It runs on the host, without a model.

Two sources vote. One is text: the prompt, the group's samples, and the prompt's responses of earlier steps.
The other is the distributions that the model gave in recent passes, for any prompt, and after rejected
guesses too. A vote counts for more if its context ends in the same tokens as the sample. A distribution's
also does if the model was in a similar state, which is judged by a *sketch*: a few of its logits.

A distribution is kept as its *quantiles*, the tokens that evenly spaced uniform numbers would draw from it.
The number that will draw the sample's token is known, so the quantiles near that number count most.
"""

import heapq
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.integer]

QUANTILES = ((np.arange(32) + 0.5) / 32).astype(np.float32)
SKETCH_LOGITS = 128
MOST_QUERIES = 64  # in a pass with drafts
KEPT_DISTRIBUTIONS = 32768
KEPT_TOKENS = 2**22  # of finished responses
RESPONSES_PER_PROMPT = 16

_SUFFIX = 8  # the most tokens that are compared
_GAP = -1  # between texts
# A vote's weight is the exponential of the sum of these scores.
_DISTRIBUTION_SCORES = np.array([0, 4, 5, 5.5, 5.9, 6.2, 6.4, 6.6, 6.8], np.float32)  # by matching tokens
_TEXT_SCORES = np.array([0, 4, 6, 7, 7.5, 8, 8.3, 8.6, 9], np.float32)
_SIMILAR_STATE = 5.0  # times the sketches' cosine
_SAME_SAMPLE = 1.0
_STALE_SKETCH = 0.5  # after a guess, the newest sketch is still that of the root
_NEAR_DRAW, _FAR_DRAW = 0.1, 0.1  # how fast a quantile's weight falls with its distance, and its floor
_RECENT, _MATCHES, _VOTERS = 256, 256, 32

_LEAST_CHANCE = 0.015  # even a spare query costs its attention and sampling
_USUAL_CHANCE = 0.3  # of a best guess, before it has been looked up


class PassCost(NamedTuple):
    """How long a pass takes, in units of what a query adds to a full one."""

    free_queries: int  # with up to so many, a pass is bound by reading the weights
    overhead: int

    def of(self, queries: int) -> int:
        return max(queries, self.free_queries) + self.overhead

    def rate(self, trees: Sequence["Tree"]) -> float:
        """The tokens that a pass over them should give for each unit."""
        return sum(tree.worth for tree in trees) / self.of(sum(len(tree.nodes) for tree in trees))

    def least_chance(self, queries: int, tokens_per_unit: float) -> float:
        """At which one more query pays."""
        return _LEAST_CHANCE if queries < self.free_queries else tokens_per_unit


class Text:
    """A sample's response so far, after the end of its prompt."""

    def __init__(self, prompt: Sequence[int], resumed: Sequence[int], number: int) -> None:
        self.prompt, self.key, self.number = array("i", prompt), hash(tuple(prompt)), number
        self.tokens = _opening(prompt) + array("i", resumed)
        self.start = len(self.tokens)
        self.sketch: Floats | None = None  # of the distribution that its newest token was drawn from


class Stem(NamedTuple):
    """A sample to guess for."""

    text: Text
    uniforms: Sequence[float]  # those that will draw its next tokens; one for each that may be guessed
    most: int  # guesses in all
    urgency: float  # what one of its tokens is worth, up to 1
    excluded: Collection[int]


class Guesses(NamedTuple):
    tokens: list[int]
    shares: list[float]  # of the votes
    matched: int | None  # the longest suffix that a voter shares with the sample; None for a model's guesses


class Node(NamedTuple):
    token: int
    parent: int
    depth: int
    context: tuple[int, ...]  # its last tokens, newest first


@dataclass
class Tree:
    """A sample's newest token, and guesses that each follow an earlier node."""

    stem: Stem
    nodes: list[Node]
    worth: float  # the tokens that it is expected to give, times their urgency
    children: dict[tuple[int, int], int] = field(default_factory=dict)  # by parent and token
    guesses: dict[int, Guesses] = field(default_factory=dict)  # by parent; also those that found no room

    @classmethod
    def root_of(cls, stem: Stem) -> "Tree":
        context = tuple(stem.text.tokens[: -_SUFFIX - 1 : -1])
        return cls(stem, [Node(context[0], 0, 0, context)], stem.urgency)

    @property
    def is_full(self) -> bool:
        return len(self.nodes) > self.stem.most

    def add(self, parent: int, token: int, worth: float) -> int:
        above = self.nodes[parent]
        self.children[parent, token] = len(self.nodes)
        self.nodes.append(Node(token, parent, above.depth + 1, (token, *above.context[:-1])))
        self.worth += worth
        return len(self.nodes) - 1

    def walk(self, drawn: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Each of a pass's new tokens, after the node at which it was drawn."""
        node = 0
        for token in drawn:
            yield node, token
            node = self.children.get((node, token), 0)

    def branch(self, node: int) -> list[int]:
        """The nodes that lead to this one, without the root."""
        return [*self.branch(self.nodes[node].parent), node] if node else []


class Drafter:
    def __init__(self, cost: PassCost) -> None:
        self._cost = cost
        self._distributions, self._responses, self._odds = _Distributions(), _Responses(), Odds(0.7)
        self._numbers = count()

    def follow(self, prompt: Sequence[int], resumed: Sequence[int] = ()) -> Text:
        """A sample of this prompt, with its response up to a pause. The caller appends its new tokens."""
        return Text(prompt, resumed, next(self._numbers))

    def keep_response(self, prompt: Sequence[int], response: Iterable[int]) -> None:
        tokens = _opening(prompt)
        tokens.extend(response)
        self._responses.add(hash(tuple(prompt)), tokens)

    def propose(self, stems: Sequence[Stem], texts: Collection[Text]) -> list[Tree]:
        """A tree for each stem, grown by the likeliest guess of all until no guess pays for its query.

        `texts` are those of all unfinished samples.
        """
        trees = list(map(Tree.root_of, stems))
        if len(trees) >= 2 * self._cost.free_queries:  # look-ups would cost more than they gain
            return trees
        sources = {stem.text.key: stem.text for stem in stems}
        corpora = {key: self._corpus(text, texts) for key, text in sources.items()}
        # An offer is a guess after a node or, with a gap for its token, the look-up of such guesses.
        offers = [(-1.0, number, 0, _GAP, stem.urgency) for number, stem in enumerate(stems) if stem.uniforms]
        queries, expected = len(trees), sum(stem.urgency for stem in stems)
        while offers and queries < MOST_QUERIES:
            rank, number, parent, token, worth = heapq.heappop(offers)
            if -rank < self._cost.least_chance(queries, expected / self._cost.of(queries)):
                break
            if (tree := trees[number]).is_full:
                continue
            if token == _GAP:
                found = tree.guesses[parent] = self._guess(tree, parent, corpora[tree.stem.text.key])
                for guess, chance in zip(found.tokens, self._odds.chances(found), strict=True):
                    heapq.heappush(offers, (-worth * chance, number, parent, guess, worth * chance))
                continue
            node, queries, expected = tree.add(parent, token, worth), queries + 1, expected + worth
            if tree.nodes[node].depth < len(tree.stem.uniforms):
                hope = max(_USUAL_CHANCE, worth / tree.stem.urgency)
                heapq.heappush(offers, (-worth * hope, number, node, _GAP, worth))
        return trees

    def learn(
        self, trees: Sequence[Tree], drawn: Sequence[Sequence[int]], quantiles: Integers, logits: Floats
    ) -> None:
        """From a pass over all nodes in order: their quantiles, and the logits to sketch.

        `drawn` has each sample's new tokens, of which all but the last were in its tree.
        """
        sketches, first = self._distributions.sketch(logits), 0
        before = np.zeros_like(sketches)
        for tree, tokens in zip(trees, drawn, strict=True):
            text = tree.stem.text
            before[first : first + len(tree.nodes)] = sketches[[first + each.parent for each in tree.nodes]]
            before[first] = 0 if text.sketch is None else text.sketch
            for node, token in tree.walk(tokens):
                if (guesses := tree.guesses.get(node)) and guesses.matched is not None:
                    self._odds.count(guesses, token)
                text.sketch = sketches[first + node]
            first += len(tree.nodes)
        contexts = [node.context for tree in trees for node in tree.nodes]
        samples = [tree.stem.text.number for tree in trees for _ in tree.nodes]
        self._distributions.add(np.array(contexts), before, np.array(samples), quantiles)

    def _corpus(self, own: Text, texts: Collection[Text]) -> Integers:
        """All the text of one prompt."""
        unfinished = (text.tokens for text in texts if text.key == own.key)
        parts = [_opening(()), own.prompt, *self._responses.of(own.key), *unfinished, _opening(())]
        return np.frombuffer(b"".join(parts), np.intc)

    def _guess(self, tree: Tree, parent: int, corpus: Integers) -> Guesses:
        node, text = tree.nodes[parent], tree.stem.text
        context = np.array(node.context, np.intc)
        sketch = (
            text.sketch * np.float32(_STALE_SKETCH) if parent and text.sketch is not None else text.sketch
        )
        quantiles, scores, matched = self._distributions.similar(context, sketch, text.number)
        nearness = np.exp(-np.abs(QUANTILES - tree.stem.uniforms[node.depth]) / _NEAR_DRAW) + _FAR_DRAW
        ends = np.flatnonzero(corpus == context[0])
        ends = ends[corpus[ends + 1] != _GAP]
        lengths = _common_suffix(corpus[ends[:, None] - np.arange(_SUFFIX)], context)
        votes = np.concatenate([quantiles.ravel(), corpus[ends + 1]])
        weights = np.outer(np.exp(scores), nearness / nearness.sum()).ravel()
        tokens, which = np.unique(votes, return_inverse=True)
        totals = np.bincount(which, np.concatenate([weights, np.exp(_TEXT_SCORES[lengths])]))
        best = np.argsort(-totals, kind="stable")[: tree.stem.most]
        best = best[[token not in tree.stem.excluded for token in tokens[best].tolist()]]
        shares = totals[best] / totals.sum()
        return Guesses(tokens[best].tolist(), shares.tolist(), int(lengths.max(initial=matched)))


class _Distributions:
    """The latest ones, oldest first. When the arrays are full, their older half is dropped."""

    def __init__(self) -> None:
        self._size = self._sketched = 0
        self._usual_logits = np.zeros(SKETCH_LOGITS, np.float32)
        self._last_tokens = np.empty(KEPT_DISTRIBUTIONS, np.intc)
        self._contexts = np.empty((KEPT_DISTRIBUTIONS, _SUFFIX), np.intc)
        self._sketches = np.empty((KEPT_DISTRIBUTIONS, SKETCH_LOGITS), np.float32)  # of the one before
        self._samples = np.empty(KEPT_DISTRIBUTIONS, np.int64)
        self._quantiles = np.empty((KEPT_DISTRIBUTIONS, len(QUANTILES)), np.intc)

    def sketch(self, logits: Floats) -> Floats:
        """[passes, SKETCH_LOGITS]: unit vectors of how these logits differ from the usual ones."""
        logits = np.where(np.isfinite(logits), logits, 0)
        logits -= logits.mean(1, keepdims=True)
        self._sketched = min(self._sketched + len(logits), KEPT_DISTRIBUTIONS)
        self._usual_logits += (logits - self._usual_logits).sum(0) / self._sketched
        logits -= self._usual_logits
        logits /= np.linalg.norm(logits, axis=1, keepdims=True) + 1e-9
        return logits

    def add(self, contexts: Integers, sketches: Floats, samples: Integers, quantiles: Integers) -> None:
        columns: list[Any] = [
            self._last_tokens,
            self._contexts,
            self._sketches,
            self._samples,
            self._quantiles,
        ]
        if self._size + len(contexts) > KEPT_DISTRIBUTIONS:
            kept = self._size // 2
            for column in columns:
                column[:kept] = column[self._size - kept : self._size]
            self._size = kept
        added = contexts[:, 0], contexts, sketches, samples, quantiles
        for column, new in zip(columns, added, strict=True):
            column[self._size : self._size + len(new)] = new
        self._size += len(contexts)

    def similar(self, context: Integers, sketch: Floats | None, sample: int) -> tuple[Integers, Floats, int]:
        """The quantiles of the best matches, their scores, and the longest suffix that any of them shares."""
        recent = max(0, self._size - _RECENT)
        older = np.flatnonzero(self._last_tokens[:recent] == context[0])
        found = np.concatenate([older, np.arange(recent, self._size)])
        lengths = _common_suffix(self._contexts.take(found, 0), context)
        if len(older) > _MATCHES:
            longest = np.argsort(lengths[: len(older)].astype(np.int8), kind="stable")[-_MATCHES:]
            kept = np.concatenate([longest, np.arange(len(older), len(found))])
            found, lengths = found[kept], lengths[kept]
        scores = _DISTRIBUTION_SCORES[lengths] + np.float32(_SAME_SAMPLE) * (self._samples[found] == sample)
        if sketch is not None:  # einsum does not wake BLAS's threads, which would compete with torch's
            scores += _SIMILAR_STATE * np.einsum("ij,j", self._sketches.take(found, 0), sketch)
        best = np.argsort(scores)[-_VOTERS:]
        return self._quantiles[found[best]], scores[best], int(lengths.max(initial=0))


class _Responses:
    """Each prompt's latest responses. Once it is full, the prompts that it has stay, and new ones do not.

    An epoch comes back to its oldest prompt first, so dropping the oldest would leave nothing to find.
    """

    def __init__(self) -> None:
        self._by_prompt: dict[int, list[array[int]]] = {}
        self._tokens = 0

    def of(self, prompt: int) -> list["array[int]"]:
        return self._by_prompt.get(prompt, [])

    def add(self, prompt: int, tokens: "array[int]") -> None:
        kept = self._by_prompt.pop(prompt, [])
        kept.append(tokens)
        self._tokens += len(tokens)
        while len(kept) > RESPONSES_PER_PROMPT or self._tokens > KEPT_TOKENS:
            self._tokens -= len(kept.pop(0))
        if kept:
            self._by_prompt[prompt] = kept


class Odds:
    """Turns a guess's share of the votes into its chance, by how often such guesses have been right."""

    _MEMORY = 200  # the sum of shares at which older counts are halved

    def __init__(self, right_at_first: float) -> None:
        self._prior = 4 * right_at_first, 4.0
        self._counts: dict[tuple[int, int], tuple[float, float]] = {}  # right guesses, and the sum of shares

    def chances(self, guesses: Guesses) -> list[float]:
        counts = (self._counts.get(kind, self._prior) for kind in self._kinds(guesses))
        return [
            min(0.98, s * right / total) for s, (right, total) in zip(guesses.shares, counts, strict=True)
        ]

    def count(self, guesses: Guesses, drawn: int) -> None:
        for kind, token, share in zip(self._kinds(guesses), guesses.tokens, guesses.shares, strict=True):
            right, total = self._counts.get(kind, self._prior)
            kept = 0.5 if total > self._MEMORY else 1
            self._counts[kind] = kept * right + (token == drawn), kept * total + share

    def _kinds(self, guesses: Guesses) -> list[tuple[int, int]]:
        return [((guesses.matched or 0).bit_length(), int(4 * share**0.5)) for share in guesses.shares]


def _opening(prompt: Sequence[int]) -> "array[int]":
    """A gap, and as much of the prompt's end as a suffix can reach."""
    return array("i", [_GAP, *([_GAP] * _SUFFIX + list(prompt[-_SUFFIX:]))[-_SUFFIX:]])


def _common_suffix(contexts: Integers, context: Integers) -> Integers:
    """[contexts, _SUFFIX] and [_SUFFIX], each newest first -> [contexts]."""
    differs = np.ones((len(contexts), _SUFFIX + 1), bool)
    np.not_equal(contexts, context, out=differs[:, :-1])
    lengths: Integers = differs.argmax(1)
    return lengths
