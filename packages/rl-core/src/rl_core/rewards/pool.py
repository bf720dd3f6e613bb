"""A pool of subprocesses that run rewards under a time limit."""

import math
import pickle
import signal
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, Self

from rl_core.errors import InputError, RunError
from rl_core.processes import KillableProcess
from rl_core.rewards.config import RewardConfig, ScoringConfig
from rl_core.rewards.extraction import with_opening_tag
from rl_core.rewards.records import Attempt, Failure, RewardOutcome, Score, Verdict, is_timeout
from rl_core.user_code import path_for_child

_Calls = list[Future[list[RewardOutcome]]]
_STDERR = 2


class _ScorerLost(Exception):
    """The process died or stalled outside a call, so no sample is to blame."""


class _ScorerProcess(KillableProcess):
    """A process that runs one reward call at a time. `scorer_main` is its program."""

    def __init__(self, rewards: Sequence[RewardConfig], example: Attempt, startup_seconds: float) -> None:
        configs = pickle.dumps((list(rewards), example))
        path = path_for_child()
        # It prints to standard error, since the parent's standard output may be JSON.
        super().__init__("rl_core.rewards.scorer_main", {"PYTHONPATH": path}, output=_STDERR)
        self._startup_seconds = startup_seconds
        self._per_group: list[bool] | None = None
        self.send(configs)

    def wait_until_ready(self) -> list[bool]:
        """Return whether each reward takes whole groups. Raises `InputError` if one cannot be loaded."""
        if self._per_group is None:
            reply = self._receive_while_loading()
            if isinstance(reply, InputError):
                raise reply
            self._per_group = reply
        return self._per_group

    def call(self, index: int, attempts: Sequence[Attempt], seconds: float) -> list[RewardOutcome] | Failure:
        """Run one reward. A time-out or a crash leaves this process `closed`."""
        try:
            request = pickle.dumps((index, attempts))
        except Exception as error:  # the exception depends on the type that cannot be pickled
            return Failure("error", f"cannot be sent the row: {error}")
        self.wait_until_ready()
        self.send(request)
        begun: float | Failure = self._receive_while_loading()
        if isinstance(begun, Failure):
            return begun
        seconds += begun
        try:
            reply: list[RewardOutcome] | Failure = self.receive(seconds)
            return reply
        except TimeoutError:
            return Failure("timeout", f"took more than {seconds:g} s (timeout_seconds)")
        except EOFError:
            return Failure("error", f"crashed its process, which {self._describe_exit()}")

    @property
    def was_signalled(self) -> bool:
        """Whether it died of a signal that usually comes from outside, such as from a scheduler."""
        return self.status in (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)

    def _receive_while_loading(self) -> Any:
        try:
            return self.receive(self._startup_seconds)
        except TimeoutError:
            cause = f"took more than {self._startup_seconds:g} s (startup_timeout_seconds)"
        except EOFError:
            cause = self._describe_exit()
        raise _ScorerLost(cause)

    def _describe_exit(self) -> str:
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"got signal {-self.status} ({signal.strsignal(-self.status)})"


class ScoringPool:
    """Runs rewards under a time limit. If a scorer process times out or crashes, only that call fails."""

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        config: ScoringConfig,
        *,
        episodes: bool = False,
        environment: bool = False,
    ) -> None:
        """Start the scorers and wait for them. Raises `InputError` if a reward cannot be loaded.

        `episodes` and `environment` say whether attempts will have `messages` and an `environment`.
        """
        if not rewards:
            raise InputError("rewards: name at least one")
        label, uses = Counter(reward.label for reward in rewards).most_common(1)[0]
        if uses > 1:
            raise InputError(f"rewards: {uses} are labelled {label!r}; give each its own label")
        self._rewards, self._config = tuple(reward.pickled() for reward in rewards), config
        self._example = Attempt(
            "", "", messages=[] if episodes else None, environment={} if environment else None
        )
        self._threads = ThreadPoolExecutor(config.processes, thread_name_prefix="scoring")
        self._lock = threading.Lock()  # no scorer starts and no call is queued once the pool is closed
        self._closed = False
        self._scorers: list[_ScorerProcess] = []
        self._idle: SimpleQueue[int] = SimpleQueue()
        try:
            self._per_group = self._start()
        except BaseException:
            self.close()
            raise

    def score(self, groups: Sequence[Sequence[Attempt]]) -> list[list[Verdict]]:
        """Return a verdict for each attempt, in the order given. This is thread-safe."""
        with self._lock:
            self._check_open()
            calls = [[self._submit(index, group) for index in range(len(self._rewards))] for group in groups]
        try:
            return [self._collect(by_reward) for by_reward in calls]
        except CancelledError:
            raise RunError("the scoring pool is closed") from None
        except BaseException:
            for call in (call for by_reward in calls for of_reward in by_reward for call in of_reward):
                call.cancel()
            raise

    def outcome(self, index: int, attempt: Attempt) -> RewardOutcome:
        """Score one attempt with only the reward at `index`."""
        with self._lock:
            self._check_open()
            (call,) = self._submit(index, [attempt])
        return call.result()[0]

    def close(self) -> None:
        """Kill the scorers. A `score` in progress raises `RunError`."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for scorer in self._scorers:
            scorer.kill()
        self._threads.shutdown(cancel_futures=True)
        for scorer in self._scorers:
            scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> list[bool]:
        for slot in range(self._config.processes):
            self._scorers.append(self._new_scorer())
            self._idle.put(slot)
        try:
            replies = [scorer.wait_until_ready() for scorer in self._scorers]
        except _ScorerLost as lost:
            titles = ", ".join(reward.title for reward in self._rewards)
            raise InputError(f"rewards: the process loading {titles} {lost}") from None
        return replies[0]

    def _new_scorer(self) -> _ScorerProcess:
        return _ScorerProcess(self._rewards, self._example, self._config.startup_timeout_seconds)

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("the scoring pool is closed")

    def _submit(self, index: int, group: Sequence[Attempt]) -> _Calls:
        if self._rewards[index].name is None:
            sent = [replace(a, response_ids=list(a.response_ids), fields=dict(a.fields)) for a in group]
        elif self._rewards[index].name == "code":
            sent = [Attempt("", _for_verifiers(a), answer=a.answer, fields=dict(a.fields)) for a in group]
        else:  # the other verifiers read only the response and the answer, and a row may hold large images
            sent = [Attempt("", _for_verifiers(attempt), answer=attempt.answer) for attempt in group]
        batches = [sent] if sent and self._per_group[index] else [[attempt] for attempt in sent]
        return [self._threads.submit(self._outcomes, index, batch) for batch in batches]

    def _outcomes(self, index: int, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        """Score the attempts. If a group times out, only those that also time out alone count as failed."""
        outcomes = self._call(index, attempts)
        if len(attempts) == 1 or not is_timeout(outcomes[0]):
            return outcomes
        outcomes = [self._call(index, [attempt])[0] for attempt in attempts]
        # The rest go in one call, since a reward may compare the responses of a group.
        if rest := [i for i, outcome in enumerate(outcomes) if not is_timeout(outcome)]:
            for i, outcome in zip(rest, self._call(index, [attempts[i] for i in rest]), strict=True):
                outcomes[i] = outcome
        return outcomes

    def _call(self, index: int, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        seconds = self._config.timeout_seconds * len(attempts)
        slot = self._idle.get()
        try:
            try:
                reply = self._scorer(slot).call(index, attempts, seconds)
                crashed = isinstance(reply, Failure) and reply.kind == "error"
                retry = crashed and self._scorers[slot].was_signalled  # the sample may not be the cause
            except _ScorerLost:  # it died while idle, and the call never began
                retry = True
            if retry:
                reply = self._scorer(slot).call(index, attempts, seconds)
        except (_ScorerLost, InputError) as error:
            self._scorers[slot].close()
            raise RunError(f"a scorer could not be replaced: {error}") from None
        finally:
            self._idle.put(slot)
            self._check_open()
        return [reply] * len(attempts) if isinstance(reply, Failure) else reply

    def _scorer(self, slot: int) -> _ScorerProcess:
        if self._scorers[slot].closed:
            with self._lock:
                self._check_open()
                self._scorers[slot] = self._new_scorer()
        return self._scorers[slot]

    def _collect(self, by_reward: Sequence[_Calls]) -> list[Verdict]:
        outcomes = [[outcome for call in calls for outcome in call.result()] for calls in by_reward]
        return [_verdict(self._rewards, of_attempt) for of_attempt in zip(*outcomes, strict=True)]


def _for_verifiers(attempt: Attempt) -> str:
    if attempt.tagged_response is not None:
        return attempt.tagged_response
    return with_opening_tag(attempt.prompt if isinstance(attempt.prompt, str) else "", attempt.response)


def _verdict(rewards: Sequence[RewardConfig], outcomes: Sequence[RewardOutcome]) -> Verdict:
    """Combine the outcomes of all rewards for one attempt."""
    total, parts, failed = 0.0, {}, []
    for reward, outcome in zip(rewards, outcomes, strict=True):
        if isinstance(outcome, Failure):
            failed.append((reward, outcome))
            outcome = None if reward.on_failure is None else Score(reward.on_failure)
        if outcome is not None:
            total += reward.weight * outcome.value
            parts[reward.label] = outcome.value
            parts.update({f"{reward.label}/{key}": value for key, value in outcome.extras.items()})
    kind, message, labels = None, "", tuple(reward.label for reward, _ in failed)
    if failed:
        # A time-out is reported before an error, so that another reward's error cannot hide its penalty.
        reward, failure = min(failed, key=lambda f: (f[0].on_failure is not None, f[1].kind != "timeout"))
        kind, message = failure.kind, f"the reward {reward.title} {failure.cause}"
        if reward.on_failure is None:
            return Verdict(None, parts, kind, message, labels)
    if not parts:  # a 0 would penalise a sample that no reward has scored
        titles = ", ".join(reward.title for reward in rewards)
        return Verdict(None, parts, "error", f"no reward applies: None was returned by {titles}")
    if not math.isfinite(total):
        return Verdict(None, parts, "error", f"the weighted sum of {parts} overflows", labels)
    return Verdict(total, parts, kind, message, labels)
