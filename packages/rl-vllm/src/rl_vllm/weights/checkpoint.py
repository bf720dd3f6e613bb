"""The names and shapes under which trainers offer a model's weights."""

import torch
import transformers

from rl_core.builtin.coordinates import Coordinates
from rl_core.model import ModelSpec


def empty_model(spec: ModelSpec) -> transformers.PreTrainedModel:
    """transformers' language model, on the meta device: no weight file is opened."""
    config = spec.text_config()
    named = getattr(transformers, (config.architectures or [""])[0], None)
    model: transformers.PreTrainedModel
    with torch.device("meta"):
        if named is None or spec.trust_remote_code:
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=spec.trust_remote_code
            )
        else:
            model = named(config)
    return model


def checkpoint_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """What the language model's `save_pretrained` would write."""
    model = empty_model(spec)
    coordinates, state = Coordinates(model), model.state_dict()
    shards = (shard for name in coordinates.names for shard in coordinates.shards(name, state[name]))
    return {shard.region.name: shard.region.shape for shard in shards}
