"""The reports of `check` as JSON and as text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from rl_launch.config import Config
from rl_launch.safe_text import escape_controls
from rl_launch.tools.check.agent import AgentReport
from rl_launch.tools.check.gold import GoldMiss, GoldReport
from rl_launch.tools.check.judge import JudgeReport
from rl_launch.tools.check.splits import CheckReport, OverlapReport, SplitReport

_QUOTED_CHARACTERS, _SHOWN_TRIALS = 100, 10


def as_object(config: Config, checked: CheckReport) -> dict[str, Any]:
    found = {split: asdict(report) for split, report in checked.splits.items()}
    del found["train"]["also_in_train"]
    for own in found.values():
        if len(own["sources"]) == 1:
            del own["sources"]
    for own in found.values() if config.algorithm.generates else ():
        own["prompt_tokens"] = own.pop("tokens")
        del own["cut"]
    adapters = {role: asdict(adapter) for role, adapter in checked.adapters.items()}
    found |= {"agent": asdict(checked.agent)} if checked.agent else {}
    if branch := checked.branch:
        parent = {"parent": str(branch.parent.run), "step": branch.parent.step}
        found["branch"] = parent | {"kept": branch.kept, "left": branch.left}
    if checked.judges:
        found["judges"] = {label: asdict(judge) for label, judge in checked.judges.items()}
    return found | ({"adapters": adapters} if adapters else {})


def as_text(config: Config, checked: CheckReport) -> str:
    reports, lines = checked.splits, [str(checked.branch), ""] if checked.branch else []
    for role, adapter in checked.adapters.items():
        base = ", whose weights have 4 bits" if adapter.quantized else ""
        size = f"{adapter.parameters:,} parameters on {adapter.matrices:,} matrices"
        lines += [f"{role.prefix}model.lora: {size}{base}", ""]
    lines += [*_format_agent(checked.agent), ""] if checked.agent else []
    lines += [line for split in reports for line in (*_format_split(config, split, reports), "")]
    lines += [line for label, judge in checked.judges.items() for line in (*_format_judge(label, judge), "")]
    first = reports["train"].first
    if checked.agent and checked.agent.program:
        lines += ["The program gets each row, and writes its own prompts."]
    elif config.algorithm.generates:
        lines += ["The first prompt, as the model reads it:", *_indented(first["prompt"])]
        if checked.agent and checked.agent.environments and (added := checked.agent.environments[0].reset):
            lines += ["The environment's reset adds this to its last message:", *_indented(added)]
        lines += [
            "It has no gold answer." if first["answer"] is None else f"Its gold answer: {first['answer']}"
        ]
    else:
        lines += _format_samples(first["samples"], is_pair=config.algorithm.row_kind == "preference")
    if config.reward_model:
        lines += ["", "The reward model was not run, since that takes its weights."]
    return escape_controls("\n".join(lines))


def _format_agent(agent: AgentReport) -> Iterator[str]:
    if agent.program:
        yield f"agent.program: {agent.program} loads; it was not run"
    if agent.tools:
        yield f"agent: {len(agent.tools):,} tool(s), called in the {agent.tool_format} format; none was run"
    for tool in (schema["function"] for schema in agent.tools):
        arguments = ", ".join(tool.get("parameters", {}).get("properties", ()))
        yield f"  {tool['name']}({arguments}): {_quoted(tool['description'])}"
    for environment in agent.environments:
        form = "reset and step" if environment.form == "step" else "methods as tools"
        reward = "gives its own reward" if environment.gives_reward else "gives no reward"
        named = "" if environment.name is None else f" {environment.name!r}"
        yield f"agent.environment{named}: {form}; it {reward}"
        if environment.reward_error:
            yield f"  straight after reset, {environment.reward_error}"
        yield f"  rewards can read: {', '.join(environment.attributes) or 'no attribute'}"
    for after, forks in agent.forks.items():
        effect = "rewrites the turn before, so an episode forks" if forks else "only appends"
        yield f"after a {after.replace('_', ' ')}, the chat template {effect}"


def _format_judge(label: str, judge: JudgeReport) -> Iterator[str]:
    calls = judge.calls
    amount = "at least " * bool(calls.lower_bound) + "about " * calls.estimated + f"{calls.total:,}"
    yield f"reward {label}: the whole run will make {amount} calls to the judge"
    yield f"  {calls.training:,} in training, and {calls.evaluation:,} in {calls.evaluations:,} evaluation(s)"
    if calls.lower_bound:
        yield f"  there will be more if {calls.lower_bound}"
    yield f"  check made one test request and tried {judge.tried:,} row(s); --judge-calls N tries more"
    if len(judge.trials) > _SHOWN_TRIALS:
        rewards = [trial.reward for trial in judge.trials if trial.reward is not None]
        mean = f", and the others earn {fmean(rewards):.3g} on average" if rewards else ""
        yield f"  {len(judge.trials) - len(rewards):,} responses failed{mean}; --json lists them all"
    for trial in judge.trials[:_SHOWN_TRIALS]:
        if trial.reward is None:
            yield f"    {trial.row}: {_quoted(trial.response)} fails: it {trial.error}"
        else:
            yield f"    {trial.row}: {_quoted(trial.response)} earns {trial.reward:.3g}"
            yield from [f"      {_quoted(trial.reason)}"] if trial.reason else []


def _format_samples(samples: Sequence[Sequence[Mapping[str, Any]]], is_pair: bool) -> Iterator[str]:
    yield "The first row, as the model reads it. Trained tokens are between [[ and ]]:"
    for place, pieces in enumerate(samples):
        if len(samples) > 1:
            yield (
                f"  {('chosen', 'rejected')[place]}" if is_pair else f"  sample {place + 1} of {len(samples)}"
            )
        yield from _indented("".join(f"[[{p['text']}]]" if p["trained"] else p["text"] for p in pieces))


def _indented(text: str) -> list[str]:
    return [f"  | {line}" for line in text.split("\n")]


def _format_split(config: Config, split: str, reports: Mapping[str, SplitReport]) -> Iterator[str]:
    report = reports[split]
    about = "" if report.checked == report.rows else "about "
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in report.dropped_by_reason.items())
    yield (
        f"data.{split}: {report.rows:,} rows, {about}{report.dropped:,} dropped"
        + (reasons and f" ({reasons})")
        + (f", {about}{report.cut:,} cut" if report.cut else "")
    )
    if about:
        yield f"  from a random sample of {report.checked:,} rows; --all reads every row"
    if len(report.sources) > 1:
        for source in report.sources:
            weight = "" if source.weight is None else f" (weight {source.weight:g})"
            yield (
                f"  source {source.name}: {source.rows:,} rows, {about}{source.dropped:,} dropped,"
                f" {100 * source.share:.3g}% of {'training' if split == 'train' else 'those kept'}{weight}"
            )
    if split == "train" and (epochs := config.run.epochs):
        steps = config.run.in_steps(report.rows - report.dropped).steps
        yield f"  run.epochs is {epochs:g}, which makes {about}{steps:,} step(s)"
    if split == "eval" and config.data.max_eval_prompts:
        yield f"  a run evaluates on the first {config.data.max_eval_prompts:,} that are kept"
    tokens = ", ".join(f"{name} {count:,}" for name, count in report.tokens.items())
    if config.algorithm.generates:
        yield f"  prompt tokens: {tokens} (data.max_prompt_tokens is {config.data.max_prompt_tokens:,})"
    else:
        yield f"  tokens: {tokens} (data.max_tokens is {config.data.max_tokens:,})"
    if overlap := report.also_in_train:
        whole = all(own.checked == own.rows for own in reports.values())
        yield from _format_overlap(overlap, "prompts" if config.algorithm.generates else "rows", whole)
    for label, gold in report.rewards.items():
        is_own = any(reward.label == label and reward.path for reward in config.rewards)
        if not gold.applies:
            yield f"  reward {label}: none of the rows read is of its sources"
        elif gold.capped:
            yield f"  reward {label}: {_format_gold(gold) if gold.tried else 'it loads'}"
            yield (
                f"    it is async and may call a paid API, so it was tried on only {gold.tried:,} row(s);"
                " --judge-calls N tries more"
            )
        elif not (is_own and config.agent and config.agent.environment):
            yield f"  reward {label}: {_format_gold(gold)}"
        elif gold.tried:
            yield f"  reward {label}: {'fails' if gold.failed else 'runs'} straight after reset"
        yield from (f"    {_format_miss(miss)}" for miss in gold.misses)


def _format_overlap(overlap: OverlapReport, noun: str, whole: bool) -> Iterator[str]:
    count = (
        f"{overlap.rows:,}" if whole else f"{overlap.rows:,} among the rows read; --all compares every row"
    )
    yield f"  {noun} that are also in data.train: {count}"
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
