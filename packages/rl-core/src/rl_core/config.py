"""The base of all configs, and the settings that every backend shares. Nothing here imports torch."""

from __future__ import annotations

import math
import re
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    field_validator,
    model_validator,
)

from rl_core.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from rl_core.device import Device
    from rl_core.interfaces import Rollout, StoredTensors, Trainer
    from rl_core.model import ModelSpec
    from rl_core.sizing import Footprint, Workload


Head = Literal["lm", "value", "score"]


def _path_to_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_path_to_text(item) for item in value]
    return str(value) if isinstance(value, Path) else value


PATH = BeforeValidator(_path_to_text)
"""Marks a field whose strings may be paths, as in `Annotated[str, PATH]`. The config loader resolves them
relative to the config file."""


class Section(BaseModel):
    """A frozen config that refuses unknown keys. A field's docstring is its description."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


MEDIA_KEYS = frozenset({"media", "processor", "freeze", "description", "reuse_embeddings"})
"""Keys of the `model` section that apply only to multimodal models."""


MEGATRON_KEYS = frozenset({"megatron_hf_config", "megatron_tp_extend_ep"})
"""Those that apply only to a Megatron-LM checkpoint."""
MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"

ALL_LINEAR = "all-linear"
ADAPTER_CONFIG = "adapter_config.json"
LORA_LR_FACTOR = 10
"""How much higher than in full training a learning rate should be under LoRA."""


class LoraConfig(Section):
    """Train a low-rank adapter beside the model's linear layers, and leave the model's own weights frozen."""

    rank: int | None = Field(None, ge=1, le=4096)
    """The adapter's rank. The default is 32, or the rank of the adapter in `path`."""
    alpha: float | None = Field(None, gt=0)
    """The adapter's output is scaled by `alpha / rank`. The default is 32, or the alpha of the adapter in
    `path`."""
    rslora: bool | None = None
    """Scale the adapter's output by `alpha / sqrt(rank)` instead."""
    targets: Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1)] | None = None
    """The layers to adapt: PEFT's module names, such as `[q_proj, v_proj]`, or one regular expression. The
    default, `all-linear`, includes all experts, but not the routers or the output layer."""
    exclude: str | list[str] | None = None
    """Layers to leave out, written like `targets`."""
    dropout: Literal[0] | None = None
    """Dropout is not supported, so this can only be 0. Set it to continue training an adapter that was
    trained with dropout."""
    path: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A PEFT folder, its URL, or a Hub id. The run continues training that adapter, instead of starting a new
    one."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(dropout := given.get("dropout"), int | float) and dropout:
            raise ValueError(f"dropout: {NO_DROPOUT}")
        usual = {} if given.get("path") else {"rank": 32, "alpha": 32, "rslora": False, "targets": ALL_LINEAR}
        return {**given, **{key: value for key, value in usual.items() if given.get(key) is None}}

    @model_validator(mode="after")
    def _check_patterns(self) -> Self:
        for key in ("targets", "exclude"):
            try:
                re.compile(pattern if isinstance(pattern := getattr(self, key), str) else "")
            except re.error as error:
                raise ValueError(f"{key} is no regular expression: {error}") from None
        return self


CANNOT_TRAIN_FOUR_BITS = "model: 4-bit weights cannot be trained. Set model.lora to train an adapter on them"
NO_DROPOUT = "dropout would make the trainer score another policy than the engine sampled from"

# The options of PEFT's config that are honoured, or that change nothing in what an adapter computes.
_PEFT_OPTIONS = frozenset(
    """r lora_alpha use_rslora rank_pattern alpha_pattern target_modules target_parameters exclude_modules
    layers_to_transform layers_pattern fan_in_fan_out lora_dropout task_type auto_mapping peft_version
    base_model_name_or_path revision inference_mode megatron_core qalora_group_size eva_config
    ensure_weight_tying runtime_config""".split()  # noqa: SIM905
)
# The other ways to initialise an adapter also change the base model's weights.
_PEFT_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "orthogonal", "eva"),
}


def refuse_peft_options(settings: Mapping[str, Any], source: str) -> None:
    """Refuse whatever is turned on and is not known to be harmless, so also the options of a later PEFT."""
    for key, value in settings.items():
        if value and key not in _PEFT_OPTIONS and value not in _PEFT_VALUES.get(key, ()):
            raise InputError(f"{source} has {key}={value!r:.80}, which DockRL cannot honour")


class ModelConfig(Section):
    """Which model to load, and how."""

    path: Annotated[str, PATH] = Field(min_length=1)
    """A Hugging Face folder, its URL, or a Hub id."""
    revision: str | None = Field(None, min_length=1)
    """A Hub model's branch, tag or commit. The default is `main`. A run keeps the commit that it began
    with."""
    megatron_hf_config: Annotated[str | None, PATH] = Field(None, min_length=1)
    """If `path` is a Megatron-LM checkpoint, the Hugging Face folder or Hub id that has its config and
    tokenizer. Any other kind of `path` uses its own config and tokenizer."""
    megatron_tp_extend_ep: bool | None = None
    """If `path` is a Megatron-LM checkpoint with grouped experts, whether it was made with MindSpeed's
    `moe_tp_extend_ep`. By default this is read from the checkpoint's saved arguments."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute dtype. `auto` is bfloat16 if the hardware supports it. Master weights are always
    float32."""
    lora: LoraConfig | None = None
    """Train a LoRA adapter instead of the whole model. `{}` turns it on."""
    quantization: Literal["nf4", "fp4"] | None = None
    """Store the frozen weights in this 4-bit format of bitsandbytes. Together with `lora`, that is QLoRA. A
    model that is already stored in 4 bits needs no setting."""
    overrides: dict[str, Any] = {}
    """Fields of the model's `config.json` to change."""
    imports: Annotated[list[str], PATH] = []
    """Modules or `.py` files that every worker imports first, for example to register a custom model."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    media: bool | None = None
    """Whether Gemma 3, Qwen3.5 or Qwen3-VL is loaded as a multimodal model, or as a text model. By default it
    is multimodal if the data has media, or if the config has any setting for media."""
    processor: dict[str, Any] = {}
    """Settings of a multimodal model's image processor or feature extractor. An export keeps them."""
    freeze: list[Literal["tower", "projector", "language"]] | None = None
    """The parts of a multimodal model that are not trained. The default is the tower, and with `lora` also
    the projector."""
    description: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A MindSpeed-MM model JSON, from which the tower and the projector are built."""
    reuse_embeddings: bool | None = None
    """Run the tower once for each image, video or audio clip, rather than in every pass. This is on by
    default if the tower is frozen."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.media is False and self.media_settings:
            raise ValueError(f"{self.media_settings[0]} takes no effect, since media is false")
        if len(self.frozen) == 3:
            raise ValueError("freeze leaves nothing to train")
        if self.reuse_embeddings and "tower" not in self.frozen:
            raise ValueError("reuse_embeddings needs the tower in freeze: a trained one's output changes")
        return self

    @property
    def media_settings(self) -> list[str]:
        """The keys that are set and that only a model which reads media can obey."""
        given = self.model_dump(include=set(MEDIA_KEYS), exclude_defaults=True)
        return [key for key in given if key != "media" or self.media]

    @property
    def frozen(self) -> frozenset[str]:
        usual = ["tower", "projector"] if self.lora else ["tower"]
        return frozenset(usual if self.freeze is None else self.freeze)


class EncoderConfig(Section):
    """The role that preprocesses images, video and audio, and runs a frozen vision or audio tower on them."""

    batch_media: int = Field(1, ge=1)
    """The number of images, videos or audio clips in one pass through the tower."""
    cache_bytes: int = Field(2 * 2**30, ge=0)
    """The host memory in which each worker caches the tower's output for later epochs."""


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
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """A string, or a list of strings, that ends a response or an agent's turn. The response keeps the token
    that completes the string."""
    stop_ids: list[Annotated[int, Field(ge=0)]] = []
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


def is_mxfp4(quantization: Mapping[str, Any]) -> bool:
    """Whether a model's `quantization_config` is that of gpt-oss, whose experts are stored in MXFP4."""
    return quantization.get("quant_method") == "mxfp4"


def is_four_bit(quantization: Mapping[str, Any]) -> bool:
    """Whether a model's `quantization_config` is that of bitsandbytes in 4 bits."""
    return bool(quantization.get("load_in_4bit"))


def model_folder(path: str) -> Path | None:
    """The local folder that `path` names, or None if it can only be a Hub model id."""
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if folder.is_absolute() or path.startswith("."):
        raise InputError(f"model.path: there is no folder {path}")
    return None


def is_megatron_checkpoint(folder: Path) -> bool:
    """Whether it is what Megatron-LM's `--load` names, or one iteration within that."""
    marks = (MEGATRON_TRACKER, "mp_rank_*", "*.distcp", "common.pt")
    is_hugging_face = (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
    return not is_hugging_face and any(any(folder.glob(mark)) for mark in marks)


IN_MEMORY = "<in memory>"
"""What a saved config holds in place of a dataset that was given in Python."""


def data_path(source: str, split: str) -> Path | None:
    """The local file or folder that `source` names, or None if it is a URL such as `hf://...`."""
    if source == IN_MEMORY:
        raise InputError(
            f"data.{split} was a dataset in the memory of the program that began this run, and is not in its"
            f" config. Give it again, as in rl_launch.train(config, {split}_dataset=...), or name a file"
        )
    if "://" in source:
        return None
    if not (path := Path(source).expanduser()).exists():
        hint = "" if path.suffix else "; a Hub dataset is written hf://OWNER/NAME:CONFIG:SPLIT"
        raise InputError(f"data.{split}: there is no file or folder {path}{hint}")
    return path
