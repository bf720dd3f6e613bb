"""Loading a transformers model with one of our heads."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from rl_core.config import Head, is_four_bit, is_mxfp4
from rl_core.errors import InputError
from rl_core.experts import is_stacked_experts, use_grouped_forward
from rl_core.hf_config import has_delta_nets
from rl_core.media import Embedder
from rl_core.model import ModelSpec, stored_quantization
from rl_core.quantization import quantizable, replace_weights, stored_in_four_bits
from rl_core.weights.coordinates import Coordinates
from rl_core.weights.four_bit import FourBit
from rl_core.weights.shard_files import ShardFiles

_CUDA_KERNELS = (
    "FusedRMSNormGated",
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)


def load_pretrained(spec: ModelSpec, head: Head, device: torch.device | None = None) -> PreTrainedModel:
    """Load the model on the host. It stays in eval mode, since dropout would break log-prob agreement.

    With `model.quantization`, each matrix visits `device` to be quantised.
    """
    config = spec.text_config()
    refuse_quantised(spec)
    auto = _auto_class(spec, config, head)
    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    if head == "value":  # it would report the new head as missing, and advise training it
        logging.set_verbosity_error()
    try:
        packed, state = _read_four_bit(spec, head) if is_stored_in_four_bits(spec) else ({}, None)
        with _plain_delta_nets(config):
            model, report = _from_pretrained(auto, spec, config, state)
    except Exception as error:  # a damaged file, an unknown class and a wrong shape each raise their own type
        raise InputError(f"model.path: cannot load the weights in {spec.folder}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
    missing = set(report["missing_keys"])
    if head == "value" and auto is AutoModelForCausalLM:
        _swap_in_value_head(model)
        missing &= model.state_dict().keys()
        if "score.weight" in report["unexpected_keys"]:
            ShardFiles(spec.folder).fill({"score.weight": model.score.weight})
    elif head == "value":
        if not scores_each_token(model):
            raise InputError(f"{type(model).__name__} has no linear `score` layer to serve as a value head")
        for name in {name for name in missing if name.startswith("score.")}:
            nn.init.zeros_(model.get_parameter(name))
            missing.remove(name)
    if missing:
        raise InputError(f"model.path: {spec.folder} lacks the weights {', '.join(sorted(missing)[:8])}")
    if len(sections := rope_sections(config)) > 1:
        interleaved = bool(config.rope_parameters.get("mrope_interleaved"))
        model.base_model.rotary_emb.register_forward_hook(partial(_by_axis, sections, interleaved))
    if device is not None and device.type == "cpu":
        for experts in filter(is_stacked_experts, model.modules()):
            use_grouped_forward(experts)
    replace_weights(model, packed)
    if spec.quantization and state is None:
        for name in quantizable(model):  # one at a time, so that each frees its memory
            weight = FourBit.of(model.get_parameter(name), spec.quantization, device or torch.device("cpu"))
            replace_weights(model, {name: weight})
    loaded: PreTrainedModel = model.eval()
    return loaded


def empty_model(spec: ModelSpec, head: Head) -> PreTrainedModel:
    """The same model in float32 on the meta device, for its names and shapes."""
    config = spec.text_config()
    auto = _auto_class(spec, config, head)
    if auto is AutoModelForCausalLM and loads_language_part(config):
        config = config.get_text_config()  # transformers 5.5 does this only in `from_pretrained`
    with torch.device("meta"), _plain_delta_nets(config):
        model: PreTrainedModel = auto.from_config(
            config, dtype=torch.float32, trust_remote_code=spec.trust_remote_code
        )
    if head == "value" and auto is AutoModelForCausalLM:
        _swap_in_value_head(model)
    return model


@contextmanager
def _plain_delta_nets(config: PreTrainedConfig) -> Iterator[None]:
    """Build gated delta nets without the CUDA kernels that transformers 5.5 binds if they are installed.

    Those fail on the host, where a sharded trainer first tries its model. `rl_core.recurrent` has its own.
    """
    text, module = config.get_text_config(), {}
    if has_delta_nets(text):
        module = vars(sys.modules[MODEL_FOR_CAUSAL_LM_MAPPING[type(text)].__module__])
    kernels = {name: module[name] for name in _CUDA_KERNELS} if _CUDA_KERNELS[0] in module else {}
    module.update(dict.fromkeys(kernels))
    try:
        yield
    finally:
        module.update(kernels)


def loads_language_part(config: PreTrainedConfig) -> bool:
    """Whether the causal class is only the language model of a larger one, as for Qwen3.5 and Llama 4."""
    if (text := config.get_text_config()) is config or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return causal.config_class is type(text)


def _auto_class(spec: ModelSpec, config: PreTrainedConfig, head: Head) -> Any:
    """A critic is the family's classifier with one label, or its language model if it has no classifier."""
    if head != "value":
        return AutoModelForCausalLM if head == "lm" else AutoModelForSequenceClassification
    config.num_labels = 1
    own_code = getattr(config, "auto_map", {}) if spec.trust_remote_code else {}
    if (
        type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        or "AutoModelForSequenceClassification" in own_code
    ):
        return AutoModelForSequenceClassification
    return AutoModelForCausalLM


def _swap_in_value_head(model: Any) -> None:
    """Give a language model the form of a classifier: its body, and a `score` layer of zeros."""
    output = model.get_output_embeddings()
    bodies = [name for name, child in model.named_children() if isinstance(child, PreTrainedModel)]
    if len(bodies) != 1 or not isinstance(output, nn.Linear):
        raise InputError(f"{type(model).__name__} has no linear output layer that a value head could replace")
    model.base_model_prefix = bodies[0]  # a multimodal model's language part has the outer prefix
    for name, child in list(model.named_children()):
        if name not in bodies and output in child.modules():
            delattr(model, name)
    weight = output.weight
    model.score = nn.Linear(output.in_features, 1, bias=False, device=weight.device, dtype=weight.dtype)
    nn.init.zeros_(model.score.weight)


def is_stored_in_four_bits(spec: ModelSpec) -> bool:
    return spec.quantization is not None and is_four_bit(stored_quantization(spec.hf_config()))


def is_stored_in_mxfp4(spec: ModelSpec) -> bool:
    return is_mxfp4(stored_quantization(spec.hf_config()))


def refuse_quantised(spec: ModelSpec) -> None:
    quantised = getattr(spec.text_config(), "quantization_config", None)
    if quantised and not spec.quantization and not is_stored_in_mxfp4(spec):
        raise InputError(
            f"model.path: {spec.folder} is quantised; the transformers backend needs plain weights, MXFP4, or"
            " those of bitsandbytes in 4 bits"
        )


def _from_pretrained(
    auto: Any, spec: ModelSpec, config: PreTrainedConfig, state: dict[str, Tensor] | None
) -> Any:
    settings = {"config": config, "dtype": spec.dtype, "output_loading_info": True}
    if state is None and not spec.media.naming.media and not is_stored_in_mxfp4(spec):
        return auto.from_pretrained(spec.folder, trust_remote_code=spec.trust_remote_code, **settings)
    # Given the folder, transformers would expect the whole model's names, or put in its own 4-bit layers.
    state = _language_weights(spec, ShardFiles(spec.folder)) if state is None else state
    settings["config"] = config = config.get_text_config() if loads_language_part(config) else config
    vars(config).pop("quantization_config", None)
    return auto._model_mapping[type(config)].from_pretrained(None, state_dict=state, **settings)


def _language_weights(spec: ModelSpec, files: ShardFiles, skipped: Collection[str] = ()) -> dict[str, Tensor]:
    naming = spec.media.naming
    shards = files.shards(lambda name: not name.startswith(naming.media) and name not in skipped)
    return {
        naming.bare(name): shard.tensor.mT.contiguous() if naming.transposes(name) else shard.tensor
        for shard in shards
        for name in [shard.region.name]
    }


def _read_four_bit(spec: ModelSpec, head: Head) -> tuple[dict[str, FourBit], dict[str, Tensor]]:
    """A 4-bit folder's packed parameters, and a state dict with stand-ins for them that are never touched."""
    files, empty = ShardFiles(spec.folder), empty_model(spec, head)
    coordinates, packed, taken = Coordinates(empty, spec.media.naming), {}, set()
    for name in quantizable(empty):
        views = coordinates.shards(name, parameter := empty.get_parameter(name))
        if weight := stored_in_four_bits(views, tuple(parameter.shape), files):
            packed[name] = weight
            taken |= {str(files.find(view.region.name)) for view in views}
    stand_ins = {name: torch.empty(weight.shape, dtype=spec.dtype) for name, weight in packed.items()}
    return packed, _language_weights(spec, files, taken) | stand_ins


def load_embedder(spec: ModelSpec) -> Embedder:
    embedder = spec.media.embedder(spec.dtype)
    if parameters := embedder.stored():
        ShardFiles(spec.folder).fill(parameters)
    return embedder


def rope_sections(config: PreTrainedConfig) -> list[int]:
    """How many rotary frequencies follow each axis of the position ids. Empty for a single axis."""
    return list((getattr(config, "rope_parameters", None) or {}).get("mrope_section", ()))


def frequency_axes(sections: Sequence[int], frequencies: int, *, interleaved: bool) -> list[int]:
    """The axis of the position ids that each rotary frequency follows."""
    if not interleaved:
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    # The axes take turns, and the first stands in for one whose section is used up.
    turns = (divmod(number, len(sections)) for number in range(frequencies))
    return [axis if turn < sections[axis] else 0 for turn, axis in turns]


def _by_axis(
    sections: list[int], interleaved: bool, _: nn.Module, inputs: Any, tables: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Apply mRoPE to axes passed as a batch: [axes, tokens, dim] -> [1, tokens, dim], by section."""
    if len(tables[0]) == len(inputs[0]):
        return tables
    half = frequency_axes(sections, tables[0].shape[-1] // 2, interleaved=interleaved)
    axes = torch.tensor(half * 2, device=tables[0].device).expand(1, *tables[0].shape[1:])
    return tuple(table.gather(0, axes) for table in tables)


def scores_each_token(model: PreTrainedModel) -> bool:
    """Whether a classifier is a decoder with one linear layer on top, rather than an encoder that pools."""
    return isinstance(getattr(model, "score", None), nn.Linear)


def move_to(model: nn.Module, device: torch.device) -> None:
    """Move by copying: loaded weights may be views of the checkpoint file, which cannot be offloaded."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.to(device, copy=True, memory_format=torch.contiguous_format)


def layers_of(model: PreTrainedModel) -> list[nn.Module]:
    """The repeated blocks, which are the units of sharding and recomputation."""
    names = model._no_split_modules or ()
    return [module for module in model.modules() if type(module).__name__ in names]
