"""Scratch folders. The scoring pool's and the doctor's tests cover `KillableProcess`."""

import subprocess
import sys

import pytest

# A session's leader starts a sleeper in another process group, as Ray does. Both hold standard output open.
OWNER = """
import subprocess, sys
from rl_core.processes import kill_with_folder, scratch_folder

LEADER = "import subprocess; p = subprocess.Popen(['sleep', '100'], process_group=0); print('up'); p.wait()"
with scratch_folder(sys.argv[1]) as folder:
    (folder / "log").write_text("text")
    leader = subprocess.Popen([sys.executable, "-u", "-c", LEADER], start_new_session=True)
    kill_with_folder(folder, leader.pid)
    print("up", flush=True)
    sys.stdin.readline()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sessions are killed on Linux only")
@pytest.mark.timeout(60)
@pytest.mark.parametrize("killed", [False, True])
def test_a_scratch_folder_and_its_sessions_end_with_their_owner(tmp_path, killed):
    command = [sys.executable, "-c", OWNER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as owner:
        assert owner.stdout.readline().startswith(b"up") and owner.stdout.readline()
        assert list(tmp_path.glob("*/log"))
        if killed:
            owner.kill()
        else:
            owner.stdin.close()
        assert owner.stdout.read() == b""  # every process that held it, the guard too, has ended
    assert list(tmp_path.iterdir()) == []
