"""Switching MindSpeed on. It is not on PyPI, so training under its own patches needs a checkout of it."""

import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from rl_core import InputError
from rl_megatron import MegatronTrainerConfig, mindspeed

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


@pytest.fixture
def adaptor(tmp_path, monkeypatch):
    """One that searches the loaded modules as MindSpeed's does, and patches nothing."""
    (tmp_path / "searching_adaptor.py").write_text(
        "import sys\n"
        "for name, module in sys.modules.copy().items():\n"
        "    name.startswith('transformers') and hasattr(module, 'range_push')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(mindspeed, "ADAPTOR", "searching_adaptor")
    monkeypatch.setenv("MIND_SPEED_LOG_LEVEL", "ERROR")
    for name in ("torch_npu", "triton"):
        (tmp_path / f"{name}.py").touch()
    loaded = set(sys.modules)
    yield
    for name in {"searching_adaptor", "torch_npu"} - loaded:
        sys.modules.pop(name, None)


def test_its_search_does_not_reach_the_aliases_of_transformers(adaptor, monkeypatch):
    """Later versions have none, so this adds one of the form that 5.5.4 gives them."""
    alias = ModuleType("transformers.models.old.image_processing_old_fast")
    alias.__file__, alias.__getattr__ = None, mock.Mock(side_effect=ModuleNotFoundError("torchvision"))
    monkeypatch.setitem(sys.modules, alias.__name__, alias)
    mindspeed.switch_on()
    assert "searching_adaptor" in sys.modules and sys.modules[alias.__name__] is alias


def test_a_missing_triton_is_named_with_its_package(adaptor, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(InputError, match="install triton-ascend"):
        mindspeed.switch_on()


@pytest.mark.parametrize(
    ("device", "given", "expected"),
    [("cuda", None, "1"), ("npu", None, "1"), ("cuda", "8", "8"), ("cpu", None, None)],
)
def test_megatron_asks_for_one_connection_unless_the_user_has_chosen(device, given, expected):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    with mock.patch.dict(os.environ, {name: given} if given else {}, clear=True):
        MegatronTrainerConfig().set_environment(device)
        assert os.environ.get(name) == expected
