"""Loading a run's `config.yaml` where the originals may be gone or edited. Nothing here imports torch."""

import ast
import filecmp
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.callables import IN_PYTHON
from rl_core.config import IN_MEMORY
from rl_core.user_sources import file_of
from rl_launch.config import Config
from rl_launch.config.loading import PROVENANCE
from rl_launch.config.references import escaped, is_private, leaves, unescaped
from rl_launch.run import copies
from rl_launch.run.copies import CopiedValue
from rl_launch.run.record import stored_config

_OF_A_MACHINE = re.compile(r"\w*VISIBLE_DEVICES|(NCCL|HCCL|GLOO|RAY)_\w+")
_log = logging.getLogger(__name__)


def override(key: str, value: Any) -> str:
    """`key=value`, with a value that is taken literally."""
    return f"{key}={json.dumps(escaped(value) if isinstance(value, str) else value, ensure_ascii=False)}"


class StoredInputs:
    """Decides between each original and the run's copy. An unchanged original is used, beside its own files.

    Load the config with `copy_overrides` and `machine_overrides` before the user's, and then `report` on it.
    """

    def __init__(self, run: Path) -> None:
        self._run = Path(os.path.normpath(run.absolute()))
        self._written = stored_config(run)
        self._stored = {
            key: unescaped(value) if isinstance(value, str) else value for key, value in leaves(self._written)
        }
        self._values: dict[str, tuple[Path, CopiedValue]] = {}
        self.has_copies = False
        for folder, copy in filter(None, (copies.latest(self._run, kind) for kind in ("code", "data"))):
            self.has_copies = True
            for key, value in copy.values.items():
                # Where the user has edited config.yaml, the edit holds. Callbacks run only in training.
                if self._stored.get(key) == value.original and not key.startswith("callbacks."):
                    self._values[key] = folder, value

    @property
    def copy_overrides(self) -> list[str]:
        return [override(key, path) for key, path in self._replaced.items()]

    @property
    def machine_overrides(self) -> list[str]:
        """For a folder that has moved: they take out what the config says about the machine that it left."""
        if not self._has_moved:
            return []
        # The section is emptied first, since an override is merged into what is there.
        found = ["cluster=null", f"cluster={json.dumps(self._cluster_here(), ensure_ascii=False)}"]
        return found + ["rollout.record_expert_loads=null"] * bool(
            self._stored.get("rollout.record_expert_loads")
        )

    def report(self, config: Config, read: tuple[str, ...] = ("",)) -> None:
        """Say which copies the loaded config uses, and refuse it if it needs what the folder lacks.

        Only the keys that begin with one of `read` count.
        """
        now = {key: value for key, value in leaves(config.model_dump(mode="json")) if key.startswith(read)}
        used = {key: path for key, path in self._replaced.items() if now.get(key) == path}
        gone = [key for key in used if not _exists(self._values[key][1].original)]
        for key in (key for key in used if key not in gone and not self._unchanged[key]):
            _log.warning(
                "%s is no longer as the run had it, so the run's copy is used: %s. For the other, add %s=%s",
                *(original := self._values[key][1].original, used[key], key, original),
            )
        if gone:
            _log.info("The copies in %s are used for %s", self._run / copies.FOLDER, ", ".join(gone))
        there = dict(leaves(self._written.get("cluster", {}), "cluster")) if self._has_moved else {}
        here = dict(leaves(self._cluster_here(), "cluster"))
        dropped = (
            key for key in there if there[key] not in (here.get(key), None) and now.get(key) == here.get(key)
        )
        if was := [
            key if is_private(key) else f"{key}={there[key]}" for key in dropped if key.startswith(read)
        ]:
            _log.info("The run has moved, so these are left out unless you add them: %s", " ".join(was))
        if lacking := list(self._lacking(config, now)):
            raise InputError("\n".join(lacking))

    def _lacking(self, config: Config, now: Mapping[str, Any]) -> Iterator[str]:
        parts: dict[str, Any] = {f"rewards.{place}": reward for place, reward in enumerate(config.rewards)}
        parts |= config.agent.user_code if config.agent else {}
        for key, (folder, value) in self._values.items():
            if now.get(key) != value.original:
                continue
            if (part := parts.get(key.removesuffix(".path"))) and value.original == IN_PYTHON:
                if not any(callable(given) for _, given in part):
                    source = f" Its source, without what it refers to, is in {folder / (value.path or '')}."
                    yield (
                        f"{key.removesuffix('.path')} was a callable in the program that began this run, and"
                        f" was not saved.{source * bool(value.path)} Give it again from Python, or put it in"
                        f" a file and add {key}=FILE.py"
                    )
            elif value.why_not and value.original != IN_MEMORY and not _exists(value.original):
                yield (
                    f"{key}: {value.original} is gone, and the run kept no copy, since {value.why_not}."
                    f" Add {key}=PATH"
                )

    @cached_property
    def _unchanged(self) -> dict[str, bool]:
        """For each key that has a copy to use, whether its original is still the same."""
        return {
            key: _is_unchanged(folder, value)
            for key, (folder, value) in self._values.items()
            if value.path and value.original != IN_PYTHON and (folder / value.path).exists()
        }

    @cached_property
    def _replaced(self) -> dict[str, str]:
        """The path of the copy, for each key whose original is gone or differs."""
        # All sources or none, since a file's default name depends on where the others are.
        same_data = all(same for key, same in self._unchanged.items() if key.startswith("data.eval"))
        return {
            key: str(self._values[key][0] / str(self._values[key][1].path))
            for key, same in self._unchanged.items()
            if not (same_data if key.startswith("data.eval") else same)
        }

    @cached_property
    def _has_moved(self) -> bool:
        """Also if it has the same path on another machine, where its originals are not."""
        in_place = os.path.realpath(self._stored.get(f"{PROVENANCE}.dir", "")) == os.path.realpath(self._run)
        originals = (
            value.original
            for _, value in self._values.values()
            if value.original not in (IN_PYTHON, IN_MEMORY)
        )
        return self.has_copies and not (in_place and all(map(_exists, originals)))

    def _cluster_here(self) -> dict[str, Any]:
        cluster = dict(self._written.get("cluster") or {})
        cluster |= {"address": None, "resource_wait_seconds": 0.0, "threads": None}
        cluster["device"] = "cpu" if cluster.get("device") == "cpu" else "auto"
        cluster["env"] = {k: v for k, v in cluster.get("env", {}).items() if not _OF_A_MACHINE.fullmatch(k)}
        # A model that was split over devices may not fit on one, so such a run keeps its workers.
        if all(value in (1, None) for key, value in self._stored.items() if key.endswith("_parallel")):
            cluster |= {"workers": 1, "placement": {}}
        return cluster


def _exists(original: str) -> bool:
    is_module = all(part.isidentifier() for part in original.split(".")) and not original.endswith(".py")
    return os.path.exists(original) or (is_module and file_of(original) is not None)  # noqa: PTH110


def _is_unchanged(folder: Path, value: CopiedValue) -> bool:
    return _exists(value.original) and all(
        _same(folder / name, Path(was)) for name, was in value.files.items()
    )


def _same(copy: Path, original: Path) -> bool:
    """As for a resume, comments and formatting do not count in Python files."""
    try:
        if filecmp.cmp(copy, original, shallow=False):
            return True
        return (
            copy.suffix == ".py" and len({ast.dump(ast.parse(p.read_bytes())) for p in (copy, original)}) == 1
        )
    except (OSError, SyntaxError, ValueError):
        return False
