"""Waiting for calls on Ray actors. A failure is raised at once, with its root cause and process."""

import re
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from rl_core import InputError, RunError
from rl_core.dock.terms import DockFailed, DockTimeout
from rl_launch.workers.pool import ProcessLost

START_UP_SECONDS = 600.0
"""The time allowed for imports and loading, even if `cluster.timeout_seconds` is less."""

_GRACE_SECONDS = 1.0
# Collectives raise a plain RuntimeError when a peer is gone or silent.
_TRANSPORT = re.compile("gloo|[nh]ccl|Dist(Backend|Network|Store)Error", re.IGNORECASE)
_BROKEN = re.compile(
    "connection (was likely )?(closed|reset|refused)|broken pipe|timed? ?out|remote process", re.IGNORECASE
)


class Death(ProcessLost):
    """A Ray actor died during the call that `title` names."""

    def __init__(self, name: str, title: str, error: RayError) -> None:
        what = "died" if isinstance(error, RayActorError) else "was lost"
        lines = [line for line in str(error).strip().splitlines() if "actor never ran" not in line]
        reason = lines[-1].partition(" Some common causes")[0].rstrip(".")
        super().__init__(f"{name} {what} during {title}: {reason:.300}")
        self.name, self.title = name, title
        self.out_of_memory = isinstance(error, OutOfMemoryError)
        """Whether Ray killed it because its node ran out of memory."""


class ContactLost(ProcessLost):
    """A process timed out or lost its connection while it waited for another."""


def is_symptom(error: BaseException) -> bool:
    """Whether the error only shows that another process is dead or stalled."""
    if isinstance(error, RunError):
        return isinstance(error, ContactLost | DockFailed | DockTimeout)
    text = f"{type(error).__name__}: {error}"
    return isinstance(error, RuntimeError) and bool(_TRANSPORT.search(text) and _BROKEN.search(text))


def gather(calls: Mapping[str, Any], title: str, timeout: float | None) -> list[Any]:
    """Wait for these calls, which are keyed by process name, and return their results in order."""
    names = {reference: name for name, reference in calls.items()}
    waiting, deadline = list(names), None if timeout is None else time.monotonic() + timeout
    while waiting:
        done, waiting = ray.wait(waiting, timeout=deadline and max(0.0, deadline - time.monotonic()))
        if not done or _failure(done[0], names[done[0]], title):
            break
    else:
        return list(ray.get(list(names)))

    # Wait briefly for the other calls. A dead rank's peers may fail before Ray reports its death, and a
    # stalled rank's peers time out at about the same moment as this wait.
    ended = poll_failures(
        {names[reference]: reference for reference in (*done, *waiting)}, title, _GRACE_SECONDS
    )
    failures = [failure for failure in ended.values() if failure]
    if not done and (late := [name for name in calls if name not in ended and calls[name] in waiting]):
        limit = f"cluster.timeout_seconds ({timeout:g})"
        failures.append(ProcessLost(f"{', '.join(late)} did not finish {title} within {limit}"))
    if not failures:  # the late calls finished during the grace period
        return list(ray.get(list(names)))
    first = min(failures, key=lambda failure: (not isinstance(failure, Death), is_symptom(failure)))
    if is_symptom(first):
        time.sleep(2 * _GRACE_SECONDS)  # let the thread that waits for the failed process report first
    raise first


def poll_failures(calls: Mapping[str, Any], title: str, seconds: float) -> dict[str, Exception | None]:
    """Wait up to `seconds`. For each call that has finished, return its error or None."""
    done = ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)[0]
    return {name: _failure(reference, name, title) for name, reference in calls.items() if reference in done}


def _failure(reference: Any, name: str, title: str) -> Exception | None:
    try:
        ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            return InputError(str(error.cause))
        kind = ContactLost if is_symptom(error.cause) else RunError
        if isinstance(error.cause, RunError):
            return kind(f"{name}, in {title}: {error.cause}")
        failure = kind(f"{name} failed in {title}: {type(error.cause).__name__}: {error.cause}")
        failure.add_note(str(error))  # its traceback
        return failure
    except RayError as error:
        return Death(name, title, error)
    return None
