"""The way in which tests/accelerator runs, tried on a suite with planted failures."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PLANTED = """
import os, time, pytest
POISONED = []
def test_first(): pass
def test_poisons(): POISONED.append(1); assert 1 + 1 == 3
def test_after_poison(): assert not POISONED
def test_crashes(): os.abort()
def test_skipped(): pytest.skip("no such device")
def test_hangs(): time.sleep(1000)
def test_last(): pass
"""


def test_one_failure_does_not_hide_the_rest(tmp_path):
    (tmp_path / "tests/accelerator").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path / "tests")
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\ntestpaths = tests\nmarkers = accelerator\ntimeout = 300\n"
    )
    (tmp_path / "tests/test_other.py").write_text("import a_library_that_is_not_installed\n")
    hanging = PLANTED.replace("def test_hangs", "@pytest.mark.timeout(3, func_only=True)\ndef test_hangs")
    (tmp_path / "tests/accelerator/test_planted.py").write_text(hanging)
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_timeout"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "accelerator", "-v", "-rs"],
        cwd=tmp_path,
        env={**environment, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)", done.stdout)) == {
        "first": "PASSED",
        "poisons": "FAILED",
        "after_poison": "PASSED",
        "crashes": "FAILED",
        "skipped": "SKIPPED",
        "hangs": "FAILED",
        "last": "PASSED",
    }
    assert done.returncode == 1 and all(
        said in done.stdout for said in ("(1 + 1) == 3", "Timeout", "no such")
    )
