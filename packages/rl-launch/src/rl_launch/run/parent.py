"""The checkpoint that `run.start_from` names, and the weights that a branch keeps in its `start/` folder."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from rl_core import InputError
from rl_core.config import ModelConfig
from rl_core.errors import errors_at
from rl_core.model import local_folder
from rl_core.storage.cache import as_urls, cached_path
from rl_core.storage.remote import Remote, is_url
from rl_launch.config import AlgorithmConfig, Config, Role
from rl_launch.config.roles import PLUGINS, plugin_class
from rl_launch.run.checkpoints import Checkpoints
from rl_launch.run.fingerprints import adapter_fingerprint, model_fingerprint, text_fingerprint
from rl_launch.run.identity import differing, model_identity
from rl_launch.run.record import ADAPTER_FOLDER, MODEL_FOLDER, RECORD_FILE, Parent, RunRecord, read_record
from rl_launch.run.remote_copy import cached_run, fetch_parts, split_checkpoint, step_of, unit_of

START_FOLDER = "start"
"""It holds `model/`, `adapter/` or both, which stand in for those that the branch's config names."""

_BASE_MODEL = ("the content of model", "the files of model")
_WHAT_IS_TRAINED = re.compile(r"(the content of )?model\.(lora(?!\.dropout).*|freeze)")


@dataclass(frozen=True)
class ParentCheckpoint:
    """Nothing here takes the parent's lock or writes to its folder, so it may be live or read-only."""

    run: Path
    step: int
    record: RunRecord

    @classmethod
    def find(cls, start_from: str) -> ParentCheckpoint:
        """`start_from` is a checkpoint's folder, or a run's folder for its last checkpoint."""
        run, step = _run_and_step(start_from)
        if not (run / RECORD_FILE).is_file():
            if is_url(start_from):
                raise InputError(
                    f"run.start_from: {start_from} is no copy of a run, nor a checkpoint in one. Give what"
                    " that run had as run.copy_to. An exported model is given as model.path"
                )
            problem = "is no run's folder or checkpoint" if Path(start_from).exists() else "does not exist"
            raise InputError(
                f"run.start_from: {start_from} {problem}. Name one such as runs/a/checkpoints/step-10, inside"
                " its run folder. An exported model is given as model.path"
            )
        with errors_at("run.start_from"):
            record = read_record(run)
        name = as_urls(str(run))
        if not (steps := _checkpoints(run).steps()):
            raise InputError(f"run.start_from: {name} has no checkpoint")
        if step is not None and step not in steps:
            kept = ", ".join(map(str, steps))
            raise InputError(f"run.start_from: {name} has no checkpoint of step {step}. It has step {kept}")
        chosen = steps[-1] if step is None else step

        def is_needed(file: str) -> bool:
            return step_of(file) == chosen or not (unit_of(file) or file.startswith("rollouts/"))

        fetch_parts(run, is_needed, "run.start_from")
        return cls(run, chosen, record)

    @property
    def name(self) -> str:
        """The run's folder, or its URL."""
        return as_urls(str(self.run))

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return _checkpoints(self.run)

    @property
    def folder(self) -> Path:
        return self.checkpoints.path(self.step)


def parent_folder(start_from: str) -> Path:
    return _run_and_step(start_from)[0]


def find_origin(config: Config) -> Parent | ParentCheckpoint | None:
    """The record of a branch that has begun, the checkpoint that a new one starts from, or None."""
    run, start_from = Path(config.run.dir).absolute(), config.run.start_from
    record = RunRecord({})
    with suppress(InputError):  # a new run, or a damaged one that is reported when it is opened
        record = read_record(run)
    has_trained = bool(record.identity) and record.has_trained(run)
    if start_from is None:
        return record.parent if has_trained else None
    parent = parent_folder(start_from).resolve()
    if run.resolve().is_relative_to(parent) and (parent / RECORD_FILE).is_file():
        raise InputError(f"run.dir: a branch needs a folder of its own, outside its parent's {parent}")
    if has_trained:
        if not (record.parent and _is_parent(record.parent, start_from)):
            began = f"from step {record.parent.step} of {record.parent.run}" if record.parent else "afresh"
            raise InputError(
                f"run.start_from: {run} holds a run that began {began}, and not from what is now in"
                f" {start_from}. Choose another run.dir, or set run.start_from=null to resume that run"
            )
        return record.parent
    # One that took only the weights has all that it needs before its first checkpoint.
    is_whole = (
        record.identity
        and record.parent
        and record.parent.weights_only
        and _is_parent(record.parent, start_from)
    )
    if is_whole and (uses_own_start(config) or not _as_path(start_from).exists()):
        return record.parent
    return ParentCheckpoint.find(start_from)


def with_start(config: Config, origin: Parent | ParentCheckpoint | None, pinned: ModelConfig) -> Config:
    """The config with the model and adapter of `start/`, in place of those that they were trained from.

    `pinned` is its model, with the commit that the run began with.
    """
    own = Path(config.run.dir).absolute()
    run, parent = (
        (origin.run, origin.record.parent) if isinstance(origin, ParentCheckpoint) else (own, origin)
    )
    if parent is None or not parent.stands_for:
        return config
    given, start = config.model, run / START_FOLDER
    changes: dict[str, Any] = {}
    for name, fingerprint in start_fingerprints(pinned).items():
        if fingerprint not in parent.stands_for.get(name, ()):
            continue
        if name == MODEL_FOLDER and not is_in_start(given.path, own):
            changes |= {"path": str(start / name), "revision": None}
        elif name == ADAPTER_FOLDER and given.lora and not is_in_start(given.lora.path, own):
            changes["lora"] = given.lora.model_copy(update={"path": str(start / name)})
    return with_actor_model(config, changes)


def with_actor_model(config: Config, changes: Mapping[str, Any]) -> Config:
    """Change the actor's model, and that of a reference or critic which has no path of its own."""
    given, roles = config.model, {}
    for role in (Role.REFERENCE, Role.CRITIC):
        if (section := getattr(config, role)) is None or section.model.path != given.path:
            continue
        if "path" not in section.model.model_fields_set or Path(given.path).parent.name == START_FOLDER:
            shared = {k: v for k, v in changes.items() if k != "lora" or section.model.lora == given.lora}
            model = section.model.model_copy(update=shared)
            roles[role.value] = section.model_copy(update={"model": model})
    return config.model_copy(update={"model": given.model_copy(update=changes), **roles})


def start_fingerprints(model: ModelConfig) -> dict[str, str]:
    """By which the folders of `start/` know the model and the adapter that they stand for."""
    found = {MODEL_FOLDER: model_fingerprint(local_folder(model))}
    if model.lora:
        settings = {k: v for k, v in model_identity(model, "model").items() if _WHAT_IS_TRAINED.fullmatch(k)}
        described = json.dumps([settings, adapter_fingerprint(model)], sort_keys=True)
        found[ADAPTER_FOLDER] = text_fingerprint(described)
    return found


def is_in_start(path: str | None, run: Path) -> bool:
    return path is not None and Path(path).resolve().parent == (run / START_FOLDER).resolve()


def uses_own_start(config: Config) -> bool:
    return bool(paths_in_start(config.model, Path(config.run.dir)))


def paths_in_start(model: ModelConfig, run: Path) -> dict[str, str]:
    """Those of the model and its adapter that lie in that run's `start/`, by their folder there."""
    paths = {MODEL_FOLDER: model.path, ADAPTER_FOLDER: model.lora.path if model.lora else None}
    return {name: path for name, path in paths.items() if path and is_in_start(path, run)}


def has_same_base(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Of two identities. A checkpoint needs its base model's tokenizer, config and frozen weights."""
    return not set(differing(before, now)) & set(_BASE_MODEL)


def trains_same_weights(before: Mapping[str, Any], model: ModelConfig) -> bool:
    now = {**model_identity(model, "model"), "the content of model.lora": adapter_fingerprint(model)}
    return not any(map(_WHAT_IS_TRAINED.fullmatch, differing(before, now)))


def why_weights_only(before: Mapping[str, Any], config: Config) -> str | None:
    """Why a branch with this config can take only the weights of a run whose identity is `before`."""
    algorithm, trainer = config.algorithm, config.trainer
    if (name := algorithm_of(before)) != algorithm.name:
        try:
            was = cast(type[AlgorithmConfig], plugin_class(AlgorithmConfig, name))
        except InputError:
            return f"its algorithm, {name}, is not installed"
        if (was.row_kind, was.needs_rewards) != (algorithm.row_kind, algorithm.needs_rewards):
            return f"{algorithm.name} is another kind of training than {name}"
    if not trains_same_weights(before, config.model):
        return "model.lora or model.freeze has changed which weights are trained"
    if not config.model.lora and before.get("model.media", False) != bool(config.model.media):
        return "only one of the two runs reads media, and so trains the projector"
    if before["trainer.backend"] != trainer.backend and not trainer.takes_checkpoints:
        return f"the {trainer.backend} trainer cannot load another trainer's optimiser state"
    return None


def algorithm_of(identity: Mapping[str, Any]) -> str:
    return str(identity.get("algorithm.name") or PLUGINS[AlgorithmConfig].default)


def _is_parent(parent: Parent, start_from: str) -> bool:
    """The parent may have moved, gone on, pruned the checkpoint or been deleted."""
    run, step = _run_and_step(start_from)
    if step not in (None, parent.step):
        return False
    if digest := _checkpoints(run).digest(parent.step):
        return digest == parent.checkpoint
    return as_urls(str(run)) == parent.run or not run.exists()


def _as_path(start_from: str) -> Path:
    """A URL becomes its place in the cache, which does not exist if there is no run at that URL."""
    if not is_url(start_from):
        return Path(start_from).absolute()
    url, checkpoint = split_checkpoint(start_from)
    run = cached_run(url, "run.start_from") or cached_path(Remote(url, "run.start_from"), None)
    return run / checkpoint


def _run_and_step(start_from: str) -> tuple[Path, int | None]:
    path = _as_path(start_from)
    step = re.fullmatch(r"step-(\d+)", path.name)
    return (path.parent.parent, int(step[1])) if step and path.parent.name == "checkpoints" else (path, None)


def _checkpoints(run: Path) -> Checkpoints:
    return Checkpoints(run / "checkpoints", keep=0)
