"""The example in the dock's manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[4] / "docs" / "dock.md"


@pytest.mark.skipif(not MANUAL.exists(), reason="the manual is in the repository, not in the package")
def test_the_example_prints_what_the_manual_says_without_ray_or_transformers():
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    absent = "import sys; sys.modules.update(ray=None, transformers=None, rl_launch=None)\n"
    run = subprocess.run([sys.executable, "-c", absent + blocks["python"]], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, blocks["text"]), run.stderr
