"""Running the checks, one after another, from a process that none of them can take down."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rl_launch.doctor.isolated import CallError, Isolated
from rl_launch.doctor.records import Check, Outcome

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ON_THIS_MACHINE = {
    **{f"{library}_SOCKET_IFNAME": _LOOPBACK for library in ("GLOO", "NCCL", "HCCL")},
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_NUM_THREADS": "1",
}
# A process that has started an accelerator cannot fork, and these keep every import from starting one.
_WITHOUT_ACCELERATORS = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
_GRACE_SECONDS = 120.0  # for the examiner's own work, around that of a check's workers


def examine(checks: Sequence[Check], seconds: float) -> Iterator[tuple[Check, Outcome]]:
    """`seconds` is the deadline of each check's workers."""
    hidden = _WITHOUT_ACCELERATORS if all(check.device == "cpu" for check in checks) else {}
    with (
        tempfile.TemporaryDirectory(prefix="dockrl-doctor-") as folder,
        Isolated({**_ON_THIS_MACHINE, **hidden}) as examiner,
    ):
        for check in checks:
            start = time.monotonic()
            try:
                outcome: Outcome = examiner.call(
                    "rl_launch.doctor.examiner:run", check, folder, seconds, seconds=seconds + _GRACE_SECONDS
                )
                if outcome.status == "failed":
                    outcome = replace(outcome, details=outcome.details + examiner.printed())
            except CallError as error:
                outcome = Outcome("failed", str(error), details=error.details)
            yield check, replace(outcome, seconds=round(time.monotonic() - start, 1))
