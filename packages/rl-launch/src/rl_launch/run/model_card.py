"""An export's README.md, which says how the model was trained.

It is meant to be published, so it shows only the settings that are listed here, and no text that holds an
address, a path or a key. It is made from the run folder's files alone, so one step always gets the same card.
"""

import json
import logging
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from rl_core.callables import IN_PYTHON
from rl_core.config import IN_MEMORY
from rl_launch.config.loading import PROVENANCE
from rl_launch.config.references import holds_key, is_private, leaves
from rl_launch.run.identity import affects_scores, affects_training, is_from_environment
from rl_launch.run.record import (
    ADAPTER_FOLDER,
    CARD,
    MODEL_FOLDER,
    RunRecord,
    metric_lines,
    read_record,
    stored_config,
)
from rl_launch.safe_text import escape_controls

_BESIDE_THE_USERS = "TRAINING.md"
_SETTINGS = re.compile(
    r"algorithm\.(?!name$).*|model\.(dtype|quantization|freeze|lora\.(rank|alpha|rslora|targets))"
    r"|trainer\.(backend|lr|betas|weight_decay|max_grad_norm|warmup_steps|decay|decay_steps|min_lr)"
    r"|rollout\.(backend|max_new_tokens|temperature|top_k|top_p|min_p|stop)|agent\.max_turns"
    r"|data\.(max_prompt_tokens|max_tokens|system_prompt|suffix|prompt_template|skip_solved\b.*)"
    r"|run\.(prompts_per_step|seed)"
)
_DATA_FILES = re.compile(r"data\.train(\.\d+)?(\.path)?")
_NAMES = re.compile(rf"{_DATA_FILES.pattern}|(data\.train(\.\d+)?|rewards\.\d+)\.(name|function|label)")
_OF_ANY_ALGORITHM = re.compile(r"algorithm\.(samples_per_prompt|advantage|loss|clip_\w+|kl_coef|beta)")
_UNUSED_WITHOUT_ROLLOUTS = re.compile(r"rollout\..*|data\.max_prompt_tokens")
_FIGURES = re.compile(r"eval/(?!scoring_|agent/|tokens_max$).*")
_LOCATION = re.compile(
    r"\w://|(?<![\w<>/.)\]}])(~|\.\.?)?/[\w.-]+/|^~?/\w|\b[A-Za-z]:\\"  # a URL, or a path
    r"|\b(localhost|\d{1,3}(\.\d{1,3}){3})\b|\b[\w-]+(\.[A-Za-z][\w-]*)+:\d{2,5}\b"  # a host
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MAX_CHARACTERS, _MAX_ROWS = 1000, 100
_WITHHELD = "(not shown)"
_log = logging.getLogger(__name__)


def write_card(export: Path, run: Path, step: int, *, adapter: bool, own: bool = False) -> None:
    """Add the card to `export`. The run's `own` export joins a folder, where the user's README.md stays."""
    record, name = read_record(run), CARD
    place, earlier = (run / ADAPTER_FOLDER, record.adapter) if adapter else (run / MODEL_FOLDER, record.model)
    if own and (place / CARD).exists() and not (earlier and earlier.wrote(place, CARD)):
        name = _BESIDE_THE_USERS
        _log.info("%s is yours, so the new model card is %s beside it", place / CARD, name)
    (export / name).write_text(_card(run, record, step, adapter), encoding="utf-8")


def _card(run: Path, record: RunRecord, step: int, adapter: bool) -> str:
    settings = record.settings_at(step)
    algorithm = _code(settings.get("algorithm.name"))
    base, hub_base = _model(settings, "model"), _hub_model(settings, "model")
    in_start = record.parent is not None and MODEL_FOLDER in record.parent.stands_for
    if record.parent and in_start:  # `model.path` is the parent's weights
        first = record.parent.base
        hub_base = first if _HUB_ID.fullmatch(first) else None
        base = _code(hub_base) if hub_base else _file(first)
    what = "A LoRA adapter" if adapter else "A model"
    merged = " Its LoRA adapter is merged in." * (not adapter and "model.lora.rank" in settings)
    stop = record.stopped if record.stopped and record.stopped.step == step else None
    stopped = f" The callback {_code(stop.callback)} ended the run there, of {stop.of_steps}." if stop else ""
    versions = (stored_config(run).get(PROVENANCE) or {}).get("versions", {})
    sections = {
        "Origin": _table(("", ""), _origin(record, settings, base)),
        "Evaluation": _evaluation(run, record, step),
        "Rewards": _table(("Label", "From", "Weight", "Data sources"), _rewards(settings)),
        "Agent": _table(("Key", "From"), _agent(settings)),
        "Data": _table(("Split", "Source", "Name", "Weight"), _data(settings)),
        f"Settings at step {step}": _table(("Key", "Value"), _settings(settings, record.identity)),
        "Changes along the way": _table(("After step", "Key", "Was", "Became"), _changes(record, step)),
        "Versions at the run's latest start": _table(
            ("Package", "Version"), ((_code(name), _code(version)) for name, version in versions.items())
        ),
    }
    if adapter and in_start:  # it does not fit the first model, so the Hub must not offer it for that
        hub_base = None
        merged = " It adapts the parent run's weights, and not the base model."
    parts = [
        f"---\n{_front_matter(settings, adapter, hub_base)}---",
        f"# {what} trained with DockRL",
        f"These are the weights after step {step} of a run with the algorithm {algorithm}.{stopped}{merged}",
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
        "## Licence\n\nThis card states none. The terms of the base model and of the data may apply.",
    ]
    return "\n\n".join(parts) + "\n"


def _front_matter(settings: Mapping[str, Any], adapter: bool, base: str | None) -> str:
    """The Hub refuses a `base` or a dataset that is not one of its own ids."""
    fields: dict[str, Any] = {"library_name": "peft" if adapter else "transformers"}
    if base:
        fields |= {"base_model": base, "base_model_relation": "adapter" if adapter else "finetune"}
    names = (_hub_dataset(source.get("path")) for source in _sources(settings, "train"))
    if datasets := list(dict.fromkeys(filter(None, names))):
        fields["datasets"] = datasets
    algorithm = str(settings.get("algorithm.name"))
    fields["tags"] = ["dockrl", *[algorithm] * bool(_HUB_ID.fullmatch(algorithm)), *["lora"] * adapter]
    return str(yaml.safe_dump(fields, sort_keys=False))


def _hub_model(settings: Mapping[str, Any], section: str) -> str | None:
    """Only a Hub model has a revision: a run records the commit that it began with."""
    path = str(settings.get(f"{section}.path"))
    return path if settings.get(f"{section}.revision") and _HUB_ID.fullmatch(path) else None


def _hub_dataset(path: Any) -> str | None:
    name = str(path).removeprefix("hf://").partition(":")[0]
    return name if str(path).startswith("hf://") and _HUB_ID.fullmatch(name) else None


def _model(settings: Mapping[str, Any], section: str) -> str:
    if name := _hub_model(settings, section):
        return f"{_code(name)} at {_code(settings[f'{section}.revision'])}"
    return _file(settings.get(f"{section}.path"))


def _origin(record: RunRecord, settings: Mapping[str, Any], base: str) -> Iterator[Sequence[str]]:
    yield "Base model", base
    if parent := record.parent:
        taken = "its weights alone" if parent.weights_only else "its steps, which count here too"
        where = f"step {parent.step} of the run {_file(parent.run)} ({_code(parent.algorithm)})"
        yield "Branched from", f"{where}, with {taken}"
    if (adapter := settings.get("model.lora.path")) and not (parent and ADAPTER_FOLDER in parent.stands_for):
        yield "Began with the adapter", _file(adapter)
    for role in ("teacher", "reference"):
        if settings.get(f"{role}.model.path"):
            yield role.capitalize(), _model(settings, f"{role}.model")


def _evaluation(run: Path, record: RunRecord, step: int) -> str:
    """Before training and at exactly this step. A nearby step's figures are of other weights."""
    figures: dict[int, dict[str, Any]] = {}
    for at, line in metric_lines(run):
        if at in (0, step):
            figures[at] = {
                name: value for name, value in json.loads(line).items() if _FIGURES.fullmatch(name)
            }
    columns = {at: found for at, found in sorted(figures.items()) if found}
    if not columns:
        return "Neither the start of the run nor this step was evaluated."
    names = dict.fromkeys(name for found in columns.values() for name in found)
    rows = ([_code(name), *(_number(found.get(name)) for found in columns.values())] for name in names)
    notes = ["These are the run's own figures on its held-out data. Responses are greedy."]
    if step not in columns:
        notes.append(f"Step {step} was not evaluated.")
    elif 0 in columns and any(changed < step for changed in record.rescored_after):
        notes.append("The evaluation data or the rewards changed in between, so the columns do not compare.")
    heads = ["Figure", *(f"Step {at}" if at else "Before training" for at in columns)]
    return f"{_table(heads, rows)}\n\n{' '.join(notes)}"


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value) if isinstance(value, int) else ""


def _parts(settings: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """The entries of a list whose settings are stored as `KEY.N.NAME`, or as `KEY.N` for a bare path."""
    parts: dict[int, dict[str, Any]] = {}
    for name, value in settings.items():
        if value is not None and (found := re.fullmatch(rf"{re.escape(key)}\.(\d+)(?:\.(.+))?", name)):
            parts.setdefault(int(found[1]), {})[found[2] or "path"] = value
    return [parts[place] for place in sorted(parts)]


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    own = (name for name, value in settings.items() if name.startswith(f"{key}.") and value is not None)
    return {name.removeprefix(f"{key}."): settings[name] for name in own}


def _defined_in(part: Mapping[str, Any]) -> str:
    if part.get("name"):
        return f"the built-in {_code(part['name'])}"
    if not part.get("path"):
        return "an MCP server"
    place = "a Python program" if part["path"] == IN_PYTHON else _file(part["path"])
    return f"{_code(name)} in {place}" if (name := part.get("function") or part.get("class")) else place


def _rewards(settings: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    for reward in _parts(settings, "rewards"):
        judge = reward.get("model")
        origin = _defined_in(reward) + (f", with the model {_file(judge, whole=True)}" if judge else "")
        sources = _code(reward["sources"]) if reward.get("sources") else "all"
        yield _code(reward.get("label")), origin, _code(reward.get("weight")), sources
    if model := _section(settings, "reward_model"):
        origin = f"the reward model {_model(settings, 'reward_model.model')}"
        yield _code(model.get("label")), origin, _code(model.get("weight")), "all"


def _agent(settings: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    for tool in _parts(settings, "agent.tools"):
        yield "Tool", _defined_in(tool)
    for key in ("environment", "program"):
        if part := _section(settings, f"agent.{key}"):
            yield f"{key.capitalize()}, which may give a reward", _defined_in(part)


def _sources(settings: Mapping[str, Any], split: str) -> list[Mapping[str, Any]]:
    key = f"data.{split}"
    given: Any = settings.get(key) or _parts(settings, key) or _section(settings, key) or []
    entries = given if isinstance(given, list) else [given]
    return [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]


def _data(settings: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    for split, title in (("train", "Training"), ("eval", "Evaluation")):
        for source in _sources(settings, split):
            path = source.get("path")
            where = (
                f"{_code(str(path).removeprefix('hf://'))} on the Hub" if _hub_dataset(path) else _file(path)
            )
            where = "rows in a Python program" if path == IN_MEMORY else where
            yield title, where, *(_code(source[key]) if source.get(key) else "" for key in ("name", "weight"))


def _settings(settings: Mapping[str, Any], chosen: Container[str]) -> Iterator[Sequence[str]]:
    """Of the algorithm's many settings, only the main ones and those that were `chosen`."""
    on_rows = settings.get("algorithm.name") in ("sft", "offline_dpo")
    for key, value in settings.items():
        unused = _UNUSED_WITHOUT_ROLLOUTS.fullmatch(key) if on_rows else key == "data.max_tokens"
        if key.startswith("algorithm.") and not (key in chosen or _OF_ANY_ALGORITHM.fullmatch(key)):
            continue
        if _SETTINGS.fullmatch(key) and not (unused or is_private(key) or value in (None, [])):
            yield _code(key), _value(key, value)


def _changes(record: RunRecord, step: int) -> Iterator[Sequence[str]]:
    """Those that came before this step, and that bear on the weights or on the figures."""
    for change in record.changes:
        key = change.key
        matters = affects_training(key) or affects_scores(key) or _SETTINGS.fullmatch(key)
        if change.step < step and (matters or key == "run.steps" or key.startswith("data.train")):
            values = [_value(key, value) for value in (change.was, change.now)]
            yield str(change.step), _code(key), *(["", "changed"] if key.startswith("the ") else values)


def _value(key: str, value: Any) -> str:
    if value is None:
        return "not set"
    is_listed = _SETTINGS.fullmatch(key) or _NAMES.fullmatch(key)
    if is_private(key) or not (isinstance(value, int | float) or is_listed):
        return _WITHHELD
    if key.endswith(".path") or _DATA_FILES.fullmatch(key):
        return ", ".join(_file(path) for _, path in leaves(value))
    return _code(value)


def _file(path: Any, *, whole: bool = False) -> str:
    """A local file or folder by its name alone. With `whole`, a relative name keeps all its parts."""
    text = str(path)
    if is_from_environment(text) or "://" in text:
        return _WITHHELD
    return _code(text if whole and not _LOCATION.search(text) else Path(text).name)


def _code(value: Any) -> str:
    """As a code span, in which neither Markdown nor HTML takes effect."""
    for _, part in leaves(value):
        if isinstance(part, str) and (is_from_environment(part) or _LOCATION.search(part) or holds_key(part)):
            return _WITHHELD
    text = str(value)
    if (
        not (isinstance(value, str) and value.isprintable() and value.strip() == value != "")
        or "\\|" in value
    ):
        # Renderers differ on a bar after a backslash.
        text = escape_controls(json.dumps(value, ensure_ascii=False)).replace("\\|", "\\\\u007c")
    text = text[:_MAX_CHARACTERS] + "…" * (len(text) > _MAX_CHARACTERS)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    # In a table, a bar ends the cell even inside a code span.
    return fence + space + text.replace("|", "\\|") + space + fence


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    if not (listed := list(rows)):
        return ""
    lines = [f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *listed[:_MAX_ROWS])]
    return "\n".join(lines) + f"\n\n{len(listed) - _MAX_ROWS} more are left out." * (len(listed) > _MAX_ROWS)
