"""`rl-launch report`: writes one HTML file. It only reads run folders, and imports no torch.

The runs' logs are embedded as JSON, which the page's script inserts only as text, never as markup.
"""

import base64
import hashlib
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from rl_core import InputError
from rl_launch import durable
from rl_launch.algorithms.presets import WITHIN_GROUP
from rl_launch.config.references import shareable
from rl_launch.run.diagnosis import Diagnosis
from rl_launch.run.record import RECORD_FILE, EarlyStop, read_record, stored_config
from rl_launch.tools.report.logs import Curves, as_text, read_groups, read_jsonl, script_json

_MAX_RUNS = 8  # more colours cannot be told apart
_NOTES_BYTES = 4000
_TITLE, _HEAD_BYTES = b"<title>DockRL report</title>", 1000  # identifies an earlier report
_SCRIPTS = ("elements.js", "curves.js", "summary.js", "groups.js", "main.js")


def write_report(runs: Sequence[Path], path: Path, max_bytes: int) -> None:
    folders = list(dict.fromkeys(map(_checked, runs)))
    if len(folders) > _MAX_RUNS:
        raise InputError(f"a report takes up to {_MAX_RUNS} runs, and {len(folders)} are given")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--to: {path} must name a file that ends in .html")
    made = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    budget = (max_bytes - len(_page({"made": made, "runs": []}).encode())) // len(folders)
    parent = Path(os.path.commonpath([folder.parent for folder in folders]))
    described = [_describe(folder, str(folder.relative_to(parent)), budget) for folder in folders]
    page = _page({"made": made, "runs": described})
    try:
        _check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_text(path, page)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Name another file with --to") from None


def _check_replaceable(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if (head := file.read(_HEAD_BYTES)) and _TITLE not in head:
                raise InputError(f"{path} exists, and is not a DockRL report. Name another file with --to")


def _checked(run: Path) -> Path:
    if not any((run / name).is_file() for name in (RECORD_FILE, "metrics.jsonl")):
        inside = sorted(str(marker.parent) for marker in run.glob(f"*/{RECORD_FILE}"))
        hint = f". These are: {' '.join(inside[:_MAX_RUNS])}" if inside else ""
        raise InputError(f"{run} is not a run folder: it has no {RECORD_FILE} or metrics.jsonl{hint}")
    return Path(os.path.normpath(run.absolute()))


def _describe(run: Path, name: str, budget: int) -> dict[str, Any]:
    # Not validated: the run may be of another version, or use backends that are not installed here.
    stored = stored_config(run)
    settings = shareable(stored) if stored else {}
    prompts, steps = settings.get("run.prompts_per_step"), settings.get("run.steps")
    known = isinstance(prompts, int) and 0 < prompts < 2**31
    diagnosis = Diagnosis(
        settings["run.prompts_per_step"] if known else 8, settings.get("algorithm.advantage") in WITHIN_GROUP
    )
    curves = Curves(run / "metrics.jsonl", diagnosis.after)
    stop = _early_stop(run)
    described = {
        "name": as_text(name),
        "step": max(0, curves.last_step),
        "finished": curves.last_step == (stop.step if stop else steps) and (run / "model").is_dir(),
        "restarts": sum(1 for _ in read_jsonl(run / "restarts.jsonl")),
        "findings": [*curves.findings, *([as_text(str(stop), 400)] if stop else [])],
        "settings": [[as_text(k), as_text(_as_yaml(value), 400)] for k, value in settings.items()],
    }
    notes = [] if settings else ["config.yaml is missing or damaged."]
    if len(script_json(described)) > budget // 4:
        described["settings"], notes = [], ["The settings, for lack of room."]
    budget -= len(script_json(described)) + _NOTES_BYTES
    drawn, thinned = curves.fit(budget // 2)
    groups, lacking = read_groups(run, budget - len(script_json(drawn)))
    return {**described, "curves": drawn, **groups, "notes": notes + thinned + lacking}


def _early_stop(run: Path) -> EarlyStop | None:
    try:
        return read_record(run).stopped
    except InputError:  # a report needs only the logs
        return None


def _as_yaml(value: object) -> object:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else value


def _page(data: dict[str, Any]) -> str:
    assets = resources.files(__package__) / "assets"
    html, style, *scripts = (
        (assets / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    # The content security policy keeps injected markup from running or fetching anything.
    policy = f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
    return Template(html).substitute(
        policy=policy, style=style, script=script, data=script_json(data).decode()
    )


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
