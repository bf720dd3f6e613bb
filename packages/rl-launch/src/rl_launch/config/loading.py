"""Loads a `Config` from a YAML file with `key=value` overrides, or from a mapping."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails, PydanticSerializationError, to_jsonable_python

from rl_core import InputError
from rl_core.config import IN_MEMORY, ModelConfig, data_path, model_folder
from rl_core.data.config import DataConfig, InMemoryData, hold_in_memory
from rl_core.storage.remote import check_url, is_url
from rl_core.user_code import local_module
from rl_launch.config.adapters import is_peft_config, lora_section, peft_default_targets, with_base_of_adapter
from rl_launch.config.callbacks import CallbackConfig
from rl_launch.config.keys import ConfigEntry, entries
from rl_launch.config.limits import MAX_BYTES, check_interpolations, check_yaml
from rl_launch.config.references import find_pasted_keys, find_references, leaves, register_secrets
from rl_launch.config.roles import INHERITING
from rl_launch.config.schema import Config, Reference
from rl_launch.safe_text import redact

PROVENANCE = "provenance"  # the section of a run's config.yaml with versions, fingerprints and changes
RECORD_FILE = "run.json"

_TAKES_URL = re.compile(
    r"(\w+\.)?model\.((lora\.)?path|megatron_hf_config)|data\.(train|eval)\b.*|run\.(start_from|copy_to)"
)
_QUOTE_TEXT = """If it is text, put it in quotes, and in a shell as 'key="text"'"""


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Paths in the file are relative to it, and paths in overrides to the working directory."""
    return _validated(*_from_file(Path(path), overrides))


def as_config(
    given: object,
    rewards: object = None,
    peft_config: object = None,
    *,
    overrides: Sequence[str] = (),
    train_dataset: object = None,
    eval_dataset: object = None,
) -> Config:
    """Accepts a `Config`, a mapping or a file's path. `overrides` are only for a file.

    The other arguments take the place of `rewards`, `model.lora`, `data.train` and `data.eval`.
    """
    splits = {"train": train_dataset, "eval": eval_dataset}
    rows = {key: InMemoryData(own, f"{key}_dataset") for key, own in splits.items() if own is not None}
    if isinstance(given, Config) and rewards is None and peft_config is None and not rows:
        config = given.model_copy()
    else:
        if isinstance(given, str | os.PathLike):
            raw, references = _from_file(Path(given), overrides)
        elif isinstance(given, Mapping | Config):
            raw, references = _from_mapping(given), _references_in(given)
        else:
            raise InputError(f"a config is a Config, a mapping or a file's path, but this is {given!r:.80}")
        raw = _with_rows(_with_peft_config(raw, peft_config), rows)
        config = _validated(raw if rewards is None else raw | _from_mapping({"rewards": rewards}), references)
    plain = config.model_dump(warnings=False)  # sections may have been given as objects
    _check_urls(plain)
    config._references = register_secrets(find_pasted_keys(plain), plain) | config._references
    for entry in entries(plain):
        if entry.is_open:
            try:
                to_jsonable_python(entry.section[entry.key])
            except (PydanticSerializationError, ValueError) as error:
                raise InputError(f"{entry.name}: config.yaml can hold only plain values. {error}") from None
    return config


def callback_objects(given: object) -> list[object]:
    """The objects among a mapping's `callbacks`. A `Config` leaves them out, since it is sent to workers."""
    listed = given.get("callbacks") if isinstance(given, dict) else None
    return list(filter(_is_callback_object, listed)) if isinstance(listed, list | tuple) else []


def _is_callback_object(given: object) -> bool:
    return not isinstance(given, Mapping | CallbackConfig | str)


def _with_rows(raw: dict[str, Any], rows: Mapping[str, InMemoryData]) -> dict[str, Any]:
    data = raw.get("data", {})
    if isinstance(data, DataConfig):
        data = {key: getattr(data, key) for key in data.model_fields_set}
    return {**raw, "data": {**data, **rows}} if rows and isinstance(data, dict) else raw


def _with_peft_config(raw: dict[str, Any], peft_config: object) -> dict[str, Any]:
    model = raw.get("model")
    model = model.model_dump() if isinstance(model, ModelConfig) and peft_config is not None else model
    if not isinstance(model, dict) or (peft_config is None and not is_peft_config(model.get("lora"))):
        return raw
    lora = lora_section(model["lora"] if peft_config is None else peft_config)
    raw = {**raw, "model": {**model, "lora": lora}}
    if lora["targets"] is None:
        try:
            lora["targets"] = peft_default_targets(ModelConfig.model_validate(raw["model"]))
        except ValidationError:
            return raw  # the whole config's validation words it
    return raw


def _from_mapping(given: Mapping[str, Any] | Config) -> dict[str, Any]:
    try:
        raw: dict[str, Any] = _plain(_with_rows_held(dict(given)))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {_first_line(error)}") from None
    except RecursionError:
        raise InputError("the config contains itself") from None
    raw = {key: value for key, value in raw.items() if value is not None and key != PROVENANCE}
    if callback_objects(raw):
        raw["callbacks"] = [entry for entry in raw["callbacks"] if not _is_callback_object(entry)]
    for entry in entries(raw):
        if entry.is_path:
            _anchor(entry, Path.cwd(), ())
    return raw


def _with_rows_held(raw: dict[str, Any]) -> dict[str, Any]:
    """Wrap rows in memory, which would otherwise be copied and searched as if they were settings."""
    if not isinstance(data := raw.get("data"), Mapping):
        return raw
    held = {key: hold_in_memory(data[key], f"data.{key}") for key in ("train", "eval") if key in data}
    return {**raw, "data": {**data, **held}}


def _references_in(given: Mapping[str, Any] | Config) -> dict[str, Reference]:
    if isinstance(given, DictConfig):
        with suppress(OmegaConfBaseException):  # it refers to the rest of a larger config
            return find_references(OmegaConf.to_container(given), _plain(given))
    return given._references if isinstance(given, Config) else {}


def _plain(value: Any) -> Any:
    """A deep copy as plain dicts and lists, with each path object as an absolute path in text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | ListConfig):
        return list(map(_plain, value))
    return str(Path(value).absolute()) if isinstance(value, os.PathLike) else value


def _from_file(path: Path, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, Reference]]:
    tree = read_yaml(path)
    _follow_run_folder(tree, path)
    as_written = OmegaConf.to_container(tree)
    overridden = [key for override in overrides for key in _override(tree, override)]
    _drop_stale_revisions(tree, as_written, overridden)
    _keep_overriding_length(tree, overridden)
    check_interpolations(written := OmegaConf.to_container(tree))
    try:
        raw = cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
        references = find_references(written, raw)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {_first_line(error)}") from None
    raw = {key: value for key, value in raw.items() if value is not None}  # drops empty sections
    for entry in entries(raw):
        if entry.is_path:
            _anchor(entry, path.parent, overridden)
    if isinstance(run := raw.setdefault("run", {}), dict):
        run.setdefault("dir", str(Path("runs", path.stem).absolute()))
    return raw, references


def _follow_run_folder(tree: DictConfig, path: Path) -> None:
    """Point a run's stored config at the folder that holds it, which may have been moved or copied."""
    written = dict(leaves(OmegaConf.to_container(tree)))
    stored = tree.pop(PROVENANCE, None) is not None and path.with_name(RECORD_FILE).is_file()
    edited = written.get("run.dir") != written.get(f"{PROVENANCE}.dir", written.get("run.dir"))
    if stored and not edited:
        OmegaConf.update(tree, "run.dir", ".")


def _drop_stale_revisions(tree: DictConfig, before: Any, overridden: Sequence[str]) -> None:
    """An override of a model's `path` clears the `revision` that the file gave for the old path."""
    was, now = dict(leaves(before)), dict(leaves(OmegaConf.to_container(tree)))
    for model in ("model", *(f"{role}.model" for role in INHERITING)):
        path, revision = f"{model}.path", f"{model}.revision"
        if now.get(revision) and revision not in overridden and was.get(path) != now.get(path):
            OmegaConf.update(tree, revision, None)


def _keep_overriding_length(tree: DictConfig, overridden: Sequence[str]) -> None:
    """An override of `run.steps` or `run.epochs` takes the place of the file's other one."""
    given = dict(leaves(OmegaConf.to_container(tree)))
    chosen = [key for key in ("run.steps", "run.epochs") if key in overridden and given.get(key) is not None]
    if len(chosen) == 1:
        tree.run.pop("epochs" if chosen == ["run.steps"] else "steps", None)


def _validated(raw: dict[str, Any], references: Mapping[str, Reference]) -> Config:
    texts = register_secrets(find_pasted_keys(raw) | dict(references), raw)
    _check_urls(raw)  # first, since other messages may quote a URL that holds a key
    for section in (raw, *(raw.get(role) for role in INHERITING)):
        if isinstance(section, dict) and isinstance(section.get("model"), dict):
            section["model"] = with_base_of_adapter(section["model"])
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        problems = (_describe_validation_error(problem, references) for problem in error.errors())
        raise InputError(redact("\n".join(dict.fromkeys(problems)))) from None
    config._references = texts
    return config


def _check_urls(raw: dict[str, Any]) -> None:
    """Only how they are written: loading a config asks no server."""
    for entry in entries(raw):
        value = entry.section[entry.key]
        if not (entry.is_path or entry.name == "run.copy_to") or entry.key == "command":
            continue
        for url in filter(is_url, value if isinstance(value, list) else [value]):
            if not _TAKES_URL.fullmatch(entry.name):
                advice = ". To keep a copy of the run at a URL, set run.copy_to" * (entry.name == "run.dir")
                raise InputError(f"{entry.name} takes a local path, and no URL{advice}")
            check_url(url, entry.name)


def read_yaml(path: Path) -> DictConfig:
    text = read_text(path)
    try:
        check_yaml(text)
        tree = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}{_describe_yaml_error(error, text)}") from None
    except RecursionError:  # through aliases
        raise InputError(f"{path}: nested too deeply") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        key = getattr(error, "full_key", None)
        raise InputError(f"{path}: {f'{key}: ' if key else ''}{_first_line(error)}") from None
    except (AssertionError, TypeError):  # how OmegaConf refuses a lone number
        tree = None
    if not isinstance(tree, DictConfig):
        raise InputError(f"{path} must be a mapping, with the keys model, data and rewards")
    return tree


def _describe_yaml_error(error: yaml.MarkedYAMLError, text: str) -> str:
    if error.problem_mark is None:
        return f": {error.problem}"
    if str(error.problem).startswith(("YAML node expansion", "YAML aliases expand")):
        return f": {str(error.problem).partition('. See')[0]}"  # OmegaConf's advice is to raise its limit
    number = error.problem_mark.line
    line = "".join(text.splitlines()[number : number + 1])
    problem = "YAML is indented with spaces, not tabs" if line.lstrip(" ").startswith("\t") else error.problem
    return f", line {number + 1}: {problem}" + (f", in {line!r:.80}" if line else "")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config")
    try:
        return content.decode(json.detect_encoding(content)).rstrip("\x1a")  # DOS tools end a file with 0x1a
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()}; save it as UTF-8") from None


def _override(tree: DictConfig, override: str) -> list[str]:
    """Apply one override, and return the dotted keys that it sets."""
    key, equals, value = override.partition("=")
    if not key or not equals or key.startswith("-"):
        raise InputError(f"{override!r} is not an override; write it as key=value, such as trainer.lr=1e-5")
    try:
        check_yaml(value)
        _expand_source(tree, key)
        tree.merge_with_dotlist([override])
    except RecursionError:
        raise InputError(f"{key:.80}: the key has too many parts") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        hint = f". {_QUOTE_TEXT}" if isinstance(error, yaml.YAMLError) else ""
        raise InputError(f"{key}: cannot apply {override!r:.200}: {_first_line(error)}{hint}") from None
    return list(_keys_set_by(OmegaConf.to_container(OmegaConf.from_dotlist([override]))))


def _expand_source(tree: DictConfig, key: str) -> None:
    """Before `data.train.0.weight=2`, an entry that is only a path becomes `{path: ...}`."""
    if named := re.fullmatch(r"(data\.(?:train|eval)(?:\.\d+)?)\.[a-z_]+", key):
        written = dict(leaves(OmegaConf.to_container(tree))).get(named[1])
        if isinstance(written, str) and not written.startswith("${"):
            OmegaConf.update(tree, named[1], {"path": written}, merge=False)


def _keys_set_by(value: Any, *path: str) -> Iterator[str]:
    """A mapping is merged key by key; anything else replaces what was there."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _keys_set_by(item, *path, str(key))
    else:
        yield ".".join(path)


def _anchor(entry: ConfigEntry, config_folder: Path, overridden: Sequence[str]) -> None:
    def absolute(name: str, value: Any) -> Any:
        if not isinstance(value, str) or value in ("", IN_MEMORY) or "://" in value:
            return value
        base = Path.cwd() if any(f"{name}.".startswith(f"{key}.") for key in overridden) else config_folder
        path = os.path.normpath((base / os.path.expanduser(value)).absolute())  # noqa: PTH111
        if entry.key == "command":  # only some of its words are paths
            is_program = name.endswith(".0") and "/" not in value
            return path if os.path.exists(path) and not is_program else value  # noqa: PTH110
        is_code = entry.key == "imports" or "function" in entry.section
        is_code = is_code or entry.name.startswith(("agent.", "callbacks."))
        if is_code and (file := local_module(value, base.absolute())):
            return os.path.normpath(file)
        # These also take Hub ids or module names.
        takes_names = entry.key in ("path", "imports", "megatron_hf_config")
        may_be_name = takes_names and value[0] not in "./~" and not value.endswith(".py")
        may_be_name = may_be_name and not entry.name.startswith("data.")
        return value if may_be_name and not any(map(os.path.exists, (path, value))) else path

    value = entry.section[entry.key]
    if isinstance(value, list):
        entry.section[entry.key] = [absolute(f"{entry.name}.{i}", item) for i, item in enumerate(value)]
    else:
        entry.section[entry.key] = absolute(entry.name, value)


def _describe_validation_error(error: ErrorDetails, references: Mapping[str, Reference]) -> str:
    # Within a union, pydantic puts the name of the member that it tried into the location.
    parts = [str(part) for part in error["loc"]]
    key = ".".join(p for p in parts if "[" not in p and p not in ("str", "int", "float", "UserFunction"))
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "value_error":
        message = error["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    expected = "Input should be a mapping of keys" if error["type"] == "model_type" else error["msg"]
    expected = "should be a date as YYYY-MM-DD" if error["type"].startswith("date_") else expected
    given = f"what {references[key].text} gives" if key in references else redact(repr(error["input"]))[:80]
    is_misread = error["type"] == "string_type" and isinstance(error["input"], dict | int | float)
    hint = f". {_QUOTE_TEXT}" if is_misread else ""
    return f"{key}: {expected.removeprefix('Input ')}, but is {given}{hint}"


def _first_line(error: BaseException) -> str:
    return str(getattr(error, "problem", None) or error).strip().partition("\n")[0]


def check_paths(config: Config) -> None:
    """Refuse a mistyped model or data path before torch and transformers take seconds to import."""
    model_folder(config.model.path)
    for split in ("train", "eval"):
        for source in config.data.sources(split):
            if isinstance(source.path, str):
                data_path(source.path, split)
