"""benchmarks/accelerator.py runs, on a tiny model. Its figures are not judged here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "benchmarks/accelerator.py"


@pytest.mark.timeout(600)
def test_the_benchmark_prints_every_figure():
    done = subprocess.run(
        [sys.executable, SCRIPT, "--device", "cpu", "--tiny"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for figure in ("as fast as TRL's best", "the plan's", "`generate` takes", "GB/s allow"):
        assert figure in done.stdout
    assert done.stdout.count("Under the profiler") == 3
    built_in, megatron = map(float, re.findall(r"first gradient norm is ([\d.e-]+)\.\n", done.stdout))
    assert built_in == pytest.approx(megatron, rel=0.05)
