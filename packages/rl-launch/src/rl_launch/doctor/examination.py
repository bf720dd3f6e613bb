"""Running the checks, one after another, from a process that none of them can take down."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rl_launch.doctor.isolated import CallError, Isolated
from rl_launch.doctor.records import Check, Outcome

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


def examine(checks: Sequence[Check], seconds: float) -> Iterator[tuple[Check, Outcome]]:
    """Run the checks in turn in a subprocess, so that a crash fails only one. Each gets `seconds`."""
    hidden = _WITHOUT_ACCELERATORS if all(check.device == "cpu" for check in checks) else {}
    with (
        tempfile.TemporaryDirectory(prefix="dockrl-doctor-") as folder,
        Isolated({**_LOCAL_ENVIRONMENT, **hidden}) as process,
    ):
        for check in checks:
            start = time.monotonic()
            try:
                outcome: Outcome = process.call(
                    "rl_launch.doctor.examiner:run_check",
                    check,
                    folder,
                    seconds,
                    seconds=seconds + _GRACE_SECONDS,
                )
                if outcome.status == "failed":
                    outcome = replace(outcome, details=outcome.details + process.printed())
            except CallError as error:
                outcome = Outcome("failed", str(error), details=error.details)
            yield check, replace(outcome, seconds=round(time.monotonic() - start, 1))
