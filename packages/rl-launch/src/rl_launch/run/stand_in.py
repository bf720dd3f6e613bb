"""A model in place of a run's base model, where that is gone. It serves only to load checkpoints into."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rl_core import InputError
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_checkpoint
from rl_core.weights.shard_files import HF_WEIGHTS
from rl_launch import durable
from rl_launch.config import Config, Role
from rl_launch.config.references import escaped, leaves
from rl_launch.run import copies
from rl_launch.run.record import MODEL_FOLDER, read_record, stored_config
from rl_launch.run.saved import SavedRun

_log = logging.getLogger(__name__)


def check_models_are_here(config: Config, *, base: bool) -> None:
    """Refuse an evaluation that needs a model which is gone. With `base`, it needs the actor's as it was."""
    run = Path(config.run.dir)
    if not copies.latest(run, "code"):  # no run, or one of an earlier version
        return
    measures = bool(config.algorithm.build(config).held_out_stages())
    for role, settings in config.models.items():
        if role == Role.REWARD_MODEL or (measures and role != Role.ACTOR):
            section = f"{role}.model" if getattr(config, role) else "model"  # or else it has the actor's
            _require(run, settings.model, section, f"the {role}")
    if base:
        _require(run, config.model, "model", "an evaluation of the base model")


@contextmanager
def base_of(run: Path, model: ModelConfig, *, loadable: bool) -> Iterator[ModelConfig]:
    """`model`, or a stand-in if it is the run's base model and is gone. The run folder is not written to.

    Unless it is `loadable`, as an engine needs it, the stand-in may lack the weights that checkpoints hold.
    """
    run = run.absolute()
    advice = f". The run's final model is whole in {run / MODEL_FOLDER}" * (run / MODEL_FOLDER).is_dir()
    if model.lora and copies.latest(run, "code"):
        _require(run, model, "model", "the adapter", advice)
    found = is_gone(model.path) and copies.latest(run, "model")
    if not (found and found[1].values["model.path"].original == model.path):
        yield model
        return
    kept, why_not = found[0], found[1].values["model.path"].why_not
    if not (saved := SavedRun(run)).has_checkpoints:
        _require(run, model, "model", "a run without a checkpoint", advice)
    if not (final := _final_weights(run)) and why_not:
        raise InputError(
            f"model.path: {model.path} is gone. The run has no final model, and kept no copy of the weights"
            f" that it does not train, since {why_not}. Add model.path=FOLDER"
        )
    _log.info("The base model %s is gone, so the run's copy of its files is used", model.path)
    with tempfile.TemporaryDirectory(prefix="dockrl-") as scratch:
        links = {name: kept / name for name in durable.files_in(kept)}
        untrained = links.pop(copies.UNTRAINED_WEIGHTS, None)
        links |= {path.name: path for path in final} or ({HF_WEIGHTS: untrained} if untrained else {})
        folder = Path(scratch, "files")
        for name, target in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)
        if loadable and not final:
            spec, tokenizer = load_model_spec(model.model_copy(update={"path": str(folder)}), Device())
            (folder := Path(scratch, "whole")).mkdir()
            export_checkpoint(folder, CheckpointWeights(spec, saved.open("last")[2]), spec, tokenizer)
            (folder / copies.MANIFEST).symlink_to(kept / copies.MANIFEST)
        yield model.model_copy(update={"path": str(folder)})


def _require(run: Path, model: ModelConfig, section: str, needed_by: str, advice: str = "") -> None:
    """Refuse a folder that the run used and that is gone. Any other path is reported where it is opened."""
    stored = dict(leaves(stored_config(run)))
    paths = {f"{section}.path": model.path, f"{section}.lora.path": model.lora and model.lora.path}
    for key, path in paths.items():
        if path and is_gone(path) and stored.get(key) == escaped(path):
            raise InputError(
                f"{key}: {path} is gone, and {needed_by} needs it. A run keeps no copy of those weights."
                f" Add {key}=FOLDER{advice}"
            )


def is_gone(path: str) -> bool:
    return os.path.isabs(path) and not os.path.isdir(path)  # noqa: PTH112, PTH117


def _final_weights(run: Path) -> list[Path]:
    """The weight files of `RUN_DIR/model`, if they are as the run wrote them."""
    if export := read_record(run).model:
        weights = {name: sums for name, sums in export.files.items() if ".safetensors" in name}
        with suppress(OSError):
            if durable.checksums(run / MODEL_FOLDER, weights) == weights:
                return [run / MODEL_FOLDER / name for name in weights]
    return []
