"""The findings as text for a person."""

from collections.abc import Iterator, Mapping

from rl_launch.checking.gold import GoldMiss, GoldReport
from rl_launch.checking.overlap import OverlapReport
from rl_launch.checking.survey import SplitReport
from rl_launch.config import Config
from rl_launch.terminal import inert

_QUOTED_CHARACTERS = 100


def format_reports(config: Config, reports: Mapping[str, SplitReport]) -> str:
    lines = [line for split in reports for line in (*_format_split(config, split, reports), "")]
    first = reports["train"].first
    lines += ["The first prompt, as the model reads it:"]
    lines += [f"  | {line}" for line in str(first["prompt"]).split("\n")]
    lines += ["It has no gold answer." if first["answer"] is None else f"Its gold answer: {first['answer']}"]
    if config.reward_model:
        lines += ["", "The reward model was not run, since that takes its weights."]
    return inert("\n".join(lines))


def _format_split(config: Config, split: str, reports: Mapping[str, SplitReport]) -> Iterator[str]:
    report = reports[split]
    about = "" if report.checked == report.rows else "about "
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in report.dropped_by_reason.items())
    yield f"data.{split}: {report.rows:,} rows, {about}{report.dropped:,} dropped" + (
        reasons and f" ({reasons})"
    )
    if about:
        yield f"  from a random sample of {report.checked:,} rows; --all reads every row"
    if split == "eval" and config.data.max_eval_prompts:
        yield f"  a run evaluates on the first {config.data.max_eval_prompts:,} that are kept"
    tokens = ", ".join(f"{name} {count:,}" for name, count in report.prompt_tokens.items())
    yield f"  prompt tokens: {tokens} (data.max_prompt_tokens is {config.data.max_prompt_tokens:,})"
    if overlap := report.also_in_train:
        yield from _format_overlap(overlap, whole=all(own.checked == own.rows for own in reports.values()))
    for label, gold in report.rewards.items():
        yield f"  reward {label}: {_format_gold(gold)}"
        yield from (f"    {_format_miss(miss)}" for miss in gold.misses)


def _format_overlap(overlap: OverlapReport, whole: bool) -> Iterator[str]:
    count = (
        f"{overlap.rows:,}" if whole else f"{overlap.rows:,} among the rows read; --all compares every row"
    )
    yield f"  prompts that are also in data.train: {count}"
    yield from (f"    {pair['eval']} is {pair['train']}" for pair in overlap.examples)


def _format_gold(gold: GoldReport) -> str:
    if not gold.tried:
        return "reads no gold answer, so it was not tried"
    form = _quoted(next(iter(gold.posed_as)))
    if gold.uses_answers:
        posed = "posed as" if len(gold.posed_as) == 1 else "mostly posed as"
        parts = [f"{gold.full:,} of {gold.tried:,} gold answers earn full reward, {posed} {form}"]
    else:
        parts = [f"there are no gold answers; it was run on {gold.tried:,} rows with the response {form}"]
    parts += [f"it does not apply to {gold.not_applicable:,}"] if gold.not_applicable else []
    parts += [f"it failed on {gold.failed:,}"] if gold.failed else []
    return "; ".join(parts)


def _format_miss(miss: GoldMiss) -> str:
    gold = "" if miss.answer is None else f"against {_quoted(miss.answer)}, "
    result = f"earns {miss.reward:g}" if miss.error is None else f"fails: it {miss.error:.300}"
    return f"{miss.row}: {gold}{_quoted(miss.response)} {result}"


def _quoted(text: str) -> str:
    shortened = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
    return '"' + shortened.replace("\n", "\\n") + '"'
