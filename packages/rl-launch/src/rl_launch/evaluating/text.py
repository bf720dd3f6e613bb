"""The result as text for a person."""

from collections.abc import Iterator, Mapping
from typing import Any

from rl_launch.evaluating.estimates import Estimate
from rl_launch.evaluating.outcomes import Outcome
from rl_launch.terminal import inert

_OUTCOMES = (Outcome.CORRECT, Outcome.WRONG, Outcome.TRUNCATED, Outcome.BAD_FORMAT, Outcome.UNSCORED)


def describe(result: Mapping[str, Any]) -> str:
    weights, sampling, correct = result["weights"], result["sampling"], result["correct"]
    lines = [
        f"{'Model' if weights['step'] is None else 'Checkpoint'} {weights['path']}",
        f"Correct means {' or '.join(correct['by'])} >= {correct['from']:g}."
        f" In brackets: {result['confidence']:.0%} intervals over prompts.",
    ]
    titles = {
        "greedy": "greedy",
        "sampled": f"{sampling['samples_per_prompt']} per prompt at temperature {sampling['temperature']:g}",
    }
    blocks = list(result["sources"].items())
    for name, source in blocks + [("All sources", result["all"])] * (len(blocks) > 1):
        lines += ["", f"{name}: {source['prompts']:,} prompt{'s' * (source['prompts'] != 1)}"]
        for side, title in titles.items():
            if source[side]:
                lines += _side(title, source[side], source["prompts"])
    return inert("\n".join(lines))


def _side(title: str, figures: Mapping[str, Any], prompts: int) -> Iterator[str]:
    counts = (f"{figures['outcomes'][outcome]:,} {outcome.replace('_', ' ')}" for outcome in _OUTCOMES)
    yield f"  {title}: {', '.join(counts)}"
    for name, figure in figures.items():
        if name in ("reward", "accuracy") or "@" in name:
            yield f"    {name:<9} {_estimate(figure, prompts)}"


def _estimate(estimate: Estimate, prompts: int) -> str:
    if estimate["value"] is None:
        return "too few responses were scored"
    interval = "" if estimate["low"] is None else f"  [{estimate['low']:.3f}, {estimate['high']:.3f}]"
    fewer = "" if estimate["prompts"] == prompts else f"  from {estimate['prompts']:,} of the prompts"
    return f"{estimate['value']:.3f}{interval}{fewer}"
