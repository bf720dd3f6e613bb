"""Loading a transformers model with one of our heads."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel
from transformers.utils import logging

from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.model import ModelSpec


def load_pretrained(spec: ModelSpec, head: Head) -> PreTrainedModel:
    """The model on the host, in evaluation mode for good: dropout would make trainer and rollout disagree."""
    config = spec.hf_config()
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"model.path: {spec.folder} is quantised; the transformers backend needs plain weights"
        )
    auto: Any = AutoModelForCausalLM
    if head != "lm":
        auto = AutoModelForSequenceClassification
    if head == "value":
        config.num_labels = 1
    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    if head == "value":  # it would report the new head as missing, and advise training it
        logging.set_verbosity_error()
    try:
        model, report = auto.from_pretrained(
            spec.folder,
            config=config,
            dtype=spec.dtype,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:  # a damaged file, an unknown class and a wrong shape each raise their own type
        raise InputError(f"model.path: cannot load the weights in {spec.folder}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
    if head == "value" and not scores_each_token(model):
        raise InputError(f"{type(model).__name__} has no linear `score` layer to serve as a value head")
    missing = set(report["missing_keys"])
    if head == "value":
        for name in {name for name in missing if name.startswith("score.")}:
            nn.init.zeros_(model.get_parameter(name))
            missing.remove(name)
    if missing:
        raise InputError(f"model.path: {spec.folder} lacks the weights {', '.join(sorted(missing)[:8])}")
    loaded: PreTrainedModel = model.eval()
    return loaded


def scores_each_token(model: PreTrainedModel) -> bool:
    """Whether a classifier is a decoder with one linear layer on top, rather than an encoder that pools."""
    return isinstance(getattr(model, "score", None), nn.Linear)


def move_to(model: nn.Module, device: torch.device) -> None:
    """Always a copy: loaded weights may be views of the checkpoint file, which cannot be offloaded."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.to(device, copy=True, memory_format=torch.contiguous_format)


def layers_of(model: PreTrainedModel) -> list[nn.Module]:
    """The repeated blocks, which are the units of sharding and recomputation."""
    names = model._no_split_modules or ()
    return [module for module in model.modules() if type(module).__name__ in names]
