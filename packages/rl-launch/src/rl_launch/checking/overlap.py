"""Evaluation prompts that are also trained on, and so would flatter every evaluation."""

import re
from dataclasses import dataclass

from rl_core.data import Prompt, PromptSet

_NAMED_ROWS = 5
_WORDS_AND_SIGNS = re.compile(r"\w+|\S")  # so that spacing makes no difference


@dataclass(frozen=True)
class OverlapReport:
    rows: int
    """How many of the evaluation rows read have a prompt that was also read in the training set."""
    examples: list[dict[str, str]]
    """The first few, each as its `eval` row and a `train` row."""


class OverlapFinder:
    """Finds evaluation prompts that are also trained on. Add all training rows before any evaluation row."""

    def __init__(self, train: PromptSet) -> None:
        self._train = train
        self._train_rows: dict[int, int] = {}
        self._found: list[tuple[int, str, int]] = []

    def add(self, split: str, index: int, prompt: Prompt) -> None:
        # The same text with other media is a different prompt. Hashing saves memory on large sets.
        key = hash((*_WORDS_AND_SIGNS.findall(prompt.text), *(preview.name for preview in prompt.previews)))
        if split == "train":
            self._train_rows[key] = min(index, self._train_rows.get(key, index))
        elif key in self._train_rows:
            self._found.append((index, prompt.origin, self._train_rows[key]))

    def report(self) -> OverlapReport:
        first = sorted(self._found)[:_NAMED_ROWS]
        trained = self._train.read([row for _, _, row in first])
        pairs = zip(first, trained, strict=True)
        return OverlapReport(
            len(self._found), [{"eval": own[1], "train": other.origin} for own, other in pairs]
        )
