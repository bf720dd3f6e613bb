"""What is installed, which devices there are, and what is wrong with that."""

import platform
import sys
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

from rl_launch.doctor.isolated import CallError, Isolated, one_line
from rl_launch.doctor.packages import Package, normalised, read_packages, stack_of
from rl_launch.doctor.pairings import bad_pairings
from rl_launch.doctor.records import Backend, BackendKind, Devices, Problem

_GROUPS: dict[str, BackendKind] = {"dockrl.trainers": "trainer", "dockrl.rollouts": "rollout"}
_MODULES = ("torch", "torchvision", "transformers")
_KINDS = ("npu", "cuda", "cpu")  # in the order that `auto` prefers


@dataclass(frozen=True)
class Survey:
    """The installation report."""

    python: str
    platform: str
    packages: dict[str, str]
    devices: dict[str, Devices]
    backends: list[Backend]
    problems: list[Problem]

    @property
    def sound(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)


def survey(seconds: float) -> Survey:
    packages, problems = read_packages(sys.path)
    problems += _pairings(packages)
    with Isolated({"HF_HUB_OFFLINE": "1"}) as process:

        def ask(package: str, failure: str, probe: str, *arguments: Any) -> Any:
            try:
                return process.call(f"rl_launch.doctor.probes:{probe}", *arguments, seconds=seconds)
            except CallError as error:
                problems.append(Problem("error", package, f"{failure}: {error}"))
                return error

        devices = {}
        for name in _MODULES:
            if name == "torch" or name in packages:
                failed = ask(name, f"{name} cannot be imported", "import_module", name)
                if failed and name == "torch":
                    break
        else:
            for kind in _KINDS:
                found = ask("torch", f"the {kind} devices cannot be listed", "list_devices", kind)
                if isinstance(found, Devices):
                    devices[kind] = found
            if "cuda" not in devices:
                problem = ask("torch", "CUDA cannot be asked for its devices", "cuda_problem")
                if isinstance(problem, str):
                    problems.append(Problem("warning", "torch", problem))
            if "torch-npu" in packages and "npu" not in devices:
                problems.append(Problem("warning", "torch-npu", "torch-npu is installed, but finds no NPU"))

        backends = []
        for (kind, name), package in sorted(_registered().items(), key=lambda item: item[0][0] != "trainer"):
            found = ask(package, f"the {name} {kind} cannot be used", "backend_settings", kind, name)
            if isinstance(found, CallError):
                backends.append(Backend(kind, name, package, error=str(found)))
            else:
                backends.append(Backend(kind, name, package, found[0], variants=found[1]))
                if kind == "rollout" and (device := next(iter(devices), None)):
                    ask(
                        package,
                        f"the {name} rollout cannot run on this {device}",
                        "check_engine",
                        name,
                        device,
                    )
    versions = {name: _labelled(package) for name, package in stack_of(packages).items()}
    return Survey(platform.python_version(), platform.platform(), versions, devices, backends, problems)


def _pairings(packages: dict[str, Package]) -> list[Problem]:
    try:
        return bad_pairings(packages, platform.python_version())
    except ImportError as error:
        return [Problem("error", "packaging", f"versions cannot be compared: {one_line(error)}")]


def _registered() -> dict[tuple[BackendKind, str], str]:
    """Map each backend to its package. Unlike `entry_points`, this tolerates a package with damaged files."""
    found: dict[tuple[BackendKind, str], str] = {}
    for distribution in distributions():
        try:
            for point in distribution.entry_points:
                if point.group in _GROUPS:
                    found.setdefault((_GROUPS[point.group], point.name), normalised(distribution.name))
        except Exception:  # `read_packages` reports it
            continue
    return dict(sorted(found.items()))


def _labelled(package: Package) -> str:
    return (
        f"{package.version}+{package.build}"
        if package.build and "+" not in package.version
        else package.version
    )
