"""When a group has solved its prompt, for `data.skip_solved`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rl_core import RunError

if TYPE_CHECKING:
    from rl_launch.config.schema import Config
    from rl_launch.results import SampleResult


@dataclass(frozen=True)
class SolvedRule:
    metrics: Sequence[str]
    threshold: float

    def solves(self, group: Sequence[SampleResult]) -> bool:
        """Every sample was scored without a failure, and reached the threshold in each metric that it has.

        A reward for other sources gives it none. A sample without any is not solved.
        """
        scored = [sample.rewards for sample in group if not sample.failure]
        for metric in self.metrics:
            label = metric.partition("/")[0]
            if any(label in own for own in scored) and not any(metric in own for own in scored):
                found = ", ".join(scored[0])
                raise RunError(f"data.skip_solved.metric is {metric}, but the rewards give only {found}")
        given = [metric for metric in self.metrics if any(metric in own for own in scored)]
        return (
            bool(given)
            and len(scored) == len(group)
            and all(metric in own and own[metric] >= self.threshold for own in scored for metric in given)
        )


def solved_rule(config: Config) -> SolvedRule | None:
    """Raises `ValueError` if the config does not say what is solved, or if nothing could ever be."""
    if (settings := config.data.skip_solved) is None:
        return None
    if not config.algorithm.generates:
        raise ValueError(
            f"data.skip_solved takes no effect: {config.algorithm.name} trains on no generated responses"
        )
    labels = [reward.label for reward in config.rewards]
    labels += [config.reward_model.label] if config.reward_model else []
    labels += [config.agent.reward_label] if config.agent and config.agent.reward_label else []
    if not labels:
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
