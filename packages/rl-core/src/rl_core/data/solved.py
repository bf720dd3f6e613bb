"""Which training prompts the model has solved, for `data.skip_solved`."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core.data.row_set import RowSet
from rl_core.data.table import combine_digests

RowKey = tuple[str, int]
"""A row's source, and its place in that. It names the same row after other sources have come or gone."""

_PROMPT_SETTINGS = {"prompt_key", "prompt_template", "answer_key", "system_prompt", "suffix"}


class SolvedRows:
    """For each row, how many of its latest groups in a row were solved, in one byte."""

    def __init__(self, rows: RowSet[Any], times: int) -> None:
        self._times = times
        self._streaks = np.zeros(len(rows), np.uint8)
        self.sources = dict(zip(_source_keys(rows), rows.sources, strict=True))

    def key_of(self, index: int) -> RowKey:
        return next((key, index - s.indices.start) for key, s in self.sources.items() if index in s.indices)

    def record(self, row: RowKey, solved: bool) -> None:
        """A branch may finish a group of a source that it no longer has, which is passed over."""
        if source := self.sources.get(row[0]):
            index = source.indices[row[1]]
            self._streaks[index] = min(int(self._streaks[index]) + 1, self._times) if solved else 0

    def mask(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self._streaks[indices] >= self._times

    def count(self, indices: range) -> int:
        return int(np.count_nonzero(self._of(indices) >= self._times))

    def state(self) -> dict[str, str]:
        """By source. Compressed, a row takes about one bit."""
        return {
            key: base64.b64encode(zlib.compress(own.tobytes())).decode()
            for key, source in self.sources.items()
            if (own := self._of(source.indices)).any()
        }

    def restore(self, state: Mapping[str, str]) -> None:
        for key, source in self.sources.items():
            self._of(source.indices)[:] = _unpacked(state[key]) if key in state else 0

    def _of(self, indices: range) -> NDArray[np.uint8]:
        return self._streaks[indices.start : indices.stop]


def _unpacked(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)


def _source_keys(rows: RowSet[Any]) -> list[str]:
    """From each source's content and how its prompts are made. Equal sources are numbered."""
    keys, seen = [], Counter[str]()
    for entry, source in zip(rows.config.sources(rows.split), rows.sources, strict=True):
        settings = rows.config.for_source(entry).model_dump(include=_PROMPT_SETTINGS)
        key = combine_digests([source.fingerprint, json.dumps(settings, sort_keys=True)])[:12]
        seen[key] += 1
        keys.append(f"{key}-{seen[key]}")
    return keys
