"""Going back to the last checkpoint when a process is lost."""

import logging
from collections.abc import Callable

from rl_core import RunError
from rl_launch.driver.signals import StopRequest
from rl_launch.run.checkpoints import Checkpoint
from rl_launch.run.folder import RunFolder

_log = logging.getLogger(__name__)


class ProcessLost(RunError):
    """A process died or stalled. Unlike an error in the code or the data, that need not happen again."""


def restarting(
    attempt: Callable[[Checkpoint | None, bool], None], folder: RunFolder, most: int, stop: StopRequest
) -> None:
    """Call `attempt`, with the checkpoint and whether it is a restart, until it returns.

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
            stop.honour(saved)  # a scheduler's signal may have reached the workers too
            used = 1 if saved > _step(checkpoint) else used + 1
            if used > most:
                lost.add_note(f"The restarts are used up: cluster.max_restarts is {most}")
                raise
            cause = str(lost)
        _log.warning("%s. Restart %d of %d", cause.rstrip("."), used, most)
        checkpoint = folder.rewind()
        folder.log_restart(cause, _step(checkpoint))


def _step(checkpoint: Checkpoint | None) -> int:
    return checkpoint.step if checkpoint else 0
