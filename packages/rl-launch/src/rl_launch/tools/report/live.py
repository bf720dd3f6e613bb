"""What a served report answers: the runs as they are now, any step's groups, and searches of whole runs."""

import hashlib
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from rl_launch.run.record import METRICS_FILE, MODEL_FOLDER, RECORD_FILE
from rl_launch.tools.report.runs import RESTARTS_FILE, Run, describe_report, find_runs
from rl_launch.tools.report.samples import (
    KINDS,
    Limits,
    Record,
    SampleFile,
    describe_group,
    prompt_key,
    read_picture,
    sample_files,
)

_WHOLE = Limits(samples=1024, characters=200_000, turns=2000, media=64)
_LISTED = Limits(samples=1024, characters=100, turns=0, media=1)
# A search answers in parts, so that the page can show its first matches, and drop it for another.
_SEARCH_SECONDS, _SEARCH_MATCHES = 0.5, 200
_WATCHED = (METRICS_FILE, RECORD_FILE, RESTARTS_FILE, "config.yaml", MODEL_FOLDER, *KINDS)


class NotFound(Exception):
    """The report has no such run, or no such kind of samples."""


@dataclass(frozen=True)
class _Reading:
    version: str
    run: Run
    described: dict[str, Any]


class LiveReport:
    """A run that has changed is read anew, since a resume may have taken back steps that were read before."""

    def __init__(self, given: Sequence[Path], max_bytes: int) -> None:
        self._given, self._max_bytes = given, max_bytes
        self._folders = find_runs(given)
        self._readings: dict[str, _Reading] = {}
        self._lock = threading.Lock()

    def overview(self, known: str | None = None) -> dict[str, Any] | None:
        """All but the samples, or None if that is still as in the version that is `known`."""
        with self._lock:
            self._folders = folders = find_runs(self._given)
            # Before the files are read, so that what is written meanwhile makes a new version.
            versions = {name: _version_of(folder) for name, folder in folders.runs.items()}
            if (version := _digest([versions, folders])) == known:
                return None
            self._readings = {name: self._read(name, own) for name, own in versions.items()}
            readings = self._readings.values()
            report = describe_report(folders, [own.run for own in readings], self._max_bytes // 4)
            return {**report, "version": version, "runs": [own.described for own in readings]}

    def _read(self, name: str, version: str) -> _Reading:
        if (earlier := self._readings.get(name)) and earlier.version == version:
            return earlier
        run = Run(name, self._folders.runs[name])
        described = run.describe(self._max_bytes // 2 // len(self._folders.runs))
        steps = {kind: [file.step for file in sample_files(run.folder, kind)] for kind in KINDS}
        return _Reading(version, run, {**described, "version": version, "steps": steps})

    def step(self, run: str, kind: str, step: int) -> dict[str, Any]:
        """A step's groups for the list, with little of their text. A step that is not there has none."""
        files = self._step_files(run, kind, step)
        groups = [_listed(file, records) for file in files for records in file.groups()]
        return {"groups": groups, "damaged": sum(file.damaged for file in files)}

    def group(self, run: str, kind: str, step: int, number: str) -> dict[str, Any] | None:
        for file in self._step_files(run, kind, step):
            for records in file.groups():
                if str(records[0].get("group", "?")) == number:
                    return {"kind": kind, "step": step, **describe_group(records, _WHOLE)}
        return None

    def search(self, run: str, text: str, key: str | None, before: int) -> dict[str, Any]:
        """The groups that have `text`, or with a `key` those of that prompt, of which `text` is a part.

        It goes back from the step under `before`, and says with which value of that to go on, if any.
        """
        files = [
            file for kind in KINDS for file in sample_files(self._folder(run), kind) if file.step < before
        ]
        files.sort(key=lambda file: (file.step, file.kind == "evaluations"), reverse=True)
        pattern = re.compile(r"\s+".join(map(re.escape, text.split())), re.IGNORECASE)
        # JSON spells these as they are, so a file without them need not be parsed.
        words = {word.lower().encode() for word in re.findall("[A-Za-z0-9]+", text)}

        def matches(records: Sequence[Record]) -> bool:
            if key:
                return prompt_key(records[0]) == key
            return any(map(pattern.search, _texts(describe_group(records, _WHOLE))))

        found: list[dict[str, Any]] = []
        deadline = time.monotonic() + _SEARCH_SECONDS
        for _, same_step in groupby(files, key=lambda file: file.step):
            for file in same_step:
                if any(all(word in block for word in words) for block in map(bytes.lower, file.blocks())):
                    found += [_listed(file, records) for records in file.groups() if matches(records)]
            if len(found) >= _SEARCH_MATCHES or time.monotonic() > deadline:
                return {"groups": found, "before": file.step}
        return {"groups": found, "before": None}

    def picture(self, run: str, name: str) -> bytes | None:
        return read_picture(self._folder(run), name)

    def _folder(self, run: str) -> Path:
        if (folder := self._folders.runs.get(run)) is None:
            raise NotFound
        return folder

    def _step_files(self, run: str, kind: str, step: int) -> list[SampleFile]:
        if kind not in KINDS:
            raise NotFound
        return [file for file in sample_files(self._folder(run), kind) if file.step == step]


def _listed(file: SampleFile, records: Sequence[Record]) -> dict[str, Any]:
    return {"kind": file.kind, "step": file.step, **describe_group(records, _LISTED)}


def _texts(group: Mapping[str, Any]) -> Iterator[str]:
    """What a search reads. `textsOf` in store.js does the same for a page that holds its samples."""
    yield from (group["prompt"], group.get("answer", ""))
    for sample in group["samples"]:
        yield from (sample.get(key, "") for key in ("prompt", "response", "message"))
        for part in (*sample.get("turns", ()), *sample.get("spans", ())):
            yield from (part.get(key, "") for key in ("text", "reasoning", "calls"))


def _version_of(run: Path) -> str:
    stamps = []
    for name in _WATCHED:
        with suppress(FileNotFoundError):
            stat = (run / name).stat()
            stamps.append((name, stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return _digest(stamps)


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
