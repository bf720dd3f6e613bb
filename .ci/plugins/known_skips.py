"""A pytest plugin: a test may be skipped for what the machine lacks, but never for a missing library.

Otherwise a dependency that a package forgot to declare could turn its tests into skips, unseen.
"""

import re
from collections.abc import Iterator
from typing import Any

import pytest

REASONS = [
    "needs a machine without an accelerator",
    "torch finds no .* device",
    "this accelerator has no bfloat16",
    "Linux",
    "reads the process's peak memory",
    "needs a network namespace",
    "only root can",
    "neither chromium nor google-chrome",
    "SeaweedFS is not installed",
    "not downloaded|no wheel of",
    "msprobe is installed|needs mindstudio-probe",  # one of the two, always
    "DOCKRL_MINDSPEED_SOURCE",
]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report: Any) -> None:
    """Not where a report is made, since some are made in other processes."""
    _checked(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Iterator[Any]:
    return _checked((yield))


def _checked(report: Any) -> Any:
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1]
        if not re.search("|".join(REASONS), reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nThat reason is not among those in {__file__}."
    return report
