"""Choosing what a run copies into its folder: the user's code, the evaluation data, and the model's files."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from rl_core.agents.tools.verl import class_modules
from rl_core.callables import IN_PYTHON, PickledCallable
from rl_core.config import IN_MEMORY, model_folder
from rl_core.data import RowSet
from rl_core.data.media import ABSOLUTE_MEDIA
from rl_core.data.row_set import Subset
from rl_core.data.sources import save_in_memory
from rl_core.model import ModelSpec
from rl_core.pretrained import empty_model
from rl_core.records import Region
from rl_core.user_code import source_of
from rl_core.user_sources import UserSources, file_of, is_installed
from rl_core.weights.coordinates import Coordinates
from rl_core.weights.model_files import write_model_files
from rl_core.weights.shard_files import ShardFiles, save_tensors
from rl_launch.config import Config
from rl_launch.config.keys import entries
from rl_launch.config.references import holds_key, leaves
from rl_launch.run import copies
from rl_launch.run.copies import CopiedValue, Copy
from rl_launch.run.fingerprints import text_fingerprint
from rl_launch.stages.stage import ModelInfo

MAX_CODE_BYTES = 16 * 2**20  # for one key of the config
MAX_DATA_BYTES = 256 * 2**20
MAX_WEIGHT_BYTES = 256 * 2**20

# Keys whose paths are data, models or outputs. Any other file that the config names counts as code.
_NO_CODE = re.compile(r"(data\.(train|eval)|run)(\..*)?|(\w+\.)?model(\.lora)?\.path|.*\.record_expert_loads")
_COMPUTED_IMPORT = re.compile(rb"\b(import_module|__import__)\((?!\s*[\"'][\w.]+[\"']\s*[,)])")
_DESCRIBE_ROWS = ("dataset_dict.json", "dataset_info.json", "state.json")
_log = logging.getLogger(__name__)


def copy_inputs(
    config: Config, actor: ModelInfo, held_out: RowSet[Any] | None, fingerprints: Mapping[str, str], step: int
) -> None:
    """Bring `RUN_DIR/inputs/` up to date for a run that goes on after `step`. The caller holds the lock."""
    run = Path(config.run.dir).absolute()
    _copy_code(run, config, step)
    if held_out is not None:
        _copy_data(run, config, held_out, step)
    base = model_folder(config.model.path)
    # An adapter is of no use without all of its base, and a Hub model can be downloaded again.
    if base and not config.model.lora and not base.absolute().is_relative_to(run):
        digest = text_fingerprint(repr([fingerprints["model"], fingerprints["the files of model"]]))
        _copy_model(run, config, actor, digest, step)


@dataclass
class _Code:
    """A file that the config names, and the files that it needs."""

    file: Path
    files: dict[Path, bytes]
    folders: list[Path] = field(default_factory=list)
    """Those from which it imports. The copy must have the paths below them."""

    def add(self, module: Path) -> None:
        sources = UserSources(module)
        computed = any(map(_COMPUTED_IMPORT.search, sources.files.values()))
        self.files |= sources.with_packages() if computed else sources.files
        self.folders += [*sources.roots.values(), *([sources.package.parent] if sources.package else [])]

    def why_not(self) -> str | None:
        if self.file not in self.files or sum(map(len, self.files.values())) > MAX_CODE_BYTES:
            return f"it is over {MAX_CODE_BYTES // 2**20} MiB"
        for path, content in self.files.items():
            if path.name.startswith(".env") or holds_key(content.decode(errors="replace")):
                return f"{path} seems to hold a key"
        return None


def _copy_code(run: Path, config: Config, step: int) -> None:
    named = {key: (value, code) for key, value in _named_paths(config) if (code := _code_of(key, value))}
    refused = {key: reason for key, (_, code) in named.items() if (reason := code.why_not())}
    kept = [code for key, (_, code) in named.items() if key not in refused]
    root = _common_folder(
        folder for code in kept for folder in (*code.folders, *(path.parent for path in code.files))
    )
    contents = {_name(path, root): content for code in kept for path, content in code.files.items()}
    values = {}
    for key, (value, code) in named.items():
        if key in refused:
            _log.warning("The run folder keeps no copy of %s, since %s", key, refused[key])
            values[key] = CopiedValue(value, why_not=refused[key])
        else:
            files = {_name(path, root): str(path) for path in code.files}
            values[key] = CopiedValue(value, _name(code.file, root), files)
    for key, source in _callables(config):
        readable = bool(source) and not holds_key(source)
        contents |= {(name := f"from-python/{key}.py"): source.encode()} if readable else {}
        values[f"{key}.path"] = CopiedValue(IN_PYTHON, name if readable else None)

    def fill(folder: Path) -> None:
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    digest = hashlib.sha256(repr(sorted(contents.items())).encode()).hexdigest()[:32]
    copies.save(run, "code", Copy(digest, step, values), fill)


def _named_paths(config: Config) -> Iterator[tuple[str, str]]:
    for entry in entries(config.model_dump(mode="json")):
        if entry.is_path and not _NO_CODE.fullmatch(entry.name):
            for key, value in leaves(entry.section[entry.key], entry.name):
                # Of a command, only scripts: another word may be a program, or a file of keys.
                if isinstance(value, str) and (entry.key != "command" or value.endswith(".py")):
                    yield key, value


def _code_of(key: str, value: str) -> _Code | None:
    """None for what is no file of the user's, such as an installed module."""
    file: Path | None = Path(value).expanduser()
    if not os.path.isfile(file or "") and all(part.isidentifier() for part in value.split(".")):  # noqa: PTH113
        file = None if is_installed(value.partition(".")[0]) else file_of(value)
    if file is None or not os.path.isfile(file):  # noqa: PTH113
        return None
    code = _Code(file := file.resolve(), {})
    if file.stat().st_size > MAX_CODE_BYTES:
        return code
    code.files[file] = file.read_bytes()
    if file.suffix == ".py":
        code.add(file)
    elif key.startswith("agent.tools."):  # verl's YAML
        for module in class_modules(value):
            if module.endswith(".py"):
                code.add(Path(module))
    return code


def _callables(config: Config) -> Iterator[tuple[str, str]]:
    """The source of each reward and part of an agent that was given as an object."""
    rewards = {f"rewards.{place}": reward for place, reward in enumerate(config.rewards)}
    for key, part in {**rewards, **(config.agent.user_code if config.agent else {})}.items():
        for _, given in part:
            if callable(given):
                yield key, given.source if isinstance(given, PickledCallable) else source_of(given)


def _copy_data(run: Path, config: Config, rows: RowSet[Any], step: int) -> None:
    """Byte for byte and in the same layout, so that rows, their media and sources' names stay the same."""
    given = leaves(config.model_dump(mode="json", include={"data": {"eval"}}))
    named = [(key, value) for key, value in given if re.fullmatch(r"data\.eval(\.\d+)?(\.path)?", key)]
    local = {place: pair for place, pair in enumerate(named) if "://" not in pair[1]}  # the Hub keeps its own
    sources = rows.config.sources("eval")
    subsets = {place: [own for own in rows.subsets if own.source == sources[place]] for place in local}
    needed = {place: dict(pair for own in subsets[place] for pair in _files_of(rows, own)) for place in local}
    size = sum(path.stat().st_size for path in {path for own in needed.values() for path in own.values()})
    size += sum(own.table.size_bytes for place in local for own in subsets[place] if not own.table.path)
    if size > MAX_DATA_BYTES:
        why_not = f"it is over {MAX_DATA_BYTES // 2**20} MiB with its media"
        _log.info("The run folder keeps no copy of data.eval, since %s", why_not)
        values = {key: CopiedValue(value, why_not=why_not) for key, value in local.values()}
        copies.save(run, "data", Copy("", step, values), lambda folder: None)
        return
    with tempfile.TemporaryDirectory(prefix="dockrl-") as scratch:
        paths = {place: _absolute(value) for place, (_, value) in local.items()}
        places = {sought: path for own in needed.values() for sought, path in own.items()}
        for place, source in enumerate(save_in_memory(rows.config, "eval", Path(scratch))):
            if named[place][1] == IN_MEMORY:  # its media are relative to the working directory
                written = Path(str(source.path))
                paths[place] = _absolute(written.name)
                places[paths[place]] = written
        root = _common_folder(path.parent for path in (*places, *paths.values()))
        values = {}
        for place, (key, value) in local.items():
            files = {_name(sought, root): str(path.resolve()) for sought, path in needed[place].items()}
            values[key] = CopiedValue(value, _name(paths[place], root), files)

        def fill(folder: Path) -> None:
            for sought, path in places.items():
                (target := folder / _name(sought, root)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)

        digest = text_fingerprint(repr([rows.content_fingerprint, [_name(path, root) for path in places]]))
        copies.save(run, "data", Copy(digest, step, values), fill)


def _files_of(rows: RowSet[Any], subset: Subset) -> Iterator[tuple[Path, Path]]:
    """Where the reader looks for each file that the subset needs, and where that is now."""
    table, files = subset.table, list(subset.table.stored_in)
    if table.path and table.path.is_dir():  # of `save_to_disk`
        folders = dict.fromkeys((table.path, *(file.parent for file in files)))
        files += [file for folder in folders for name in _DESCRIBE_ROWS if (file := folder / name).is_file()]
    yield from ((_absolute(path), path) for path in files)
    # With a relative folder, only the files that a row names by an absolute path have one.
    for path in rows.media_files(replace(subset, folder=Path(os.path.relpath(subset.folder)))):
        if os.path.isfile(path):  # noqa: PTH113 - a row may name what is no path at all
            mirror = subset.folder / ABSOLUTE_MEDIA / path.relative_to(path.anchor)
            yield _absolute(mirror if path.is_absolute() else path), path


def _copy_model(run: Path, config: Config, actor: ModelInfo, digest: str, step: int) -> None:
    """With these files, a checkpoint is a whole model."""
    spec = actor.spec
    regions = _untrained(spec)
    value = CopiedValue(config.model.path, ".")
    if regions is None or sum(region.nbytes for region in regions) > MAX_WEIGHT_BYTES:
        limit = MAX_WEIGHT_BYTES // 2**20
        regions, value = [], replace(value, why_not=f"they are over {limit} MiB, or could not be told apart")

    def fill(folder: Path) -> None:
        write_model_files(folder, spec, actor.tokenizer, spec.dtype, text_only=False)
        if tensors := {region.name: torch.empty(region.shape, dtype=region.dtype) for region in regions}:
            ShardFiles(spec.folder).fill(tensors)
            save_tensors(path := folder / copies.UNTRAINED_WEIGHTS, tensors, {})
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it

    settings = config.model.model_dump_json(include={"overrides", "processor", "freeze", "trust_remote_code"})
    copies.save(run, "model", Copy(text_fingerprint(digest + settings), step, {"model.path": value}), fill)


def _untrained(spec: ModelSpec) -> Sequence[Region] | None:
    """The stored weights that a checkpoint may lack, such as a router's bias or a tower. None if unknown."""
    try:
        empty = empty_model(spec, "lm")
        coordinates, state = Coordinates(empty, spec.media.naming), empty.state_dict()
        trained = dict(empty.named_parameters()) if spec.media.trains_language else {}
        rest = (coordinates.shards(name, state[name]) for name in coordinates.names if name not in trained)
        names = {shard.region.name for shards in rest for shard in shards}
        if not names and not spec.media.naming.media:
            return []
        files = ShardFiles(spec.folder)
    except Exception:  # a backend may train what transformers cannot build, and that must not stop it
        return None
    stored = {files.find(name) for name in names}
    if spec.media.kinds:  # its layout is told from its weights' names, so one of a layer must be among them
        layers = (name for name in files.shapes if name.startswith(f"{spec.media.naming.body}layers."))
        stored.add(min(layers, key=lambda name: len(files.shapes[name]), default=None))
    return [
        Region.whole(name, shape, files.dtypes.get(name, torch.float32))
        for name, shape in files.shapes.items()
        if name in stored or name.startswith(spec.media.naming.media)
    ]


def _absolute(path: str | Path) -> Path:
    """Without following links, since a row's paths are relative to the data file as it is named."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def _common_folder(folders: Iterable[Path]) -> Path:
    return Path(os.path.commonpath(list(folders) or [Path("/")]))


def _name(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()
