"""A new branch: what it keeps of its parent's checkpoint and what it leaves, and taking that over."""

from __future__ import annotations

import logging
import re
import shutil
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.data import PromptSet
from rl_core.data.stream import branch_stream
from rl_core.storage.cache import is_cached
from rl_launch import durable
from rl_launch.config import Config, Role
from rl_launch.config.adapters import BASE_FILE
from rl_launch.config.references import leaves
from rl_launch.preflight.inputs import RunInputs
from rl_launch.run.checkpoints import Checkpoint, Checkpoints, Component
from rl_launch.run.export import export
from rl_launch.run.identity import affects_scores, differing, identity, settings
from rl_launch.run.moved import override
from rl_launch.run.parent import (
    START_FOLDER,
    ParentCheckpoint,
    algorithm_of,
    has_same_base,
    is_in_start,
    paths_in_start,
    start_fingerprints,
    trains_same_weights,
    why_weights_only,
    with_actor_model,
)
from rl_launch.run.record import ADAPTER_FOLDER, MODEL_FOLDER, Parent
from rl_launch.stages.plan import StagePlan

# Keys that change neither how a sample is generated and scored, nor the stages that it has yet to go through.
_AFTER_SAMPLING = re.compile(
    r"(\w+\.)?trainer\.backend|critic\.(warmup_steps|value_clip)"
    r"|algorithm\.(clip_low|clip_high|entropy_coef|average|correction|max_weight|shuffle|whiten|gamma"
    r"|dual_clip|weight_level|min_weight"
    r"|gae_lambda|dpo_beta|teacher_coef|kl_(coef|estimator|target|horizon_samples))"
)
_OF_THE_CRITIC = re.compile(r"critic\.model\b.*")
_OF_REWARDS = re.compile(r"(rewards|reward_model|agent)\b.*")
_CONTENT = re.compile(r"the \w+ of ")
_LISTED_KEYS = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BranchPoint(Checkpoint):
    """The parent's checkpoint, without what the branch leaves. Restoring it saves the branch's own copy."""

    left: frozenset[str]
    """The names of the components that start afresh."""
    own: Checkpoints
    score: float | None
    """Its evaluation, by which it may be the branch's best checkpoint too."""

    def restore(self, components: Mapping[str, Component]) -> None:
        if is_cached(self.folder):  # other nodes see the run folder, but not this one's cache
            with durable.writing_folder(self.own.path(self.step), commit=lambda _: None) as shared:
                shutil.copytree(self.folder, shared, dirs_exist_ok=True)
                replace(self, folder=shared).restore(components)
            return
        try:
            super().restore({name: part for name, part in components.items() if name not in self.left})
            self.own.save(self.step, components, None if self.step in self.own.rescored_after else self.score)
        except Exception:
            if self.folder.is_dir():
                raise
            raise InputError(f"run.start_from: {self.folder} was removed while it was being read") from None


@dataclass
class Branch:
    parent: ParentCheckpoint
    inputs: RunInputs
    kept: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    """With the state that is kept. None if the branch takes the weights alone, and so starts at step 0."""
    left_components: set[str] = field(default_factory=set)
    rows_done: int = 0
    exported: str | None = None
    """The folder of `start/` to which the parent's weights are exported, if they are taken alone."""

    @cached_property
    def record(self) -> Parent:
        parent, earlier = self.parent, self.parent.record.parent
        known = {name: list(own) for name, own in earlier.stands_for.items()} if earlier else {}
        fingerprints = start_fingerprints(self.inputs.config.model)
        has_earlier_base = earlier is not None and MODEL_FOLDER in known
        return Parent(
            run=parent.name,
            step=parent.step,
            checkpoint=parent.checkpoints.digest(parent.step) or "",
            algorithm=algorithm_of(parent.record.identity),
            base=earlier.base if earlier and has_earlier_base else self.inputs.config.model.path,
            weights_only=self.checkpoint is None,
            kept=self.kept,
            left=self.left,
            rows_done=self.rows_done,
            stands_for={name: [*known.get(name, ()), fingerprints[name]] for name in self.start_folders},
        )

    @property
    def start_folders(self) -> dict[str, str | None]:
        """What `start/` is to hold, each with the folder of the parent's `start/` that it is a copy of."""
        copies = paths_in_start(self.inputs.config.model, self.parent.run)
        return {**copies, **({self.exported: None} if self.exported else {})}

    def write_start(self, folder: Path) -> None:
        model = self.inputs.config.model
        given = {"model.path": model.path, "model.revision": model.revision}
        if model.megatron_hf_config:
            given["model.megatron_hf_config"] = model.megatron_hf_config
        if model.lora and model.lora.path:
            given["model.lora.path"] = model.lora.path
        for name, copied in self.start_folders.items():
            if copied:
                shutil.copytree(copied, folder / name)
                continue
            adapter = name == ADAPTER_FOLDER
            keys = given if adapter else given | {"model.dtype": "float32"}
            overrides = [override(key, value) for key, value in keys.items()]
            export(
                self.parent.run, folder / name, str(self.parent.step), overrides, adapter=adapter, quiet=True
            )
            # The base has been checked, and the branch may quantise it otherwise than this file says.
            (folder / name / BASE_FILE).unlink(missing_ok=True)

    def on_own_start(self, config: Config) -> Config:
        """The config with the folders of the branch's `start/`."""
        start, changes = Path(config.run.dir).absolute() / START_FOLDER, dict[str, Any]()
        if MODEL_FOLDER in self.start_folders:
            changes |= {"path": str(start / MODEL_FOLDER), "revision": None}
        if ADAPTER_FOLDER in self.start_folders and config.model.lora:
            changes["lora"] = config.model.lora.model_copy(update={"path": str(start / ADAPTER_FOLDER)})
        return with_actor_model(config, changes)

    def point(self, own: Checkpoints) -> BranchPoint | None:
        if (found := self.checkpoint) is None:
            return None
        score = self.parent.checkpoints.score(found.step)
        return BranchPoint(found.folder, found.step, found.state, frozenset(self.left_components), own, score)

    def __str__(self) -> str:
        lines = [f"Branching from step {self.parent.step} of {self.parent.name}"]
        lines += [f"  Kept: {item}" for item in self.kept] + [f"  Left: {item}" for item in self.left]
        return "\n".join(lines)


def plan_branch(
    given: Config, inputs: RunInputs, fingerprints: Mapping[str, str], *, verify: bool = True
) -> Branch | None:
    """None unless the run is a branch that has yet to begin.

    `inputs` were read from the config `given`. Without `verify`, no tensor is read.
    """
    if not isinstance(parent := inputs.origin, ParentCheckpoint):
        return None
    config, branch = inputs.config, Branch(parent, inputs)
    before, now = parent.record.identity, identity(config, fingerprints)
    if not has_same_base(before, now):
        earlier = parent.record.parent
        base = earlier.base if earlier else parent.record.settings.get("model.path", "its base model")
        raise InputError(
            f"model.path: {config.model.path} is not the model that {parent.name} began with, or has changed"
            f" since. A branch needs that model's tokenizer, config and frozen weights: name {base}"
        )
    if reason := why_weights_only(before, config):
        _take_weights(branch, reason, trains_same_weights(before, config.model))
    else:
        checkpoint = parent.checkpoints.read(
            parent.step, lambda names: durable.checksums(parent.folder, names if verify else ())
        )
        changed = list(dict.fromkeys(_CONTENT.sub("", key) for key in differing(before, now)))
        train = inputs.data.train
        if "data.ignore_columns" not in before and isinstance(train, PromptSet):  # a run of format 1
            changed += ["data.ignore_columns"] if train.first_with_own_templating() else []
        known = parent.record.settings_at(parent.step)
        edited = [key for key, value in settings({}, fingerprints).items() if known.get(key, value) != value]
        _take_state(branch, replace(checkpoint, state=deepcopy(checkpoint.state)), changed, edited)
        _set_length(branch, in_epochs=given.run.epochs is not None)
    _warn_of_files_in_parent(config, parent.run)
    return branch


def _take_weights(branch: Branch, reason: str, same_weights: bool) -> None:
    model = branch.inputs.config.model
    had_adapter = "model.lora" in branch.parent.record.identity
    branch.exported = ADAPTER_FOLDER if had_adapter and same_weights else MODEL_FOLDER
    if branch.exported == ADAPTER_FOLDER:
        branch.kept.append("the adapter, in float32, to train further")
    elif model.lora and model.lora.path:
        raise InputError(
            f"model.lora.path: {model.lora.path} is not the adapter that {branch.parent.run} began with, with"
            " its settings. Leave it out to train a new adapter on the parent's weights"
        )
    else:
        branch.kept.append("the weights, in float32" + ", with the adapter merged in" * had_adapter)
        if model.quantization:
            branch.left.append(f"whatever of those weights {model.quantization} rounds away")
    branch.left.append(f"the optimiser, the step and the position in the data, since {reason}")


def _take_state(branch: Branch, checkpoint: Checkpoint, changed: list[str], edited: list[str]) -> None:
    """`changed` are the keys that a resume would refuse, and `edited` the fingerprints of edited code."""
    config, step, state = branch.inputs.config, checkpoint.step, dict(checkpoint.state)
    branch.kept.append(f"the weights, the optimiser and the step, {step}")
    state |= {role.value: branch.parent.record.identity.get(f"{role.prefix}trainer.backend") for role in Role}
    branch.checkpoint = replace(checkpoint, state=state)

    def sort(component: str, what: str, invalid_by: list[str]) -> None:
        if invalid_by:
            branch.left_components.add(component)
            branch.left.append(f"{what}, since {_listed(invalid_by)} changed")
        else:
            branch.kept.append(what)

    if state[Role.CRITIC] and Role.CRITIC in config.models:
        own = config.models[Role.CRITIC].trainer
        foreign = own.backend != state[Role.CRITIC] and not own.takes_checkpoints
        keys = [*filter(_OF_THE_CRITIC.fullmatch, changed), *["critic.trainer.backend"] * foreign]
        sort(Role.CRITIC, "the critic", keys)
    elif state[Role.CRITIC]:
        branch.left.append(f"the critic, since {config.algorithm.name} has none")
    else:
        branch.left_components.add(Role.CRITIC)
    is_new_critic = Role.CRITIC in config.models and Role.CRITIC in branch.left_components
    if is_new_critic and 0 < (warmup := config.critic_or_default.warmup_steps) <= step:
        raise InputError(
            f"critic.warmup_steps is {warmup}, and would be over before the new critic's first step, which is"
            f" step {step + 1}. To warm it up for {warmup} steps, set it to {step + warmup}"
        )

    algorithm = StagePlan(config).algorithm
    if (checkpoint.folder / "algorithm").exists() or state["algorithm"] != algorithm.state:
        sort("algorithm", "the algorithm's state", list(filter(algorithm.state_depends_on, changed)))
    else:
        branch.left_components.add("algorithm")

    rewarded = [key for key in (*changed, *edited) if _OF_REWARDS.fullmatch(_CONTENT.sub("", key))]
    if state.get("callbacks"):
        sort("callbacks", "the callbacks' state", list(filter(affects_scores, (*changed, *edited))))

    source = state["source"]
    stream = branch_stream(
        source["stream"], branch.inputs.data.train, config.run.seed, keep_solved=not rewarded
    )
    branch.rows_done = 0 if stream.lost_rows else _rows_done(branch.parent, source["trained"])
    source["stream"] = stream.state
    branch.kept += stream.kept
    branch.left += stream.left
    resampled = [key for key in changed if not _AFTER_SAMPLING.fullmatch(key)]
    resampled += [key for key in edited if key in rewarded]
    if pending := len(source.get("pending", ())):
        sort("dock", f"the samples of {pending} prompts that were not yet trained", resampled)
    if "dock" in branch.left_components:
        source["dropped"]["branched"] = source["dropped"].get("branched", 0) + pending
        source["pending"] = []
    if resampled and config.algorithm.generates:  # what the filter has seen of the next step
        source |= {"rounds": 0, "scored": {}, "dropped_samples": [], "events": []}


def _rows_done(parent: ParentCheckpoint, trained: int) -> int:
    """Of the parent's own data. If the parent is a branch itself, `trained` may count other data too."""
    if (origin := parent.record.parent) is None:
        return trained
    per_step: int = parent.record.settings["run.prompts_per_step"]
    return origin.rows_done + (parent.step - origin.first_step) * per_step


def _set_length(branch: Branch, in_epochs: bool) -> None:
    config, step = branch.inputs.config, branch.parent.step
    if in_epochs:
        config = config.model_copy(update={"run": config.run.after(step, branch.rows_done)})
        branch.inputs = replace(branch.inputs, config=config)
    if config.run.steps <= step:
        key = "run.epochs" if in_epochs else "run.steps"
        raise InputError(
            f"{key} ends the run at step {config.run.steps}, and the branch starts after step {step}. It"
            f" counts what the parent has trained too, so raise {key}"
        )


def _listed(keys: list[str]) -> str:
    more = len(keys) - _LISTED_KEYS
    return ", ".join(keys[:_LISTED_KEYS]) + f" and {more} more" * (more > 0)


def _warn_of_files_in_parent(config: Config, parent: Path) -> None:
    for key, value in leaves(config.model_dump(mode="json", exclude={"run"})):
        is_inside = isinstance(value, str) and value.startswith(f"{parent}/")
        if is_inside and not is_in_start(value, parent):
            _log.warning("%s names a file in the parent's folder, so do not delete that: %s", key, value)
