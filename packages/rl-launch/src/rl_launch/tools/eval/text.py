"""The result as text for a person."""

from collections.abc import Iterator, Mapping
from typing import Any

from rl_launch.safe_text import escape_controls
from rl_launch.tools.eval.estimates import Estimate


def describe(result: Mapping[str, Any]) -> str:
    weights, sampling, correct = result["weights"], result["sampling"], result["correct"]
    lines = [
        f"{'Model' if weights['step'] is None else 'Checkpoint'} {weights['path']}",
        f"No response is called correct: {correct['doubt']}."
        if correct["doubt"]
        else f"Correct means {' or '.join(correct['by'])} >= {correct['from']:g}.",
        f"In brackets: {result['confidence']:.0%} intervals over prompts.",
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
    return escape_controls("\n".join(lines))


def _side(title: str, figures: Mapping[str, Any], prompts: int) -> Iterator[str]:
    counts = (f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in figures["outcomes"].items())
    yield f"  {title}: {', '.join(counts)}"
    rows = [
        ("reward", figures["reward"]),
        *((f"  {label}", figure) for label, figure in figures["rewards"].items()),
        *((name, figure) for name, figure in figures.items() if name == "accuracy" or "@" in name),
    ]
    width = max(9, *(len(name) for name, _ in rows))
    for name, figure in rows:
        yield f"    {name:<{width}} {_estimate(figure, prompts)}"


def _estimate(estimate: Estimate, prompts: int) -> str:
    if estimate["value"] is None:
        return "no response was scored"
    interval = "" if estimate["low"] is None else f"  [{estimate['low']:.3f}, {estimate['high']:.3f}]"
    fewer = "" if estimate["prompts"] == prompts else f"  from {estimate['prompts']:,} of the prompts"
    return f"{estimate['value']:.3f}{interval}{fewer}"
