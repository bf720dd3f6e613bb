"""The language model within a multimodal checkpoint, and running it alone, on text.

Gemma 3, Qwen3.5 and Qwen3-VL are published with a vision tower, and often trained on text. Backends then see
only a text config and the names of its weights. That needs no rl-multimodal, and an export keeps the tower.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_core.data.media import MediaReader, RowMedia, TextOnly
from rl_core.errors import InputError, warn_once
from rl_core.media import ExpertLayout, Naming, NoMedia

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from rl_core.data.config import MediaConfig
    from rl_core.data.table import DataRow

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head."
VISION_PARTS = tuple(
    f"{outer}{part}."
    for outer in ("model.", "", "model.language_model.")  # transformers 5.5 saves Qwen3.5's under the last
    for part in ("visual", "vision_tower", "multi_modal_projector")
)
_DRAFT_LAYERS = "mtp."  # Qwen3.5 stores them for speculative decoding, and transformers' model has none


def _gemma3(config: Any) -> Any:
    config.text_config.final_logit_softcapping = None  # the whole model ignores it
    return config.text_config


def _qwen3_5(config: Any) -> Any:
    rope = config.text_config.rope_parameters
    config.text_config.rope_parameters = {"mrope_section": [11, 11, 10], **rope, "mrope_interleaved": True}
    return config.text_config


def _qwen3_vl(config: Any) -> Any:
    """transformers has no causal class for Qwen3-VL's text model. It is Qwen3, at other positions."""
    from transformers import Qwen3Config, Qwen3MoeConfig

    fields = {key: value for key, value in config.text_config.to_dict().items() if key != "model_type"}
    rope = {key: value for key, value in fields.pop("rope_parameters").items() if key != "type"}
    axes = {"mrope_section": rope.pop("mrope_section", [24, 20, 20]), "mrope_interleaved": True}
    rope.pop("mrope_interleaved", None)
    fields.pop("layer_types", None)
    fields |= {"rope_parameters": rope, "use_sliding_window": False}
    sparse = config.model_type == "qwen3_vl_moe"
    text: Any = Qwen3MoeConfig(**fields) if sparse else Qwen3Config(**fields)
    if sparse:
        text.norm_topk_prob = True
    text.ignore_keys_at_rope_validation = set(axes)
    text.rope_parameters |= axes
    return text


TEXT_CONFIGS: Mapping[str, Callable[[Any], PreTrainedConfig]] = {
    "gemma3": _gemma3,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
}
"""For each model type whose media are optional: the whole model's config -> an equivalent causal model's."""

SAVED_AS_LOADED = ("qwen3_5_text", "qwen3_5_moe_text")
"""Language models that transformers may save alone under the whole model's names, and with its stacks."""


def standing_alone(text: PreTrainedConfig, whole: PreTrainedConfig) -> PreTrainedConfig:
    """Complete a language model's config with what only the whole model's says."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text.model_type]]
    text.tie_word_embeddings = getattr(whole, "tie_word_embeddings", text.tie_word_embeddings)
    text.id2label, text.label2id = whole.id2label, whole.label2id
    if quantization := getattr(whole, "quantization_config", None):
        text.quantization_config = quantization
    return text


def stored_shapes(folder: Path) -> Mapping[str, tuple[int, ...]]:
    """Empty for a folder without weights, as in a plan."""
    from rl_core.weights.shard_files import ShardFiles  # late: that package imports this module

    return ShardFiles(folder).shapes if any(folder.glob("*.safetensors")) else {}


def language_naming(
    shapes: Mapping[str, tuple[int, ...]], body: str, head: str, media: Sequence[str]
) -> Naming:
    """The `Naming` with these prefixes, and with whatever else the stored `shapes` show."""
    drafts = [_DRAFT_LAYERS] if any(name.startswith(_DRAFT_LAYERS) for name in shapes) else []
    own = {name: shape for name, shape in shapes.items() if name.startswith(body)}
    return Naming(body, head, (*media, *drafts), _expert_layout(own))


def _expert_layout(shapes: Mapping[str, tuple[int, ...]]) -> ExpertLayout | None:
    gate_up, down = (
        next((shape for name, shape in shapes.items() if name.endswith(f".experts.{part}_proj")), None)
        for part in ("gate_up", "down")
    )
    if gate_up and down:  # both the hidden size, or else an expert's width twice and once
        return "stacked" if gate_up[2] == down[1] else "transposed"
    return "separate" if any(".experts.0." in name for name in shapes) else None


def can_run_alone(config: PreTrainedConfig, folder: Path) -> bool:
    """A model's own code, and weights that are no safetensors, are left to transformers as a whole."""
    pickled = any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors"))
    built_in = type(config).__module__.startswith("transformers.models.")
    return built_in and not pickled


class LanguagePart(NoMedia):
    """The `Media` of a model that could read media, in a run that has none."""

    @classmethod
    def of(cls, folder: Path) -> LanguagePart:
        shapes = stored_shapes(folder)
        language = [name for name in shapes if not name.startswith((*VISION_PARTS, _DRAFT_LAYERS))]
        bodies = (name.removesuffix(_EMBEDDING) for name in language if name.endswith(_EMBEDDING))
        body = next(bodies, "model.language_model.")
        beside = f"language_model.{_HEAD}" if body.startswith("language_model.") else _HEAD
        heads = (name.removesuffix("weight") for name in language if name.endswith(f"{_HEAD}weight"))
        return cls(naming=language_naming(shapes, body, next(heads, beside), VISION_PARTS))

    def text_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return standing_alone(TEXT_CONFIGS[config.model_type](config), config)

    def reader(self, config: MediaConfig) -> MediaReader:
        super().reader(config)
        return _MediaOff()


_ADVICE = "This model reads images if you set model.media to true"


class _MediaOff(TextOnly):
    def detach(self, row: DataRow, prompt_key: str, folder: Path) -> tuple[DataRow, RowMedia]:
        try:
            return super().detach(row, prompt_key, folder)
        except InputError as error:
            raise InputError(f"{error}. {_ADVICE}") from error

    def stored(self, cell: Any, images: Sequence[bytes]) -> RowMedia:
        if images:
            # A tool's call merely fails, which the user might not notice.
            warn_once(f"An image was refused, since the run reads only text. {_ADVICE}.")
            raise InputError(f"it holds an image, and the run reads only text. {_ADVICE}")
        return self
