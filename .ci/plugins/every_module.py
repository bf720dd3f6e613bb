"""A pytest plugin: a package's suite ends by importing each of its modules, from the installed wheel.

A module that no test imports could otherwise need a library that the package does not declare. At the end of
the suite this is quick, since torch and the backends are imported already.
"""

import importlib
import sys
from pathlib import Path

import pytest

# These load only where their library does, which has no build for a CPU or is not ours to install.
ON_ASCEND = ("rl_core.attention.npu", "rl_megatron.modules.ascend")


def test_every_module_imports(pytestconfig: pytest.Config) -> None:
    package = pytestconfig.rootpath.name.replace("-", "_")
    if package == "rl_vllm":  # rl-megatron's conftest.py has done the same for Megatron
        importlib.import_module("rl_vllm.process").prepare_process("cpu")
    root = Path(*importlib.import_module(package).__path__)
    assert root.is_relative_to(sys.prefix), root
    for path in sorted(root.rglob("*.py")):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        if not name.endswith("__main__") and name not in ON_ASCEND:
            importlib.import_module(name)


@pytest.hookimpl(tryfirst=True)  # before -k and -m select
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    test = test_every_module_imports
    items.append(pytest.Function.from_parent(session, name=test.__name__, callobj=test))
