"""The sandbox's settings."""

from pydantic import Field

from rl_core.config import Section


class SandboxLimits(Section):
    """What one run of model-written code may use."""

    timeout_seconds: float = Field(10.0, gt=0, le=3600)
    """Its time by the clock, without the sandbox's start-up."""
    memory_mib: int = Field(1024, ge=32, le=2**20)
    """The memory of all its processes and files together."""
    processes: int = Field(32, ge=1, le=4096)
    """How many processes and threads it may have at once."""
    output_bytes: int = Field(2**20, ge=1, le=2**30)
    """How much it may print, to standard output and standard error together."""
