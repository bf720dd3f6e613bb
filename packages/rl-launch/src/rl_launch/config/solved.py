"""When a group has solved its prompt, for `data.skip_solved`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_launch.config.schema import Config
    from rl_launch.results import SampleResult

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SolvedRule:
    metrics: Sequence[str]
    threshold: float
    _warned: set[str] = field(default_factory=set)

    def solves(self, group: Sequence[SampleResult]) -> bool:
        """Every sample was scored without a failure, and reached the threshold in each metric that applies.

        A metric applies if its reward scored the group. A group to which none applies is not solved.
        """
        if any(sample.failure for sample in group):
            return False
        given = dict.fromkeys(name for sample in group for name in sample.rewards)
        applying = [metric for metric in self.metrics if given.keys() & {metric, metric.partition("/")[0]}]
        for metric in applying:
            # It may be misspelt, but a reward may also return it only where it finds an answer.
            if metric not in given and metric not in self._warned:
                self._warned.add(metric)
                _log.warning(
                    "data.skip_solved.metric is %s, but a group has only %s. Such groups are not solved",
                    *(metric, ", ".join(given)),
                )
        values = [sample.rewards.get(metric) for sample in group for metric in applying]
        return bool(values) and all(value is not None and value >= self.threshold for value in values)


def solved_rule(config: Config) -> SolvedRule | None:
    """Raises `ValueError` if the config does not say what is solved, or if nothing could ever be."""
    if (settings := config.data.skip_solved) is None:
        return None
    if not config.algorithm.generates:
        raise ValueError(
            f"data.skip_solved takes no effect: {config.algorithm.name} trains on no generated responses"
        )
    if not (labels := config.reward_labels):
        raise ValueError("data.skip_solved takes effect only with rewards")
    verifiers = [reward.label for reward in config.rewards if reward.checks_correctness]
    if settings.metric:
        metrics = [settings.metric] if isinstance(settings.metric, str) else settings.metric
    else:
        formats = [reward.label for reward in config.rewards if reward.name in ("format", "regex")]
        metrics = verifiers or [label for label in labels if label not in formats]
        if not verifiers and len(metrics) != 1:
            raise ValueError(
                "data.skip_solved.metric: name the reward that says whether a sample is right,"
                f" out of {', '.join(labels)}"
            )
    for metric in metrics:
        if metric.partition("/")[0] not in labels:
            raise ValueError(f"data.skip_solved.metric: {metric!r} is none of {', '.join(labels)}")
    if settings.threshold is None and (own := [metric for metric in metrics if metric not in verifiers]):
        raise ValueError(
            f"data.skip_solved.threshold: give the least value of {own[0]} at which a sample is right,"
            " such as 1"
        )
    threshold = 1.0 if settings.threshold is None else settings.threshold
    if (capped := [metric for metric in metrics if metric in verifiers]) and not 0 < threshold <= 1:
        raise ValueError(
            f"data.skip_solved.threshold is {threshold:g}, but {capped[0]} gives 0 to 1 before its weight,"
            f" so {'no' if threshold > 1 else 'every'} prompt would be solved"
        )
    return SolvedRule(metrics, threshold)
