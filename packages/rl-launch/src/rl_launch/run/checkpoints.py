"""A run's checkpoints: written aside, committed by a rename, and checked before they are trusted."""

import hashlib
import json
import logging
import re
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rl_core import InputError
from rl_launch import durable

FORMAT = 2

_MANIFEST, _STATE = "manifest.json", "state.json"
_SCORE = "eval_reward"  # in the manifest. Without rewards, it holds the negated held-out loss
_Checksums = Callable[[Iterable[str]], Mapping[str, Mapping[str, int]]]
_log = logging.getLogger(__name__)


class Saveable(Protocol):
    def save_state(self, folder: Path) -> Any:
        """Write any files to `folder`, which does not exist yet. Returns a JSON value, or None."""
        ...


class Component(Saveable, Protocol):
    """A named part of a checkpoint. It has an entry in `state.json`, a folder of its own, or both."""

    def load_state(self, folder: Path, state: Any) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: Mapping[str, Any]
    """Each component's JSON value, by its name."""

    def restore(self, components: Mapping[str, Component]) -> None:
        for name, component in components.items():
            component.load_state(self.folder / name, self.state.get(name))


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: Path, keep: int, rescored_after: Sequence[int] = ()) -> None:
        self._folder, self._keep = folder, keep
        self.rescored_after = rescored_after
        """The steps, in order, after which the evaluation changed. Scores are not compared across one."""
        self.when_whole: list[Callable[[Path], None]] = []
        """Each is given a new checkpoint once it is committed, and before older ones are pruned."""
        self.in_use: Sequence[int] = ()
        """The steps that an upload is reading. They are pruned later."""

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, components: Mapping[str, Component], score: float | None = None) -> None:
        if step not in self.steps():
            with self.writing(step, score) as folder:
                write_components(folder, components)

    @contextmanager
    def writing(self, step: int, score: float | None) -> Iterator[Path]:
        """Yield a hidden folder to fill, and then commit it. Only after that are older ones pruned."""
        with durable.writing_folder(self.path(step)) as folder:
            yield folder
            files = durable.checksums(folder, durable.files_in(folder))
            manifest = {"format": FORMAT, "step": step, _SCORE: score, "files": files}
            (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))
        for notify in self.when_whole:
            notify(self.path(step))
        self.prune()

    def latest(self) -> Checkpoint | None:
        """The newest that is whole. Damaged ones after it are reported and set aside."""
        damaged: dict[Path, str] = {}
        for step in reversed(self.steps()):
            try:
                checkpoint = _read(self.path(step), step, partial(durable.checksums, self.path(step)))
            except _Damaged as damage:
                damaged[self.path(step)] = f"{self.path(step)} is damaged: {damage}"
                continue
            for path, message in damaged.items():
                aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
                _log.warning("%s. It is now %s, and step %d is used instead", message, aside.name, step)
            return checkpoint
        if damaged:
            raise InputError("; ".join(damaged.values()) + ". To start afresh, choose another run.dir")
        return None

    def read(self, step: int, measure: _Checksums) -> Checkpoint:
        """For a reader that does not own the run: a damaged one is refused, and left where it is."""
        try:
            return _read(self.path(step), step, measure)
        except _Damaged as damage:
            raise InputError(f"{self.path(step)} is damaged: {damage}") from None

    def digest(self, step: int) -> str | None:
        """What tells a checkpoint from all others, wherever it is moved. None if it is not there."""
        try:
            return hashlib.sha256((self.path(step) / _MANIFEST).read_bytes()).hexdigest()[:32]
        except OSError:
            return None

    def would_be_best(self, score: float | None) -> bool:
        kept = self._by_evaluation(self._scores()).get(len(self.rescored_after), {})
        return score is not None and all(score > other for other in kept.values())

    def best(self) -> int | None:
        """The step that scored best on the latest evaluation; of equal ones, the latest."""
        return max(self._bests(self._scores()), default=None)

    def kept(self) -> list[int]:
        """The steps that pruning leaves: the latest, and the best."""
        return self.kept_of(self._scores())

    def kept_of(self, scores: Mapping[int, float | None]) -> list[int]:
        """Those that it would leave of checkpoints with these steps and scores."""
        return sorted({*sorted(scores)[-self._keep :], *self._bests(scores)})

    def prune(self) -> None:
        steps, kept = self.steps(), self.kept()
        for step in steps:
            if step not in kept and step not in self.in_use:
                self.remove(step)

    def remove(self, step: int) -> None:
        own = {_MANIFEST}
        with suppress(OSError, ValueError, KeyError, TypeError):
            own.update(json.loads((self.path(step) / _MANIFEST).read_text())["files"])
        durable.remove_own(self.path(step), own.__contains__, self._folder.parent)

    def _bests(self, scores: Mapping[int, float | None]) -> list[int]:
        """One for each version of the evaluation."""
        return [max(reversed(own), key=own.__getitem__) for own in self._by_evaluation(scores).values()]

    def _by_evaluation(self, scores: Mapping[int, float | None]) -> dict[int, dict[int, float]]:
        """By version of the evaluation, and then by step."""
        found: dict[int, dict[int, float]] = {}
        for step in sorted(scores):
            if (score := scores[step]) is not None:
                found.setdefault(bisect_left(self.rescored_after, step), {})[step] = score
        return found

    def _scores(self) -> dict[int, float | None]:
        return {step: self.score(step) for step in self.steps()}

    def score(self, step: int) -> float | None:
        try:
            return score_in((self.path(step) / _MANIFEST).read_bytes())
        except OSError:
            return None

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"


def score_in(manifest: bytes) -> float | None:
    try:
        return float(json.loads(manifest)[_SCORE])
    except (ValueError, KeyError, TypeError):
        return None


def write_components(folder: Path, components: Mapping[str, Saveable]) -> None:
    state = {name: component.save_state(folder / name) for name, component in components.items()}
    (folder / _STATE).write_text(json.dumps({k: v for k, v in state.items() if v is not None}))


def _read(folder: Path, step: int, measure: _Checksums) -> Checkpoint:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        version, expected = int(manifest["format"]), manifest["files"]
        if version <= FORMAT:
            if manifest["step"] != step:
                raise _Damaged(f"it holds step {manifest['step']}")
            state = (folder / _STATE).read_bytes()  # first, since a live run may prune it meanwhile
            for name, found in measure(expected).items():
                if found != expected[name]:
                    raise _Damaged(f"{name} does not match its checksum")
            return Checkpoint(folder, step, _upgraded(json.loads(state), version))
    except FileNotFoundError as error:
        raise _Damaged(f"{Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise _Damaged(f"{_MANIFEST} cannot be read ({error})") from None
    raise InputError(
        f"{folder} has format {version}, and this version of DockRL reads up to {FORMAT}: upgrade it"
    )


def _upgraded(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Format 1 had the KL coefficient at the top, and called the source `supply`."""
    if version == 1:
        state["algorithm"] = {"kl_coef": state.pop("kl_coef")}
        state["source"] = {"rounds": 0, "scored": {}, **state.pop("supply")}
    return state
