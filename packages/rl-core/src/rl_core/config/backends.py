"""The settings that all trainers and all engines share, and what a backend's config class must provide."""

from __future__ import annotations

import math
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from rl_core.config.model import Head
from rl_core.config.section import Section

if TYPE_CHECKING:
    from collections.abc import Iterable

    from rl_core.device import Device
    from rl_core.interfaces import Rollout, StoredTensors, Trainer
    from rl_core.model import ModelSpec
    from rl_core.sizing import Footprint, Workload


class TrainerConfig(Section):
    """What all trainers share. A backend subclasses it and registers it under `dockrl.trainers`."""

    takes_media: ClassVar[bool] = False
    """Whether the backend supports media: it holds the `Embedder`, and uses `text_config` and `Naming`."""
    takes_media_layers: ClassVar[bool] = False
    """Whether it also adds media's features after the first layers, as `Entry.layers` says."""
    takes_two_way_media: ClassVar[bool] = False
    """Whether it also lets a medium's tokens attend to one another, as `Entry.two_way` says."""
    takes_lora: ClassVar[bool] = False
    """Whether it trains `adapter_of(model)`. Its trainer is then also an `AdaptedTrainer`."""
    takes_quantization: ClassVar[bool] = False
    """Whether it computes with the 4-bit weights that `load_pretrained` gives."""
    takes_checkpoints: ClassVar[bool] = False
    """Whether it loads another backend's checkpoint. Its trainer is then also a `PortableTrainer`."""

    backend: str
    """The trainer: `transformers`, `megatron`, or one that another package adds."""
    lr: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate. The default is 2e-5 for `sft` and 3e-6 for `distill`. With `model.lora`,
    each default is ten times as high."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's decay rates for the mean of the gradient and of its square."""
    eps: float = Field(1e-8, gt=0)
    """The epsilon that AdamW adds to its denominator."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay. It applies to matrices, not to norms and biases."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """The global norm that gradients are clipped to. With null, they are not clipped."""
    warmup_steps: int = Field(0, ge=0)
    """The number of run steps over which the learning rate rises linearly."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the learning rate falls after the warm-up."""
    decay_steps: int | None = Field(None, ge=1)
    """The run step after which the decay is complete. The default is the run's last step."""
    min_lr: float = Field(0.0, ge=0)
    """The learning rate at which the decay ends."""
    micro_batch_tokens: int = Field(2048, ge=1)
    """The most tokens that one replica packs into one forward and backward pass. A longer sample runs alone.
    This affects speed and memory, but not the gradient."""
    forward_batch_tokens: int | None = Field(None, ge=1)
    """The most tokens that one replica packs into a pass without a gradient. The default is twice
    `micro_batch_tokens`."""

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.decay == "none" and (self.decay_steps is not None or self.min_lr):
            raise ValueError("decay_steps and min_lr take effect only with decay: linear or cosine")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise ValueError(f"decay_steps ({self.decay_steps}) must exceed warmup_steps")
        return self

    @property
    def forward_budget(self) -> int:
        return self.forward_batch_tokens or 2 * self.micro_batch_tokens

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate of run step `step` of `steps`, counted from 1. No step is spent at rate 0."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay == "none":
            return self.lr
        done = min(1.0, (step - 1 - self.warmup_steps) / ((self.decay_steps or steps) - self.warmup_steps))
        left = 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left

    def check(self, model: ModelSpec, workers: int, device: str) -> None:
        """Raise `InputError` if this cannot run on `workers` devices of that kind. It loads no weights."""

    @classmethod
    def variants(cls, device: str) -> dict[str, dict[str, Any]]:
        """Settings that use other kernels on this device type, by name, for `rl-launch doctor` to test."""
        return {}

    def routes_obstacle(self, model: ModelSpec) -> str | None:
        """Why its trainer cannot follow a batch's ROUTES, as `rl_core.routing` describes. None if it can."""
        return f"the trainer {self.backend} does not support it"

    def set_environment(self, device: str) -> None:
        """Set the environment variables that a worker needs before it first uses the device."""

    def preload(self, device: str) -> None:
        """Import what `build` needs on this device type, so that forked processes inherit the imports."""

    def footprint(
        self, model: ModelSpec, workload: Workload, *, head: Head = "lm", frozen: bool = False
    ) -> Footprint | None:
        """Each rank's memory, for `rl-launch plan`, once `check` has passed. None if it is unknown."""
        return None

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        """Config changes for `rl-launch plan` to try, fastest first."""
        return ()

    @classmethod
    def open_checkpoint(cls, folder: Path) -> StoredTensors | None:
        """Open a `Trainer.save` folder for `rl-launch eval` and `export`. None if unsupported.

        The reader needs no device or other rank, and keeps working if the folder is deleted.
        """
        return None

    @abstractmethod
    def build(self, model: ModelSpec, device: Device, *, head: Head = "lm", frozen: bool = False) -> Trainer:
        """A value head that the checkpoint lacks starts at zero; a score head must be in the checkpoint."""


class RolloutConfig(Section):
    """What all engines share. A backend subclasses it and registers it under `dockrl.rollouts`."""

    takes_media: ClassVar[bool] = False
    """Whether the backend honours a request's `attachment` and `banned_ids`."""
    takes_media_layers: ClassVar[bool] = False
    """Whether it also adds media's features after the first layers, as `Entry.layers` says."""
    takes_two_way_media: ClassVar[bool] = False
    """Whether it also lets a medium's tokens attend to one another, as `Entry.two_way` says."""
    takes_lora: ClassVar[bool] = False
    """Whether it reads the base model's files itself, and wants only the factors of `adapter_of(model)`."""
    takes_quantization: ClassVar[bool] = False
    """Whether it computes with the 4-bit weights that `load_pretrained` gives."""
    takes_stop_strings: ClassVar[bool] = False
    """Whether it honours a request's `stop` and `resumed_tokens`, as `rl_core.stop_strings` does."""
    takes_drafts: ClassVar[bool] = False
    """Whether it honours `draft_tokens`, with unchanged probabilities and log-probs."""
    quantizations: ClassVar[tuple[str, ...]] = ()
    """The values of `quantization` that it takes."""
    sleeps_on_cpu: ClassVar[bool] = False
    """Whether `sleep` frees memory on a CPU too, and is cheap enough to be the default there."""
    has_own_models: ClassVar[bool] = False
    """Whether the engine implements models itself. A run then starts only if it agrees with the trainer."""

    backend: str
    """The engine: `transformers`, `vllm`, or one that another package adds."""
    max_new_tokens: int = Field(512, ge=1)
    """The maximum length of a response, in tokens. With an agent, it applies to the whole episode."""
    temperature: float = Field(1.0, gt=0)
    """The sampling temperature. Training computes every log-prob at the same temperature."""
    top_k: int | None = Field(None, ge=1)
    """Sample among only this many of the likeliest tokens. With null, all tokens can be sampled."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that make up this much probability. It applies after `top_k`."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Leave out tokens whose probability is below this fraction of the likeliest token's. It applies after
    `top_p`."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field([])
    """A string, or a list of strings, that ends a response or an agent's turn. The response keeps the token
    that completes the string."""
    stop_ids: list[Annotated[int, Field(ge=0)]] = Field([])
    """Token ids that end a response, besides the model's own end-of-sequence ids."""
    draft_tokens: int = Field(0, ge=0, le=64)
    """Speculative decoding: the most tokens that are guessed ahead for one sample and checked in one pass.
    It changes the speed, and not what is sampled. 0 turns it off."""
    quantization: str | None = None
    """Generate with weights that are rounded to 8 bits anew at each sync: `int8` with the built-in sampler,
    or `fp8` with vLLM. The trainer keeps its exact weights, and the off-policy correction is turned on."""
    max_splits: int = Field(1, ge=1)
    """Partial rollout: the number of steps over which one response may be generated. The run then generates
    for that many steps' prompts at once."""
    split: Literal["cap", "interrupt"] = "cap"
    """When partial rollout pauses. With `cap`, each response pauses after another
    `max_new_tokens / max_splits` tokens. With `interrupt`, all responses pause once enough groups are
    complete."""
    wait_for_oldest: bool = True
    """With partial rollout, make a step wait for groups that would be too stale for the next step. If false,
    those groups are dropped, which favours short responses."""
    asynchronous: bool = False
    """Generate for several steps at once, and train on whole groups as they finish."""
    max_staleness: int | None = Field(None, ge=0)
    """The most steps by which the weights that sampled a token may be older than the weights that train on
    it. The default is `max_splits - 1`, or 4 with `asynchronous`."""
    run_ahead: bool | None = None
    """Generate the next batch with the weights from before this step's update, so that generation and
    training can overlap. This is on by default if the rollout has workers of its own and `max_staleness` is
    at least `max_splits`."""
    routing_replay: Literal["auto"] | bool = "auto"
    """For a mixture of experts, train the actor with the same experts that the engine used for each token.
    `auto` turns this on if the model, the engine and the trainer all support it."""

    _routes_by_default: bool = PrivateAttr(False)

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        strings = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(each, str) for each in strings):  # YAML reads a bare #### as null
            raise ValueError(
                'give strings in quotes, such as ["####"], or [] for none. Token ids go in rollout.stop_ids'
            )
        return strings

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.quantization not in (None, *self.quantizations):
            taken = " or ".join([*self.quantizations, "null"])
            raise ValueError(
                f"quantization: the backend {self.backend} takes {taken}, not {self.quantization!r}"
            )
        return self

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.asynchronous and (self.max_splits > 1 or self.run_ahead is not None):
            raise ValueError("asynchronous takes the place of max_splits and run_ahead: set max_staleness")
        if self.max_splits == 1 and (self.split != "cap" or not self.wait_for_oldest):
            raise ValueError("split and wait_for_oldest take effect only with max_splits above 1")
        if self.staleness < self.max_splits - 1:
            raise ValueError(f"max_splits {self.max_splits} needs a max_staleness of {self.max_splits - 1}")
        if self.run_ahead and self.staleness < self.max_splits:
            raise ValueError(f"run_ahead needs a max_staleness of {self.max_splits}")
        return self

    @property
    def staleness(self) -> int:
        if self.max_staleness is None:
            return 4 if self.asynchronous else self.max_splits - 1
        return self.max_staleness

    def with_routes(self, replays: bool) -> Self:
        """For building the engine, once the run knows whether it replays routes."""
        settled = self.model_copy(update={"routing_replay": replays})
        settled._routes_by_default = self.routing_replay == "auto"
        return settled

    @property
    def insists_on_routes(self) -> bool:
        """Whether the user asked for them, so that a response without routes is an error."""
        return self.routing_replay is True and not self._routes_by_default

    @property
    def steps_in_flight(self) -> int:
        """For how many steps prompts are drawn at once."""
        return self.staleness + 1 if self.asynchronous else self.max_splits

    def check(self, model: ModelSpec, workers: int, device: str) -> None:
        """Raise `InputError` if this cannot run on `workers` devices of that kind. It loads no weights."""

    @classmethod
    def variants(cls, device: str) -> dict[str, dict[str, Any]]:
        """Settings that use other kernels on this device type, by name, for `rl-launch doctor` to test."""
        return {}

    def set_environment(self, device: str) -> None:
        """Set the environment variables that a worker needs before it first uses the device."""

    def check_device(self, device: Device) -> None:
        """Raise `InputError` if the engine cannot run on this device. Called before any trainer is built."""

    def routes_obstacle(self, model: ModelSpec) -> str | None:
        """Why its engine cannot fill `Completion.routes` when `routing_replay` is true. None if it can."""
        return f"the engine {self.backend} does not support it"

    def merged_targets(self, model: ModelSpec) -> list[str]:
        """The adapted matrices that the engine merges with their update, and so rounds."""
        return []

    def shares_base(self, trainer: TrainerConfig, model: ModelSpec, workers: int) -> bool:
        """Whether the engine can use the frozen weights of that trainer, when both are in one process."""
        return False

    def build_on(self, trainer: Trainer, model: ModelSpec, device: Device) -> Rollout:
        """In place of `build`, if it `shares_base`. It needs the trainer's parameters to generate."""
        raise NotImplementedError

    def alone_on(self, device: str) -> Self:
        """This config, adjusted for an engine that has its devices to itself."""
        return self

    def preload(self, device: str) -> None:
        """Import what `build` needs on this device type, so that forked processes inherit the imports."""

    def footprint(self, model: ModelSpec, workload: Workload) -> Footprint | None:
        """Each rank's memory, for `rl-launch plan`, once `check` has passed. None if it is unknown."""
        return None

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        """Config changes for `rl-launch plan` to try, fastest first."""
        return ()

    @abstractmethod
    def build(self, model: ModelSpec, device: Device, *, max_prompt_tokens: int | None = None) -> Rollout:
        """`max_prompt_tokens` is the longest prompt, for engines that reserve memory up front."""
