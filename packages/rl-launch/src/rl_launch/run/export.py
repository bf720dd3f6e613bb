"""`rl-launch export`: writes a checkpoint as a Hugging Face folder, in one process on the CPU."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import OmegaConf
from safetensors import SafetensorError

from rl_core import InputError, RunError
from rl_core.data import DataConfig
from rl_core.data.template import choose_template
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.storage.cache import as_urls
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_checkpoint, export_factors
from rl_core.weights.model_files import apply_run_settings
from rl_launch import durable
from rl_launch.config import Config, load_config
from rl_launch.config.loading import read_yaml
from rl_launch.run.adapters import record_base
from rl_launch.run.fingerprints import model_fingerprint, text_fingerprint
from rl_launch.run.model_card import write_card
from rl_launch.run.moved import StoredInputs
from rl_launch.run.saved import SavedRun
from rl_launch.run.stand_in import base_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OVERRIDABLE = (
    "model.path",
    "model.revision",
    "model.megatron_hf_config",
    "model.lora.path",
    "model.dtype",
    "model.imports",
    "model.description",
    "data.chat_template_file",
)
_OF_TRAINING_ROWS = ("max_tokens", "too_long", "completion_key", "text_as_messages")
_log = logging.getLogger(__name__)


def export(
    run_dir: Path,
    to: Path,
    which: str = "last",
    overrides: Sequence[str] = (),
    *,
    adapter: bool = False,
    quiet: bool = False,
) -> None:
    """The folder `to` is written atomically. With `adapter` it is a PEFT folder, and not the merged model.

    A `quiet` export is for a run's own use: it has no model card, and is not announced.
    """
    run, to = SavedRun(run_dir), to.resolve()
    _check_target(to, run_dir.resolve())
    config = _model_and_data(run, overrides)
    checkpoint, _, tensors = run.open(which)
    if adapter and not config.model.lora:
        raise InputError(f"--adapter: {run_dir} was trained without model.lora, and so has none")
    if adapter and any(override.startswith("model.dtype=") for override in overrides):
        raise InputError("model.dtype takes no effect with --adapter: an adapter is always float32")
    stop_ids = OmegaConf.select(read_yaml(run.path / "config.yaml"), "rollout.stop_ids", default=[])
    with base_of(run_dir, config.model, loadable=False) as model:
        if model.dtype == "auto":  # the dtype that the run used, or lossless float32 if it recorded none
            model = model.model_copy(update={"dtype": checkpoint.state.get("dtype", "float32")})
        try:
            spec, tokenizer = load_model_spec(model, Device())
        except InputError as error:
            raise InputError(f"{error}. If the model has moved, add model.path=FOLDER") from error
        run.check_model(model, model_fingerprint(spec.folder))
        template = _checked_template(run, config.data, tokenizer)
        try:
            with durable.writing_folder(to) as folder:
                weights = CheckpointWeights(spec, tensors)
                if adapter:
                    export_factors(folder, weights.factors(), spec, tokenizer, model)
                else:
                    export_checkpoint(folder, weights, spec, tokenizer)
                apply_run_settings(folder, config.data, template, stop_ids)
                if model.lora:
                    record_base(folder, model, spec.folder)
                if not quiet:
                    write_card(folder, run_dir, checkpoint.step, adapter=adapter)
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot write {to}: {getattr(error, 'strerror', None) or error}") from error
    if not quiet:
        form = "an adapter" if adapter else model.dtype
        _log.info("Step %d of %s is in %s, as %s", checkpoint.step, as_urls(str(run_dir)), to, form)


def trained_template(run_dir: Path, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The chat template that the run was trained with. `tokenizer` is that of its base model."""
    run = SavedRun(run_dir)
    return _checked_template(run, _model_and_data(run, ()).data, tokenizer)


def _checked_template(run: SavedRun, data: DataConfig, tokenizer: PreTrainedTokenizerBase) -> str | None:
    template = choose_template(data, tokenizer)
    if text_fingerprint(template or "") != run.identity["the content of data.chat_template"]:
        raise InputError(f"the chat template has changed since {run.path} was trained with it")
    return template


def _check_target(to: Path, run_dir: Path) -> None:
    if to.exists() and not (to.is_dir() and not any(to.iterdir())):
        raise InputError(f"--to: {to} exists, and is not an empty folder. Choose another")
    if to == Path.cwd() or to.is_mount():
        raise InputError(f"--to: {to} cannot be replaced by the finished export. Name a new folder inside it")
    for own in ("checkpoints", "model", "adapter"):
        if to.is_relative_to(run_dir / own):
            raise InputError(
                f"--to: the run itself replaces what is in {run_dir / own}. Choose another folder"
            )
    if not (above := next(parent for parent in to.parents if parent.exists())).is_dir():
        raise InputError(f"--to: {above} is not a folder")


def _model_and_data(run: SavedRun, overrides: Sequence[str]) -> Config:
    """Load only `model` and `data`, since the run's backends and rewards may not be installed here."""
    for key in (override.partition("=")[0] for override in overrides):
        if key not in _OVERRIDABLE:
            raise InputError(f"{key} takes no effect on an export; these do: {', '.join(_OVERRIDABLE)}")
    unread = [f"{key}=null" for key in Config.model_fields if key not in ("model", "data")]
    # The default algorithm stands in for the run's, and would refuse the keys of other kinds of rows.
    defaults = {key: DataConfig.model_fields[key].default for key in _OF_TRAINING_ROWS}
    unread += [f"data.{key}={json.dumps(value)}" for key, value in defaults.items()]
    dummy_reward = f"rewards={json.dumps([{'name': 'exact'}])}"
    stored = StoredInputs(run.path)
    config = load_config(
        run.path / "config.yaml", [*stored.copy_overrides, *unread, dummy_reward, *overrides]
    )
    stored.report(config, _OVERRIDABLE)
    return config
