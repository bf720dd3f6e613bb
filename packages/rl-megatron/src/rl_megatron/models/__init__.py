"""The model families, one file each.

A family is a function from a transformers config to an `Architecture`. It is an entry point of the group
`dockrl.megatron_families`, named by its `model_type`. It refuses, with an `InputError`, any setting under
which Megatron would differ from transformers.
"""

from dataclasses import replace
from typing import Any

import torch

from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_core.registry import installed_in
from rl_megatron.architecture import Architecture

_GROUP = "dockrl.megatron_families"


def describe(spec: ModelSpec) -> Architecture:
    """The language model's architecture, with the names that its checkpoint uses."""
    config = spec.text_config()
    # A multimodal model's language part may have a family of its own, besides the one that it is run as.
    own = spec.hf_config().get_text_config().model_type if spec.media.naming.media else config.model_type
    name = own if own in installed_in(_GROUP, own).names else config.model_type
    model = _as_stored(_from_family(name, config), spec)
    stored = replace(spec, overrides={}).text_config() if spec.overrides else None
    if stored and stored.num_hidden_layers > len(model.layers):  # a model cut short on purpose
        return model.ignoring_further_layers(stored.num_hidden_layers + 1 - len(model.layers))
    return model


def _from_family(name: str, config: Any) -> Architecture:
    families = installed_in(_GROUP, name)
    if name not in families.names:
        if (inner := config.get_text_config().model_type) in families.names:
            raise InputError(
                f"model.path: the megatron backend has {inner}, but finds it within a {config.model_type} "
                "model only through a media family. docs/extending.md shows how to add one."
            )
        raise InputError(
            f"model.path: the megatron backend has no model_type {config.model_type}; it has "
            f"{', '.join(sorted(families.names))}. trainer.backend=transformers takes any causal model, "
            "and docs/extending.md shows how to add a family."
        )
    if not type(config).__module__.startswith("transformers.models."):
        raise InputError("model.trust_remote_code: the megatron backend cannot run a model's own code")
    try:
        family = families[name].load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"the megatron family {name} does not load: {error}") from error
    model: Architecture = family(config)
    if len(model.layers) != config.num_hidden_layers:
        raise InputError(
            f"model.path: num_hidden_layers is {config.num_hidden_layers}, but the {config.model_type} "
            f"family finds {len(model.layers)} layers in the config"
        )
    return model


def _as_stored(model: Architecture, spec: ModelSpec) -> Architecture:
    """Adapt names to the checkpoint, in which the language model may be part of a multimodal model."""
    naming = spec.media.naming
    with torch.device("meta"):
        embedder = spec.media.embedder(spec.dtype)
    layers = (replace(layer, mlp=layer.mlp.as_stored(naming)) for layer in model.layers)
    return replace(
        model,
        layers=tuple(layers),
        prefix=naming.stored(model.prefix),
        lm_head=naming.stored(model.lm_head),
        first_stage_layers=max(model.first_stage_layers, spec.media.entry.layers),
        embedder={name: tuple(parameter.shape) for name, parameter in embedder.stored().items()},
        ignored=(*map(naming.stored, model.ignored), *(f"{prefix}*" for prefix in naming.media)),
    )
