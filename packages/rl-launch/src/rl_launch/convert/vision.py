"""What MindSpeed-MM adds: a model description in JSON, bounds on media, and a process for the tower."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from rl_core import InputError
from rl_launch.config.limits import MAX_BYTES
from rl_launch.convert.draft import Draft
from rl_launch.convert.keys import Heading
from rl_launch.convert.source import Run
from rl_launch.convert.trainers import SHARE

_PIXELS = {"min_pixels": 512 * 512, "max_pixels": 2048 * 2048}  # fixed in MindSpeed-RL's data set


class _Part(BaseModel):
    freeze: bool = False
    pipeline_num_layers: list[NonNegativeInt] = []


class _Tower(_Part):
    freeze: bool = True


class _ImageEncoder(BaseModel):
    vision_encoder: _Tower = _Tower()
    vision_projector: _Part = _Part()


class _Description(BaseModel):
    """The fields that belong to the run. The rest are dimensions, which the encoder reads."""

    image_encoder: _ImageEncoder
    text_decoder: _Part


def translate(run: Run, draft: Draft) -> None:
    rl, engine = run.rl, run.generate
    if not rl["is_multimodal"]:
        return
    frozen = _parts(run, draft)
    for key, pixels in _PIXELS.items():
        draft.put(f"data.media.{key}", pixels, *rl.origin("is_multimodal"))
    for medium in ("image", "video"):
        if engine[name := f"limit_mm_{medium}_per_prompt"]:  # 0 sets no limit there
            draft.carry(engine, **{name: f"data.media.max_{medium}s"})
    if rl["reuse_image_embeds"] and "tower" in frozen:
        draft.carry(rl, reuse_image_embeds="model.reuse_embeddings")
        _encoder(run, draft)
    else:
        draft.leave(rl, "reuse_image_embeds", Heading.NEEDLESS, "just a frozen tower's output is reused")


def _parts(run: Run, draft: Draft) -> list[str]:
    named = run.source.values.get("model")
    if not isinstance(named, str):
        raise InputError(
            "model: with rl_config.is_multimodal, it is the path of the model's JSON description"
        )
    places = (Path(named), run.source.path.parent / named)
    if (file := next(filter(os.path.isfile, places), None)) is None:
        draft.put("model.freeze", ["tower", "projector"], "model")
        draft.change(
            f"the model description {named} is missing, so model.freeze is as in MindSpeed-MM's examples, and"
            " the layers are split evenly"
        )
        return ["tower", "projector"]
    description = _read(file)
    encoder, language = description.image_encoder, description.text_decoder
    parts = {"tower": encoder.vision_encoder, "projector": encoder.vision_projector, "language": language}
    frozen = [name for name, part in parts.items() if part.freeze]
    draft.put("model.description", str(file.absolute()), "model")
    draft.put("model.freeze", frozen, "model")
    layers, ranks = language.pipeline_num_layers, run.actor["pipeline_model_parallel_size"]
    if layers and len(layers) != ranks:
        raise InputError(
            f"{file}: text_decoder.pipeline_num_layers needs a count for each of {ranks} stage(s)"
        )
    if len(set(layers)) > 1 and 0 not in layers[1:-1]:
        draft.put("trainer.stage_layers", layers, "model")
    return frozen


def _read(file: Path) -> _Description:
    try:
        with file.open("rb") as opened:
            content: Any = json.loads(opened.read(MAX_BYTES))
        return _Description.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"model: {file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"model: cannot read {file} as JSON of up to {MAX_BYTES:,} bytes: {error}") from None


def _encoder(run: Run, draft: Draft) -> None:
    rl = run.rl
    if rl["colocate_actor_and_vit"]:
        draft.put("cluster.placement.encoder.share", SHARE, *rl.origin("colocate_actor_and_vit"))
        draft.leave(rl, "vit_resource.num_npus", Heading.NEEDLESS, "an encoder runs beside each actor worker")
        draft.carry(run.source.role("vit_config"), micro_batch_size="encoder.batch_media")
    if rl["vit_forward_micro_batch_size"]:
        draft.carry(rl, vit_forward_micro_batch_size="encoder.batch_media")
