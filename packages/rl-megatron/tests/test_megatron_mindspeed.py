"""The trainer under MindSpeed's own patches. MindSpeed is not on PyPI, so this needs a checkout of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = os.environ.get("DOCKRL_MINDSPEED_SOURCE")


@pytest.mark.skipif(
    not SOURCE, reason="DOCKRL_MINDSPEED_SOURCE names no checkout of MindSpeed's core_r0.16.0"
)
@pytest.mark.timeout(900)
def test_each_layout_trains_and_resumes_under_mindspeed(tmp_path: Path) -> None:
    assert Path(str(SOURCE), "mindspeed/megatron_adaptor.py").is_file(), f"{SOURCE} holds no MindSpeed"
    path = os.pathsep.join(filter(None, [SOURCE, os.environ.get("PYTHONPATH")]))
    # MindSpeed may empty torch's folder of built extensions as it is imported.
    variables = {"PYTHONPATH": path, "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    program = [sys.executable, Path(__file__).with_name("mindspeed_on_cpu.py"), tmp_path]
    subprocess.run(program, env={**os.environ, **variables}, check=True, timeout=890)
