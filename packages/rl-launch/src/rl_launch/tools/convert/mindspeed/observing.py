"""Converts the trackers, the profiler and msprobe's dumps."""

from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.mindspeed import keys
from rl_launch.tools.convert.mindspeed.source import MindSpeedRun
from rl_launch.tools.convert.output import ConvertedConfig


def translate_observing(run: MindSpeedRun, target: ConvertedConfig) -> None:
    _track(run.rl, target)
    profiler = run.source.scope(keys.PROFILER, "profiler_config.integrated")
    if profiler["profile"]:
        _trace(run, profiler, target)
    if (probe := run.source.scope(keys.MSPROBE, "msprobe_config"))["msprobe"]:
        _dump(probe, target)


def _track(rl: KeyScope, target: ConvertedConfig) -> None:
    trackers = [name for name in ("tensorboard", "wandb", "swanlab") if rl[f"use_{name}"]]
    if "swanlab" in trackers and rl["swanlab_mode"] == "disabled":
        trackers.remove("swanlab")
    if trackers:
        target.put("tracking.trackers", trackers, *rl.origin(*(f"use_{name}" for name in trackers)))
    for theirs, ours in (("project", "project"), ("exp_name", "name")):
        if given := [key for name in trackers if (key := f"{name}_{theirs}") in rl.table and rl[key]]:
            target.put(f"tracking.{ours}", rl[given[0]], *rl.origin(given[0]))
            for key in given[1:]:
                target.skip(rl, key, Heading.LACKING, f"all trackers share tracking.{ours}")
    if "swanlab" in trackers and rl["swanlab_mode"] in ("local", "offline"):
        target.put("tracking.offline", True, *rl.origin("swanlab_mode"))


def _trace(run: MindSpeedRun, profiler: KeyScope, target: ConvertedConfig) -> None:
    if profiler["mstx"]:
        target.copy(profiler, mstx="profile.ranges")
    if profiler["stage"] != "all":
        stages = {
            "actor_generate": not run.is_offline and "generate",
            "actor_update": "update",
            "actor_image_embeds": run.rl["is_multimodal"] and "encode",
            "actor_compute_log_prob": run.has_old_logprobs and "old_logprobs",
            "reference_compute_log_prob": run.has_reference and "reference",
            "critic_compute_values": run.has_critic and "values",
            "critic_update": run.has_critic and "critic_update",
        }
        named = [profiler["stage"]] if isinstance(profiler["stage"], str) else profiler["stage"]
        if not (present := list(filter(None, map(stages.get, named)))):
            target.skip(profiler, "stage", Heading.LACKING, "the converted run has no such stage to trace")
            return
        target.put("profile.trace.stages", present, *profiler.origin("stage"))
    first, end = "profile_step_start", "profile_step_end"
    target.put("profile.trace.first_step", profiler[first], *profiler.origin("profile", first))
    target.put("profile.trace.last_step", profiler[end] - 1, *profiler.origin(end))
    ranks = profiler["profile_ranks"]
    target.put("profile.trace.ranks", None if ranks == "all" else ranks, *profiler.origin("profile_ranks"))
    target.copy(
        profiler,
        profile_record_shapes="profile.trace.shapes",
        profile_with_memory="profile.trace.memory",
        profile_with_module="profile.trace.stacks",
    )
    level = {"level1": 1, "level2": 2}.get(profiler["profile_level"], 0)
    target.put_for_npu("profile.trace.npu_level", level, profiler, "profile_level")


def _dump(probe: KeyScope, target: ConvertedConfig) -> None:
    target.put("probe.first_step", probe["step_start"] + 1, *probe.origin("msprobe", "step_start"))
    target.put("probe.last_step", probe["step_end"] + 1, *probe.origin("step_end"))
    roles = [name for name in ("actor_train_dump", "reference_dump", "critic_train_dump") if probe[name]]
    if roles:
        target.put("probe.layers", "all", *probe.origin(*roles))
    if probe["actor_infer_dump"]:
        target.skip(probe, "actor_infer_dump", Heading.LACKING, "the engine's layers are not dumped")
