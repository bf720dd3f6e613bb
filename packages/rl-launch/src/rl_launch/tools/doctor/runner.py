"""Selecting the doctor's checks, and running them in a subprocess."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product

from rl_core import InputError
from rl_launch.tools.doctor.isolated import CallError, IsolatedCaller
from rl_launch.tools.doctor.records import Backend, BackendLayout, Check, CheckResult, Invariant
from rl_launch.tools.doctor.survey import Survey

_CPU_WORKERS = 2
_CHECKS_WITHOUT = {"trainer": {Invariant.GROUPS}, "rollout": {Invariant.GROUPS, Invariant.GRADIENT}}


@dataclass(frozen=True)
class DoctorOptions:
    """The command's options. An empty value means the default."""

    device: str = "auto"
    workers: int | None = None
    trainers: Sequence[str] = ()
    rollouts: Sequence[str] = ()
    invariants: Sequence[Invariant] = ()
    dtypes: Sequence[str] = ()


def select_checks(found: Survey, options: DoctorOptions) -> list[Check]:
    """List the checks that the options ask for, and that the installed backends and the devices allow."""
    device = next(iter(found.devices)) if options.device == "auto" else options.device
    if device not in found.devices:
        raise InputError(f"--device is {device}, but torch finds only: {', '.join(found.devices)}")
    count = len(found.devices[device].names)
    workers = options.workers or (_CPU_WORKERS if device == "cpu" else count)
    if device != "cpu" and workers > count:
        raise InputError(f"--workers is {workers}, but this machine has {count} {device} device(s)")
    invariants = [invariant for invariant in Invariant if invariant in (options.invariants or Invariant)]
    for kind, names in (("trainer", options.trainers), ("rollout", options.rollouts)):
        if names and set(invariants) <= _CHECKS_WITHOUT[kind]:
            raise InputError(f"--{kind} takes no effect, since the chosen checks use no {kind} backend")
    trainers, rollouts = (
        _select_backends(found, "trainer", options.trainers),
        _select_backends(found, "rollout", options.rollouts),
    )

    training_dtype = "bfloat16" if device != "cpu" and found.devices[device].bfloat16 else "float32"
    checks = []
    for invariant in invariants:
        # Only float32 can reveal a small gradient error, and only bfloat16 runs the fused kernels.
        defaults = ["float32", training_dtype] if invariant == Invariant.GRADIENT else [training_dtype]
        for dtype in dict.fromkeys(options.dtypes or defaults):
            cases = _CASES[invariant](trainers, rollouts, workers)
            checks += [Check(invariant, device, dtype, *case) for case in cases]
            checks += _variant_checks(Check(invariant, device, dtype, workers), trainers, rollouts)
    return list(dict.fromkeys(checks))


def _select_backends(found: Survey, kind: str, names: Sequence[str]) -> list[Backend]:
    """The named backends, or all. Those that do not load are left out; the survey has reported them."""
    installed = {backend.name: backend for backend in found.backends if backend.kind == kind}
    if unknown := [name for name in names if name not in installed]:
        raise InputError(f"--{kind}: there is no backend {unknown[0]!r}. Installed: {', '.join(installed)}")
    return [installed[name] for name in names or installed if installed[name].error is None]


_Case = tuple[int, BackendLayout | None, BackendLayout | None]


def _layouts(backends: Sequence[Backend], workers: int) -> Iterator[tuple[int, BackendLayout]]:
    """Yield (workers, layout) for data parallel, each axis alone, and as many axes together as fit."""
    for backend in backends if workers > 1 else ():
        yield workers, BackendLayout(backend.name)
        for axis in backend.axes:
            yield workers - workers % 2, BackendLayout(backend.name, (axis,))
        together = [axis for axis in backend.axes if axis != "expert_parallel"][: workers.bit_length() - 1]
        if len(together) > 1:
            yield workers - workers % 2 ** len(together), BackendLayout(backend.name, tuple(together))


def _gradient_cases(
    trainers: Sequence[Backend], rollouts: Sequence[Backend], workers: int
) -> Iterator[_Case]:
    for trainer in trainers:
        yield 1, BackendLayout(trainer.name), None
        yield from ((size, layout, None) for size, layout in _layouts([trainer], workers))


def _policy_cases(trainers: Sequence[Backend], rollouts: Sequence[Backend], workers: int) -> Iterator[_Case]:
    """Every trainer and engine pair on one worker. On several workers, every layout at least once."""
    for trainer, rollout in product(trainers, rollouts):
        yield 1, BackendLayout(trainer.name), BackendLayout(rollout.name)
    senders, receivers = list(_layouts(trainers, workers)), list(_layouts(rollouts, workers))
    for index in range(max(len(senders), len(receivers)) if senders and receivers else 0):
        # Pair the lists from opposite ends, so that most syncs have to reshard the weights.
        sender, receiver = senders[index % len(senders)], receivers[-1 - index % len(receivers)]
        yield min(sender[0], receiver[0]), sender[1], receiver[1]


def _offload_cases(trainers: Sequence[Backend], rollouts: Sequence[Backend], workers: int) -> Iterator[_Case]:
    yield from ((size, BackendLayout(trainer.name), None) for trainer in trainers for size in (1, workers))
    yield from ((1, None, BackendLayout(rollout.name)) for rollout in rollouts)


def _deterministic_cases(
    trainers: Sequence[Backend], rollouts: Sequence[Backend], workers: int
) -> Iterator[_Case]:
    """Every backend at least once, on all workers, since collectives must be deterministic too."""
    pairs = zip(cycle(trainers), cycle(reversed(rollouts)), strict=False)
    for trainer, rollout in islice(pairs, max(len(trainers), len(rollouts))):
        yield workers, BackendLayout(trainer.name), BackendLayout(rollout.name)


def _groups_cases(trainers: Sequence[Backend], rollouts: Sequence[Backend], workers: int) -> Iterator[_Case]:
    yield workers, None, None


def _variant_checks(base: Check, trainers: Sequence[Backend], rollouts: Sequence[Backend]) -> Iterator[Check]:
    """Checks of backend variants and of latent attention, which use other kernels, on the fewest workers."""

    def variants(backends: Sequence[Backend]) -> Iterator[tuple[int, BackendLayout]]:
        for backend in backends:
            for name, axes in backend.variants.get(base.device, {}).items():
                if (size := 2 ** len(axes)) <= base.workers:
                    yield size, BackendLayout(backend.name, tuple(axes), name)

    if base.invariant == Invariant.GRADIENT:
        yield from (replace(base, workers=size, trainer=layout) for size, layout in variants(trainers))
        for trainer in trainers if base.device != "cpu" or base.workers > 1 else ():
            yield replace(base, workers=1, trainer=BackendLayout(trainer.name), latent=True)
    elif base.invariant == Invariant.POLICY and trainers:
        for size, layout in variants(rollouts):
            yield replace(base, workers=size, trainer=BackendLayout(trainers[0].name), rollout=layout)


_CASES = {
    Invariant.GRADIENT: _gradient_cases,
    Invariant.POLICY: _policy_cases,
    Invariant.OFFLOAD: _offload_cases,
    Invariant.DETERMINISTIC: _deterministic_cases,
    Invariant.GROUPS: _groups_cases,
}


_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LOCAL_ENVIRONMENT = {
    **{f"{library}_SOCKET_IFNAME": _LOOPBACK for library in ("GLOO", "NCCL", "HCCL")},
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_NUM_THREADS": "1",
}
# A process that has initialised an accelerator cannot fork. These keep imports from initialising one.
_WITHOUT_ACCELERATORS = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
_GRACE_SECONDS = 120.0  # for a check's set-up and comparison, beyond the time of its workers


def run_checks(checks: Sequence[Check], seconds: float) -> Iterator[tuple[Check, CheckResult]]:
    """Run the checks in turn in a subprocess, so that a crash fails only one. Each gets `seconds`."""
    hidden = _WITHOUT_ACCELERATORS if all(check.device == "cpu" for check in checks) else {}
    with (
        tempfile.TemporaryDirectory(prefix="dockrl-doctor-") as folder,
        IsolatedCaller({**_LOCAL_ENVIRONMENT, **hidden}) as process,
    ):
        for check in checks:
            start = time.monotonic()
            try:
                outcome: CheckResult = process.call(
                    "rl_launch.tools.doctor.checks:run_check",
                    check,
                    folder,
                    seconds,
                    seconds=seconds + _GRACE_SECONDS,
                )
                if outcome.status == "failed":
                    outcome = replace(outcome, details=outcome.details + process.printed())
            except CallError as error:
                outcome = CheckResult("failed", str(error), details=error.details)
            yield check, replace(outcome, seconds=round(time.monotonic() - start, 1))
