"""A run from start to end: check its inputs, lock its folder, start its workers, and run the loop."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from rl_core import InputError
from rl_core.data import PromptSet
from rl_core.device import Device
from rl_core.errors import how_to_install
from rl_core.storage.cache import use_listings
from rl_launch.callbacks import Checkpointer, Evaluator, Exporter, Logger, LoopCallback, TrackerNotifier
from rl_launch.config import Config, Role
from rl_launch.preflight import Branch, RunInputs, check_backends, plan_branch, read_inputs
from rl_launch.run.checkpoints import Checkpoint
from rl_launch.run.copying import copy_inputs
from rl_launch.run.fingerprints import training_fingerprints
from rl_launch.run.folder import RunFolder
from rl_launch.run.parent import ParentCheckpoint
from rl_launch.run.progress import showing_progress
from rl_launch.run.restoring import check_copy, restore
from rl_launch.run.run_copy import RunCopy
from rl_launch.run.thumbnails import Thumbnails
from rl_launch.run.uploading import Uploader
from rl_launch.run.user_callbacks import load_callbacks
from rl_launch.signals import StopRequest, catching_signals
from rl_launch.sources import Source
from rl_launch.sources.asynchronous import AsynchronousSource
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.dataset import DatasetSource
from rl_launch.sources.rollout import RolloutSource
from rl_launch.timeline import recording_driver
from rl_launch.tracking.trackers import check_trackers, tracking
from rl_launch.train import Run
from rl_launch.user_hooks import UserHooks
from rl_launch.workers.inline import inline_workers
from rl_launch.workers.pool import ProcessLost, WorkerPool

_log = logging.getLogger(__name__)


def train(
    config: Config,
    *,
    callbacks: Sequence[LoopCallback] = (),
    user_callbacks: Sequence[object] = (),
    embedded: bool = False,
) -> Path:
    """Train, or resume, to `run.steps`. Returns the run folder.

    `callbacks` see the loop itself, and `user_callbacks` have the public hooks. `embedded` means in a user's
    program.
    """
    check_trackers(config)
    loaded = load_callbacks(config, user_callbacks)
    use_listings({})
    copy = RunCopy(config) if config.run.copy_to else None
    if copy and check_copy(copy, partial(_differences, config)):
        restore(copy)
    uploader = Uploader(copy) if copy else None
    inputs, fingerprints = _read(config)
    if branch := plan_branch(config, inputs, fingerprints):
        inputs, fingerprints = _begin_branch(config, branch, fingerprints)
    config = inputs.config
    folder = RunFolder(config, loaded)
    if folder.is_finished(fingerprints):
        _revisit_finished(config, folder, uploader)
        return folder.path
    hooks = UserHooks(loaded)
    if isinstance(inputs.data.train, PromptSet):
        folder.check_same_prompts(inputs.data.train)
    with (
        worker_launcher(config, inputs) as start_workers,
        folder.owned(fingerprints, inputs.revisions, branch.record if branch else None),
        catching_signals(embedded) as stop,
        ExitStack() as uploads,
    ):

        def attempt(checkpoint: Checkpoint | None, is_restart: bool) -> None:
            if checkpoint is None and branch and (checkpoint := branch.point(folder.checkpoints)):
                folder.inherit_history(branch.parent)
            if not is_restart:
                actor, held_out = inputs.models[Role.ACTOR], inputs.data.held_out
                copy_inputs(config, actor, held_out, fingerprints, _step_of(checkpoint))
                if uploader:
                    uploads.enter_context(uploader.updating(folder))
            _run_loop(inputs, folder, partial(start_workers, is_restart), checkpoint, hooks, callbacks, stop)

        with_restarts(attempt, folder, config.cluster.max_restarts, stop)
    _log.info("The trained model is in %s", folder.path / "model")
    return folder.path


def _revisit_finished(config: Config, folder: RunFolder, uploader: Uploader | None) -> None:
    """Nothing is trained, but the trackers and the copy are sent what they lack."""
    if config.tracking.trackers:
        with folder.locked(), tracking(config, folder.metrics_file, config.run.steps + 1):
            pass
    if uploader:
        uploader.complete(folder)
    _log.info("The run has finished already. Its model is in %s", folder.path / "model")
    if folder.stopped:
        raised = "run.steps or its patience," if folder.stopped.patience else "run.steps"
        _log.warning("%s. To go on, raise %s or take out that callback", folder.stopped, raised)


def _run_loop(
    inputs: RunInputs,
    folder: RunFolder,
    start_workers: Callable[[], AbstractContextManager[WorkerPool]],
    checkpoint: Checkpoint | None,
    hooks: UserHooks,
    callbacks: Sequence[LoopCallback],
    stop: StopRequest,
) -> None:
    """Start the workers and all that watches them, and train from `checkpoint` to the end."""
    config, data, done = inputs.config, inputs.data, _step_of(checkpoint)
    with (
        tracking(config, folder.metrics_file, done + 1 if checkpoint else 0) as notify_trackers,
        start_workers() as workers,
        showing_progress(config, done, workers.half_precision) as progress,
        stop.deferred(),
        workers.reporting_first_failure(),
        recording_driver(config, workers.jobs),
        closing(Thumbnails(folder.path, config.data.media.thumbnails_per_step)) as thumbnails,
    ):
        collector = SampleCollector(config, workers, thumbnails)
        source: Source
        if config.rollout.asynchronous:
            source = AsynchronousSource(config, data, workers, collector, folder)
        elif config.algorithm.generates:
            source = RolloutSource(config, data, workers, collector)
        else:
            tokenizer = inputs.models[Role.ACTOR].tokenizer
            source = DatasetSource(config, data.train, tokenizer, workers, thumbnails)
        in_order = [
            Exporter(data.train.chat_template),
            hooks,  # before the evaluation, which a stop makes due
            *([Evaluator(data, collector)] if data.held_out else []),
            Logger(progress, hooks),
            TrackerNotifier(notify_trackers),
            *callbacks,
            Checkpointer(stop, hooks),
        ]
        Run(config, folder, workers, source, workers.stages.algorithm, in_order, hooks).train(checkpoint)


def is_finished(config: Config) -> bool:
    """Whether `train` would find nothing to do. Raises `InputError` if it would refuse to resume."""
    use_listings({})
    inputs, fingerprints = _read(config)
    finished = RunFolder(inputs.config, load_callbacks(config)).is_finished(fingerprints)
    return finished and (not config.run.copy_to or Uploader(RunCopy(config)).is_complete(RunFolder(config)))


def _differences(config: Config, run: Path, in_training: bool) -> list[str]:
    """Between the config and the run in another folder."""
    there = config.model_copy(update={"run": config.run.model_copy(update={"dir": str(run)})})
    inputs, fingerprints = _read(there)
    found = RunFolder(inputs.config).differences(fingerprints, in_training)
    if isinstance(inputs.origin, ParentCheckpoint):  # the branch has yet to take its parent's weights
        return [line for line in found if not re.match(r"the \w+ of (\w+\.)?model", line)]
    return found


def _begin_branch(
    config: Config, branch: Branch, fingerprints: dict[str, str]
) -> tuple[RunInputs, dict[str, str]]:
    """Write any weights that the branch needs of its parent's, and read its inputs again with those."""
    _log.info("%s", branch)
    if not branch.start_folders:
        return branch.inputs, fingerprints
    with RunFolder(config).writing_start(branch.record) as start:
        branch.write_start(start)
    inputs, fingerprints = _read(branch.on_own_start(config))
    settled = inputs.config.model_copy(update={"run": branch.inputs.config.run})
    return replace(
        inputs, config=settled, revisions={**branch.inputs.revisions, **inputs.revisions}
    ), fingerprints


def _read(config: Config) -> tuple[RunInputs, dict[str, str]]:
    inputs = read_inputs(config)
    models = {role: model.spec.folder for role, model in inputs.models.items()}
    return inputs, {**inputs.fingerprints, **training_fingerprints(inputs.config, models, inputs.sets)}


def with_restarts(
    attempt: Callable[[Checkpoint | None, bool], None], folder: RunFolder, most: int, stop: StopRequest
) -> None:
    """Call `attempt` with the last checkpoint, and again whenever a process is lost, up to `most` times.

    A new checkpoint renews the allowance, so a long run is not ended by faults that are days apart.
    """
    checkpoint, used = folder.rewind(), 0
    if checkpoint:
        _log.info("Resuming %s after step %d", folder.path, checkpoint.step)
    while True:
        try:
            return attempt(checkpoint, used > 0)
        except ProcessLost as lost:
            saved = max(folder.checkpoints.steps(), default=0)
            stop.exit_if_requested(saved)  # a scheduler's signal may have reached the workers too
            used = 1 if saved > _step_of(checkpoint) else used + 1
            if used > most:
                lost.add_note(f"The restarts are used up: cluster.max_restarts is {most}")
                raise
            cause = str(lost)
        _log.warning("%s. Restart %d of %d", cause.rstrip("."), used, most)
        checkpoint = folder.rewind()
        folder.log_restart(cause, _step_of(checkpoint))


def _step_of(checkpoint: Checkpoint | None) -> int:
    return checkpoint.step if checkpoint else 0


@contextmanager
def worker_launcher(
    config: Config, inputs: RunInputs
) -> Iterator[Callable[[bool], AbstractContextManager[WorkerPool]]]:
    """Find the devices and check the backends against them. Yields a function that starts the workers."""
    cluster, tokenizer = config.cluster, inputs.models[Role.ACTOR].tokenizer
    if cluster.inline:  # first, since it may say which devices are visible
        os.environ.update(cluster.env)
    if cluster.address is None:
        device = Device.find(cluster.device)
        check_backends(config, inputs.models, device.kind)
    if cluster.inline:
        yield lambda is_restart: inline_workers(config, tokenizer, device)
        return
    require_ray()
    from rl_launch.cluster.ray_pool import ray_workers
    from rl_launch.cluster.session import ray_session

    with ray_session(config) as kind:
        if cluster.address is not None:
            check_backends(config, inputs.models, kind)
        yield partial(ray_workers, config, tokenizer, kind)


def require_ray() -> None:
    if not all(map(find_spec, ("ray", "psutil", "zmq"))):
        raise InputError(f"cluster: several workers need Ray. {how_to_install('rl-launch[ray]')}")
