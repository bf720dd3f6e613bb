"""A verl run's roles and sections, and the facts that several parts of the conversion need."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rl_core import InputError
from rl_launch.tools.convert import placeholders
from rl_launch.tools.convert.keys import Amount, Heading, KeyScope, Unresolved, Used
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl import keys
from rl_launch.tools.convert.verl.source import VerlConfig, home_as_tilde

MISSING = "???"
"""OmegaConf's mark for a value that must be filled in before the config loads."""


@dataclass(frozen=True)
class TrainedRole:
    """The sections of the actor or the critic. In SFT, `own` is `data`, which has the batch sizes."""

    own: KeyScope
    model: KeyScope
    optim: KeyScope
    engine: KeyScope


class VerlRun:
    def __init__(self, source: VerlConfig, target: ConvertedConfig) -> None:
        self.source, self._target, self.is_sft = source, target, source.is_sft
        self.top = source.scope(keys.SFT_TOP if self.is_sft else keys.TOP, "")
        self.data = source.scope(keys.SFT_DATA if self.is_sft else keys.DATA, "data")
        self.trainer = source.scope(keys.SFT_TRAINER if self.is_sft else keys.TRAINER, "trainer")
        self.backend, self.backend_origins = self._backend()
        self.is_megatron = self.backend in ("megatron", "mindspeed", "mlite", "mlite_actor")
        self.rows: int | None = None
        """How many there are to train on, once `data.train` has been found and read."""

    def _backend(self) -> tuple[str, list[str]]:
        """verl's name for it, and the keys that say so."""
        top = self.source.scope(
            {"actor_rollout_ref.actor.strategy": keys.ACTOR["strategy"], **self.top.table}, ""
        )
        names = ["actor_rollout_ref.actor.strategy", "actor@actor_rollout_ref.actor", "model_engine"]
        if given := list(filter(top.has, ["engine"] if self.is_sft else names)):
            return str(top[given[0]]), given
        if self.is_sft and (strategy := self.source.values.get("engine.strategy")):
            return str(strategy), ["engine.strategy"]
        named = (name for name in ("megatron", "veomni", "torchtitan") if name in self.source.program)
        return next(named, "fsdp"), []

    @property
    def is_fsdp_sft(self) -> bool:
        """Whether it is for `fsdp_sft_trainer`, which verl had up to 0.7."""
        return self.is_sft and "engine" not in self.source.program

    @property
    def is_fully_asynchronous(self) -> bool:
        return "fully_async" in self.source.program

    @cached_property
    def actor(self) -> TrainedRole:
        if not self.is_sft:
            own = self.source.scope(keys.ACTOR, "actor_rollout_ref.actor")
            return self._role(own, "actor_rollout_ref.model", 1e-6)
        optim = self._optim(1e-5 if self.backend == "automodel" else 1e-3)
        return TrainedRole(
            self.data,
            self.source.scope(keys.MODEL, "model"),
            self.source.scope(keys.FSDP_SFT_OPTIM if self.is_fsdp_sft else optim, "optim"),
            self.source.scope(
                keys.MEGATRON if self.is_megatron else keys.OTHER_ENGINES, "engine", "model.fsdp_config"
            ),
        )

    @cached_property
    def critic(self) -> TrainedRole:
        return self._role(self.source.scope(keys.CRITIC, "critic"), "critic.model", 1e-5)

    def _role(self, own: KeyScope, model: str, lr: float) -> TrainedRole:
        section = own.sections[0]
        optim = self.source.scope(self._optim(lr), f"{section}.optim")
        return TrainedRole(own, self.source.scope(keys.MODEL, model), optim, self.engine_of(section))

    def _optim(self, lr: float) -> dict[str, Any]:
        table = keys.COSINE_OPTIM if self.backend in ("veomni", "automodel") else keys.OPTIM
        return {**table, "lr": Used(Amount, lr)}

    def engine_of(self, section: str) -> KeyScope:
        names = keys.MEGATRON_SECTIONS if self.is_megatron else (*keys.OTHER_SECTIONS, *keys.FSDP_SECTIONS)
        table = keys.MEGATRON if self.is_megatron else keys.OTHER_ENGINES
        return self.source.scope(table, *(f"{section}.{name}" for name in names))

    @cached_property
    def rollout(self) -> KeyScope:
        return self.source.scope(keys.ROLLOUT, "actor_rollout_ref.rollout")

    @cached_property
    def algorithm(self) -> KeyScope:
        return self.source.scope(keys.ALGORITHM, "algorithm")

    @cached_property
    def asynchronous(self) -> KeyScope:
        return self.source.scope(keys.ASYNCHRONOUS, "")

    @cached_property
    def distillation(self) -> KeyScope:
        return self.source.scope(keys.DISTILLATION, "distillation")

    @property
    def has_rewards(self) -> bool:
        return bool(
            not self.distillation["enabled"] or self.distillation["distillation_loss.use_task_rewards"]
        )

    @property
    def has_critic(self) -> bool:
        return not self.is_sft and self.algorithm["adv_estimator"] == "gae"

    @property
    def has_reference(self) -> bool:
        return bool(self.converted("algorithm.kl_coef"))

    def converted(self, key: str) -> Any:
        """The value of a setting that has been written already."""
        return setting.value if (setting := self._target.settings.get(key)) else None

    @property
    def sample_tokens(self) -> int:
        """The length of the longest possible sample."""
        if self.is_sft:
            return int(self.converted("data.max_tokens"))
        return int(self.converted("data.max_prompt_tokens") + self.converted("rollout.max_new_tokens"))

    @property
    def steps_per_epoch(self) -> int | None:
        return max(1, self.rows // self.converted("run.prompts_per_step")) if self.rows else None

    @property
    def steps(self) -> int | None:
        if self.converted("run.steps") or not self.steps_per_epoch:
            return self.converted("run.steps")  # type: ignore[no-any-return]
        return int(self.steps_per_epoch * self.converted("run.epochs"))

    def left_open(self, scope: KeyScope, name: str, instead: str) -> bool:
        """Whether the source does not tell this value. The conversion goes on without it, and says so."""
        value = scope.values.get(key := scope.label(name))
        if not (cause := value.cause if isinstance(value, Unresolved) else placeholders.cause_in(value)):
            return False
        self._target.skip(scope, name, Heading.UNRESOLVED, f"it depends on {cause}")
        self._target.assumptions.append(f"{key} depends on {cause}, so {instead}")
        return True

    def put_path(self, key: str, scope: KeyScope, name: str) -> None:
        if scope.has(name):
            self._target.put(key, self.path(key, scope, name), *scope.origin(name))
        else:
            self._target.put(key, MISSING)
            self._target.note_path(key, f"fill it in. The source does not set {scope.label(name)}")

    def path(self, key: str, scope: KeyScope, name: str, *, is_searched: bool = False) -> Any:
        """The path, or the list of paths, for the setting `key`. What the user must see to is noted.

        A relative path needs no note if the file `is_searched` for.
        """
        if isinstance(value := scope.values[scope.label(name)], Unresolved):
            self._target.note_path(key, f"fill it in. {scope.label(name)} depends on {value.cause}")
            return MISSING
        value = scope[name]
        paths = [home_as_tilde(path) for path in (value if isinstance(value, list) else [value])]
        if names := dict.fromkeys(placeholders.PLACEHOLDER.findall(" ".join(paths))):
            self._target.note_path(
                key, f"the source does not set {', '.join(names)}; export it, or fill it in"
            )
        elif not is_searched and any(
            _is_relative(path, takes_names=not key.startswith("data.")) for path in paths
        ):
            self._target.note_path(key, "it is relative, so save this file in the folder from which verl ran")
        return paths[0] if len(paths) == 1 else paths


def _is_relative(path: str, *, takes_names: bool) -> bool:
    if takes_names and not path.endswith(".py"):
        return path.startswith(".") or (path.count("/") > 1 and path[0].isalnum() and "://" not in path)
    return path[0] not in "/~" and "://" not in path


def entries_of(scope: KeyScope, name: str) -> dict[str, Any]:
    """The values in the open mapping `name`, by their keys in the source."""
    prefixes = tuple(f"{section}.{name}." for section in scope.sections)
    found = {key: value for key, value in scope.values.items() if key.startswith(prefixes)}
    for key, value in found.items():
        if isinstance(value, Unresolved):
            raise InputError(f"{key}: {value.problem}")
    return found


def as_mapping(entries: dict[str, Any], name: str) -> dict[str, Any]:
    """`entries_of` as the nested mapping that they form."""
    tree: dict[str, Any] = {}
    for key, value in entries.items():
        *parents, last = key.partition(f".{name}.")[2].split(".")
        node = tree
        for parent in parents:
            node[parent] = node[parent] if isinstance(node.get(parent), dict) else {}
            node = node[parent]
        node[last] = value
    return tree
