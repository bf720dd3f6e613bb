"""An evaluation's result, as Python code and a notebook see it."""

from typing import Any, cast

from rl_launch.tools.eval.comparison import Difference, describe_comparison
from rl_launch.tools.eval.summary import describe


class Evaluation(dict[str, Any]):
    """The object that `rl-launch eval --json` prints. It shows itself as that command's text."""

    @property
    def reward(self) -> float | None:
        """The mean reward of the greedy responses."""
        return self.get("eval/reward")

    @property
    def accuracy(self) -> float | None:
        """The share of greedy responses that are correct, if a reward says which those are."""
        figure = self["all"]["greedy"].get("accuracy") if "all" in self else None
        return float(figure["value"]) if figure else None

    @property
    def loss(self) -> float | None:
        """The held-out loss of `sft` or `offline_dpo`."""
        return self.get("eval/loss")

    @property
    def difference(self) -> Difference | None:
        """With `against`, the paired difference in `reward`; or without rewards, in the held-out loss."""
        paired = self.get("difference", {})
        found = (
            paired["all"]["greedy"]["reward"] if "all" in paired else paired.get("held_out", {}).get("all")
        )
        return cast(Difference | None, found)

    def __repr__(self) -> str:
        return describe_comparison(self) if "against" in self else describe(self)
