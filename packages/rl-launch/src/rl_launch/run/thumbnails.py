"""Small pictures of the prompts' media, for the report. A thread draws them, and training never waits."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_core.data.media import Preview

THUMBNAILS_FOLDER = "media"

_WAITING_STEPS = 2  # a picture that waits to be drawn keeps its medium in memory
_log = logging.getLogger(__name__)


def thumbnail_path(run: Path, name: str) -> Path:
    return run / THUMBNAILS_FOLDER / f"{name}.jpg"


class Thumbnails:
    """Samples name their media whether or not a thumbnail is saved, so skipping one changes no result."""

    def __init__(self, run: Path, per_step: int) -> None:
        self._run, self._per_step = run, per_step
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="thumbnails")
        self._waiting: set[str] = set()
        self._added: Counter[Hashable] = Counter()
        self._warned = False

    def keep(self, previews: Iterable["Preview"], batch_key: Hashable) -> None:
        """Queue new previews, up to `per_step` for each `batch_key`: a step's training, or its evaluation."""
        for preview in previews:
            behind = len(self._waiting) >= _WAITING_STEPS * self._per_step
            if behind or self._added[batch_key] == self._per_step:
                return
            if preview.name not in self._waiting and not thumbnail_path(self._run, preview.name).exists():
                self._added[batch_key] += 1
                self._waiting.add(preview.name)
                self._thread.submit(self._write, preview)

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, preview: "Preview") -> None:
        path = thumbnail_path(self._run, preview.name)
        try:
            path.parent.mkdir(exist_ok=True)
            partial = path.with_name(".next.partial")
            partial.write_bytes(preview.draw())
            partial.replace(path)
        except Exception as error:  # a thumbnail must never stop a run
            if not self._warned:
                _log.warning("A thumbnail could not be saved, so the report will lack it: %s", error)
            self._warned = True
        finally:
            self._waiting.discard(preview.name)
