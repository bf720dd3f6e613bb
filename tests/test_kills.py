"""A few of the kills that benchmarks/kills.py does. It fails on any difference, and on anything left over."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "benchmarks/kills.py"


@pytest.mark.skipif(sys.platform != "linux", reason="the script adopts orphans, which needs Linux")
@pytest.mark.timeout(600)
def test_runs_that_are_killed_end_as_if_they_had_not_been():
    cases = ["grpo-inline", "dapo-inline", "ppo-inline", "dapo-ray"]
    output = subprocess.check_output([sys.executable, SCRIPT, "--kills=7", *cases], text=True)
    results = [json.loads(line) for line in output.splitlines()]
    assert [(result["case"], result["kills"]) for result in results] == [
        *zip(cases, (2, 2, 2, 1), strict=True)
    ]
    assert any(result.get("in_saves") for result in results)
