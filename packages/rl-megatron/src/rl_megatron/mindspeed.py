"""Enable MindSpeed's `core_r0.16.0` branch, which patches megatron-core 0.16 for NPUs on import.

It also patches torch for the whole process. The patches that would harm DockRL or vLLM are undone here.
"""

import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import torch
import torch.distributed as dist

from rl_core.errors import InputError

ADAPTOR = "mindspeed.megatron_adaptor"

# MindSpeed registers empty modules of these names. vLLM and transformers take them for the real packages.
_PLACEHOLDERS = ("flash_attn", "fla")
_ALIAS = re.compile(r"transformers\.(models\.\w+\.)?image_processing_\w+_fast")


def switch_on() -> None:
    """Call it before anything imports megatron-core."""
    importlib.import_module("torch_npu")
    if not find_spec("triton"):
        raise InputError("MindSpeed imports triton: install triton-ascend. See docs/ascend.md")
    # MindSpeed parses `sys.argv`, which here holds our arguments or Ray's.
    with mock.patch.object(sys, "argv", sys.argv[:1]), _without_aliases(), _same_logging(), _same_torch():
        importlib.import_module(ADAPTOR)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _PLACEHOLDERS and module.__file__ == "mindspeed.dummy_module.py":
            del sys.modules[name]


@contextmanager
def _without_aliases() -> Iterator[None]:
    """Hide transformers 5.5's image-processor alias modules while MindSpeed patches.

    MindSpeed looks up attributes on every loaded module, and each look-up on an alias warns and triggers an
    import that needs torchvision.
    """
    importlib.import_module("transformers")  # or MindSpeed's import of it would add the aliases later
    aliases = {
        name: sys.modules.pop(name)
        for name in list(sys.modules)
        if _ALIAS.fullmatch(name) and sys.modules[name].__file__ is None
    }
    try:
        yield
    finally:
        sys.modules.update(aliases)


@contextmanager
def _same_torch() -> Iterator[None]:
    """Undo three of MindSpeed's torch patches.

    Its `compile` is a no-op, but vLLM's graph mode needs the real one. Its `all_reduce` drops float64
    results, in which we count tokens. Its `view` copies a strided tensor, so writes to the view are lost.
    """
    originals = {"compile": torch.compile, "all_reduce": dist.all_reduce}
    view = vars(torch.Tensor).get("view")
    yield
    patched = {"compile": torch.compile, "all_reduce": dist.all_reduce}
    # MindSpeed replaced them in every module that imported them. Megatron keeps its no-op `compile`.
    for module in list(sys.modules.values()):
        for name, original in originals.items():
            if getattr(module, "__dict__", {}).get(name) is patched[name]:
                setattr(module, name, original)
    if view is not None:
        torch.Tensor.view = view  # type: ignore[method-assign]
    elif "view" in vars(torch.Tensor):
        del torch.Tensor.view


@contextmanager
def _same_logging() -> Iterator[None]:
    """Restore the root logger, which MindSpeed redirects to standard output."""
    os.environ.setdefault("MIND_SPEED_LOG_LEVEL", "ERROR")
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
