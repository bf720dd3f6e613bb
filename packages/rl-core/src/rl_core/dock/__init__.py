"""The transfer dock: rows of ragged columns that stages claim, read and write.

Hosting it elsewhere takes a `service.Service` behind a `service.Desk`, and a `storage.Storage`.
"""

from rl_core.dock.client import Dock
from rl_core.dock.terms import Claim, Consumer, DockError, DockTimeout, LeaseLost, Share

__all__ = ["Claim", "Consumer", "Dock", "DockError", "DockTimeout", "LeaseLost", "Share"]
