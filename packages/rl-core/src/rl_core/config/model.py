"""The settings of a model: its files, its adapter, its 4-bit weights and its media parts."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rl_core.config.section import PATH, Section
from rl_core.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Mapping


Head = Literal["lm", "value", "score"]

MEDIA_KEYS = frozenset({"media", "processor", "freeze", "description", "reuse_embeddings"})
"""Keys of the `model` section that apply only to multimodal models."""
MEGATRON_KEYS = frozenset({"megatron_hf_config", "megatron_tp_extend_ep"})
"""Those that apply only to a Megatron-LM checkpoint."""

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
    overrides: dict[str, Any] = Field({})
    """Fields of the model's `config.json` to change."""
    imports: Annotated[list[str], PATH] = Field([])
    """Modules or `.py` files that every worker imports first, for example to register a custom model."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    media: bool | None = None
    """Whether Gemma 3, Qwen3.5 or Qwen3-VL is loaded as a multimodal model, or as a text model. By default it
    is multimodal if the data has media, or if the config has any setting for media."""
    processor: dict[str, Any] = Field({})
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


def is_mxfp4(quantization: Mapping[str, Any]) -> bool:
    """Whether a model's `quantization_config` is that of gpt-oss, whose experts are stored in MXFP4."""
    return quantization.get("quant_method") == "mxfp4"


def is_four_bit(quantization: Mapping[str, Any]) -> bool:
    """Whether a model's `quantization_config` is that of bitsandbytes in 4 bits."""
    return bool(quantization.get("load_in_4bit"))
