"""A temporary folder that goes with this process, even if it is killed."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The pipe closes however the parent ends. The pause is for its other children, which may still write.
_GUARD = ("/bin/sh", "-c", 'read line; sleep 3; rm -rf -- "$0"')


@contextmanager
def scratch_folder(within: str | None = None) -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="dockrl-", dir=within)
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [*_GUARD, folder], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    ) as guard:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            guard.kill()
