"""A run from start to end: check it, own its folder, start its workers, and hand over to the loop."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from rl_core import InputError
from rl_core.device import Device
from rl_core.dock import DockError
from rl_launch.config import Config, Role
from rl_launch.driver.data import Data
from rl_launch.driver.loop import Loop
from rl_launch.driver.restarts import restarting
from rl_launch.driver.signals import catching_signals
from rl_launch.preflight import Inputs, check_backends, read_inputs
from rl_launch.run.checkpoints import Checkpoint
from rl_launch.run.fingerprints import training_fingerprints
from rl_launch.run.folder import RunFolder
from rl_launch.run.progress import showing_progress
from rl_launch.tracking.trackers import check_trackers, tracking
from rl_launch.workers.crew import Crew
from rl_launch.workers.inline import inline_crew

_log = logging.getLogger(__name__)


def train(config: Config, *, guest: bool = False) -> Path:
    """Train, or resume, to `run.steps`. Returns the run folder. A `guest` is in another's program."""
    check_trackers(config)
    inputs = read_inputs(config)
    config = inputs.config
    folder = RunFolder(config)
    models = {role: model.spec.folder for role, model in inputs.models.items()}
    fingerprints = {**inputs.fingerprints, **training_fingerprints(config, models, inputs.sets)}
    if folder.is_finished(fingerprints):
        if config.tracking.trackers:
            with folder.locked(), tracking(config, folder.metrics_file, config.run.steps + 1):
                pass  # each is sent the steps that it lacks
        _log.info("The run has finished already. Its model is in %s", folder.path / "model")
        return folder.path
    folder.check_same_prompts(inputs.train)
    data = Data(*inputs.sets)
    with (
        placed(config, inputs) as start_crew,
        folder.owned(fingerprints, inputs.revisions),
        catching_signals(guest) as stop,
    ):

        def attempt(checkpoint: Checkpoint | None, again: bool) -> None:
            done = checkpoint.step if checkpoint else 0
            with (
                tracking(config, folder.metrics_file, done + 1 if checkpoint else 0) as track,
                start_crew(again) as crew,
                showing_progress(config, done, crew.half_precision, track) as progress,
                stop.deferred(),
            ):
                try:
                    Loop(config, data, crew, folder).run(checkpoint, progress, stop)
                except DockError:
                    crew.raise_failure()  # the dock only passes on what went wrong elsewhere
                    raise

        restarting(attempt, folder, config.cluster.max_restarts, stop)
    _log.info("The trained model is in %s", folder.path / "model")
    return folder.path


@contextmanager
def placed(config: Config, inputs: Inputs) -> Iterator[Callable[[bool], AbstractContextManager[Crew]]]:
    """Find the devices and check the backends against them. Gives the way to (re)start the workers."""
    cluster, tokenizer = config.cluster, inputs.models[Role.ACTOR].tokenizer
    if cluster.inline:  # first, since it may say which devices are visible
        os.environ.update(cluster.env)
    if cluster.address is None:
        device = Device.find(cluster.device)
        check_backends(config, inputs.models, device.kind)
    if cluster.inline:
        yield lambda again: inline_crew(config, tokenizer, device)
        return
    if not all(map(find_spec, ("ray", "psutil", "zmq"))):
        raise InputError(
            "cluster: several workers need Ray. From a DockRL checkout, run: "
            "pip install ./packages/rl-core './packages/rl-launch[ray]'"
        )
    from rl_launch.cluster.ray_crew import ray_crew
    from rl_launch.cluster.session import ray_session

    with ray_session(config) as kind:
        if cluster.address is not None:
            check_backends(config, inputs.models, kind)
        yield partial(ray_crew, config, tokenizer, kind)
