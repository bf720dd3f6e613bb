"""Opening the files, folders, URLs, Hub datasets and rows in memory that a config names."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.config import data_path
from rl_core.data.config import DataConfig, InMemoryData, SourceConfig, Split
from rl_core.data.in_memory import ListTable
from rl_core.data.json_csv import read_delimited, read_json
from rl_core.data.rows import KnownColumns
from rl_core.data.table import DataFile, DataTable
from rl_core.errors import InputError, how_to_install
from rl_core.storage.cache import Listing, as_urls, cached_path, fetch, listed
from rl_core.storage.remote import NotFound, Remote, is_url

if TYPE_CHECKING:
    from rl_core.data.hf_datasets import DatasetTable

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv")
_PARQUET = (".parquet", ".pq")
_SUFFIXES = _JSON + _DELIMITED + _PARQUET
_HUB = re.compile(r"hf://(?P<name>[^:]+)(?::(?P<config>[^:]*)(?::(?P<split>.+))?)?")
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval"}
_SAVED_DATASET = ("dataset_info.json", "state.json")  # what `save_to_disk` writes beside the rows
_SAVED_SPLITS = "dataset_dict.json"


def open_tables(
    source: SourceConfig, split: Split, config: DataConfig, columns: KnownColumns
) -> Iterator[DataTable]:
    """The tables of one entry of `data.train` or `data.eval`."""
    if isinstance(source.path, InMemoryData):
        yield _open_in_memory(source.path, split, config)
    elif is_url(source.path):
        try:
            yield from _open_path(_fetched(source.path, f"data.{split}"), split, config, columns)
        except InputError as error:
            raise InputError(as_urls(str(error))) from None
    elif (path := data_path(source.path, split)) is None:
        yield _open_hub(source.path, split)
    else:
        yield from _open_path(path, split, config, columns)


def _open_path(path: Path, split: Split, config: DataConfig, columns: KnownColumns) -> Iterator[DataTable]:
    if _is_saved_dataset(path) or (path / _SAVED_SPLITS).is_file():
        yield _open_saved(path, split)
    else:
        for file in _files_in(path, split) if path.is_dir() else [path]:
            yield _open_file(file, split, config, columns)


def _fetched(url: str, key: str) -> Path:
    """The cached file, or a cached folder that holds just the data files which the URL names."""
    named = Remote(url, key)
    parts = named.path.split("/")
    fixed = next((place for place, part in enumerate(parts) if re.search(r"[*?\[]", part)), len(parts))
    # Names are relative to what comes before any wildcard.
    base, pattern = Remote(named.root_url + "/".join(parts[:fixed]), key), "/".join(parts[fixed:])
    files = listed("data", named.url, lambda: _remote_files(named, base, pattern))
    fetch(base, files, path := cached_path(base, files))
    return path / pattern if pattern and (path / pattern).exists() else path


def _remote_files(named: Remote, base: Remote, pattern: str) -> Listing:
    from fsspec.utils import glob_translate

    try:  # first, since a file's own name may have brackets
        if version := named.version():
            return {pattern: version}
        files = base.files(pattern)
    except NotFound:
        if not pattern:
            raise
        files = base.files(depth=None if "**" in pattern else pattern.count("/") + 1)
        matches = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern))).match
        files = {name: version for name, version in files.items() if matches(name)}
    if not any(Path(name).name == _SAVED_DATASET[1] for name in files):  # which needs all its files
        files = {name: own for name, own in files.items() if _suffix(Path(name)) in _SUFFIXES}
    if not files:
        raise NotFound(f"{named.key}: {named.url} names no file that ends in {', '.join(_SUFFIXES)}")
    return files


def save_in_memory(config: DataConfig, split: Split, folder: Path) -> list[SourceConfig]:
    """Write the split's rows in memory to files in `folder`. Returns its sources, with those as their paths.

    The files give the same rows, with the same `data_source`.
    """
    sources = []
    for source in config.sources(split):
        if isinstance(source.path, InMemoryData):
            folder.mkdir(parents=True, exist_ok=True)
            path = _open_in_memory(source.path, split, config).save(folder)
            sources.append(source.model_copy(update={"path": str(path)}))
        else:
            sources.append(source)
    return sources


def source_names(tables: Sequence[DataTable]) -> list[str]:
    """Each table's default `data_source`: its base name, with more of its path where two names are equal."""
    by_name = defaultdict[str, list[DataTable]](list)
    for table in tables:
        bare = _stem(table.path).name if table.path else table.name.removeprefix("hf://").partition(":")[0]
        by_name[bare].append(table)
    names: dict[str, str] = {}
    for bare, group in by_name.items():
        paths = {table.name: _location(table.path) for table in group if table.path}
        datasets = {table.name: table.name.removeprefix("hf://") for table in group if not table.path}
        names |= datasets if len(datasets) > 1 else dict.fromkeys(datasets, bare)
        stems_differ = len(set(map(_stem, paths.values()))) == len(set(paths.values()))
        root = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
        for name, path in paths.items():
            names[name] = (_stem(path) if stems_differ else path).relative_to(root).as_posix()
    return [names[table.name] for table in tables]


def _location(path: Path) -> Path:
    """A fetched file counts by its URL, since its place in the cache differs between machines."""
    return Path("/", as_urls(os.path.abspath(path)).replace("://", "/", 1))  # noqa: PTH100


def _stem(path: Path) -> Path:
    return path if path.is_dir() else path.with_name(Path(path.name.removesuffix(".gz")).stem)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_in(folder: Path, split: str) -> list[Path]:
    found = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = [path for path in found if not any(part.startswith((".", "_", "~$")) for part in path.parts)]
    for path in visible:  # its JSON files describe it, and would be taken for rows
        if path.name == _SAVED_DATASET[0] and _is_saved_dataset(saved := folder / path.parent):
            raise InputError(
                f"data.{split}: {folder} holds {saved}, which save_to_disk wrote. Name such a folder itself"
            )
    files = [path for path in visible if _suffix(path) in _SUFFIXES]
    if not files:
        raise InputError(f"data.{split}: {folder} holds no file that ends in {', '.join(_SUFFIXES)}")
    words = {path: set(re.findall("[a-z]+", str(path).lower())) for path in files}
    train = [path for path in files if "train" in words[path]]
    held_out = [path for path in files if words[path] & _HELD_OUT and path not in train]
    if train and held_out:
        raise InputError(
            f"data.{split}: {folder} holds both {train[0]} and {held_out[0]}; list the files that you mean"
        )
    return [folder / path for path in files]


def _open_file(path: Path, split: str, config: DataConfig, columns: KnownColumns) -> DataTable:
    suffix = _suffix(path)
    if suffix in _JSON:
        return read_json(DataFile(path), config.encoding)
    if suffix in (*_DELIMITED, ".txt"):  # Excel saves tab-separated text as .txt
        return read_delimited(DataFile(path), config, columns)
    if _is_saved_dataset(path.parent) and suffix == ".arrow":
        raise InputError(f"data.{split}: {path} is a part of what save_to_disk wrote; name its folder")
    if suffix not in _PARQUET:
        raise InputError(f"data.{split}: {path} does not end in one of {', '.join(_SUFFIXES)}")
    _require("pyarrow", "data", path)
    from rl_core.data.arrow import ParquetTable

    return ParquetTable(DataFile(path))


def _is_saved_dataset(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _SAVED_DATASET)


def _open_saved(path: Path, split: Split) -> DataTable:
    """A Dataset, or the split of a DatasetDict whose name fits."""
    folder = path
    if (path / _SAVED_SPLITS).is_file():
        names = sorted(inner.name for inner in path.iterdir() if inner.is_dir() and inner.name[0] != ".")
        fitting = [name for name in names if name in ({"train"} if split == "train" else _HELD_OUT)]
        if len(fitting) != 1:
            raise InputError(
                f"data.{split}: {path} is a DatasetDict with the splits {', '.join(names) or '(none)'}."
                f" Name the folder of the one that you mean, as in {path / [*fitting, *names, 'SPLIT'][0]}"
            )
        folder = path / fitting[0]
    _require("datasets", "hub", path)
    from rl_core.data.hf_datasets import load_saved

    return load_saved(folder, path)


def _open_in_memory(data: InMemoryData, split: Split, config: DataConfig) -> ListTable | DatasetTable:
    paths = [source.path for source in config.sources(split)]
    name = f"{split}_dataset" + (f"_{paths.index(data)}" if len(paths) > 1 else "")
    # The rows of a Dataset with a transform are what that makes of the stored ones.
    if isinstance(data.rows, Sequence) or data.rows.format["type"] == "custom":
        return ListTable(data.rows, name)
    from rl_core.data.hf_datasets import DatasetTable

    return DatasetTable(data.rows, name)


def _open_hub(source: str, split: str) -> DataTable:
    if not (parts := _HUB.fullmatch(source)):
        raise InputError(f"data.{split}: {source} is no path, nor of the form hf://OWNER/NAME:CONFIG:SPLIT")
    _require("datasets", "hub", source)
    from rl_core.data.arrow import HubTable

    default_split = "train" if split == "train" else "test"
    try:
        return HubTable(parts["name"], parts["config"] or None, parts["split"] or default_split)
    except InputError as error:
        raise InputError(f"data.{split}: {error}") from error


def _require(module: str, extra: str, source: object) -> None:
    if find_spec(module) is None:
        raise InputError(f"reading {source} needs {module}. {how_to_install(f'rl-core[{extra}]')}")
