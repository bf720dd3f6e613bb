"""Waiting for Ray actors, so that a failure comes back at once, with its first cause and its place."""

import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from rl_core import InputError, RunError

START_UP_SECONDS = 600.0
"""Imports and loading get this long, even where `cluster.timeout_seconds` is less."""

_INQUEST_SECONDS = 1.0


class ProcessLost(RunError):
    """A process died or stalled. Unlike an error in the code or the data, that need not happen again."""


def gather(calls: Mapping[str, Any], title: str, timeout: float | None) -> list[Any]:
    """The results of these calls, each under the name of its process."""
    names = {reference: name for name, reference in calls.items()}
    waiting, deadline = list(names), None if timeout is None else time.monotonic() + timeout
    while waiting:
        done, waiting = ray.wait(waiting, timeout=deadline and max(0.0, deadline - time.monotonic()))
        if not done:
            late = ", ".join(names[reference] for reference in waiting)
            raise ProcessLost(f"{late} did not finish {title} within cluster.timeout_seconds ({timeout:g})")
        if first := _failure(done[0], names[done[0]], title):
            # A rank's neighbours may notice that it is gone before Ray does.
            others = (
                ray.wait(waiting, num_returns=len(waiting), timeout=_INQUEST_SECONDS)[0] if waiting else []
            )
            failures = [first, *(_failure(reference, names[reference], title) for reference in others)]
            raise next((failure for failure in failures if isinstance(failure, ProcessLost)), first)
    return list(ray.get(list(names)))


def _failure(reference: Any, name: str, title: str) -> Exception | None:
    try:
        ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            return InputError(str(error.cause))
        if isinstance(error.cause, RunError):
            return RunError(f"{name}, in {title}: {error.cause}")
        failure = RunError(f"{name} failed in {title}: {type(error.cause).__name__}: {error.cause}")
        failure.add_note(str(error))  # its traceback
        return failure
    except RayError as error:
        what = "died" if isinstance(error, RayActorError) else "was lost"
        return ProcessLost(f"{name} {what} during {title}: {str(error).strip().splitlines()[-1]:.300}")
    return None
