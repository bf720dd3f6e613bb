"""A run's config, cut down to what an evaluation needs. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.config import ADAPTER_CONFIG
from rl_core.data.config import NOT_READ
from rl_core.storage.cache import fetch_model
from rl_core.storage.remote import is_url
from rl_launch.config import Config, Role, load_config
from rl_launch.config.adapters import BASE_FILE
from rl_launch.config.algorithm import ACROSS_STEPS
from rl_launch.config.observing import ProfileConfig
from rl_launch.run.moved import StoredInputs, override
from rl_launch.run.record import RECORD_FILE, stored_config
from rl_launch.run.remote_copy import local_run, run_for_reading

_KEPT = {
    "model",
    "data",
    "rewards",
    "scoring",
    "rollout",
    "agent",
    "reward_model",
    "encoder",
    "cluster",
    "run",
}


class EvaluationConfig(Config):
    """No worker holds the actor, so none builds its trainer. The engine reads the weights from files."""

    @property
    def roles(self) -> list[Role]:
        others = (role for role in super().roles if role not in (Role.ACTOR, Role.ROLLOUT))
        return [Role.ROLLOUT, *others]

    def _check_data_keys(self) -> None:
        """They were checked with the run's own algorithm."""


def load_evaluated(
    given: str | Path, overrides: Sequence[str], load: Callable[[Path, Sequence[str]], Config] = load_config
) -> Config:
    """A run folder means that run, wherever it has been moved, with the code and data that it had."""
    path, stored = local_run(given, "CONFIG"), None
    if path.name == "config.yaml" and path.with_name(RECORD_FILE).is_file():
        stored = StoredInputs(path.parent)
    elif (path / RECORD_FILE).is_file():
        stored, overrides = StoredInputs(path), [override("run.dir", str(path.absolute())), *overrides]
        path /= "config.yaml"
    if stored:  # its callbacks and trackers may refer to variables that only training needs
        unused = ["callbacks=null", "tracking=null"]
        overrides = [*unused, *stored.copy_overrides, *stored.machine_overrides, *overrides]
    alone = [*overrides, "model.lora=null", "model.quantization=null"]
    folder = _model_given_alone(overrides)
    config = load(path, alone if folder and (folder / ADAPTER_CONFIG).is_file() else overrides)
    if folder and _is_merged_export(folder, config):
        config = load(path, alone)
    if config.data.eval is None:
        raise InputError("data.eval is not set: name the prompts to evaluate on, as in data.eval=test.jsonl")
    if stored:
        stored.report(config)
    return config


def with_run_from_copy(config: Config) -> Config:
    """On a machine that lacks the run's folder, the run is read from `run.copy_to`."""
    url = config.run.copy_to
    if (
        url
        and not Path(config.run.dir, RECORD_FILE).exists()
        and (run := run_for_reading(url, "run.copy_to"))
    ):
        return config.model_copy(update={"run": config.run.model_copy(update={"dir": str(run)})})
    return config


def for_held_out_stages(config: Config) -> Config:
    """They run on the workers of a run, which here record nothing, follow no record and count no epochs."""
    unused = dict.fromkeys(("epochs", "start_from", "schedule"))
    run = config.run.model_copy(update={**unused, "save_rollouts": False})
    data = config.data.model_copy(update={"train": NOT_READ})
    return config.model_copy(update={"run": run, "data": data, "probe": None, "profile": ProfileConfig()})


def _model_given_alone(overrides: Sequence[str]) -> Path | None:
    """The override of `model.path`. If that is a LoRA run's export, it replaces the config's adapter too."""
    given = dict(override.partition("=")[::2] for override in overrides)
    if "model.path" not in given or any(key.startswith(("model.lora", "model.quant")) for key in given):
        return None
    path = given["model.path"]
    return fetch_model(path, "model.path", weights=False) if is_url(path) else Path(path).expanduser()


def _is_merged_export(folder: Path, config: Config) -> bool:
    """Whether it has an adapter merged in already, and is not the base of the run that is evaluated."""
    merged = (folder / BASE_FILE).is_file() and not (folder / ADAPTER_CONFIG).is_file()
    return merged and config.model.path != stored_config(Path(config.run.dir)).get("model", {}).get("path")


def for_evaluation(config: Config, samples: int) -> EvaluationConfig:
    raw = config.model_dump(include=_KEPT)
    raw["data"]["train"] = NOT_READ
    raw["rollout"] = {key: value for key, value in raw["rollout"].items() if key not in ACROSS_STEPS}
    raw["cluster"] |= _placement(config)
    step = config.run.prompts_per_step * config.algorithm.samples_per_prompt
    # A step keeps its number of samples, which the user has found to fit.
    raw["run"] = {"dir": config.run.dir, "seed": config.run.seed, "prompts_per_step": max(1, step // samples)}
    # This algorithm takes any number of samples, and has no model beside the actor.
    raw["algorithm"] = {"name": "reinforce_pp", "samples_per_prompt": samples}
    return EvaluationConfig.model_validate(raw)


def _placement(config: Config) -> dict[str, Any]:
    """The engine's workers take the place of the actor's. Every layout keeps its number of workers."""
    cluster = config.cluster
    workers = cluster.workers_of(Role.ROLLOUT)
    placement = {r: p for r, p in cluster.placement.items() if r in (Role.REWARD_MODEL, Role.ENCODER)}
    placed = {role: place.model_dump() for role, place in placement.items()}
    if config.reward_model and (own := cluster.workers_of(Role.REWARD_MODEL)) != workers:
        placed[Role.REWARD_MODEL] = {"workers": own}
    sizes = {
        stage: size for stage, size in cluster.claim_prompts.items() if stage in ("score", "reward_model")
    }
    return {"workers": workers, "placement": placed, "claim_prompts": sizes}
