"""The doctor's findings as lines for a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rl_launch.tools.doctor.records import Check, CheckResult
from rl_launch.tools.doctor.survey import Survey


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
    yield "\nProblems" + ("" if found.problems else "\n  none known")
    yield from (f"  {problem.severity}: {problem.message}" for problem in found.problems)


def outcome_line(check: Check, outcome: CheckResult) -> str:
    status = "FAILED" if outcome.status == "failed" else outcome.status
    return f"  {status:<8}{check}: {outcome.summary} [{outcome.seconds:.0f} s]"


def total_line(outcomes: Sequence[CheckResult]) -> str:
    counts = ", ".join(f"{n} {status}" for status, n in Counter(o.status for o in outcomes).items())
    return f"{counts or 'No check could run'} in {sum(outcome.seconds for outcome in outcomes):.0f} s"
