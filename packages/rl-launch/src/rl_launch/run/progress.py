"""Progress: each step's main figures with the time left, and a warning when something looks wrong."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from statistics import fmean
from typing import Protocol

from rich import progress as bars
from rich.console import Console

from rl_core.data.row_set import TOO_LONG
from rl_launch.config import Config
from rl_launch.results import FRESH_GAP, gap_limit
from rl_launch.run.diagnosis import Diagnosis
from rl_launch.run.notebook import DISPLAY
from rl_launch.safe_text import escape_controls

_log = logging.getLogger(__name__)

_SHOWN = {  # each with its label in a terminal, and its format
    "reward/mean": ("reward", "{:.3f}"),
    "actor/loss": ("loss", "{:.4f}"),
    "actor/accuracy": ("accuracy", "{:.3f}"),
    "actor/margin": ("margin", "{:.3g}"),
    "response/tokens_mean": ("tokens", "{:.1f}"),
    "actor/grad_norm": ("grad norm", "{:.3g}"),
    "actor/kl": ("kl", "{:.3g}"),
    "actor/reverse_kl": ("reverse kl", "{:.4f}"),
    "time/step": ("", "{:.1f} s"),
    "eval/reverse_kl": ("eval reverse kl", "{:.4f}"),
    "eval/loss": ("eval loss", "{:.4f}"),
    "eval/accuracy": ("eval accuracy", "{:.3f}"),
    "eval/reward": ("eval reward", "{:.3f}"),
}
_OF_DATASETS = ("actor/loss", "actor/margin")  # on generated samples, these say little about progress
_FAILURES = {"reward/mean": "scoring/", "eval/reward": "eval/scoring_"}
_DROPPED = "prompts/dropped/"
_DROPPED_BY_DESIGN = ("filtered", "stale", "solved")


class Display(Protocol):
    """A terminal, or a notebook's cell."""

    def begin(self, done: int, steps: int) -> None: ...

    def show_step(self, step: int, figures: Mapping[str, str], time_left: str) -> None:
        """`figures` are by the metrics' names."""
        ...


class Progress:
    def __init__(self, config: Config, display: Display, done: int, half_precision: bool) -> None:
        self._steps, self._display = config.run.steps, display
        self._diagnosis = Diagnosis(config.run.prompts_per_step, config.algorithm.compares_within_groups)
        display.begin(done, self._steps)
        self._gap_limit = gap_limit(half_precision, config.rollout.quantization)
        self._laps: deque[float] = deque(maxlen=max(20, config.run.eval_every))
        self._last_time = time.monotonic()
        generates = config.algorithm.generates
        limit = "max_prompt_tokens" if generates else "max_tokens"
        self._limit = f"data.{limit} is {getattr(config.data, limit)}"
        self._shown = [name for name in _SHOWN if not (generates and name in _OF_DATASETS)]
        self._drops_told: dict[str, float] = {}

    def show(self, metrics: Mapping[str, float], own: Iterable[str] = (), is_last: bool = False) -> None:
        """`own` names the metrics that the user's callbacks logged."""
        step, now = int(metrics["step"]), time.monotonic()
        figures = {name: _figure(metrics, name) for name in (*self._shown, *own) if name in metrics}
        time_left = ""
        if step > 0 and not is_last:
            self._laps.append(now - self._last_time)
            time_left = f"{timedelta(seconds=round(fmean(self._laps) * (self._steps - step)))} left"
        self._last_time = now
        self._display.show_step(step, figures, time_left)
        warnings = (
            warnings_about(metrics, self._gap_limit),
            self._drops(metrics, is_last),
            self._diagnosis.after(metrics),
        )
        for warning in chain(*warnings):
            _log.warning("step %d: %s", step, warning)

    def _drops(self, metrics: Mapping[str, float], is_last: bool) -> Iterator[str]:
        """Each reason when it first occurs, whenever its count has grown tenfold, and at the last step."""
        for key, count in metrics.items():
            reason = key.removeprefix(_DROPPED)
            if not count or reason == key or reason in _DROPPED_BY_DESIGN:
                continue
            if is_last or count >= 10 * self._drops_told.get(reason, 0):
                self._drops_told[reason] = count
                limit = f" ({self._limit})" if reason == TOO_LONG else ""
                yield (
                    f"{count:,} of the {metrics['prompts/drawn']:,} training prompts drawn so far were"
                    f" dropped: {reason.replace('_', ' ')}{limit}"
                )


def _failures(metrics: Mapping[str, float], mean: str) -> tuple[float, float]:
    """The errors and the time-outs behind a mean reward."""
    return metrics.get(f"{_FAILURES[mean]}errors", 0), metrics.get(f"{_FAILURES[mean]}timeouts", 0)


def _shown_as(name: str) -> tuple[str, str]:
    return _SHOWN.get(name, (name, "{:.4g}"))


def _figure(metrics: Mapping[str, float], name: str) -> str:
    failed = sum(_failures(metrics, name)) if name in _FAILURES else 0
    return _shown_as(name)[1].format(metrics[name]) + (f" ({failed:g} unscored)" if failed else "")


def warnings_about(metrics: Mapping[str, float], largest_gap: float) -> Iterator[str]:
    gap = metrics.get(FRESH_GAP, 0.0)
    if not gap <= largest_gap:
        yield (
            f"{FRESH_GAP} is {gap:.3g}, where rounding explains up to {largest_gap}."
            " The rollout engine's weights may be stale or wrongly mapped"
        )
    for role in ("actor", "critic"):
        if skipped := metrics.get(f"{role}/skipped_updates"):
            yield f"{skipped:g} of the {role}'s updates were skipped, since their gradient was not finite"
    for mean, folder in (("reward/mean", "samples"), ("eval/reward", "evaluations")):
        errors, timeouts = _failures(metrics, mean)
        if errors or timeouts:
            yield f"scoring had {errors:g} errors and {timeouts:g} time-outs; see the run's {folder} folder"


class _TerminalDisplay:
    def __init__(self, bar: bars.Progress) -> None:
        self._bar, self._task, self._steps = bar, bar.add_task(""), 0

    def begin(self, done: int, steps: int) -> None:
        self._steps = steps
        self._bar.update(self._task, completed=done, total=steps)

    def show_step(self, step: int, figures: Mapping[str, str], time_left: str) -> None:
        parts = [f"step {step:{len(str(self._steps))}}/{self._steps}"]
        parts += [f"{_shown_as(name)[0]} {figure}".lstrip() for name, figure in figures.items()]
        line = escape_controls("  ".join(filter(None, [*parts, time_left])))
        self._bar.console.print(line, markup=False, emoji=False, soft_wrap=True)
        self._bar.update(self._task, completed=step)


@contextmanager
def showing_progress(config: Config, done: int, half_precision: bool) -> Iterator[Progress]:
    if notebook := DISPLAY.get():
        yield Progress(config, notebook, done, half_precision)
        return
    console = Console(highlight=False)
    columns = (bars.SpinnerColumn(), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        yield Progress(config, _TerminalDisplay(bar), done, half_precision)
