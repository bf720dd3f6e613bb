"""A pool of subprocesses that run rewards under a time limit."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from rl_core.errors import InputError, RunError
from rl_core.rewards.concurrent_scorer import ConcurrentScorer
from rl_core.rewards.config import CONCURRENT_CALLS, RewardConfig, ScoringConfig
from rl_core.rewards.extraction import with_opening_tag
from rl_core.rewards.records import (
    Attempt,
    CallStyle,
    Failure,
    RewardOutcome,
    Score,
    Unscored,
    Verdict,
    is_timeout,
)
from rl_core.rewards.scorer_process import ScorerLost, ScorerProcess

_Outcomes = Future[list[RewardOutcome]]
_T = TypeVar("_T")


class ScoringPool:
    """Runs rewards under a time limit. If a scorer process times out or crashes, only that call fails.

    Plain rewards share `config.processes` scorers, and each async reward has a `ConcurrentScorer`.
    """

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        config: ScoringConfig,
        *,
        episodes: bool = False,
        environment: bool = False,
        rank: int = 0,
        pools: int = 1,
    ) -> None:
        """Start the scorers and wait for them. Raises `InputError` if a reward cannot be loaded.

        `episodes` and `environment` say whether attempts will have `messages` and an `environment`. This is
        number `rank` of `pools` pools, which divide each reward's `max_concurrent_calls` between them.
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
        self._rank, self._pools = rank, pools
        self._threads = ThreadPoolExecutor(config.processes, thread_name_prefix="scoring")
        self._lock = threading.Lock()  # no scorer starts and no call is queued once the pool is closed
        self._closed = False
        self._scorers: list[ScorerProcess] = []
        self._idle: SimpleQueue[int] = SimpleQueue()
        self._concurrent: dict[int, ConcurrentScorer] = {}
        self._styles: dict[int, CallStyle] = {}
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    @property
    def has_async_rewards(self) -> bool:
        return bool(self._concurrent)

    def is_async(self, index: int) -> bool:
        return index in self._concurrent

    def per_group(self, index: int) -> bool:
        """Whether a call of the reward at `index` takes a whole group."""
        return self._styles[index].per_group

    def score(self, groups: Sequence[Sequence[Attempt]]) -> list[list[Verdict]]:
        """Return a verdict for each attempt, in the order given. This is thread-safe."""
        verdicts = self.submit(groups)
        try:
            return verdicts.result()
        finally:
            verdicts.cancel()  # after an interrupt, this drops the calls that are queued

    def submit(self, groups: Sequence[Sequence[Attempt]]) -> Future[list[list[Verdict]]]:
        """Start to `score`, and return at once."""
        with self._lock:
            self._check_open()
            calls = [[self._submit(index, group) for index in range(len(self._rewards))] for group in groups]

        def verdicts(group: Sequence[Attempt], by_reward: Sequence[_Outcomes]) -> list[Verdict]:
            outcomes = zip(*(call.result() for call in by_reward), strict=True)
            return [
                _verdict(self._rewards, a.data_source, own) for a, own in zip(group, outcomes, strict=True)
            ]

        every_call = [call for of_group in calls for call in of_group]
        return _after(every_call, lambda: list(map(verdicts, groups, calls)))

    def outcome(self, index: int, attempt: Attempt) -> RewardOutcome:
        """Score one attempt with only the reward at `index`."""
        return self.submit_outcomes(index, [attempt]).result()[0]

    def submit_outcomes(self, index: int, group: Sequence[Attempt]) -> _Outcomes:
        """Start to score a group with only the reward at `index`. Where it does not apply, it gives None."""
        with self._lock:
            self._check_open()
            call = self._submit(index, group)
        return _after([call], lambda: [None if isinstance(o, Unscored) else o for o in call.result()])

    def close(self) -> None:
        """Kill the scorers. A `score` in progress raises `RunError`."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for scorer in self._scorers:
            scorer.kill()
        for concurrent in self._concurrent.values():
            concurrent.close()
        self._threads.shutdown(cancel_futures=True)
        for scorer in self._scorers:
            scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        for index, reward in enumerate(self._rewards):
            if reward.name == "judge":
                self._add_concurrent(index)
        # Only loading a user's function tells whether it is async.
        for slot in range(self._config.processes if self._plain_rewards() else 0):
            self._scorers.append(self._new_scorer())
            self._idle.put(slot)
        try:
            for scorer in self._scorers:
                self._styles |= scorer.wait_until_ready()
            for index in [index for index, style in self._styles.items() if style.is_async]:
                self._add_concurrent(index)
            while self._scorers and not self._plain_rewards():
                self._scorers.pop().close()
            self._styles |= {index: concurrent.start() for index, concurrent in self._concurrent.items()}
        except ScorerLost as lost:
            titles = ", ".join(reward.title for reward in self._rewards)
            raise InputError(f"rewards: the process loading {titles} {lost}") from None

    def _plain_rewards(self) -> dict[int, RewardConfig]:
        return {index: reward for index, reward in enumerate(self._rewards) if index not in self._concurrent}

    def _new_scorer(self) -> ScorerProcess:
        return ScorerProcess(self._plain_rewards(), self._example, self._config.startup_timeout_seconds)

    def _add_concurrent(self, index: int) -> None:
        reward = self._rewards[index]
        share = len(range(self._rank, reward.max_concurrent_calls or CONCURRENT_CALLS, self._pools))
        self._concurrent[index] = ConcurrentScorer(
            index, reward, self._example, self._config.startup_timeout_seconds, limit=max(1, share)
        )

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("the scoring pool is closed")

    def _submit(self, index: int, group: Sequence[Attempt]) -> _Outcomes:
        reward = self._rewards[index]
        applies = [reward.applies_to(attempt.data_source) for attempt in group]
        sent = [_to_send(reward, attempt) for attempt, own in zip(group, applies, strict=True) if own]
        batches = [sent] if sent and self.per_group(index) else [[attempt] for attempt in sent]
        if self.is_async(index):
            calls = [self._submit_concurrent(index, batch) for batch in batches]
        else:
            calls = [self._threads.submit(self._outcomes, index, batch) for batch in batches]

        def in_order() -> list[RewardOutcome]:
            outcomes = (outcome for call in calls for outcome in call.result())
            return [next(outcomes) if own else None for own in applies]

        return _after(calls, in_order)

    def _outcomes(self, index: int, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        outcomes = self._call(index, attempts)
        return self._without_slow_ones(index, attempts) if _group_timed_out(outcomes) else outcomes

    def _submit_concurrent(self, index: int, attempts: Sequence[Attempt]) -> _Outcomes:
        result: _Outcomes = Future()

        def finish(call: _Outcomes) -> None:
            if call.exception() is None and _group_timed_out(call.result()):
                # This runs in the scorer's own thread, which must not wait for further calls.
                again = partial(self._without_slow_ones, index, attempts)
                threading.Thread(target=_resolve, args=(result, again), daemon=True).start()
            else:
                _resolve(result, call.result)

        self._start_call(index, attempts).add_done_callback(finish)
        return result

    def _without_slow_ones(self, index: int, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        """Score a group that timed out again. Only those that also time out alone count as failed."""
        outcomes = [alone for (alone,) in self._call_each(index, [[attempt] for attempt in attempts])]
        # The rest go in one call, since a reward may compare the responses of a group.
        if rest := [i for i, outcome in enumerate(outcomes) if not is_timeout(outcome)]:
            (together,) = self._call_each(index, [[attempts[i] for i in rest]])
            for i, outcome in zip(rest, together, strict=True):
                outcomes[i] = outcome
        return outcomes

    def _call_each(self, index: int, batches: Sequence[Sequence[Attempt]]) -> list[list[RewardOutcome]]:
        if not self.is_async(index):
            return [self._call(index, batch) for batch in batches]
        calls = [self._start_call(index, batch) for batch in batches]
        return [call.result() for call in calls]

    def _start_call(self, index: int, attempts: Sequence[Attempt]) -> _Outcomes:
        seconds = self._rewards[index].call_seconds(self._config, len(attempts))
        call = self._concurrent[index].submit(attempts, seconds)
        return _after([call], lambda: self._read_reply(index, len(attempts), call.result()))

    def _call(self, index: int, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        seconds = self._rewards[index].call_seconds(self._config, len(attempts))
        slot = self._idle.get()
        try:
            try:
                reply = self._scorer(slot).call(index, attempts, seconds)
                crashed = isinstance(reply, Failure) and reply.kind == "error"
                retry = crashed and self._scorers[slot].was_signalled  # the sample may not be the cause
            except ScorerLost:  # it died while idle, and the call never began
                retry = True
            if retry:
                reply = self._scorer(slot).call(index, attempts, seconds)
        except (ScorerLost, InputError) as error:
            self._scorers[slot].close()
            raise RunError(f"a scorer could not be replaced: {error}") from None
        finally:
            self._idle.put(slot)
            self._check_open()
        return self._read_reply(index, len(attempts), reply)

    def _scorer(self, slot: int) -> ScorerProcess:
        if self._scorers[slot].closed:
            with self._lock:
                self._check_open()
                self._scorers[slot] = self._new_scorer()
        return self._scorers[slot]

    def _read_reply(
        self, index: int, count: int, reply: list[RewardOutcome] | Failure
    ) -> list[RewardOutcome]:
        if not isinstance(reply, Failure):
            return reply
        return [Failure("error", reply.cause) if self._rewards[index].timeout_is_error else reply] * count


def _after(futures: Sequence[Future[Any]], compute: Callable[[], _T]) -> Future[_T]:
    """The future of `compute()`, which runs once all `futures` are done. If it ends early, so do they."""
    result: Future[_T] = Future()
    lock, waiting = threading.Lock(), len(futures)

    def count_down(future: Future[Any]) -> None:
        nonlocal waiting
        has_failed = future.cancelled() or future.exception() is not None
        with lock:
            is_last = waiting == 1 or (has_failed and waiting > 0)
            waiting = 0 if is_last else waiting - 1
        if is_last:
            _resolve(result, future.result if has_failed else compute)

    def cancel_the_rest(_: Future[_T]) -> None:
        for future in futures:
            future.cancel()

    result.add_done_callback(cancel_the_rest)
    for future in futures:
        future.add_done_callback(count_down)
    if not futures:
        _resolve(result, compute)
    return result


def _resolve(future: Future[_T], compute: Callable[[], _T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(compute())
    except CancelledError:
        future.set_exception(RunError("the scoring pool is closed"))
    except Exception as error:
        future.set_exception(error)


def _group_timed_out(outcomes: Sequence[RewardOutcome]) -> bool:
    return len(outcomes) > 1 and is_timeout(outcomes[0])


def _to_send(reward: RewardConfig, attempt: Attempt) -> Attempt:
    """What the reward reads of the attempt, in types that can be pickled."""
    if reward.name in (None, "judge"):
        tagged = _for_verifiers(attempt) if reward.name else attempt.tagged_response
        ids, fields = list(attempt.response_ids), dict(attempt.fields)
        return replace(attempt, response_ids=ids, fields=fields, tagged_response=tagged)
    # The other verifiers read only the response and the answer, and a row may hold large images.
    fields = dict(attempt.fields) if reward.name == "code" else {}
    return Attempt("", _for_verifiers(attempt), answer=attempt.answer, fields=fields)


def _for_verifiers(attempt: Attempt) -> str:
    if attempt.tagged_response is not None:
        return attempt.tagged_response
    return with_opening_tag(attempt.prompt if isinstance(attempt.prompt, str) else "", attempt.response)


def _verdict(rewards: Sequence[RewardConfig], data_source: str, outcomes: Sequence[RewardOutcome]) -> Verdict:
    """Combine the outcomes of all rewards for one attempt."""
    total, parts, notes, failed = 0.0, {}, {}, []
    for reward, outcome in zip(rewards, outcomes, strict=True):
        if isinstance(outcome, Failure):
            failed.append((reward, outcome))
            outcome = None if reward.on_failure is None else Score(reward.on_failure)
        if isinstance(outcome, Score):
            total += reward.weight * outcome.value
            parts[reward.label] = outcome.value
        if outcome is not None:
            parts.update({f"{reward.label}/{key}": value for key, value in outcome.extras.items()})
            notes.update({f"{reward.label}/{key}": value for key, value in outcome.notes.items()})
    verdict = Verdict(None, parts, failed=tuple(reward.label for reward, _ in failed), notes=notes)
    if failed:
        # A time-out is reported before an error, so that another reward's error cannot hide its penalty.
        reward, failure = min(failed, key=lambda f: (f[0].on_failure is not None, f[1].kind != "timeout"))
        verdict = replace(verdict, failure=failure.kind, message=f"the reward {reward.title} {failure.cause}")
        if reward.on_failure is None:
            return verdict
    if not any(reward.label in parts for reward in rewards):  # a 0 would penalise a sample that none scored
        if titles := ", ".join(reward.title for reward in rewards if reward.applies_to(data_source)):
            return replace(
                verdict, failure="error", message=f"no reward applies: None was returned by {titles}"
            )
        return replace(verdict, failure="error", message=f"no reward applies to the source {data_source!r}")
    if not math.isfinite(total):
        return replace(verdict, failure="error", message=f"the weighted sum of {parts} overflows")
    return replace(verdict, reward=total)
