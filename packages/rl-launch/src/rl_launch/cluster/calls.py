"""Waiting for Ray actors, so that a failure comes back at once, with its first cause and its place."""

import re
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from rl_core import InputError, RunError
from rl_core.dock.terms import DockFailed, DockTimeout
from rl_launch.driver.restarts import ProcessLost

START_UP_SECONDS = 600.0
"""Imports and loading get this long, even where `cluster.timeout_seconds` is less."""

_INQUEST_SECONDS = 1.0
# Collectives raise a plain RuntimeError when a peer is gone or silent.
_TRANSPORT = re.compile("gloo|[nh]ccl|Dist(Backend|Network|Store)Error", re.IGNORECASE)
_BROKEN = re.compile(
    "connection (was likely )?(closed|reset|refused)|broken pipe|timed? ?out|remote process", re.IGNORECASE
)


class Death(ProcessLost):
    def __init__(self, name: str, title: str, error: RayError) -> None:
        what = "died" if isinstance(error, RayActorError) else "was lost"
        lines = [line for line in str(error).strip().splitlines() if "actor never ran" not in line]
        reason = lines[-1].partition(" Some common causes")[0].rstrip(".")
        super().__init__(f"{name} {what} during {title}: {reason:.300}")
        self.name, self.title = name, title
        self.starved = isinstance(error, OutOfMemoryError)
        """Whether Ray killed it because its node was short of memory."""


class ContactLost(ProcessLost):
    """A process waited in vain for another."""


def is_symptom(error: BaseException) -> bool:
    """Whether it only shows that another process is dead or stalled."""
    if isinstance(error, RunError):
        return isinstance(error, ContactLost | DockFailed | DockTimeout)
    text = f"{type(error).__name__}: {error}"
    return isinstance(error, RuntimeError) and bool(_TRANSPORT.search(text) and _BROKEN.search(text))


def gather(calls: Mapping[str, Any], title: str, timeout: float | None) -> list[Any]:
    """The results of these calls, each under the name of its process."""
    names = {reference: name for name, reference in calls.items()}
    waiting, deadline = list(names), None if timeout is None else time.monotonic() + timeout
    while waiting:
        done, waiting = ray.wait(waiting, timeout=deadline and max(0.0, deadline - time.monotonic()))
        if not done or _failure(done[0], names[done[0]], title):
            break
    else:
        return list(ray.get(list(names)))

    # A rank's neighbours may notice that it is gone before Ray does. If it stalls, they give up about now.
    ended = settled({names[reference]: reference for reference in (*done, *waiting)}, title, _INQUEST_SECONDS)
    failures = [failure for failure in ended.values() if failure]
    if not done and (late := [name for name in calls if name not in ended and calls[name] in waiting]):
        limit = f"cluster.timeout_seconds ({timeout:g})"
        failures.append(ProcessLost(f"{', '.join(late)} did not finish {title} within {limit}"))
    if not failures:  # they made it after all
        return list(ray.get(list(names)))
    first = min(failures, key=lambda failure: (not isinstance(failure, Death), is_symptom(failure)))
    if is_symptom(first):
        time.sleep(2 * _INQUEST_SECONDS)  # so that whoever waits for the culprit reports first
    raise first


def settled(calls: Mapping[str, Any], title: str, seconds: float) -> dict[str, Exception | None]:
    """Of the calls that end within so many seconds, each one's failure if it has one."""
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
