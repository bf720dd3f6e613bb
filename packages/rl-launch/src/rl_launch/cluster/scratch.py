"""A temporary folder, and programs, that go with this process even if it is killed."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rl_launch.cluster import janitor


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with cleared_up() as (folder, _):
        yield folder


@contextmanager
def cleared_up(within: str | None = None) -> Iterator[tuple[Path, Callable[[int], object]]]:
    """A folder, and the way to name a session's leader: on Linux, all of that session then goes too."""
    folder = tempfile.mkdtemp(prefix="dockrl-", dir=within)
    command = [sys.executable, "-I", "-S", janitor.__file__, folder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert process.stdin is not None
    tell = process.stdin.write
    try:
        yield Path(folder), lambda leader: tell(b"%d\n" % leader)
    finally:
        process.communicate(b"\n")  # closing is not enough, if a fork holds the pipe too
