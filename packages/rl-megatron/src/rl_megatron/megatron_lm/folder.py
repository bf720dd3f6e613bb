"""A Megatron-LM checkpoint as a Hugging Face folder, which is written once into a cache.

Trainers, engines and tools then read it as they read any base model.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from rl_core.cache_folder import cache_folder
from rl_core.config import MEGATRON_TRACKER, ModelConfig
from rl_core.errors import InputError, RunError, warn_once
from rl_core.model import ModelSpec, outline_model
from rl_core.weights.export import FILE_BYTES, write_weights
from rl_core.weights.model_files import write_model_files
from rl_megatron.blocks import Experts
from rl_megatron.megatron_lm.per_rank import FILE, rank_folders, read_per_rank
from rl_megatron.megatron_lm.pickles import reading
from rl_megatron.megatron_lm.torch_dist import read_torch_dist
from rl_megatron.megatron_lm.weights import MatchedWeights, check_arguments
from rl_megatron.models import describe
from rl_megatron.stored import INDEX

# The other families have layers that megatron-core's GPTModel lacks, or that each project names its own way.
_FAMILIES = ("deepseek_v3", "glm4_moe", "llama", "ministral", "mistral", "qwen2", "qwen3", "qwen3_moe")
_VERSION = 1  # of the conversion, so that a change to it is not hidden by the cache
_NOTES = "megatron_lm.json"

_checked: set[Path] = set()
_log = logging.getLogger("rl_core.model")  # it acts for that module, whose log the launcher shows


def converted_folder(model: ModelConfig, root: Path, *, weights: bool) -> Path:
    """Without `weights`, the checkpoint is only checked, and the folder may be just its config's."""
    source = _iteration(root)
    spec = _described_by(model, root)
    target = _cached(source, spec, model)
    if not (target.is_dir() or weights):
        if target not in _checked:
            _match(source, spec, model)
            _checked.add(target)
        return spec.folder
    if not target.is_dir():
        try:
            _write_once(source, spec, model, target)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RunError(
                f"cannot convert {source} into {target.parent}: {cause}. XDG_CACHE_HOME moves that folder"
            ) from error
    with reading(target / _NOTES):
        if any(bias := json.loads((target / _NOTES).read_bytes())["score_bias"]):
            warn_once(
                f"The reward head of {source} has a bias, and transformers' classifiers have none. So each"
                f" score is less by {', '.join(f'{value:.4g}' for value in bias)} than in Megatron."
            )
    return target


def _iteration(root: Path) -> Path:
    """The folder that the tracker file names, as in Megatron-LM, or else `root` itself."""
    if not (tracker := root / MEGATRON_TRACKER).is_file():
        return root
    with reading(tracker):
        latest = tracker.read_text(encoding="utf-8-sig").strip()
    if latest != "release" and not latest.isdecimal():
        raise InputError(f"model.path: {tracker} must hold an iteration or `release`, and has {latest!r:.40}")
    if not (folder := root / (latest if latest == "release" else f"iter_{int(latest):07}")).is_dir():
        raise InputError(f"model.path: {tracker} names {folder.name}, which is not in {root}")
    return folder


def _described_by(model: ModelConfig, root: Path) -> ModelSpec:
    if model.megatron_hf_config is None:
        raise InputError(
            f"model.path: {root} is a Megatron-LM checkpoint. Set model.megatron_hf_config to the"
            " Hugging Face folder or Hub id that has this model's config and tokenizer"
        )
    fields = {"overrides": model.overrides, "trust_remote_code": model.trust_remote_code}
    try:
        spec = outline_model(ModelConfig.model_validate({"path": model.megatron_hf_config, **fields}), False)
    except InputError as error:
        raise InputError(str(error).replace("model.path", "model.megatron_hf_config", 1)) from error
    if (family := spec.hf_config().model_type) not in _FAMILIES:
        raise InputError(
            f"model.megatron_hf_config: a Megatron-LM checkpoint is read for {', '.join(_FAMILIES)}, and not"
            f" for {family}. Convert it to a Hugging Face folder with the project that trained it"
        )
    return spec


def _cached(source: Path, spec: ModelSpec, model: ModelConfig) -> Path:
    """Its name changes with any file or setting that the conversion reads."""
    with reading(source):
        paths = [
            *source.iterdir(),
            *(folder / FILE for folder in rank_folders(source)),
            *spec.folder.iterdir(),
        ]
        found = {str(path.resolve()): path.stat() for path in paths if path.is_file()}
    files = {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}
    settings = model.model_dump(
        mode="json", include={"overrides", "trust_remote_code", "megatron_tp_extend_ep"}
    )
    digest = hashlib.sha256(json.dumps([_VERSION, files, settings], sort_keys=True).encode()).hexdigest()
    return cache_folder("megatron-lm") / digest[:32]


def _match(source: Path, spec: ModelSpec, model: ModelConfig) -> MatchedWeights:
    architecture = describe(spec)
    if (source / INDEX).is_file() and (source / "metadata.json").is_file():
        contents = read_torch_dist(source)
    elif rank_folders(source):
        experts = next((block for block in architecture.blocks if isinstance(block, Experts)), None)
        contents = read_per_rank(source, experts, model.megatron_tp_extend_ep)
    else:
        raise InputError(
            f"model.path: {source} has neither mp_rank folders nor a whole torch_dist checkpoint, with"
            f" {INDEX} and metadata.json. The formats zarr, torch_dcp and fsdp_dtensor are not read"
        )
    stored_layers = replace(spec, overrides={}).hf_config().num_hidden_layers
    matched = MatchedWeights(source, contents, architecture, stored_layers)
    check_arguments(source, contents.arguments, architecture, spec.hf_config(), spec.overrides)
    return matched


def _write_once(source: Path, spec: ModelSpec, model: ModelConfig, target: Path) -> None:
    """One of a machine's processes writes, and the others wait. The folder appears whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.is_dir():
            return
        partial = target.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)  # of a process that was killed
        partial.mkdir()
        try:
            _write(source, spec, _match(source, spec, model), partial)
            for path in filter(Path.is_file, partial.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _write(source: Path, spec: ModelSpec, matched: MatchedWeights, folder: Path) -> None:
    try:
        tokenizer = spec.load_tokenizer()
    except InputError as error:
        raise InputError(str(error).replace("model.path", "model.megatron_hf_config", 1)) from error
    regions, shards = matched.stream()
    needed, free = sum(region.nbytes for region in regions), shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(f"it needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
    _log.info("Converting %s to a Hugging Face folder of %.1f GB in %s", source, needed / 1e9, folder.parent)
    write_weights(folder, regions, shards, FILE_BYTES)
    # The run applies its overrides to this folder, as to any other.
    write_model_files(folder, replace(spec, overrides={}), tokenizer, regions[0].dtype, text_only=False)
    if matched.labels:
        fields = json.loads((folder / "config.json").read_bytes())
        labels = {f"LABEL_{number}": number for number in range(matched.labels)}
        fields.pop("num_labels", None)
        fields |= {"label2id": labels, "id2label": dict(enumerate(labels))}
        (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
    notes = {"source": str(source.resolve()), "score_bias": matched.score_bias()}
    (folder / _NOTES).write_text(json.dumps(notes, indent=2) + "\n")
