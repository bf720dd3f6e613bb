"""What the doctor finds, in the form that `--json` prints."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

BackendKind = Literal["trainer", "rollout"]

DEFAULT_TIMEOUT_SECONDS = 600.0
"""The default deadline of a check, and of an import."""


class Invariant(StrEnum):
    GRADIENT = "gradient"
    POLICY = "policy"
    OFFLOAD = "offload"
    DETERMINISTIC = "deterministic"
    GROUPS = "groups"


@dataclass(frozen=True)
class Problem:
    """An error means that an installed package cannot work. A warning may not matter on this machine."""

    severity: Literal["error", "warning"]
    package: str
    message: str


@dataclass(frozen=True)
class Devices:
    """The devices of one kind."""

    names: list[str]
    memory_bytes: list[int]
    bfloat16: bool


@dataclass(frozen=True)
class Backend:
    kind: BackendKind
    name: str
    package: str
    axes: list[str] = field(default_factory=list)
    """The settings, such as `tensor_parallel`, by which it can split a model."""
    error: str | None = None
    variants: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """For each kind of device: the names of further settings to check, and the parallel axes of each."""


@dataclass(frozen=True)
class BackendLayout:
    """A backend with a model split in two along each of `axes`. The other workers are data parallel."""

    backend: str
    axes: tuple[str, ...] = ()
    variant: str | None = None

    def __str__(self) -> str:
        words = [self.backend, *(f"{axis[0].upper()}P2" for axis in self.axes), self.variant]
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class Check:
    invariant: Invariant
    device: str
    dtype: str
    workers: int
    trainer: BackendLayout | None = None
    rollout: BackendLayout | None = None
    latent: bool = False
    """Whether the model has latent attention, whose values are narrower than its keys."""

    def __str__(self) -> str:
        sides = {"trainer": self.trainer, "rollout": self.rollout}
        backends = " to ".join(f"{layout} {kind}" for kind, layout in sides.items() if layout)
        backends += ", latent attention" * self.latent
        return ", ".join(
            filter(None, [self.invariant, backends, f"{self.workers} x {self.device}", self.dtype])
        )


@dataclass(frozen=True)
class CheckResult:
    status: Literal["passed", "failed", "skipped"]
    summary: str
    """One line: what was measured, or the cause."""
    measured: dict[str, float] = field(default_factory=dict)
    details: str = ""
    """For a failure, the traceback and the end of what its processes printed."""
    seconds: float = 0.0
