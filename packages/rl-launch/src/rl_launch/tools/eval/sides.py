"""Which weights an evaluation scores, and which `--against` compares them with."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.config import ADAPTER_CONFIG, ModelConfig, RolloutConfig, is_megatron_checkpoint
from rl_core.storage.cache import as_urls, fetch_model
from rl_core.storage.remote import is_url
from rl_launch.config import AlgorithmConfig, Config, Role, load_config
from rl_launch.config.adapters import with_base_of_adapter
from rl_launch.config.references import map_leaves
from rl_launch.preflight import RunInputs, read_inputs
from rl_launch.run import copies
from rl_launch.run.identity import differing, identity
from rl_launch.run.moved import StoredInputs
from rl_launch.run.record import MODEL_FOLDER, RECORD_FILE
from rl_launch.run.remote_copy import run_for_reading, split_checkpoint
from rl_launch.run.saved import SavedActor, SavedRun
from rl_launch.run.stand_in import base_of, check_models_are_here, is_gone
from rl_launch.sources.splits import in_batches

BASE = "base"

_OF_THE_SAME_RUN = re.compile(rf"{BASE}|last|best|(step-)?\d+")
_SHAPES_PROMPTS = re.compile(
    r"data\.(system_prompt|suffix|prompt_template|chat_template_kwargs.*)|the content of data\.chat_template"
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    path: str
    step: int | None = None
    saved: SavedActor | None = None
    """Without it, the model's own files."""


def choose_subject(inputs: RunInputs, which: str | None) -> Subject:
    """By default, what the same arguments have trained; or the model itself, if they have trained nothing."""
    model, folder = inputs.config.model, Path(inputs.config.run.dir)
    untrained = Subject((model.lora and model.lora.path) or model.path)
    if which == BASE or (which is None and not (folder / RECORD_FILE).exists()):
        return untrained
    run, fingerprint = SavedRun(folder), inputs.fingerprints["model"]
    if which is None and not run.began_with(model, fingerprint):
        _log.info("The run in %s began with another model, so its checkpoints are not used", folder)
        return untrained
    if which is None and not run.has_checkpoints:
        final = f" Its final model is model.path={folder / 'model'}" if (folder / "model").is_dir() else ""
        _log.warning("%s has no checkpoint, so this is the base model's score.%s", folder, final)
        return untrained
    run.check_model(model, fingerprint)
    checkpoint, saved, _ = run.open(which or "last")
    return Subject(as_urls(str(checkpoint.folder)), checkpoint.step, saved)


@dataclass(frozen=True)
class Choice:
    """The settings in which the two sides of a comparison may differ."""

    model: ModelConfig
    run_dir: str
    which: str | None
    rollout: RolloutConfig
    """Only its stop ids differ, since each model's chat template may add its own."""


@dataclass(frozen=True)
class Side:
    inputs: RunInputs
    subject: Subject

    @property
    def weights(self) -> dict[str, Any]:
        return {"path": self.subject.path, "step": self.subject.step}

    @property
    def vocabulary(self) -> dict[str, int]:
        return self.inputs.models[Role.ACTOR].tokenizer.get_vocab()

    def again(self) -> Choice:
        """These very weights, although a live run may have saved another checkpoint since."""
        config, step = self.inputs.config, self.subject.step
        return Choice(config.model, config.run.dir, BASE if step is None else str(step), config.rollout)


@contextmanager
def choosing(config: Config, which: str | None, against: str | None) -> Iterator[list[Choice]]:
    """What is evaluated, and then what it is compared with, if anything.

    Where a run's base model is gone, a stand-in takes its place until the block ends.
    """
    if which is None and (parent := config.run.start_from) and not _has_checkpoints(Path(config.run.dir)):
        raise InputError(
            f"the branch in {config.run.dir} has no checkpoint yet. To score the weights that it starts from,"
            f" evaluate the run of {parent}, and choose the step with --checkpoint"
        )
    check_models_are_here(config, base=BASE in (which, against))
    choices = [Choice(config.model, config.run.dir, which, config.rollout)]
    with ExitStack() as stand_ins:

        def here(choice: Choice) -> Choice:
            model = stand_ins.enter_context(base_of(Path(choice.run_dir), choice.model, loadable=True))
            return replace(choice, model=model)

        choices[0] = here(choices[0])
        if against is not None:
            with _naming_against():
                other = config.model_copy(update={"model": choices[0].model})
                choices.append(here(Choice(*_find(other, against), config.rollout)))
        yield choices


def _has_checkpoints(run: Path) -> bool:
    return (run / RECORD_FILE).is_file() and SavedRun(run).has_checkpoints


def _find(config: Config, against: str) -> tuple[ModelConfig, str, str]:
    """The model, the run folder and the checkpoint that `--against` names."""
    if _OF_THE_SAME_RUN.fullmatch(against):
        return config.model, config.run.dir, against
    path = _fetched(against) if is_url(against) else Path(against).expanduser().absolute()
    if (path / RECORD_FILE).is_file():
        if _has_checkpoints(path) or not (path / MODEL_FOLDER).is_dir():
            return _model_of_run(path, config), str(path), "last"
        path /= MODEL_FOLDER
    if path.parent.name == "checkpoints" and ((run := path.parent.parent) / RECORD_FILE).is_file():
        return _model_of_run(run, config), str(run), path.name
    described = any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG))
    if not (described or is_megatron_checkpoint(path)):
        raise InputError(
            f"{against!r} is not base, last, best or a step, nor the folder of a run, a run's checkpoint,"
            " a model or an adapter"
        )
    whole = {"path": str(path), "revision": None, "lora": None, "quantization": None}
    section = with_base_of_adapter(config.model.model_dump() | whole)
    # Workers on other nodes fetch a model by its URL.
    section = map_leaves(section, lambda _, value: as_urls(value) if isinstance(value, str) else value)
    model = ModelConfig.model_validate(section)
    return model, str(path), BASE  # not our run.dir, where a branch's start/ would take the model's place


def _fetched(url: str) -> Path:
    """A run, a run's checkpoint, a model or an adapter."""
    of_run, checkpoint = split_checkpoint(url)
    run = run_for_reading(of_run, "--against")
    return run / checkpoint if run else fetch_model(url, "--against")


def _model_of_run(run: Path, config: Config) -> ModelConfig:
    if run.resolve() == Path(config.run.dir).resolve():
        return config.model
    model = load_config(run / "config.yaml", StoredInputs(run).copy_overrides).model
    if is_gone(model.path) and not copies.latest(run, "model"):
        # Its base model has moved. The fingerprint will tell whether it is ours.
        model = model.model_copy(update={"path": config.model.path, "revision": config.model.revision})
    return model.model_copy(update={"dtype": config.model.dtype})


def open_sides(config: Config, choices: list[Choice], read_as: AlgorithmConfig | None = None) -> list[Side]:
    """Read and check every side before any is evaluated."""
    inputs = read_inputs(config, read_as)
    own = Side(inputs, choose_subject(inputs, choices[0].which))
    if len(choices) == 1:
        return [own]
    with _naming_against():
        theirs = read_inputs(_with_choice(inputs.config, choices[1]), read_as)
        other = Side(theirs, choose_subject(theirs, choices[1].which))
        _check_comparable(own, other, choices)
    return [own, other]


def _with_choice(config: Config, choice: Choice) -> Config:
    """`config` has its Hub commits and its template's date filled in, so the other side gets the same."""
    return config.model_copy(
        update={
            "model": choice.model,
            "run": config.run.model_copy(update={"dir": choice.run_dir}),
            "rollout": config.rollout.model_copy(update={"stop_ids": choice.rollout.stop_ids}),
            # Left out, the reference would follow the model, and DPO's two losses would not be alike.
            "reference": config.models.get(Role.REFERENCE),
        }
    )


def _check_comparable(own: Side, other: Side, choices: list[Choice]) -> None:
    if Path(own.subject.path).resolve() == Path(other.subject.path).resolve():
        raise InputError(f"both sides are {own.subject.path}. Choose the other side with --checkpoint")
    if shared := set(choices[0].rollout.stop_ids) & set(choices[1].rollout.stop_ids):
        ours, theirs = ({t for t, n in side.vocabulary.items() if n in shared} for side in (own, other))
        if ours != theirs:
            raise InputError(
                f"rollout.stop_ids are other tokens to {other.subject.path}. Add the override"
                " rollout.stop_ids=[], so that each model stops at its own"
            )
    for row, paired in zip_longest(_origins(own), _origins(other)):
        if row != paired:
            raise InputError(
                "the two models count tokens differently, so other rows of data.eval fit each, from"
                f" {row or paired} on. Raise data.max_prompt_tokens or data.max_tokens until all fit"
            )
    if other.subject.saved and choices[1].run_dir != choices[0].run_dir:
        trained = SavedRun(Path(choices[1].run_dir)).identity
        now = identity(other.inputs.config, other.inputs.fingerprints)
        if keys := list(filter(_SHAPES_PROMPTS.fullmatch, differing(trained, now))):
            _log.warning(
                "%s was trained on other prompts than it is given here, which may put it at a disadvantage."
                " These differ: %s",
                choices[1].run_dir,
                ", ".join(keys),
            )


def _origins(side: Side) -> Iterator[str]:
    data = side.inputs.data
    for rows in filter(None, dict.fromkeys((data.held_out, data.held_out_prompts))):
        yield from (row.origin for batch in in_batches(rows) for row in batch)


@contextmanager
def _naming_against() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = re.sub(r"^--(checkpoint\b[^:]*|against): ", "", str(error))
        raise InputError(f"--against: {message}") from None
