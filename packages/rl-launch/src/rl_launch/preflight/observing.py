"""Checking the profiler, the probe and a replay against the run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.errors import errors_at
from rl_launch.config import Config, Role
from rl_launch.run.identity import differences, identity
from rl_launch.run.record import read_record
from rl_launch.run.schedule import SCHEDULE_FOLDER
from rl_launch.stages import replay
from rl_launch.stages.plan import StagePlan
from rl_launch.stages.stage import ModelInfo

_DECIDE_ROLLOUTS = ("data.", "rollout.", "run.", "the content of data.", "the files of data.")


def check_observing(
    config: Config, models: Mapping[Role, ModelInfo], fingerprints: Mapping[str, str]
) -> None:
    plan, trace, probe = StagePlan(config), config.profile.trace, config.probe
    stages = [stage.name for stage in (*plan.encoding, *plan.training)]
    chores = ["sync"] * plan.has_engine + ["save", "export"]
    for key, window, known in (("profile.trace", trace, stages + chores), ("probe", probe, stages)):
        if window and window.first_step > config.run.steps:
            raise InputError(f"{key}.first_step is {window.first_step}, but run.steps is {config.run.steps}")
        for name in (window.stages or ()) if window else ():
            if name not in known:
                raise InputError(f"{key}.stages: {name!r} is none of this run's: {', '.join(known)}")
    ranks = max(config.cluster.workers_of(role) for role in Role)
    if trace and trace.ranks and max(trace.ranks) >= ranks:
        raise InputError(f"profile.trace.ranks: there is no rank {max(trace.ranks)}; the last is {ranks - 1}")
    if probe and isinstance(probe.layers, list):
        described = (model.spec.text_config() for model in models.values())
        if max(probe.layers) >= (layers := max(one.num_hidden_layers for one in described)):
            raise InputError(f"probe.layers: there is no layer {max(probe.layers)}; the last is {layers - 1}")
    if config.run.replay:
        _check_replay(config, Path(config.run.replay), identity(config, fingerprints))
    if config.run.schedule:
        _check_schedule(config, Path(config.run.schedule), identity(config, fingerprints))


def check_profiler(config: Config, device: str) -> None:
    if config.profile.trace and config.profile.trace.npu_level is not None and device != "npu":
        raise InputError(f"profile.trace.npu_level takes effect only on an NPU, and the device is {device}")


def _check_replay(config: Config, saved: Path, now: Mapping[str, Any]) -> None:
    if saved.resolve() == Path(config.run.dir).resolve():
        raise InputError("run.replay is run.dir itself: give the replay a folder of its own")
    if not (saved / replay.FOLDER).is_dir():
        raise InputError(f"run.replay: {saved} has no rollouts. A run saves them with run.save_rollouts=true")
    _check_same_draws("run.replay", saved, "rollouts", now)


def _check_schedule(config: Config, saved: Path, now: Mapping[str, Any]) -> None:
    if saved.resolve() == Path(config.run.dir).resolve():
        raise InputError(
            "run.schedule is run.dir itself, and a resume deletes what follows its checkpoint: copy the"
            " folder, and name the copy"
        )
    if not (saved / SCHEDULE_FOLDER).is_dir():
        raise InputError(
            f"run.schedule: {saved} has no {SCHEDULE_FOLDER}/ in it. Name the folder of an asynchronous run"
        )
    _check_same_draws("run.schedule", saved, "schedule", now)


def _check_same_draws(key: str, saved: Path, what: str, now: Mapping[str, Any]) -> None:
    with errors_at(key):
        before = read_record(saved).identity
    sides = ({k: v for k, v in side.items() if k.startswith(_DECIDE_ROLLOUTS)} for side in (before, now))
    if changes := differences(*sides):
        raise InputError(f"{key}: {saved} has another run's {what}:\n  " + "\n  ".join(changes))
