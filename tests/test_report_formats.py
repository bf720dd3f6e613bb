"""The run folders of every earlier format give a report with all their samples."""

import json
import re
from pathlib import Path

import pytest

from rl_launch.tools.report import write_report

HERE = Path(__file__).parent
RUNS = sorted(str(path.parent.relative_to(HERE)) for path in HERE.glob("format_*/*/run.json"))


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_gives_a_whole_report(name, tmp_path):
    write_report([HERE / name], page := tmp_path / "report.html", 10**6)
    (run,) = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])["runs"]
    files = [
        path for kind in ("samples", "evaluations") for path in sorted(HERE.glob(f"{name}/{kind}/*.jsonl"))
    ]
    logged = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    shown = [sample for sheet in run["sheets"] for group in sheet["groups"] for sample in group["samples"]]
    assert [sample["tokens"] for sample in shown] == [sample["tokens"] for sample in logged] != []
    assert ["turns" in sample for sample in shown] == ["messages" in sample for sample in logged]
    assert run["notes"] == [] and run["objective"] in run["curves"]
