"""A Hydra config, composed from its `defaults` and interpolated, as dotted keys."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl_core import InputError
from rl_launch.config.limits import check_interpolations
from rl_launch.config.loading import read_yaml
from rl_launch.convert.source import Source, Unresolved

_SELF = "_self_"
_MAX_FILES = 64
_NEEDS_HYDRA = re.compile(r"(?<!\\)\$\{\s*(?!oc\.env\s*:)[\w.]+\s*:")
_Tree = dict[Any, Any]


def read_source(path: Path) -> tuple[Source, list[Path]]:
    """Also the model files that `defaults` names and that are not there. A file is often copied alone."""
    composer = _Composer()
    tree = composer.compose(path, ())
    if not tree.keys() & {"megatron_training", "actor_config", "rl_config"}:
        raise InputError(
            f"{path} is no MindSpeed-RL training config: it has no megatron_training, actor_config or"
            " rl_config"
        )
    # What cannot be known here matters only if the conversion reads it.
    unknowable = dict(_set_aside(tree, "", bool(composer.missing)))
    check_interpolations(tree)
    return Source(path, dict(_leaves(OmegaConf.create(tree), "")) | unknowable), composer.missing


class _Composer:
    def __init__(self) -> None:
        self.missing: list[Path] = []
        self._files = 0

    def compose(self, path: Path, parents: tuple[Path, ...]) -> _Tree:
        """Later entries win, and the file itself is the last unless `_self_` says otherwise."""
        self._files += 1
        own = cast(_Tree, OmegaConf.to_container(read_yaml(path)))
        if path.resolve() in parents or self._files > _MAX_FILES:
            raise InputError(f"{path}: defaults include each other, or more than {_MAX_FILES} files")
        if not isinstance(entries := own.pop("defaults", None) or [], list):
            raise InputError(f"{path}: defaults must be a list")
        tree: _Tree = {}
        for entry in entries if _SELF in entries else [*entries, _SELF]:
            if entry == _SELF:
                tree = _merged(tree, own)
                continue
            for name, package, optional in _choices(path, entry):
                file = path.parent / f"{name.removesuffix('.yaml')}.yaml"
                if os.path.isfile(file):  # noqa: PTH113 - pathlib raises for a name that no file can have
                    part = self.compose(file, (*parents, path.resolve()))
                    for key in reversed(package):
                        part = {key: part}
                    tree = _merged(tree, part)
                elif package == ["model"]:
                    self.missing.append(file)
                elif not optional:
                    raise InputError(f"{path}: defaults names {file}, which is missing")
        return tree


def _merged(under: Any, over: Any) -> Any:
    """OmegaConf's merge would resolve interpolations before their size is checked."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def _choices(path: Path, entry: Any) -> Iterator[tuple[str, list[str], bool]]:
    """The files of one entry of `defaults`: each one's name, where its keys go, and whether it may lack."""
    if isinstance(entry, str):
        name, _, package = entry.partition("@")
        yield name.lstrip("/"), _package(package or name.rpartition("/")[0]), False
        return
    if not isinstance(entry, dict) or len(entry) != 1:
        raise InputError(f"{path}: an entry of defaults is a name or `group: name`, not {entry!r:.80}")
    ((key, names),) = entry.items()
    keyword, _, target = str(key).rpartition(" ")
    group, _, package = target.lstrip("/").partition("@")
    if group.partition("/")[0] == "hydra":
        return
    if keyword not in ("", "optional") and (keyword, group) != ("override", "model"):
        raise InputError(
            f"{path}: `{key}` in defaults is not supported; name the file where it is first chosen"
        )
    for name in names if isinstance(names, list) else [names]:
        if name is not None:
            yield f"{group}/{name}", _package(package or group), keyword == "optional"


def _package(text: str) -> list[str]:
    return [part for part in re.split("[./]", text) if part not in ("", "_global_", "_here_")]


def _set_aside(tree: _Tree, prefix: str, lacks_model: bool) -> Iterator[tuple[str, Unresolved]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _set_aside(value, f"{prefix}{key}.", lacks_model)
        elif (hydra := _NEEDS_HYDRA.search(str(value))) or (lacks_model and "${model." in str(value)):
            tree[key] = "???"
            cause = "only ${KEY} and ${oc.env:NAME} are known" if hydra else "the model file is missing"
            yield f"{prefix}{key}", Unresolved(str(value), cause)


def _leaves(node: DictConfig, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, written in cast(_Tree, OmegaConf.to_container(node)).items():
        name = f"{prefix}{key}"
        try:
            value = node[key]
            if isinstance(value, DictConfig) and value:
                yield from _leaves(value, f"{name}.")
                continue
            yield name, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            yield name, Unresolved(str(written), str(error).strip().partition("\n")[0])
