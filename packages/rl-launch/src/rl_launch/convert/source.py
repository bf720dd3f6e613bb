"""The source's keys as MindSpeed-RL sees them: in layers, with types and defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rl_core import InputError
from rl_launch.convert import keys

_STAGES = ("ray_grpo", "ray_dapo", "ray_ppo")


@dataclass(frozen=True)
class Unresolved:
    """A value whose interpolation failed."""

    written: str
    cause: str


@dataclass(frozen=True)
class Scope:
    """One of MindSpeed-RL's config objects. Of its sections, the first that has a key wins."""

    values: Mapping[str, Any]
    sections: Sequence[str]
    table: keys.Table

    def places(self, name: str) -> list[str]:
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        return [key for part in self.sections for s in spellings if (key := f"{part}.{s}") in self.values]

    def where(self, name: str) -> str | None:
        return next(iter(self.places(name)), None)

    def has(self, name: str) -> bool:
        return self.values.get(self.where(name) or "") is not None

    def title(self, name: str) -> str:
        return self.where(name) or f"{self.sections[0]}.{name}"

    def origin(self, *names: str) -> list[str]:
        return [self.where(name) or f"default of {name}" for name in names]

    def __getitem__(self, name: str) -> Any:
        read = self.table[name]
        assert isinstance(read, keys.Read)
        if not self.has(name):
            return read.default
        value = self.values[self.title(name)]
        if isinstance(value, Unresolved):
            raise InputError(f"{self.title(name)}: cannot resolve {value.written}: {value.cause}")
        try:
            parsed = TypeAdapter(read.kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise InputError(f"{self.title(name)}: {problem}, but is {value!r:.80}") from None
        if isinstance(value, bool) and not isinstance(parsed, bool):
            raise InputError(f"{self.title(name)}: should be a number, but is {value}")
        return parsed

    def required(self, name: str) -> Any:
        if (value := self[name]) is None:
            raise InputError(f"{self.title(name)} is required")
        return value


@dataclass
class Source:
    path: Path
    values: dict[str, Any]
    scopes: list[Scope] = field(default_factory=list)
    """Those that the run has. A key that none of them sees takes no effect."""

    def scope(self, table: keys.Table, *sections: str) -> Scope:
        self.scopes.append(Scope(self.values, sections, table))
        return self.scopes[-1]

    def role(self, section: str) -> Scope:
        """A role's section lies over `megatron_training`, and that over the model that either names."""
        own = (section, "megatron_training")
        model = Scope(self.values, own, keys.MEGATRON)["model"]
        return self.scope(keys.MEGATRON, *own, *([f"model.{model}"] if model else []))


class Run:
    """The scopes that every run has, and the facts that several parts of the conversion need."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.actor = source.role("actor_config")
        self.rl = source.scope(keys.RL, "rl_config")
        self.generate = source.scope(keys.GENERATE, "generate_config")
        self.stage: str = self.actor.required("stage")
        if self.stage not in _STAGES:
            title, known = self.actor.title("stage"), ", ".join(_STAGES)
            raise InputError(f"{title}: {self.stage!r:.80} cannot be converted; {known} can")

    @property
    def has_critic(self) -> bool:
        return self.stage == "ray_ppo" and self.rl["adv_estimator"] == "gae"

    @property
    def has_reference(self) -> bool:
        """DAPO has no KL term there, and PPO has one only in the reward."""
        applies = self.stage == "ray_grpo" or (self.has_critic and self.rl["use_kl_in_reward"])
        return bool(applies and self.rl["init_kl_coef"])

    @property
    def filters(self) -> bool:
        return self.stage == "ray_dapo" and self.rl["filter_groups_enable"]

    @property
    def trained_prompts(self) -> int:
        drawn = self.actor.required("global_batch_size")
        return int(self.rl["filter_groups_train_batch_size"] if self.filters else drawn)

    @property
    def has_old_logprobs(self) -> bool:
        """Whether the converted run makes a pass for them."""
        updates = self.rl["epochs"] > 1 or self.rl["mini_batch_size"] < self.trained_prompts
        return bool(updates or (self.has_critic and self.has_reference))

    @property
    def sample_tokens(self) -> int:
        """The longest sample."""
        return int(self.rl["max_prompt_length"] + self.generate["sampling_config.max_tokens"])
