"""Converts what a vision-language run adds: the model's description, its frozen parts and the encoder."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from rl_core import InputError
from rl_launch.config.limits import MAX_BYTES
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.mindspeed.layout import DEVICE_SHARE
from rl_launch.tools.convert.mindspeed.source import MindSpeedRun
from rl_launch.tools.convert.output import ConvertedConfig

_PIXELS = {"min_pixels": 512 * 512, "max_pixels": 2048 * 2048}  # fixed in MindSpeed-RL's data set


class _ModelPart(BaseModel):
    freeze: bool = False
    pipeline_num_layers: list[NonNegativeInt] = []


class _VisionTower(_ModelPart):
    freeze: bool = True


class _ImageEncoder(BaseModel):
    vision_encoder: _VisionTower = _VisionTower()
    vision_projector: _ModelPart = _ModelPart()


class _ModelDescription(BaseModel):
    """The training settings in MindSpeed-MM's model JSON. Its other fields are the model's dimensions."""

    image_encoder: _ImageEncoder
    text_decoder: _ModelPart


def translate_vision(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl, engine = run.rl, run.generate
    if not rl["is_multimodal"]:
        return
    frozen = _frozen_parts(run, target)
    for key, pixels in _PIXELS.items():
        target.put(f"data.media.{key}", pixels, *rl.origin("is_multimodal"))
    for medium in ("image", "video"):
        if engine[name := f"limit_mm_{medium}_per_prompt"]:  # in MindSpeed-RL, 0 means no limit
            target.copy(engine, **{name: f"data.media.max_{medium}s"})
    if rl["reuse_image_embeds"] and "tower" in frozen:
        target.copy(rl, reuse_image_embeds="model.reuse_embeddings")
        _encoder(run, target)
    else:
        target.skip(rl, "reuse_image_embeds", Heading.NEEDLESS, "just a frozen tower's output is reused")


def _frozen_parts(run: MindSpeedRun, target: ConvertedConfig) -> list[str]:
    named = run.source.values.get("model")
    if not isinstance(named, str):
        raise InputError(
            "model: with rl_config.is_multimodal, it is the path of the model's JSON description"
        )
    places = (Path(named), run.source.path.parent / named)
    if (file := next(filter(os.path.isfile, places), None)) is None:
        target.put("model.freeze", ["tower", "projector"], "model")
        target.note_difference(
            f"the model description {named} is missing, so model.freeze is as in MindSpeed-MM's examples, and"
            " the layers are split evenly"
        )
        return ["tower", "projector"]
    description = _read_description(file)
    encoder, language = description.image_encoder, description.text_decoder
    parts = {"tower": encoder.vision_encoder, "projector": encoder.vision_projector, "language": language}
    frozen = [name for name, part in parts.items() if part.freeze]
    target.put("model.description", str(file.absolute()), "model")
    target.put("model.freeze", frozen, "model")
    layers, ranks = language.pipeline_num_layers, run.actor["pipeline_model_parallel_size"]
    if layers and len(layers) != ranks:
        raise InputError(
            f"{file}: text_decoder.pipeline_num_layers needs a count for each of {ranks} stage(s)"
        )
    if len(set(layers)) > 1 and 0 not in layers[1:-1]:
        target.put("trainer.stage_layers", layers, "model")
    return frozen


def _read_description(file: Path) -> _ModelDescription:
    try:
        with file.open("rb") as opened:
            content: Any = json.loads(opened.read(MAX_BYTES))
        return _ModelDescription.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"model: {file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"model: cannot read {file} as JSON of up to {MAX_BYTES:,} bytes: {error}") from None


def _encoder(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    if rl["colocate_actor_and_vit"]:
        target.put("cluster.placement.encoder.share", DEVICE_SHARE, *rl.origin("colocate_actor_and_vit"))
        target.skip(rl, "vit_resource.num_npus", Heading.NEEDLESS, "an encoder runs beside each actor worker")
        target.copy(run.source.role("vit_config"), micro_batch_size="encoder.batch_media")
    if rl["vit_forward_micro_batch_size"]:
        target.copy(rl, vit_forward_micro_batch_size="encoder.batch_media")
