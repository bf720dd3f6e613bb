"""The transfer dock: rows of ragged columns that stages claim, read and write.

To host it in other processes, implement `LedgerClient` (to reach a `LedgerService`) and `Storage`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rl_core.dock.records import Claim as Claim
from rl_core.dock.records import Consumer as Consumer
from rl_core.dock.records import DockError as DockError
from rl_core.dock.records import DockTimeout as DockTimeout
from rl_core.dock.records import LeaseLost as LeaseLost
from rl_core.dock.records import Share as Share

if TYPE_CHECKING:
    from rl_core.dock.client import Dock as Dock


def __getattr__(name: str) -> Any:
    # `Dock` is imported lazily, so that the ledger's process does not import torch.
    if name != "Dock":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("rl_core.dock.client").Dock
