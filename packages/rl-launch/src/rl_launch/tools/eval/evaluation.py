"""An evaluation from start to end, on the workers and stages of a run."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.data import Prompt
from rl_launch import durable
from rl_launch.config import AlgorithmConfig, Config, Role
from rl_launch.launch import worker_launcher
from rl_launch.preflight import RunInputs, read_inputs
from rl_launch.results import FailureCount, SampleResult
from rl_launch.run.metrics import evaluation_metrics
from rl_launch.run.record import RECORD_FILE
from rl_launch.run.saved import SavedActor, SavedRun
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.held_out import measure_held_out
from rl_launch.sources.splits import Datasets
from rl_launch.stages.stage import GenerationLimits
from rl_launch.tools.eval.config import EvaluationConfig, for_evaluation, for_held_out_stages
from rl_launch.tools.eval.outcomes import GradedSample, Grader
from rl_launch.tools.eval.summary import CONFIDENCE, summarise

BASE = "base"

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
    return Subject(str(checkpoint.folder), checkpoint.step, saved)


_PASS_SAMPLES = 512  # at least, since every pass ends by waiting for its longest response


def evaluate(
    config: Config,
    which: str | None = None,
    *,
    samples: int | None = None,
    correct_by: str | None = None,
    correct_from: float | None = None,
    responses: Path | None = None,
) -> dict[str, Any]:
    """What `--json` prints. Its `eval/` keys are those of a run's metrics."""
    measures = bool(config.algorithm.build(config).held_out_stages())
    if not config.has_rewards:
        options = {
            "--samples": samples,
            "--correct-by": correct_by,
            "--correct-from": correct_from,
            "--responses": responses,
        }
        for option in (option for option, value in options.items() if value is not None):
            raise InputError(f"{option} takes effect only with rewards")
        if not measures:
            raise InputError(f"rewards: {config.algorithm.name} has nothing to evaluate without them")
        return _measure(read_inputs(_measuring(config)), which)
    grader = Grader(config, correct_by, correct_from)
    if responses and (responses.exists() or not os.access(f"{responses.parent}/", os.W_OK)):
        raise InputError(f"--responses: {responses} must be a new file in a folder that you can write to")
    measured = {}
    if measures:
        inputs = read_inputs(_measuring(config))
        measured = _measure(inputs, which)
        config = config.model_copy(update={"rollout": inputs.config.rollout})  # with a teacher's stop ids
        # A live run may have saved another checkpoint since.
        which = BASE if measured["weights"]["step"] is None else str(measured["weights"]["step"])
    generating = for_evaluation(config, samples or config.algorithm.samples_per_prompt)
    return measured | _generate(generating, config.algorithm, grader, which, samples != 0, responses)


def _measuring(config: Config) -> Config:
    """Leave out the actor if no held-out stage runs on it, and the engine can take over its workers."""
    config = for_held_out_stages(config)
    roles = {stage.role for stage in config.algorithm.build(config).held_out_stages()}
    if Role.ACTOR in roles or not config.algorithm.generates or Role.ROLLOUT in config.cluster.placement:
        return config
    return EvaluationConfig.model_construct(config.model_fields_set, **dict(config))


def _measure(inputs: RunInputs, which: str | None) -> dict[str, Any]:
    """The algorithm's own figures, such as the held-out loss."""
    config, subject = inputs.config, choose_subject(inputs, which)
    has_actor = Role.ACTOR in config.roles
    if has_actor and subject.saved and subject.saved.backend != config.trainer.backend:
        raise InputError(f"trainer.backend: only {subject.saved.backend} can load {subject.path}")
    if (
        not subject.saved
        and (reference := config.models.get(Role.REFERENCE))
        and reference.model == config.model
    ):
        _log.warning(
            "The model is its own reference here. To compare it with another, set reference.model.path"
        )
    _log.info("Measuring %s", subject.path)
    with (
        worker_launcher(inputs.config, inputs) as start_workers,
        start_workers(False) as workers,
        workers.reporting_first_failure(),
    ):
        if not has_actor:
            workers.load_checkpoint(subject.saved, version=subject.step or 0)
        elif subject.saved:
            workers.components()[Role.ACTOR].load_state(subject.saved.folder, None)
        if has_actor and config.algorithm.generates:
            workers.sync_weights(version=subject.step or 0)
        metrics = measure_held_out(inputs.config, inputs.data, workers, subject.step or 0).metrics
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return {"weights": {"path": subject.path, "step": subject.step}, "held_out": list(metrics), **finite}


def _generate(
    config: EvaluationConfig,
    read_as: AlgorithmConfig,
    grader: Grader,
    which: str | None,
    sampled: bool,
    responses: Path | None,
) -> dict[str, Any]:
    """The figures of scored responses."""
    inputs = read_inputs(config, read_as)
    subject, data = choose_subject(inputs, which), inputs.data
    _log.info("Evaluating %s", subject.path)
    with worker_launcher(inputs.config, inputs) as start_workers, start_workers(False) as workers:
        collector = SampleCollector(inputs.config, workers)
        with workers.reporting_first_failure():
            workers.load_checkpoint(subject.saved, version=subject.step or 0)
            greedy = collector.evaluate(data.evaluation_batches())
            grader.check(greedy)
            groups = list(_sampled(config, data, collector, len(greedy))) if sampled else []
    graded = [[GradedSample(**vars(sample), greedy=True)] for sample in greedy]
    drawn = [[GradedSample(**vars(sample)) for sample in group] for group in groups]
    criterion = grader.grade(everything := [sample for group in (*graded, *drawn) for sample in group])
    _warn(everything)
    if responses:
        durable.write_text(responses, "".join(json.dumps(sample.as_json()) + "\n" for sample in everything))
    sampling = config.rollout.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p", "min_p"})
    return {
        "weights": {"path": subject.path, "step": subject.step},
        "sampling": {"samples_per_prompt": len(groups[0]) if groups else 0, **sampling},
        "correct": {"by": list(criterion.labels), "from": criterion.threshold, "doubt": criterion.doubt},
        "confidence": CONFIDENCE,
        **evaluation_metrics(greedy),
        **summarise(graded, drawn, decided=not criterion.doubt),
    }


def _sampled(
    config: Config, data: Datasets, collector: SampleCollector, prompts: int
) -> Iterator[list[SampleResult]]:
    """A prompt's group is its place in the set, so its samples do not depend on batches or workers."""
    samples, done, failures = config.algorithm.samples_per_prompt, 0, FailureCount()
    size = max(config.run.prompts_per_step, _PASS_SAMPLES * config.cluster.workers // samples)
    for batch in data.evaluation_batches():
        waiting = ((-1 - group, prompt) for group, prompt in batch.items())
        part: dict[int, Prompt]
        while part := dict(islice(waiting, size)):
            _log.info("Sampling prompts %d to %d of %d", done + 1, done := done + len(part), prompts)
            scored = collector.complete(part, GenerationLimits())
            failures.add(sample for group in scored.values() for sample in group)
            # Once the whole cannot pass, there is no use in going on.
            failures.check(config.scoring.max_failure_share, prompts * samples)
            yield from scored.values()


def _warn(samples: Sequence[SampleResult]) -> None:
    if failed := [sample for sample in samples if sample.failure]:
        _log.warning(
            "scoring failed for %d of %d responses. The first: %s",
            len(failed),
            len(samples),
            failed[0].message,
        )
