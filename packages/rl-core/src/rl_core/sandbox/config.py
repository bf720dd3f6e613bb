"""The sandbox's settings."""

from pydantic import Field

from rl_core.config import Section


class SandboxLimits(Section):
    """The limits for one execution of model-written code."""

    timeout_seconds: float = Field(10.0, gt=0, le=3600)
    """The wall-clock time that the code may take, not counting the sandbox's start-up."""
    memory_mib: int = Field(1024, ge=32, le=2**20)
    """The memory that all of the code's processes and files may use together."""
    processes: int = Field(32, ge=1, le=4096)
    """How many processes and threads the code may have at once."""
    output_bytes: int = Field(2**20, ge=1, le=2**30)
    """How much the code may print, to standard output and standard error together."""
