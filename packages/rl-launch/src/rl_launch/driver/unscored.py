"""Samples whose scoring failed: how many a run may have, and what they count as in a mean."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_core import RunError


@dataclass
class FailureTally:
    samples: int = 0
    errors: int = 0
    timeouts: int = 0
    first_message: str = ""

    def add(self, samples: Iterable[Mapping[str, Any]]) -> None:
        for sample in samples:
            self.samples += 1
            self.errors += sample.get("failure") == "error"
            self.timeouts += sample.get("failure") == "timeout"
            self.first_message = self.first_message or sample.get("message", "")

    def check(self, allowed_share: float, expected_samples: int = 0) -> None:
        """Stop if too large a share has failed: of the samples so far, or of those expected in all."""
        if (failed := self.errors + self.timeouts) > allowed_share * max(self.samples, expected_samples):
            raise RunError(
                f"scoring failed for {failed} of {self.samples} samples"
                f" ({self.errors} errors, {self.timeouts} time-outs),"
                f" and scoring.max_failure_share is {allowed_share}. The first: {self.first_message}"
            )


def with_lowest_rewards(samples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies to take means over, in which a value lost to a failure is the lowest of its kind, and at most 0.

    Responses that break a reward are rarely good ones, so leaving them out would raise the mean. What no
    sample has a value for stays missing: on an unknown scale, even 0 may be a high reward.
    """
    totals = [sample["reward"] for sample in samples if sample["reward"] is not None]
    total = min(0.0, *totals) if totals else None
    lowest: dict[str, float] = {}
    for sample in samples:
        for name, value in sample["rewards"].items():
            lowest[name] = min(value, lowest.get(name, 0.0))

    def filled(sample: dict[str, Any]) -> dict[str, Any]:
        lost = {name: low for name, low in lowest.items() if has_failed(sample, name)}
        reward = total if sample["reward"] is None else sample["reward"]
        return {**sample, "reward": reward, "rewards": lost | sample["rewards"]}

    return [filled(sample) if "failure" in sample else sample for sample in samples]


def has_failed(sample: Mapping[str, Any], name: str) -> bool:
    """Whether the reward behind `name`, a label or `label/extra`, failed on this sample."""
    return name.partition("/")[0] in sample.get("failed", ())
