"""The doctor's checks that no other test here makes. `rl-launch doctor --run` has the rest."""

import json
import subprocess
import sys


def test_deterministic_mode_repeats_and_groups_form_beside_the_world(device):
    options = ["--run", "--json", f"--device={device.kind}", "--workers=1"]
    options += ["--check=deterministic", "--check=groups", "--trainer=transformers", "--rollout=transformers"]
    done = subprocess.run([sys.executable, "-m", "rl_launch", "doctor", *options], capture_output=True)
    assert done.stdout, done.stderr.decode()
    checks = json.loads(done.stdout)["checks"]
    causes = "\n".join(f"{check['name']}: {check['summary']}\n{check['details']}" for check in checks)
    assert [check["status"] for check in checks] == ["passed", "passed"], causes
