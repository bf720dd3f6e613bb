"""The shared core of DockRL.

Users start from `records`, `dock`, `algorithms`, `data` and `rewards`. A backend's author also needs
`interfaces`, `config`, `model`, `device`, `weights` and `testing`. Names that the docs do not show may
change. Importing this module loads none of these, so that a config can be checked without torch.
"""

from rl_core.errors import InputError as InputError
from rl_core.errors import RunError as RunError
