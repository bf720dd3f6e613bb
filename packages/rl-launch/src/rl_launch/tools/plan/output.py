"""A plan as one JSON object, and that object as text."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rl_core.lora import adapter_of
from rl_launch.cluster.worker_groups import WorkerGroupSpec, devices_needed, group_specs
from rl_launch.config import Role
from rl_launch.tools.plan.phases import GIB, PARTS, RESERVE
from rl_launch.tools.plan.plan import DatasetStepSizes, RunPlan, StepSizes, backends
from rl_launch.tools.plan.search import Suggestion
from rl_launch.tools.table import aligned

_ESTIMATED = ("activations", "buffers", "others")
_DATASET_STEP = (
    "  rows     {prompts_per_step:,}",
    "  samples  {samples_per_step:,}, in one update",
    "  tokens   at most {tokens_per_step:,}, or {max_tokens:,} for each sample",
)
_VERDICTS = {True: "yes", False: "NO", None: "unknown"}


def as_object(plan: RunPlan, suggestions: Sequence[Suggestion]) -> dict[str, Any]:
    machine, devices = plan.machine, devices_needed(plan.config)
    sizes = (StepSizes if plan.config.algorithm.generates else DatasetStepSizes).of(plan.config)
    return {
        "batch": asdict(sizes),
        "cluster": {
            "device": machine.device,
            "devices": devices,
            "nodes": -(-devices // (machine.devices_per_node or devices)),
            "device_bytes": machine.device_bytes,
            "host_bytes": machine.host_bytes,
        },
        "roles": {
            role: _role(plan, group_spec, role)
            for group_spec in group_specs(plan.config)
            for role in group_spec.roles
        },
        "phases": [asdict(phase) for phase in plan.phases],
        "estimated": list(_ESTIMATED),
        "fits": plan.fits,
        "suggestions": [{"overrides": s.overrides, "device_bytes": s.plan.peak_bytes} for s in suggestions],
        "notes": list(plan.notes()),
    }


def _role(plan: RunPlan, group_spec: WorkerGroupSpec, role: Role) -> dict[str, Any]:
    found, backend, memory = plan.footprints[role], backends(plan.config).get(role), None
    adapter = adapter_of(plan.specs[role], role.head) if role.trains else None
    if found:
        kept = ("parameters", "gradients", "optimizer", "cache", "host")
        fullest = max(found.ranks, key=lambda rank: sum(getattr(rank, part) for part in kept))
        memory = {part: getattr(fullest, part) for part in kept}
    return {
        "backend": backend and backend.backend,
        "parameter_count": plan.parameters(role),
        "adapter_parameter_count": adapter.parameters if adapter else None,
        "quantization": plan.specs[role].quantization if role != Role.ENCODER else None,
        "dtype": str(plan.specs[role].dtype).removeprefix("torch."),
        "process": group_spec.name,
        "first_device": group_spec.devices.start,
        "workers": len(group_spec.devices),
        "share": group_spec.share,
        "layout": found and found.layout,
        "replicas": found and found.replicas,
        "cache_tokens": found and found.cache_tokens,
        "bytes": memory,
    }


def as_text(plan: dict[str, Any]) -> str:
    sections = (_batch(plan["batch"]), _roles(plan), _memory(plan), _verdict(plan))
    return "\n\n".join("\n".join(section) for section in sections)


def _batch(batch: dict[str, int]) -> Iterator[str]:
    yield (
        f"Each of {batch['steps']:,} steps"
        if batch["steps"]
        else f"Each step of {batch['epochs']:g} epoch(s)"
    )
    yield from (line.format(**batch) for line in (_DATASET_STEP if "max_tokens" in batch else _step(batch)))


def _step(batch: dict[str, int]) -> list[str]:
    lines = [
        "  prompts  {prompts_per_step:,}",
        "  samples  {samples_per_step:,}, or {samples_per_prompt:,} for each prompt",
        "  updates  {updates_per_step:,}, of {samples_per_update:,} samples each",
        "  tokens   at most {tokens_per_step:,}, of which {response_tokens_per_step:,} are generated",
    ]
    if batch["max_rounds"] > 1:
        lines.append(
            "  The filter may make it generate up to {max_rounds} rounds of {prompts_in_flight:,} prompts."
        )
    elif batch["prompts_in_flight"] > batch["prompts_per_step"]:
        lines.append("  Up to {prompts_in_flight:,} prompts are generated together.")
    return lines


def _roles(plan: dict[str, Any]) -> Iterator[str]:
    cluster = plan["cluster"]
    yield f"Roles on {cluster['devices']:,} {cluster['device']} device(s) in {cluster['nodes']:,} node(s)"
    rows = [["role", "backend", "devices", "process", "layout", "replicas", "parameters", "dtype"]]
    for name, role in plan["roles"].items():
        first, last = role["first_device"], role["first_device"] + role["workers"] - 1
        devices = f"{first}-{last}" if last > first else str(first)
        devices += f", {role['share']:g} of each" if role["share"] < 1 else ""
        layout = [role["layout"] or "unknown", str(role["replicas"] or "unknown")]
        rows.append([name, role["backend"] or "-", devices, role["process"], *layout])
        rows[-1] += [f"{role['parameter_count']:,}", role["quantization"] or role["dtype"]]
    yield from _table(rows, left=5)
    for name, role in plan["roles"].items():
        if count := role["adapter_parameter_count"]:
            yield f"  The {name} trains an adapter of {count:,} parameters."
    if "max_new_tokens" in plan["batch"] and (tokens := plan["roles"][Role.ROLLOUT]["cache_tokens"]):
        samples = tokens // (plan["batch"]["max_prompt_tokens"] + plan["batch"]["max_new_tokens"])
        yield f"  A rollout worker's cache holds {tokens:,} tokens, or {samples:,} of the longest samples."


def _memory(plan: dict[str, Any]) -> Iterator[str]:
    cluster, phases = plan["cluster"], plan["phases"]
    name, unit = (
        ("GiB", GIB)
        if max(phase["host_bytes"] + phase["device_bytes"] for phase in phases) >= GIB
        else ("MiB", 2**20)
    )
    parts = [part for part in PARTS if part != "others" or any(phase["parts"][part] for phase in phases)]

    def shown(size: int | None) -> str:
        return "unknown" if size is None else f"{size / unit:,.1f}" if size else "-"

    yield f"Memory in {name}, on each phase's fullest device and host (~ marks an estimate)"
    rows = [
        [
            "phase",
            "role",
            "rank",
            *(f"~{p}" if p in _ESTIMATED else p for p in parts),
            "device",
            "host",
            "fits",
        ]
    ]
    for phase in phases:
        sizes = [*(phase["parts"][part] for part in parts), phase["device_bytes"], phase["host_bytes"]]
        rows.append(
            [phase["phase"], phase["role"], str(phase["rank"]), *map(shown, sizes), _VERDICTS[phase["fits"]]]
        )
    device = "-" if cluster["device"] == "cpu" else shown(cluster["device_bytes"])
    rows.append(["size", *[""] * (2 + len(parts)), device, shown(cluster["host_bytes"]), ""])
    yield from _table(rows, left=2)


def _verdict(plan: dict[str, Any]) -> Iterator[str]:
    yield from plan["notes"]
    yield {
        True: f"It fits, with {RESERVE:.0%} kept free for the runtime. Activations are an estimate.",
        False: f"It does not fit, with {RESERVE:.0%} kept free for the runtime. Activations are an estimate.",
        None: "Whether it fits is unknown.",
    }[plan["fits"]]
    if plan["suggestions"]:
        yield f"{'Other layouts' if plan['fits'] else 'Settings'} that fit, each with its peak on a device:"
        for found in plan["suggestions"]:
            yield f"  {found['device_bytes'] / GIB:6.1f} GiB  {shlex.join(found['overrides'])}"
    elif plan["fits"] is False:
        yield "No layout that was tried fits."


def _table(rows: list[list[str]], left: int) -> Iterator[str]:
    """The first `left` columns are words, and the others figures."""
    return (f"  {line}" for line in aligned(rows, left))
