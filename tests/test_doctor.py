"""`rl-launch doctor --run` with every backend on the CPU."""

import json
import subprocess
import sys

import pytest

from rl_core.registry import rollout_config, trainer_config


def doctor(*options):
    done = subprocess.run(
        [sys.executable, "-m", "rl_launch", "doctor", "--json", *options], capture_output=True
    )
    assert done.stdout, done.stderr.decode()
    report = json.loads(done.stdout)
    failed = [
        f"{c['name']}: {c['summary']}\n{c['details']}" for c in report["checks"] if c["status"] != "passed"
    ]
    assert not failed, "\n".join(failed)
    assert done.returncode == 0, report["problems"]
    return report


def test_every_backend_passes_on_the_cpu():
    checks = doctor("--run", "--device=cpu", "--workers=1")["checks"]
    found = [
        (c["invariant"], *((c[side] or {}).get("backend") for side in ("trainer", "rollout"))) for c in checks
    ]
    trainers, rollouts = ("megatron", "transformers"), ("transformers", "vllm")
    assert found == [
        *(("gradient", trainer, None) for trainer in trainers),
        *(("policy", trainer, rollout) for trainer in trainers for rollout in rollouts),
        *(("offload", trainer, None) for trainer in trainers),
        *(("offload", None, rollout) for rollout in rollouts),
        ("deterministic", "megatron", "vllm"),
        ("deterministic", "transformers", "transformers"),
        ("groups", None, None),
    ]


@pytest.mark.parametrize(
    ("backend", "config"), [("trainer", trainer_config("megatron")), ("rollout", rollout_config("vllm"))]
)
def test_the_variants_for_an_npu_are_valid_and_cover_its_kernels(backend, config):
    changed = [
        config.model_validate(given).ascend.model_dump(exclude_defaults=True)
        for given in config.variants("npu").values()
    ]
    wanted = {
        "trainer": {"fused_rmsnorm", "fused_swiglu", "fused_rotary", "swap_optimizer"},
        "rollout": {"capture", "npugraph_ex"},
    }
    assert {key for keys in changed for key in keys} == wanted[backend]
