"""`rl_launch.evaluate`: an evaluation inside someone else's program."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_core import InputError
from rl_core.rewards import RewardConfig
from rl_launch.config import Config
from rl_launch.config.loading import as_config
from rl_launch.library import in_process
from rl_launch.signals import catching_signals
from rl_launch.tools.eval.config import load_evaluated

if TYPE_CHECKING:
    from rl_launch.tools.eval.result import Evaluation

_MAX_SAMPLES = 2**16


def evaluate(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    against: str | int | os.PathLike[str] | None = None,
    rewards: Sequence[Callable[..., Any] | Mapping[str, Any] | RewardConfig] | None = None,
    eval_dataset: Any = None,
    overrides: Sequence[str] = (),
    samples: int | None = None,
    correct_by: str | None = None,
    correct_from: float | None = None,
    responses: str | os.PathLike[str] | None = None,
) -> "Evaluation":
    """Do what `rl-launch eval` does. The result is its JSON object, and prints as its text.

    `config` is a run folder, such as `train` returns, or anything that `train` takes. `rewards` and
    `eval_dataset` take the place of its `rewards` and `data.eval`, as in `train`. `overrides` are `key=value`
    texts for a run folder or a config file. The other arguments are the command's options.

    Raises `rl_core.InputError` for a bad config or bad data, and `rl_core.RunError` for a failure while
    running.
    """
    if samples is not None and not (isinstance(samples, int) and 0 <= samples <= _MAX_SAMPLES):
        raise InputError(f"samples should be a whole number from 0 to {_MAX_SAMPLES}, but is {samples!r:.80}")
    if not isinstance(overrides, list | tuple) or not all(isinstance(each, str) for each in overrides):
        raise InputError('overrides should be a list of texts, such as ["rollout.max_new_tokens=64"]')

    def load(given: object, overrides: Sequence[str]) -> Config:
        return as_config(given, rewards, overrides=overrides, eval_dataset=eval_dataset)

    if isinstance(config, str | os.PathLike):
        loaded = load_evaluated(config if isinstance(config, str) else Path(config), overrides, load)
    elif overrides:
        raise InputError("overrides apply only to a run folder or a config file. Change the config itself")
    elif (loaded := load(config, ())).data.eval is None:
        raise InputError("data.eval is not set: give the prompts to evaluate on as eval_dataset")
    if isinstance(against, os.PathLike):  # a path is a folder, even if it is named `best`
        against = Path(against).absolute()
    with in_process(loaded) as loaded, catching_signals(embedded=True):
        from rl_launch.tools.eval import evaluation
        from rl_launch.tools.eval.result import Evaluation

        result = evaluation.evaluate(
            loaded,
            None if checkpoint is None else str(checkpoint),
            against=None if against is None else str(against),
            samples=samples,
            correct_by=correct_by,
            correct_from=correct_from,
            responses=None if responses is None else Path(responses),
        )
    return Evaluation(result)
