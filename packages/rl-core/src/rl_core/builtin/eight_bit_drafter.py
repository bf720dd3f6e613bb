"""Guessing a few samples' next tokens with a copy of the model in 8 bits, which a CPU reads much faster.

The copy draws with each position's own uniform number, and so nearly always draws the model's token. It also
draws with numbers close to that one. If they give other tokens, the number lies near a border that rounding
may have moved, and the guess is less sure.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_core.builtin.architecture import Attention
from rl_core.builtin.cpu_kernels import CpuOperators
from rl_core.builtin.drafter import Floats, Guesses, Integers, Odds, PassCost, Stem, Tree
from rl_core.builtin.lean_step import LeanStep

LEAST_BYTES = 2**27  # of weights; a smaller model's pass is not bound by reading them
_OVERHEAD = 3  # of a pass in 8 bits, in the units of `PassCost`; each query adds one
_USUALLY_RIGHT = 0.9
_ADAPTS, _RECOVERS = 0.01, 0.001  # how fast that estimate follows the guesses, and returns while it is unused
_BORDER_SHIFTS = np.array([NormalDist(0, 0.025).inv_cdf((n + 0.5) / 11) for n in range(11)], np.float32)


def nearby(uniforms: Floats) -> Floats:
    """[draws, 1] -> [draws, shifts]. Borders in the middle of a distribution move most."""
    numbers: Floats = (uniforms + _BORDER_SHIFTS * np.sqrt(uniforms * (1 - uniforms))).clip(0, 1)
    return numbers


class EightBitDrafter:
    @classmethod
    def of(cls, model: PreTrainedModel, vocab_size: int, cost: PassCost) -> "EightBitDrafter | None":
        """For a model whose layers run in one call of the float32 kernels. None if it is too small."""
        if sum(weight.nbytes for weight in model.parameters()) < LEAST_BYTES:
            return None
        operators = CpuOperators.of(torch.float32, int8=True)
        return cls(LeanStep(model, operators), operators, vocab_size, cost) if operators else None

    def __init__(self, step: LeanStep, operators: CpuOperators, vocab_size: int, cost: PassCost) -> None:
        self._step, self._operators, self._vocab_size, self._cost = step, operators, vocab_size, cost
        self._odds, self._right = Odds(0.95), _USUALLY_RIGHT

    def next_logits(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        return self._step(tokens, positions, attention)[:, : self._vocab_size]

    def forget_weights(self) -> None:
        """The copy is made when it is next needed."""
        self._operators.forget_weights()

    def propose(self, stems: Sequence[Stem], draw: Callable[[Mapping[int, Tree]], Integers]) -> list[Tree]:
        """A chain for each stem, which grows while a further pass pays, and some second choices.

        `draw` runs the newest node of these trees, and gives the tokens of the `nearby` numbers.
        """
        trees, rate, queries = list(map(Tree.root_of, stems)), self.rate(stems), len(stems)
        tips = {number: stem.urgency for number, stem in enumerate(stems) if stem.uniforms}  # and their worth
        second_choices: list[tuple[float, int, int, int]] = []
        while tips:
            drawn, growing = draw({number: trees[number] for number in tips}), {}
            for (number, worth), tokens in zip(tips.items(), drawn.tolist(), strict=True):
                tree, parent = trees[number], len(trees[number].nodes) - 1
                votes = Counter(token for token in tokens if token not in tree.stem.excluded).most_common()
                shares = [count / len(tokens) for _, count in votes]
                found = tree.guesses[parent] = Guesses([token for token, _ in votes], shares, None)
                offers = [
                    (worth * chance, number, parent, token)
                    for token, chance in zip(found.tokens, self._odds.chances(found), strict=True)
                ]
                second_choices += offers[1:]
                if offers:
                    worth, queries = offers[0][0], queries + 1
                    node = tree.add(parent, found.tokens[0], worth)
                    # To grow, it needs a query in both passes.
                    if node < len(tree.stem.uniforms) and self._right * worth > 2 * rate:
                        growing[number] = worth
            more = _OVERHEAD + len(growing) + self._cost.of(queries + len(growing)) - self._cost.of(queries)
            tips = growing if self._right * sum(growing.values()) > more * rate else {}
        for worth, number, parent, token in sorted(second_choices, reverse=True):
            if worth > self._cost.least_chance(queries, rate) and not trees[number].is_full:
                trees[number].add(parent, token, worth)
                queries += 1
        return trees

    def learn(self, trees: Sequence[Tree], drawn: Sequence[Sequence[int]]) -> None:
        """From every pass, whoever guessed for it."""
        self._right += _RECOVERS * (_USUALLY_RIGHT - self._right)
        for tree, tokens in zip(trees, drawn, strict=True):
            for node, token in tree.walk(tokens):
                if (guesses := tree.guesses.get(node)) and guesses.matched is None and guesses.tokens:
                    self._odds.count(guesses, token)
                    self._right += _ADAPTS * ((token == guesses.tokens[0]) - self._right)

    def rate(self, stems: Sequence[Stem]) -> float:
        """The tokens for each unit of time that chains of the best length would give; 0 if none can grow."""
        worth, spent, queries, best = sum(stem.urgency for stem in stems), 0, len(stems), 0.0
        for depth in range(1, max(len(stem.uniforms) for stem in stems) + 1):
            growing = [stem.urgency for stem in stems if len(stem.uniforms) >= depth]
            worth += sum(growing) * self._right**depth
            spent, queries = spent + _OVERHEAD + len(growing), queries + len(growing)
            best = max(best, worth / (spent + self._cost.of(queries)))
        return best
