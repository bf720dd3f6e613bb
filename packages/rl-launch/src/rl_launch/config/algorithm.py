"""The keys of the `algorithm` section that every algorithm has."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rl_core import InputError
from rl_core.config import PATH, Section
from rl_core.user_code import import_user_module, isolated_imports
from rl_launch.config.cluster import Role

if TYPE_CHECKING:
    from rl_core.interfaces import Loss
    from rl_launch.algorithms.base import Algorithm
    from rl_launch.config.schema import Config

RowKind = Literal["prompts", "sft", "preference"]
"""What a row of the data holds: a prompt to generate from, a text to imitate, or a preference pair."""


class UserFunction(Section):
    """A function of your own."""

    path: Annotated[str, PATH] = Field(min_length=1)
    """A `.py` file, or the dotted name of a module."""
    function: str = Field(min_length=1)
    """The function's name in `path`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments for the function."""

    def load(self) -> partial[Any]:
        function = getattr(import_user_module(self.path), self.function, None)
        if not callable(function):
            raise InputError(f"algorithm: {self.path} has no function {self.function}")
        return partial(isolated_imports(self.path)(function), **self.kwargs)


class Filter(Section):
    """Dynamic sampling: a group whose samples all have the same reward is replaced by a new one."""

    metric: str = "reward"
    """The value that must vary within a group. `reward` is the total reward before the overlong penalty. You
    can also name one reward or extra value, such as `math` or `score/acc`."""
    prompts_per_round: int | None = Field(None, ge=1)
    """The fewest new prompts to draw in a round of generation. The default is `run.prompts_per_step`."""
    max_rounds: int = Field(10, ge=1)
    """The most rounds of generation for one step. If they do not fill the batch, the run saves a checkpoint
    and stops."""


class Overlong(Section):
    """A penalty for responses that come close to `rollout.max_new_tokens`."""

    buffer_tokens: int | None = Field(None, ge=1)
    """The penalty grows linearly over this many tokens before the limit. The default is a fifth of
    `rollout.max_new_tokens`."""
    penalty: float = Field(1.0, gt=0)
    """The penalty for a response that reaches the limit. It is not applied in evaluation."""


class AlgorithmConfig(Section):
    """What all algorithms share. An algorithm subclasses it and registers it under `dockrl.algorithms`."""

    default_lr: ClassVar[float] = 1e-6
    """`trainer.lr`, where the config gives none."""
    needs_rewards: ClassVar[bool] = True
    """One that generates and needs none also takes its prompts from the files of `sft`."""
    row_kind: ClassVar[RowKind] = "prompts"

    name: str
    """The algorithm: one of the built-in ones below, or one that another package adds."""
    samples_per_prompt: int = Field(8, ge=1)
    """The number of responses to each prompt, which form its group. It must be at least 2 if the algorithm
    compares the responses within a group."""
    prompts_per_update: int | None = Field(None, ge=1)
    """The size of a mini-batch, in prompts. By default a step has one update, on all its prompts. A step's
    last mini-batch may be smaller."""
    epochs: int = Field(1, ge=1)
    """How many times each step trains on its samples. For passes over the data, see `run.epochs`."""
    shuffle: bool = False
    """Shuffle a step's prompts into new mini-batches for each of its `epochs`. By default they stay in the
    order in which they were drawn."""
    filter: Filter | None = None
    """Dynamic sampling, which replaces groups whose samples all have the same reward. `{}` turns it on."""
    overlong: Overlong | None = None
    """A penalty for responses that come close to `rollout.max_new_tokens`. `{}` turns it on."""

    @model_validator(mode="after")
    def _check_group_size(self) -> Self:
        if self.samples_per_prompt == 1 and (self.compares_within_groups or self.filter):
            raise ValueError(
                f"samples_per_prompt is 1, but {self.name} compares the samples of a prompt: use 2 or more"
            )
        return self

    @property
    def generates(self) -> bool:
        """Whether it trains on responses that the model generates, rather than on the data's own."""
        return self.row_kind == "prompts"

    @property
    def max_group_size(self) -> int:
        """The most samples that one prompt has."""
        return self.samples_per_prompt

    @property
    def roles(self) -> Sequence[Role]:
        """The models that it needs besides the actor."""
        return ()

    @property
    def compares_within_groups(self) -> bool:
        """Whether a group whose samples all earn the same reward teaches it nothing."""
        return False

    @property
    def user_functions(self) -> dict[str, UserFunction]:
        """By key. Their files are fingerprinted, and imported when a worker starts."""
        return {key: value for key, value in self if isinstance(value, UserFunction)}

    @property
    def is_corrected(self) -> bool:
        """Whether the loss always has importance weights against the sampling log-probs."""
        return False

    def off_policy(self) -> Self:
        """This config for an engine whose policy is known to differ a little from the trainer's."""
        return self

    def unused_role(self, role: Role) -> str:
        """The message for a config that has a section for a role which this algorithm does not need."""
        return f"{role} takes no effect: the algorithm {self.name} has none"

    def check_config(self, config: Config) -> None:
        """Raise `ValueError` for a key of another section that takes no effect with this algorithm."""

    @abstractmethod
    def build(self, config: Config) -> Algorithm:
        """It is called in the driver and in each worker."""


ACROSS_STEPS = frozenset(
    {"asynchronous", "max_splits", "split", "wait_for_oldest", "max_staleness", "run_ahead"}
)
"""The keys of `rollout` that concern only the samples of training steps."""


class DatasetAlgorithmConfig(AlgorithmConfig):
    """An algorithm that trains on the responses in its data, with one update a step."""

    needs_rewards: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_shared_keys(self) -> Self:
        instead = {"epochs": ": set run.epochs", "prompts_per_update": ": set run.prompts_per_step"}
        for key in AlgorithmConfig.model_fields:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} takes no effect with {self.name}{instead.get(key, '')}")
        return self

    def check_config(self, config: Config) -> None:
        if config.has_rewards and not config.data.eval:
            key = "rewards" if config.rewards else "reward_model"
            raise ValueError(f"{key}: {self.name} uses rewards only to evaluate, and data.eval is not set")
        # An export keeps the stop ids, so they take effect even without an engine.
        changed = set(config.rollout.model_dump(exclude_defaults=True, exclude={"stop_ids"}))
        changed |= {"backend"} if config.rollout.backend != "transformers" else set()
        unused = [f"rollout.{key}" for key in sorted(changed & ACROSS_STEPS)]
        unused += [f"run.{key}" for key in ("save_rollouts", "replay") if getattr(config.run, key)]
        for key in unused:
            raise ValueError(f"{key} takes no effect: {self.name} trains on no generated responses")
        unused = [f"rollout.{key}" for key in sorted(changed)]
        unused += ["cluster.offload.rollout"] if config.cluster.offload.rollout is not None else []
        for key in () if config.has_rewards else unused:
            raise ValueError(
                f"{key} takes no effect: {self.name} generates only to evaluate, with data.eval and rewards"
            )

    @abstractmethod
    def objective(self, first_tokens_mean: float) -> Loss:
        """The loss of a batch, in which a group's first sample has this many trained tokens on average."""
