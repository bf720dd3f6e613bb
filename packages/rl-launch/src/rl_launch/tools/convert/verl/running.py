"""Converts what surrounds the training: the run's length, its devices, saving, evaluation and trackers."""

import math
import re
from typing import get_args

from rl_launch.config.observing import TrackingConfig
from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl import keys
from rl_launch.tools.convert.verl.run import VerlRun

_ALL_CHECKPOINTS = 1_000_000
_MAX_TRACKED_SAMPLES = 256
_TRACKERS = get_args(get_args(TrackingConfig.model_fields["trackers"].annotation)[0])


def translate_length(run: VerlRun, target: ConvertedConfig) -> None:
    trainer = run.trainer
    if run.is_fully_asynchronous:
        # A step is what lies between two of verl's weight syncs.
        scope, actor = run.asynchronous, run.actor.own
        names = ("async_training.require_batches", "async_training.trigger_parameter_sync_step")
        prompts = actor["ppo_mini_batch_size"] * scope[names[0]] * scope[names[1]]
        target.put(
            "run.prompts_per_step", prompts, *actor.origin("ppo_mini_batch_size"), *scope.origin(*names)
        )
        steps = max(1, scope["rollout.total_rollout_steps"] // prompts)
        target.put("run.steps", steps, *scope.origin("rollout.total_rollout_steps"))
    else:
        target.copy(run.data, train_batch_size="run.prompts_per_step")
        if trainer.has("total_training_steps"):
            target.copy(trainer, total_training_steps="run.steps")
        else:
            target.copy(trainer, total_epochs="run.epochs")
    if (scope := trainer if run.is_sft else run.data)["seed"] is not None:
        target.copy(scope, seed="run.seed")


def translate_devices(run: VerlRun, target: ConvertedConfig) -> None:
    scope, names = run.trainer, ("nnodes", "n_gpus_per_node")
    torchrun = run.source.scope(keys.TORCHRUN, "torchrun") if run.is_sft else None
    if torchrun and any(map(torchrun.has, keys.TORCHRUN)):
        scope, names = torchrun, ("nnodes", "nproc_per_node")
    instead = "cluster.workers may be too low; set it to the number of your devices"
    sizes = {name: scope[name] for name in names if not run.left_open(scope, name, instead)}
    target.put("cluster.workers", math.prod(sizes.values()), *scope.origin(*sizes))
    is_apart = not run.is_sft and _place_rollout(run, target)
    if sizes.get("nnodes", 1) > 1 or (is_apart and run.converted("cluster.workers") >= 8):
        target.put("cluster.address", "auto", *scope.origin("nnodes"))
    if target.npu:
        target.put("cluster.device", "npu", *filter(None, [run.trainer.key_of("device")]))
    elif run.trainer["device"] == "npu":
        target.skip(run.trainer, "device", Heading.NPU, "cluster.device=npu")
    if run.actor.engine["full_determinism"]:
        target.copy(run.actor.engine, full_determinism="cluster.deterministic")


def _place_rollout(run: VerlRun, target: ConvertedConfig) -> bool:
    """Whether the engine has devices of its own."""
    if run.is_fully_asynchronous or "one_step_off" in run.source.program:
        scope, nodes, devices = run.asynchronous, "rollout.nnodes", "rollout.n_gpus_per_node"
    elif run.trainer["v1.trainer_mode"] == "separate_async" and run.rollout["nnodes"]:
        scope, nodes, devices = run.rollout, "nnodes", "n_gpus_per_node"
    else:
        return False
    workers = scope[nodes] * (scope[devices] or run.trainer["n_gpus_per_node"])
    target.put("cluster.placement.rollout.workers", workers, *scope.origin(nodes, devices))
    return True


def fit_workers(run: VerlRun, target: ConvertedConfig) -> None:
    """Where the number of devices is unknown, or an engine's size is only a default, make them agree."""

    def ranks(*keys: str) -> int:
        return math.prod(run.converted(f"{key}_parallel") or 1 for key in keys)

    workers, engine = target.settings["cluster.workers"], ranks("rollout.tensor")
    if len(workers.origins) < 2:
        dense, experts = (
            ranks("trainer.tensor", "trainer.context"),
            ranks("trainer.expert", "trainer.expert_tensor"),
        )
        fewest = math.lcm(workers.value, ranks("trainer.pipeline") * math.lcm(dense, experts), engine)
        target.put("cluster.workers", math.lcm(fewest, ranks("rollout.expert")), *workers.origins)
    elif (
        run.converted("cluster.placement.rollout.workers") or workers.value
    ) % engine and not run.rollout.has("tensor_model_parallel_size"):
        target.put("rollout.tensor_parallel", 1, *workers.origins)


def translate_offloading(run: VerlRun, target: ConvertedConfig) -> None:
    """verl has a switch for each role, and DockRL one for all. What no switch names is offloaded."""
    if run.is_sft:
        return
    engines = [run.actor.engine, *([run.critic.engine] if run.has_critic else [])]
    frozen = [run.engine_of("actor_rollout_ref.ref")] if run.has_reference else []
    for name, key, scopes in (
        ("param_offload", "parameters", engines + frozen),
        ("grad_offload", "gradients", engines),
        ("optimizer_offload", "optimizer", engines),
        ("free_cache_engine", "rollout", [run.rollout]),
    ):
        if given := [scope for scope in scopes if scope.has(name)]:
            origins = [scope.label(name) for scope in given]
            # On FSDP, verl offloads the reference whatever its switch says.
            is_forced = key == "parameters" and bool(frozen) and not run.is_megatron
            target.put(f"cluster.offload.{key}", is_forced or any(scope[name] for scope in given), *origins)


def translate_saving(run: VerlRun, target: ConvertedConfig) -> None:
    trainer = run.trainer
    _put_frequency(run, target, "run.save_every", trainer, "save_freq")
    if "data.eval" in target.settings:
        is_engines = run.is_fully_asynchronous and run.asynchronous.has("rollout.test_freq")
        scope, name = (run.asynchronous, "rollout.test_freq") if is_engines else (trainer, "test_freq")
        _put_frequency(run, target, "run.eval_every", scope, name)
    kept = trainer.given("max_ckpt_to_keep", "max_actor_ckpt_to_keep")
    if trainer.has(kept):
        target.copy(trainer, **{kept: "run.keep_checkpoints"})
    elif trainer["remove_previous_ckpt_in_save"]:
        target.put("run.keep_checkpoints", 1, *trainer.origin("remove_previous_ckpt_in_save"))
    elif run.converted("run.save_every"):
        target.put("run.keep_checkpoints", _ALL_CHECKPOINTS, "verl keeps them all")
    if (
        trainer.has(start := trainer.given("resume_path", "resume_from_path"))
        and trainer["resume_mode"] == "resume_path"
    ):
        reason = (
            "verl's checkpoints are not read; merge it with verl.model_merger, and name that as model.path"
        )
        target.skip(trainer, start, Heading.CHANGES, reason)


def _put_frequency(run: VerlRun, target: ConvertedConfig, key: str, scope: KeyScope, name: str) -> None:
    steps = run.steps_per_epoch if scope[name] == "after_each_epoch" else max(scope[name], 0)
    if steps is None:
        target.skip(
            scope, name, Heading.LACKING, f"the data could not be read here; set {key} to an epoch's steps"
        )
    target.put(key, steps or 0, *scope.origin(name) if steps is not None else [])


def translate_tracking(run: VerlRun, target: ConvertedConfig) -> None:
    trainer = run.trainer
    named = [name for name in trainer["logger"] if name not in ("console", "file")]
    if others := [name for name in named if name not in _TRACKERS]:
        target.note_difference(f"trainer.logger: there is no tracker {', '.join(others):.200}")
    if not (trackers := [name for name in dict.fromkeys(named) if name in _TRACKERS]):
        return
    target.put("tracking.trackers", trackers, *trainer.origin("logger"))
    shown = trainer.given("val_generations_to_log_to_wandb", "log_val_generations")
    if not run.is_sft and trainer[shown]:
        target.put("tracking.samples", min(trainer[shown], _MAX_TRACKED_SAMPLES), *trainer.origin(shown))
    if trackers == ["tensorboard"]:  # which has neither projects nor names
        return
    if not run.left_open(trainer, "project_name", "tracking.project keeps its default"):
        refused = r"[^A-Za-z0-9_+.-]" if "swanlab" in trackers else r"[/\\#?%:]"
        project = re.sub(refused, "_", trainer["project_name"])[:100]
        target.put("tracking.project", project, *trainer.origin("project_name"))
    if trainer.has("experiment_name") and not run.left_open(
        trainer, "experiment_name", "the run is named after its folder"
    ):
        target.put("tracking.name", trainer["experiment_name"][:128], *trainer.origin("experiment_name"))
