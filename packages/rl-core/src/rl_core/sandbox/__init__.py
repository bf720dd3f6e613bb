"""A sandbox for model-written Python, on bubblewrap. docs/sandbox.md says what it stops."""

from rl_core.sandbox.config import SandboxLimits as SandboxLimits
from rl_core.sandbox.running import Sandbox as Sandbox
from rl_core.sandbox.running import SandboxError as SandboxError
from rl_core.sandbox.running import SandboxResult as SandboxResult
from rl_core.sandbox.running import check_sandbox as check_sandbox
from rl_core.sandbox.running import run_python as run_python
