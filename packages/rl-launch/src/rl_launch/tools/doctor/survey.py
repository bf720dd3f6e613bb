"""The installation report: packages, devices, backends and their problems, and the doctor's lines of text."""

import ctypes
import importlib
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

from rl_launch.tools.doctor.isolated import CallError, IsolatedCaller, one_line
from rl_launch.tools.doctor.packages import Package, bad_pairings, normalised, read_packages, stack_of
from rl_launch.tools.doctor.records import Backend, BackendKind, Check, CheckResult, Devices, Problem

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
    sandbox: str = ""
    """Whether model-written code can be isolated: `works`, or else why not. Only some runs need it."""

    @property
    def healthy(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)


def survey(seconds: float) -> Survey:
    packages, problems = read_packages(sys.path)
    problems += _pairings(packages)
    with IsolatedCaller({"HF_HUB_OFFLINE": "1"}) as process:

        def ask(package: str, failure: str, probe: str, *arguments: Any) -> Any:
            try:
                return process.call(f"rl_launch.tools.doctor.survey:{probe}", *arguments, seconds=seconds)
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
        try:
            process.call("rl_core.sandbox:check_sandbox", seconds=seconds)
            sandbox = "works"
        except CallError as error:
            sandbox = str(error).removeprefix("InputError: ")
    versions = {name: _labelled(package) for name, package in stack_of(packages).items()}
    return Survey(
        platform.python_version(), platform.platform(), versions, devices, backends, problems, sandbox
    )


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


_AXES = ("tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel")


# The probes from here on import what may be broken, so `survey` calls them in a subprocess.


def import_module(module: str) -> None:
    importlib.import_module(module)


def list_devices(kind: Any) -> Devices | None:
    import torch

    from rl_core import InputError
    from rl_core.device import Device

    try:
        device = Device.find(kind)
    except InputError:
        return None
    if kind == "cpu":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return Devices([f"{platform.machine()}, {os.cpu_count()} cores"], [memory], device.has_bfloat16)
    module = torch.get_device_module(kind)
    found = [module.get_device_properties(index) for index in range(module.device_count())]
    return Devices([one.name for one in found], [one.total_memory for one in found], device.has_bfloat16)


def cuda_problem() -> str | None:
    """Explain why a CUDA build of torch finds no GPU. None for other builds."""
    import torch

    if torch.version.cuda is None:
        return None
    built = f"torch is built for CUDA {torch.version.cuda}"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return f"{built}, but there is no NVIDIA driver. It runs on the CPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{built}, but cannot use a GPU: {str(error).strip().splitlines()[0]}"
    return None


def check_engine(name: str, kind: Any) -> None:
    """Raise if the engine cannot run here, as when vllm-ascend was built for another generation of NPU."""
    from rl_core.device import Device
    from rl_core.registry import rollout_config

    rollout_config(name).model_construct(backend=name).check_device(Device.find(kind))


def backend_settings(kind: BackendKind, name: str) -> tuple[list[str], dict[str, dict[str, list[str]]]]:
    """Return the `axes` and the `variants` of a `Backend`."""
    from rl_core.registry import rollout_config, trainer_config

    config = trainer_config(name) if kind == "trainer" else rollout_config(name)
    variants = {
        device: {label: [a for a in _AXES if a in given] for label, given in config.variants(device).items()}
        for device in ("cpu", "cuda", "npu")
    }
    return [axis for axis in _AXES if axis in config.model_fields], variants


def survey_lines(found: Survey) -> Iterator[str]:
    yield f"Python {found.python} on {found.platform}"
    yield "\nPackages"
    yield from (f"  {name:<20}{version}" for name, version in found.packages.items())
    yield "\nDevices" + ("" if found.devices else "\n  none can be listed")
    for kind, devices in found.devices.items():
        for (name, size), count in Counter(zip(devices.names, devices.memory_bytes, strict=True)).items():
            half = "bfloat16" if devices.bfloat16 else "no bfloat16"
            yield f"  {kind:<20}{count} x {name}, {size / 2**30:.0f} GiB, {half}"
    yield "\nBackends"
    for backend in found.backends:
        state = " (does not load)" if backend.error else ""
        yield f"  {backend.kind:<20}{backend.name}, from {backend.package}{state}"
    yield f"\nSandbox, for the python tool and the code reward\n  {found.sandbox}"
    yield "\nProblems" + ("" if found.problems else "\n  none known")
    yield from (f"  {problem.severity}: {problem.message}" for problem in found.problems)


def outcome_line(check: Check, outcome: CheckResult) -> str:
    status = "FAILED" if outcome.status == "failed" else outcome.status
    return f"  {status:<8}{check}: {outcome.summary} [{outcome.seconds:.0f} s]"


def total_line(outcomes: Sequence[CheckResult]) -> str:
    counts = ", ".join(f"{n} {status}" for status, n in Counter(o.status for o in outcomes).items())
    return f"{counts or 'No check could run'} in {sum(outcome.seconds for outcome in outcomes):.0f} s"
