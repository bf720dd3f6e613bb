"""The whole config, and the checks that span its sections."""

import math
from collections import Counter
from fractions import Fraction
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    BaseModel,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from rl_core.agents.config import AgentConfig
from rl_core.callables import name_of
from rl_core.config import LORA_LR_FACTOR, PATH, EncoderConfig, ModelConfig, Section
from rl_core.data import DataConfig
from rl_core.rewards import RewardConfig, ScoringConfig
from rl_core.storage.remote import is_url
from rl_launch.config.algorithm import AlgorithmConfig
from rl_launch.config.callbacks import CallbackConfig
from rl_launch.config.cluster import ClusterConfig, Role
from rl_launch.config.observing import ProbeConfig, ProfileConfig, TrackingConfig
from rl_launch.config.roles import (
    INHERITING,
    AnyAlgorithm,
    AnyRollout,
    AnyTrainer,
    CriticConfig,
    RewardModelConfig,
    RoleConfig,
    inherit,
    scaled_rates,
)
from rl_launch.config.solved import solved_rule

OVERLONG_LABEL = "overlong"

# Far above any real run's. Past these, a mistyped size would fill the memory before anything else noticed.
_MAX_SAMPLES_IN_FLIGHT = 2**20
_MAX_SIZES = {
    "algorithm.samples_per_prompt": 2**16,
    "algorithm.epochs": 2**10,
    "rollout.max_new_tokens": 2**24,
    "rollout.max_staleness": 2**16,
    "scoring.processes": 2**10,
    "cluster.workers": 2**16,
    "cluster.threads": 2**12,
    "run.steps": 10**10,
}


class Reference(NamedTuple):
    """A value that was taken from the environment."""

    text: str
    """As a config file has it, such as `Bearer ${oc.env:KEY}`."""
    value: Any


class RunConfig(Section):
    """The run's length, batch size, seed and folder, and when it saves and evaluates."""

    dir: Annotated[str, PATH] = Field("runs/default", min_length=1)
    """The run folder. For a config file `NAME.yaml`, the default is `runs/NAME` in the working directory."""
    steps: int = Field(100, ge=1)
    """The number of steps to train. Raising it continues a finished run. The data repeats when it runs
    out."""
    epochs: float | None = Field(None, gt=0, le=10**6)
    """The number of passes over the data, as an alternative to `steps`. Rows that are too long do not
    count."""
    prompts_per_step: int = Field(8, ge=1)
    """The number of data rows in one step, over all workers. Each prompt gets `algorithm.samples_per_prompt`
    samples."""
    seed: int = 0
    """The seed for the order of the data, for sampling and for the mini-batches."""
    save_every: int = Field(10, ge=0)
    """Steps between checkpoints. The last step and any step with a new best evaluation are saved too. With 0,
    only the last step is saved."""
    save_in_background: bool = True
    """Write checkpoints while training continues. This needs a copy in host memory, of 12 bytes for each
    trained parameter."""
    eval_every: int = Field(10, ge=0)
    """Steps between evaluations on `data.eval`. The run also evaluates at its start and at its end."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the latest checkpoints are kept, besides the one that evaluated best."""
    start_from: Annotated[str | None, PATH] = Field(None, min_length=1)
    """Branch from another run. Give one of its checkpoints, or its folder or URL to use its last
    checkpoint."""
    copy_to: str | None = Field(None, min_length=1)
    """A URL such as `s3://bucket/runs/a`, to which checkpoints, logs and the final model are copied. A
    machine that does not have the run's folder resumes from that copy."""
    save_rollouts: bool = False
    """Save the token ids and log-probs of the training samples, so that another run can `replay` them."""
    replay: Annotated[str | None, PATH] = Field(None, min_length=1)
    """The folder of a run with saved rollouts. This run trains on those samples, and builds no engine."""
    schedule: Annotated[str | None, PATH] = Field(None, min_length=1)
    """The folder of an asynchronous run. This run follows that run's recorded schedule, and so repeats it
    exactly."""

    @field_validator("copy_to")
    @classmethod
    def _check_copy(cls, url: str | None) -> str | None:
        if url and not is_url(url):
            raise ValueError("give a URL such as s3://BUCKET/PATH, or file:///PATH for a mounted folder")
        return url

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs is not None and "steps" in self.model_fields_set:
            raise ValueError("set steps or epochs, not both")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_steps(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in serialize(self).items() if key != "steps" or self.epochs is None}

    def in_steps(self, rows: int) -> Self:
        """With `epochs` over so many rows turned into `steps`. The next epoch fills up the last step."""
        if self.epochs is None:
            return self
        steps = math.ceil(Fraction(str(self.epochs)) * rows / self.prompts_per_step)
        return self.model_copy(update={"steps": steps, "epochs": None})

    def after(self, step: int, rows: int) -> Self:
        """With the steps of its epochs counted from a branch's `step`, less the `rows` that are done."""
        return self.model_copy(update={"steps": step + self.steps - rows // self.prompts_per_step})


class Config(Section):
    """The settings of a run. Only `model.path`, `data.train` and, for RL, `rewards` are required."""

    model: ModelConfig
    """The model to train, and how to load it."""
    data: DataConfig
    """Where the prompts are, and how a row becomes model input."""
    rewards: list[RewardConfig] = Field(default_factory=list)
    """The rewards, which RL needs. Each is a built-in verifier by `name`, or your own `function`. A sample's
    total reward is their weighted sum."""
    scoring: ScoringConfig = ScoringConfig()
    """The processes that run the rewards, and their time limits."""
    algorithm: AnyAlgorithm = Field(default_factory=dict, validate_default=True)
    """The training algorithm, and the settings of its advantages and loss."""
    rollout: AnyRollout = Field(default_factory=dict, validate_default=True)
    """How responses are generated."""
    agent: AgentConfig | None = None
    """Tools, an environment or your own agent, which make each sample an episode of several turns."""
    trainer: AnyTrainer = Field(default_factory=dict, validate_default=True)
    """How the model is updated."""
    reference: RoleConfig | None = None
    """The model that the KL term and DPO compare with. By default it is the actor as it was at the start."""
    critic: CriticConfig | None = None
    """The value model of PPO. By default it is the actor's model with a new head, and without the actor's
    adapter."""
    reward_model: RewardModelConfig | None = None
    """A sequence classifier whose output is added to the reward."""
    teacher: RoleConfig | None = None
    """The model that `distill` learns from. It needs its own `model.path`, and the actor's vocabulary."""
    encoder: EncoderConfig | None = None
    """The role that processes images, video and audio. A multimodal run has one even without this section."""
    cluster: ClusterConfig = ClusterConfig()
    """The workers and devices, and how the roles are placed on them."""
    run: RunConfig = RunConfig()
    """The run's length, batch size, seed and folder, and when it saves and evaluates."""
    callbacks: list[CallbackConfig] = Field(default_factory=list)
    """Code that is called between steps. It can read and log metrics, save, and stop the run early."""
    tracking: TrackingConfig = TrackingConfig()
    """TensorBoard, Weights & Biases, SwanLab and MLflow."""
    profile: ProfileConfig = ProfileConfig()
    """What a run records about where its time goes."""
    probe: ProbeConfig | None = None
    """Dump the tensors of some steps, for `rl-launch compare`. `{}` turns it on."""

    _references: dict[str, Reference] = PrivateAttr(default_factory=dict)  # by dotted key

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        model, trainer = (given.get(key, {}) for key in ("model", "trainer"))
        model = model.model_dump() if isinstance(model, BaseModel) else model
        if isinstance(trainer, BaseModel):
            trainer = trainer.model_dump(exclude=None if "lr" in trainer.model_fields_set else {"lr"})
        if not isinstance(model, dict) or not isinstance(trainer, dict):
            return given
        try:
            algorithm = TypeAdapter(AnyAlgorithm).validate_python(given.get("algorithm", {}))
        except ValidationError:  # the field's own validation words it
            algorithm = None
        adapted = model.get("lora") is not None
        if "lr" not in trainer:
            rates = {"lr": (algorithm or AlgorithmConfig).default_lr}
            given["trainer"] = trainer = {**trainer, **scaled_rates(rates, LORA_LR_FACTOR if adapted else 1)}
        if adapted and algorithm and Role.CRITIC in algorithm.roles and given.get("critic") is None:
            given["critic"] = {}  # it differs from the actor, having no adapter
        for role in INHERITING:
            if isinstance(given.get(role), dict):
                given[role] = inherit(role, given[role], model, trainer)
        return given

    @model_validator(mode="wrap")
    @classmethod
    def _remember_unset_keys(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A default rate follows an adapter that is added later, and an inherited path a branch's weights."""
        config = validate(given)
        for role in INHERITING if isinstance(given, dict) else ():
            own = given.get(role) or {}
            own = own.get("model", {}) if isinstance(own, dict) else None
            if isinstance(own, dict) and "path" not in own and (section := getattr(config, role)):
                section.model.model_fields_set.discard("path")
        trainer = given.get("trainer", {}) if isinstance(given, dict) else None
        keys = trainer.model_fields_set if isinstance(trainer, BaseModel) else trainer
        if keys is not None and "lr" not in keys:
            config.trainer.model_fields_set.discard("lr")
        return config

    @field_validator("rewards", mode="before")
    @classmethod
    def _number_namesakes(cls, given: Any) -> Any:
        """Lambdas, and the closures of one factory, have no names of their own to be labelled with."""
        if not isinstance(given, list | tuple):
            return given
        rewards, seen = list(given), Counter[str]()
        for place, reward in enumerate(given):
            if callable(reward):
                seen[name := name_of(reward)] += 1
                rewards[place] = {"function": reward, "label": name + f"_{seen[name]}" * (seen[name] > 1)}
        return rewards

    @model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        self.algorithm.check_config(self)
        self._check_data_keys()
        return self

    def _check_data_keys(self) -> None:
        self.data.check_keys(self.algorithm.row_kind, generates=Role.ROLLOUT in self.roles)
        solved_rule(self)

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if Role.TEACHER in self.algorithm.roles and not self.teacher:
            raise ValueError(f"teacher.model.path is required for {self.algorithm.name}")
        for role in (Role.REFERENCE, Role.CRITIC, Role.TEACHER):
            if getattr(self, role) and role not in self.algorithm.roles:
                raise ValueError(self.algorithm.unused_role(role))
        for role in self.cluster.placement.keys() - {Role.ENCODER, *self.roles}:
            raise ValueError(f"cluster.placement.{role}: this run has no {role}")
        for role, settings in self.models.items():
            lora = settings.model.lora
            if lora and not (
                role.trains or lora.path or role == Role.REFERENCE
            ):  # which inherits the actor's
                raise ValueError(f"{role}.model.lora takes effect only with path: the {role} is not trained")
        if self.run.replay and self.data.eval:
            raise ValueError("data.eval needs an engine, and run.replay builds none: set data.eval=null")
        return self

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        if self.agent and not self.algorithm.generates:
            raise ValueError(f"agent takes no effect: {self.algorithm.name} trains on no generated responses")
        for key in ("save_rollouts", "replay"):
            if self.agent and getattr(self.run, key):
                raise ValueError(f"run.{key} works only with single turns, and this run has an agent")
        return self

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if not self.has_rewards:
            if self.algorithm.needs_rewards:
                raise ValueError(
                    f"rewards is required for {self.algorithm.name}: name at least one, or set reward_model"
                )
            unused = [f"algorithm.{key}" for key in ("filter", "overlong") if getattr(self.algorithm, key)]
            for key in (*unused, *(f"scoring.{k}" for k in self.scoring.model_dump(exclude_defaults=True))):
                raise ValueError(f"{key} takes effect only with rewards")
        labels = self.reward_labels + ([OVERLONG_LABEL] if self.algorithm.overlong else [])
        for label in labels:
            if labels.count(label) > 1 or label in ("mean", "reward", "uniform_group_share"):
                raise ValueError(f"rewards: the label {label!r} is taken; give each reward its own")
        metric = self.algorithm.filter.metric if self.algorithm.filter else "reward"
        if metric != "reward" and metric.partition("/")[0] not in labels:
            raise ValueError(f"algorithm.filter.metric: {metric!r} is none of reward, {', '.join(labels)}")
        return self

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        sizes = [(key, attrgetter(key)(self), most) for key, most in _MAX_SIZES.items()]
        for role, place in self.cluster.placement.items():
            sizes.append((f"cluster.placement.{role}.workers", place.workers, _MAX_SIZES["cluster.workers"]))
        for key, size, most in sizes:
            if size and size > most:
                raise ValueError(f"{key} is {size:,}, and may be at most {most:,}")
        factors = {"run.prompts_per_step": self.run.prompts_per_step}
        if (
            self.algorithm.filter
            and (drawn := self.algorithm.filter.prompts_per_round or 0) > self.run.prompts_per_step
        ):
            factors = {"algorithm.filter.prompts_per_round": drawn}
        factors["algorithm.samples_per_prompt"] = self.algorithm.samples_per_prompt
        if self.rollout.steps_in_flight > 1:
            key = "rollout.max_staleness + 1" if self.rollout.asynchronous else "rollout.max_splits"
            factors[key] = self.rollout.steps_in_flight
        if (samples := math.prod(factors.values())) > _MAX_SAMPLES_IN_FLIGHT:
            product = " times ".join(f"{key} ({size:,})" for key, size in factors.items())
            raise ValueError(
                f"{product} is {samples:,} samples at once, and the limit is {_MAX_SAMPLES_IN_FLIGHT:,}"
            )
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if (self.algorithm.prompts_per_update or 0) > self.run.prompts_per_step:
            raise ValueError("algorithm.prompts_per_update is more than run.prompts_per_step")
        if self.overlong_tokens > self.rollout.max_new_tokens:
            raise ValueError("algorithm.overlong.buffer_tokens is more than rollout.max_new_tokens")
        if self.rollout.staleness >= self.rollout.steps_in_flight and not (
            self.runs_ahead or self.algorithm.filter
        ):
            raise ValueError(
                "rollout.max_staleness takes effect only with cluster.placement.rollout, rollout.run_ahead,"
                " rollout.asynchronous or algorithm.filter"
            )
        return self

    @model_validator(mode="after")
    def _check_asynchronous(self) -> Self:
        if self.run.schedule and not self.rollout.asynchronous:
            raise ValueError("run.schedule takes effect only with rollout.asynchronous")
        if self.rollout.asynchronous and self.algorithm.filter and self.algorithm.filter.prompts_per_round:
            raise ValueError(
                "algorithm.filter.prompts_per_round takes no effect with rollout.asynchronous, which draws"
                " as many prompts as rollout.max_staleness allows"
            )
        return self

    @property
    def models(self) -> dict[Role, RoleConfig]:
        """The models that this run loads into trainers."""
        models = {Role.ACTOR: RoleConfig(model=self.model, trainer=self.trainer)}
        for role in self.algorithm.roles:  # without a section of its own, a role is as the actor
            models[role] = getattr(self, role) or models[Role.ACTOR]
        if self.reward_model:
            models[Role.REWARD_MODEL] = self.reward_model
        return models

    @property
    def roles(self) -> list[Role]:
        rollout = [Role.ROLLOUT] if self.algorithm.generates or self.has_rewards else []
        return [*self.models, *rollout, *([Role.ENCODER] if self.encoder else [])]

    @property
    def reward_labels(self) -> list[str]:
        """Of `rewards`, of the reward model, and of an environment's or a program's own reward."""
        labels = [reward.label for reward in self.rewards]
        labels += [self.reward_model.label] if self.reward_model else []
        return labels + ([self.agent.reward_label] if self.agent and self.agent.reward_label else [])

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward_labels)

    @property
    def has_engine(self) -> bool:
        return Role.ROLLOUT in self.roles and self.run.replay is None

    @property
    def actor_is_reference(self) -> bool:
        """Whether the actor's trainer also serves as the reference, with its adapter as at the start."""
        models = self.models
        same = models.get(Role.REFERENCE) == models[Role.ACTOR]
        return same and self.model.lora is not None and Role.REFERENCE not in self.cluster.placement

    @property
    def critic_or_default(self) -> CriticConfig:
        return self.critic or CriticConfig(model=self.model, trainer=self.trainer)

    @property
    def runs_ahead(self) -> bool:
        """Whether the next step's samples come from the weights before this step's update."""
        if self.rollout.run_ahead is not None:
            return self.rollout.run_ahead
        is_apart = Role.ROLLOUT in self.cluster.placement
        return is_apart and self.rollout.staleness >= self.rollout.steps_in_flight

    @property
    def rollout_is_alone(self) -> bool:
        """Whether no other role uses the engine's devices."""
        apart = {role for role, placement in self.cluster.placement.items() if placement.workers}
        return Role.ROLLOUT in apart or set(self.roles) - apart == {Role.ROLLOUT}

    @property
    def updates_once(self) -> bool:
        return self.algorithm.epochs == 1 and self.prompts_per_update == self.run.prompts_per_step

    @property
    def trains_every_draw(self) -> bool:
        """Whether a step's batch is known as soon as its prompts are drawn."""
        return self.rollout.steps_in_flight == 1 and self.algorithm.filter is None

    @property
    def prompts_per_update(self) -> int:
        return self.algorithm.prompts_per_update or self.run.prompts_per_step

    @property
    def overlong_tokens(self) -> int:
        overlong = self.algorithm.overlong
        return (overlong.buffer_tokens or max(1, self.rollout.max_new_tokens // 5)) if overlong else 0
