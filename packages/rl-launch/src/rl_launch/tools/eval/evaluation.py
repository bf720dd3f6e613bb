"""An evaluation from start to end, on the workers and stages of a run."""

import gc
import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.data import Prompt
from rl_core.storage.cache import use_listings
from rl_launch import durable
from rl_launch.config import Config, Role
from rl_launch.launch import worker_launcher
from rl_launch.results import FailureCount, SampleResult
from rl_launch.run.metrics import evaluation_metrics
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.held_out import RowLoss, measure_rows
from rl_launch.sources.splits import Datasets
from rl_launch.stages.stage import GenerationLimits
from rl_launch.tools.eval.comparison import Responses, compare_losses, compare_responses
from rl_launch.tools.eval.config import (
    EvaluationConfig,
    for_evaluation,
    for_held_out_stages,
    with_run_from_copy,
)
from rl_launch.tools.eval.outcomes import Criterion, GradedSample, Grader
from rl_launch.tools.eval.sides import Choice, Side, choosing, open_sides
from rl_launch.tools.eval.summary import CONFIDENCE, summarise
from rl_launch.workers.pool import WorkerPool

_PASS_SAMPLES = 512  # at least, since every pass ends by waiting for its longest response
_log = logging.getLogger(__name__)


def evaluate(
    config: Config,
    which: str | None = None,
    *,
    against: str | None = None,
    samples: int | None = None,
    correct_by: str | None = None,
    correct_from: float | None = None,
    responses: Path | None = None,
) -> dict[str, Any]:
    """What `--json` prints. Its `eval/` keys are those of a run's metrics."""
    use_listings({})
    config = with_run_from_copy(config)
    with choosing(config, which, against) as choices:
        config = config.model_copy(update={"model": choices[0].model})
        return _evaluate(config, choices, samples, correct_by, correct_from, responses)


def _evaluate(
    config: Config,
    choices: list[Choice],
    samples: int | None,
    correct_by: str | None,
    correct_from: float | None,
    responses: Path | None,
) -> dict[str, Any]:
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
        return _measure(open_sides(_measuring(config), choices))
    grader = Grader(config, correct_by, correct_from)
    if responses and (responses.exists() or not os.access(f"{responses.parent}/", os.W_OK)):
        raise InputError(f"--responses: {responses} must be a new file in a folder that you can write to")
    measured = {}
    if measures:
        sides = open_sides(_measuring(config), choices)
        measured, choices = _measure(sides), [side.again() for side in sides]
        config = config.model_copy(update={"rollout": choices[0].rollout})  # with a teacher's stop ids
        gc.collect()  # the trainer's memory is the engine's now
    generating = for_evaluation(config, samples or config.algorithm.samples_per_prompt)
    scored = _score(open_sides(generating, choices, config.algorithm), grader, samples != 0, responses)
    both = {key: measured[key] | scored[key] for key in ("against", "difference") if key in measured}
    return measured | scored | both


def _measuring(config: Config) -> Config:
    """Leave out the actor if no held-out stage runs on it, and the engine can take over its workers."""
    config = for_held_out_stages(config)
    roles = {stage.role for stage in config.algorithm.build(config).held_out_stages()}
    if Role.ACTOR in roles or not config.algorithm.generates or Role.ROLLOUT in config.cluster.placement:
        return config
    return EvaluationConfig.model_construct(config.model_fields_set, **dict(config))


def _measure(sides: Sequence[Side]) -> dict[str, Any]:
    """The algorithm's own figures, such as the held-out loss."""
    config = sides[0].inputs.config
    for subject in (side.subject for side in sides if Role.ACTOR in config.roles):
        if subject.saved and subject.saved.backend != config.trainer.backend:
            raise InputError(f"trainer.backend: only {subject.saved.backend} can load {subject.path}")
    reference = config.models.get(Role.REFERENCE)
    if not sides[0].subject.saved and reference and reference.model == config.model:
        _log.warning(
            "The model is its own reference here. To compare it with another, set reference.model.path"
        )
    (own, own_rows), *others = map(_measure_side, _in_turn(sides))
    if not others:
        return own
    ((other, other_rows),) = others
    metric, unpaired = config.algorithm.build(config).held_out_metric, None
    if not own_rows:
        unpaired = f"{config.algorithm.name} does not give it for each row"
    elif sides[0].vocabulary != sides[1].vocabulary:
        unpaired = "the two models have different tokenizers"
    elif own.get(metric) is None or other.get(metric) is None:
        unpaired = "it is not finite"
    paired = {"metric": metric, "unpaired": unpaired}
    paired |= {} if unpaired else compare_losses(own_rows, other_rows)
    return own | {"confidence": CONFIDENCE, "against": other, "difference": {"held_out": paired}}


def _in_turn(sides: Sequence[Side]) -> Iterator[Side]:
    """A side's models are in reference cycles, so only a collection frees their memory for the next."""
    for place, side in enumerate(sides):
        if place:
            gc.collect()
        yield side


@contextmanager
def _workers(side: Side) -> Iterator[WorkerPool]:
    with (
        worker_launcher(side.inputs.config, side.inputs) as start_workers,
        start_workers(False) as workers,
        workers.reporting_first_failure(),
    ):
        yield workers


def _measure_side(side: Side) -> tuple[dict[str, Any], list[RowLoss]]:
    inputs, config, subject = side.inputs, side.inputs.config, side.subject
    has_actor = Role.ACTOR in config.roles
    _log.info("Measuring %s", subject.path)
    with _workers(side) as workers:
        if not has_actor:
            workers.load_checkpoint(subject.saved, version=subject.step or 0)
        elif subject.saved:
            workers.components()[Role.ACTOR].load_state(subject.saved.folder, None)
        if has_actor and config.algorithm.generates:
            workers.sync_weights(version=subject.step or 0)
        result, rows = measure_rows(config, inputs.data, workers, subject.step or 0)
    finite = {name: value if math.isfinite(value) else None for name, value in result.metrics.items()}
    return {"weights": side.weights, "held_out": list(finite), **finite}, rows


def _score(sides: Sequence[Side], grader: Grader, sampled: bool, path: Path | None) -> dict[str, Any]:
    """The figures of scored responses."""
    # A reward may depend on the step, so it is told the same one on both sides.
    responses = [_generate(side, grader, sampled, sides[0].subject.step or 0) for side in _in_turn(sides)]
    samples = [[sample for kind in own for group in kind for sample in group] for own in responses]
    criterion = grader.grade(everything := [sample for own in samples for sample in own])
    _warn(everything)
    if path:
        lines = (
            sample.as_json() | ({"weights": side.subject.path} if len(sides) > 1 else {})
            for side, own in zip(sides, samples, strict=True)
            for sample in own
        )
        durable.write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    own, *others = (_figures(*each, criterion) for each in zip(sides, responses, strict=True))
    if not others:
        return own
    config = sides[0].inputs.config
    penalties = [reward.label for reward in config.rewards if reward.weight < 0]
    penalties += [model.label] if (model := config.reward_model) and model.weight < 0 else []
    difference = compare_responses(responses[0], responses[1], penalties, decided=not criterion.doubt)
    failures = (sum(bool(sample.failure) for sample in side) for side in samples)
    difference["unscored"] = dict(zip(("this", "against"), failures, strict=True))
    return own | {"against": others[0], "difference": difference}


def _generate(side: Side, grader: Grader, sampled: bool, step: int) -> Responses:
    config, data = side.inputs.config, side.inputs.data
    _log.info("Evaluating %s", side.subject.path)
    with _workers(side) as workers:
        collector = SampleCollector(config, workers)
        workers.load_checkpoint(side.subject.saved, version=step)
        greedy = collector.evaluate(data.evaluation_batches())
        grader.check(greedy)
        groups = list(_sampled(config, data, collector, len(greedy))) if sampled else []
    return Responses(
        [[GradedSample(**vars(sample), greedy=True)] for sample in greedy],
        [[GradedSample(**vars(sample)) for sample in group] for group in groups],
    )


def _figures(side: Side, responses: Responses, criterion: Criterion) -> dict[str, Any]:
    settings = {"max_new_tokens", "temperature", "top_k", "top_p", "min_p"}
    sampling = side.inputs.config.rollout.model_dump(include=settings)
    return {
        "weights": side.weights,
        "sampling": {"samples_per_prompt": len(responses.sampled[0]) if responses.sampled else 0, **sampling},
        "correct": {"by": list(criterion.labels), "from": criterion.threshold, "doubt": criterion.doubt},
        "confidence": CONFIDENCE,
        **evaluation_metrics([sample for (sample,) in responses.greedy]),
        **summarise(*responses, decided=not criterion.doubt),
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
