"""The shared core of DockRL.

Users start from `records`, `dock`, `algorithms`, `data` and `rewards`. A backend's author also needs
`interfaces`, `config`, `model`, `device`, `weights` and `testing`. What no `__all__` lists may change.
Importing this module loads none of them, so that a config can be checked without torch.
"""

from rl_core.errors import InputError, RunError

__all__ = ["InputError", "RunError"]
