"""Importing the Python files and modules that a config names."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from rl_core.errors import InputError


def import_user_module(source: str) -> ModuleType:
    """Import a dotted name, or a `.py` file, which may import the files beside it. Once per process."""
    try:
        return _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {source}: {type(error).__name__}: {error}") from error


def forget_user_file(source: str) -> None:
    """Have a `.py` file read again when it is next imported. A dotted name stays as Python has it."""
    sys.modules.pop(_module_name(Path(source).expanduser().resolve()), None)


def _module_name(path: Path) -> str:
    """Two files may share a stem with each other, or with an installed module."""
    return f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no file {path}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
