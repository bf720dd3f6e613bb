"""The transfer dock: rows of ragged columns that stages claim, read and write.

Hosting it elsewhere takes a `service.Service` behind a `service.Desk`, and a `storage.Storage`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rl_core.dock.terms import Claim, Consumer, DockError, DockTimeout, LeaseLost, Share

if TYPE_CHECKING:
    from rl_core.dock.client import Dock

__all__ = ["Claim", "Consumer", "Dock", "DockError", "DockTimeout", "LeaseLost", "Share"]


def __getattr__(name: str) -> Any:
    # On demand, so that a process which holds only the ledger needs no torch.
    if name != "Dock":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("rl_core.dock.client").Dock
