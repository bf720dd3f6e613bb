"""This machine's cache of remote files. Of all processes that need a file, one fetches it.

A file lies at `urls/DIGEST/SCHEME+HOST/PATH`, so its path tells its URL. A model or dataset has one digest
for each state of its files. So when those change, a run that is reading the earlier ones keeps them.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from unicodedata import normalize

from rl_core.cache_folder import cache_folder
from rl_core.errors import InputError, RunError
from rl_core.storage.remote import NotFound, Remote, Version, in_parallel

Listing = dict[str, Version]

_MODEL_FILES = ("*.json", "*.txt", "*.model", "tokenizer.model*", "*.jinja", "*.tiktoken", "*.py")
_ANNOUNCED_BYTES = 2**24
_listings: dict[tuple[str, str], Listing] = {}
_log = logging.getLogger(__name__)


def listed(kind: str, url: str, list_files: Callable[[], Listing]) -> Listing:
    """A command lists each model and dataset once, so that all its parts see the same files."""
    if (kind, url) not in _listings:
        _listings[kind, url] = list_files()
    return _listings[kind, url]


def model_listings() -> dict[tuple[str, str], Listing]:
    """For `use_listings` in the run's other processes."""
    return {key: files for key, files in _listings.items() if key[0] == "model"}


def use_listings(listings: Mapping[tuple[str, str], Listing]) -> None:
    """Forget what has been listed. A worker takes its driver's, and a new command none."""
    _listings.clear()
    _listings.update(listings)


def fetch_model(url: str, key: str, *, weights: bool = True) -> Path:
    """The local folder of a model or an adapter, without what else lies there, such as checkpoints."""
    remote = Remote(url, key)
    files = listed("model", remote.url, lambda: _model_files(remote))
    folder = cached_path(remote, files)
    fetch(
        remote,
        {n: v for n, v in files.items() if weights or not n.endswith((".safetensors", ".bin"))},
        folder,
    )
    return folder


def _model_files(remote: Remote) -> Listing:
    if remote.version():
        raise InputError(f"{remote.key}: {remote.url} is a file. Name the folder that holds the model")
    files = remote.files(depth=1) | remote.files("additional_chat_templates", depth=1)
    weights = "*.safetensors" if any(name.endswith(".safetensors") for name in files) else "*.bin"
    wanted = {n: v for n, v in files.items() if any(fnmatchcase(n, p) for p in (*_MODEL_FILES, weights))}
    if not wanted:
        raise NotFound(f"{remote.key}: {remote.url} holds no files of a model")
    return wanted


def fetch_beside(file: Path, paths: Iterable[Path], key: str) -> None:
    """Fetch what a cached `file` names by relative paths. What the storage lacks is then missing here too."""
    if not (found := re.match(_cached_root(), str(file))):
        return
    root, remote = Path(found[0]), Remote(f"{as_urls(found[0])}/", key)
    by_folder = defaultdict[str, set[str]](set)
    for path in (Path(os.path.normpath(path)) for path in paths):
        if path.parent.is_relative_to(root):
            by_folder["/".join(path.parent.relative_to(root).parts)].add(normalize("NFC", path.name))
    files: Listing = {}
    for folder, names in by_folder.items():
        there = remote.files(folder, depth=1)
        files |= {name: own for name, own in there.items() if normalize("NFC", Path(name).name) in names}
        for name in names:
            if f"{folder}/{name}".lstrip("/") not in there and os.path.isfile(gone := root / folder / name):  # noqa: PTH113
                gone.unlink(missing_ok=True)
    fetch(remote, files, root)


def cached_path(remote: Remote, state: object) -> Path:
    """Where `remote` lies in the cache. Each `state`, a JSON value, has a place of its own."""
    digest = hashlib.sha256(json.dumps([remote.url, state]).encode()).hexdigest()[:16]
    return _urls_folder() / digest / f"{remote.scheme}+{remote.host}" / remote.path


def as_urls(text: str) -> str:
    """The text with each path in the cache replaced by its URL, which is the same on every machine."""
    return re.sub(_cached_root(), r"\1://\2", text)


def is_cached(path: Path) -> bool:
    return as_urls(str(path)) != str(path)


def fetch(remote: Remote, files: Listing, to: Path, *, recheck: bool = True) -> None:
    """Bring these files to `to`, unless they are there in these versions. Each appears whole or not at all.

    With `recheck`, a file whose version is no longer the listed one is an error.
    """
    in_cache = to.relative_to(_urls_folder()).parts if is_cached(to) else ()
    home = _urls_folder() / in_cache[0] if in_cache else to
    journal, partial = home / ".fetched.jsonl", home / ".partial"
    writing = threading.Lock()

    def download(name: str) -> None:
        remote.download(name, file := partial / secrets.token_hex(8))
        if recheck and (remote.version(name) != files[name] or file.stat().st_size != files[name].size):
            raise RunError(
                f"{remote.key}: {as_urls(str(to / name))} has changed since this command began."
                " Run it again once nothing writes there"
            )
        with file.open("rb") as written:
            os.fsync(written.fileno())
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        file.replace(to / name)
        with writing, journal.open("a") as lines:  # the first break ends a line that a kill has cut off
            lines.write("\n" + json.dumps([str((to / name).relative_to(home)), *files[name]]))

    with _locked(home, remote.key):
        known = dict(_entries(journal))
        missing = [
            name
            for name, version in files.items()
            if known.get(str((to / name).relative_to(home))) != version or _size(to / name) != version.size
        ]
        if (size := sum(files[name].size for name in missing)) >= _ANNOUNCED_BYTES:
            _log.info("Fetching %s MB from %s", f"{size // 10**6:,}", remote.url)
        shutil.rmtree(partial, ignore_errors=True)  # what a killed process left
        partial.mkdir()
        try:
            in_parallel(download, missing)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _locked(folder: Path, key: str) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        advice = ". XDG_CACHE_HOME chooses another place for the cache" * folder.is_relative_to(
            _urls_folder()
        )
        raise InputError(f"{key}: cannot write to {folder}: {error.strerror}{advice}") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _entries(journal: Path) -> Iterator[tuple[str, Version]]:
    for line in journal.read_text().splitlines() if journal.exists() else ():
        with suppress(ValueError):
            name, size, tag = json.loads(line)
            yield name, Version(size, tag)


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _urls_folder() -> Path:
    return _resolved(cache_folder("urls"))


@cache
def _resolved(folder: Path) -> Path:
    """Cached, because `as_urls` may be called for every row of a dataset."""
    return Path(os.path.realpath(folder))


def _cached_root() -> str:
    """A pattern for the folder that stands for a bucket or a host."""
    return rf"{re.escape(str(_urls_folder()))}/[0-9a-f]{{16}}/(\w+)\+([^/]*)"
