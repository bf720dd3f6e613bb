"""Choosing settings under which a starter fits its devices, by the estimates of `rl-launch plan`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from rl_core import InputError
from rl_core.weights.four_bit import require_bitsandbytes
from rl_launch.config import Config
from rl_launch.config.cluster import ClusterConfig
from rl_launch.launch import require_ray
from rl_launch.tools.plan.phases import GIB, Machine, find_machine
from rl_launch.tools.plan.plan import DatasetStepSizes, RunPlan, StepSizes, outline_models, plan_for

# From the largest to the smallest. On a CPU, a larger one takes more memory and is no faster.
_CPU_MICRO_BATCHES = (1024, 512)
_ACCELERATOR_MICRO_BATCHES = (16384, 8192, 4096, 2048, 1024, 512)
_SMALL_CACHE_TOKENS = 4096
_SPARE = 0.15  # of a device during an update, since activations are an estimate


@dataclass(frozen=True)
class Fit:
    """The settings that trade speed for memory. The defaults are for a model of unknown size."""

    lora: bool = False
    four_bits: bool = False
    recompute: bool = False
    micro_batch_tokens: int = 1024
    cache_tokens: int | None = None


@dataclass(frozen=True)
class Devices:
    cluster: ClusterConfig
    """As the config will have it."""
    machine: Machine
    reason: str

    @property
    def is_cpu(self) -> bool:
        return self.machine.device == "cpu"


def find_devices(device: str, workers: int | None, memory_gib: float | None) -> Devices:
    """This machine's devices, or with `memory_gib` those that the arguments describe."""
    if memory_gib is not None and not 0 < memory_gib <= 2**20:
        raise InputError(f"--memory-gib takes a size in GiB, such as 24, and not {memory_gib:g}")
    memory = {"host_memory_gib" if device == "cpu" else "device_memory_gib": memory_gib}
    machine = find_machine(ClusterConfig.model_validate({"device": device, **memory}))
    is_cpu = machine.device == "cpu"
    if not is_cpu and machine.device_bytes is None:
        raise InputError(f"this machine has no {device} device. To describe one, add --memory-gib")
    found = 1 if is_cpu or memory_gib else machine.devices_per_node or 1
    if workers and workers > found and not (is_cpu or memory_gib):
        raise InputError(
            f"--workers is {workers}, but this machine has {found} {machine.device} device(s)."
            " To describe another machine, add --memory-gib"
        )
    size = f"{(machine.device_bytes or machine.host_bytes or 0) / GIB:.3g} GiB"
    count, advice = workers or found, ""
    try:
        if count > 1:
            require_ray()
    except InputError as error:
        count, advice = workers or 1, f" Ray is not installed, and {str(error).removeprefix('cluster: ')}"
    settings = {"workers": count, "device": device, **memory}
    if memory_gib and not is_cpu:
        settings |= {"device": machine.device, "devices_per_node": count}
        machine = replace(machine, devices_per_node=count)
    source = "You described" if memory_gib else "This machine has"
    number = count if memory_gib else found
    kind = "a CPU" if is_cpu else f"{number} {machine.device} device{'s' * (number > 1)}"
    hardware = f"{kind} with {size} of memory{' each' * (number > 1 and not is_cpu)}"
    reason = f"{source} {hardware}, and the run has {count} worker{'s' * (count > 1)}.{advice}"
    return Devices(ClusterConfig.model_validate(settings), machine, reason)


def fit_to_memory(configs: Callable[[Fit], Sequence[Config]], devices: Devices) -> tuple[Fit, list[str]]:
    """The fastest settings under which all of a project's configs fit, and the reasons for them.

    If there are none, it gives those that need least memory, and says so.
    """
    machine = devices.machine

    def plans(fit: Fit) -> list[RunPlan]:
        return [plan_for(config, machine, outline_models(config, machine)) for config in configs(fit)]

    def fits(fit: Fit) -> bool:
        return all(plan.fits for plan in plans(fit))

    sizes = _CPU_MICRO_BATCHES if devices.is_cpu else _ACCELERATOR_MICRO_BATCHES
    leanest = Fit(recompute=True, micro_batch_tokens=sizes[-1], cache_tokens=_SMALL_CACHE_TOKENS)
    tried: dict[Fit, list[RunPlan]] = {}
    refusals = []
    for method in (leanest, replace(leanest, lora=True), replace(leanest, lora=True, four_bits=True)):
        try:
            tried[method] = plans(method)
        except InputError as error:  # an NPU has no 4-bit kernels, and a 4-bit folder cannot be trained whole
            refusals.append(error)
            continue
        if all(plan.fits for plan in tried[method]):
            break
    if not tried:
        raise refusals[0]
    *too_large, fit = tried
    reasons = [f"{_method(own)} would need {_needed(tried[own])}, which is too much." for own in too_large]
    if not fits(fit):
        return fit, [*reasons, *_nothing_fits(fit, tried[fit])]

    if fits(roomier := replace(fit, cache_tokens=None)):
        fit = roomier
    most = max(map(_tokens_per_worker, configs(fit)))
    useful = [size for size in sizes if size < 2 * most] or [sizes[-1]]
    # Recomputing costs a third more work, which is less than very small micro-batches lose.
    large = [size for size in useful if size >= 1024] or useful
    faster = [replace(fit, recompute=False, micro_batch_tokens=size) for size in large]
    slower = [replace(fit, micro_batch_tokens=size) for size in useful]
    fit = next((own for own in (*faster, *slower) if all(map(_has_room_to_spare, plans(own)))), fit)
    reasons.append(f"{_method(fit)} fits: at its peak it needs about {_needed(plans(fit))}.")
    return fit, [*reasons, *_details(fit, useful[0], devices.is_cpu), *_missing_packages(fit)]


def _has_room_to_spare(plan: RunPlan) -> bool:
    update = max(phase.device_bytes for phase in plan.phases if phase.phase == "train")
    size = plan.machine.device_bytes
    return bool(plan.fits) and (size is None or update <= (1 - _SPARE) * size)


def _tokens_per_worker(config: Config) -> int:
    sizes = StepSizes.of(config) if config.algorithm.generates else DatasetStepSizes.of(config)
    return sizes.tokens_per_step // config.cluster.workers


def _method(fit: Fit) -> str:
    if fit.four_bits:
        return "LoRA on 4-bit weights (QLoRA)"
    return "Training a LoRA adapter" if fit.lora else "Training all weights"


def _needed(plans: Sequence[RunPlan]) -> str:
    machine = plans[0].machine
    host = max(phase.host_bytes for plan in plans for phase in plan.phases) / GIB
    if machine.device == "cpu":
        return f"{host:.1f} GiB"
    available = f" (it has {machine.host_bytes / GIB:.0f})" if machine.host_bytes else ""
    device = max(plan.peak_bytes for plan in plans) / GIB
    return f"{device:.1f} GiB on each device and {host:.1f} GiB on the host{available}"


def _nothing_fits(fit: Fit, plans: Sequence[RunPlan]) -> Iterator[str]:
    yield (
        f"{_method(fit)} is set, but it DOES NOT FIT either: it needs {_needed(plans)}. Choose a smaller"
        " model, or run `rl-launch plan` on the config to see what else would help."
    )
    yield from _missing_packages(fit)


def _details(fit: Fit, largest_useful: int, is_cpu: bool) -> Iterator[str]:
    if fit.micro_batch_tokens < largest_useful:
        why = "a larger one would leave too little memory free"
    elif is_cpu:
        why = "a larger one is no faster on a CPU"
    else:
        why = "a worker's share of a step needs no more"
        if fit.micro_batch_tokens == _ACCELERATOR_MICRO_BATCHES[0]:
            why = "that is the largest size which init tries"
    yield f"A micro-batch has {fit.micro_batch_tokens:,} tokens, since {why}."
    if fit.recompute:
        yield "Activations are computed again in the backward pass, since keeping them takes too much memory."
    if fit.cache_tokens:
        yield f"Generation's cache is limited to {fit.cache_tokens:,} tokens, since the default does not fit."


def _missing_packages(fit: Fit) -> Iterator[str]:
    try:
        if fit.four_bits:
            require_bitsandbytes()
    except InputError as error:
        yield str(error).removeprefix("model.quantization: ")
