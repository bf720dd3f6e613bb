"""`rl-launch doctor --run` against backends with planted faults, which an entry point registers."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from rl_core import InputError
from rl_core.device import Device
from rl_launch.tools.doctor.checks import CheckSetup, run_check
from rl_launch.tools.doctor.records import Backend, BackendLayout, Check, Devices, Invariant
from rl_launch.tools.doctor.runner import DoctorOptions, select_checks
from rl_launch.tools.doctor.survey import Survey

BACKENDS = """
import os, signal, time
import torch
from rl_core import InputError
from rl_core.attention import plain
from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig


def noise(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(os.getpid()))


class Trainer(TransformersTrainerConfig):
    backend: str
    tensor_parallel: int = 1

    def check(self, model, workers, device):
        if self.tensor_parallel > 1 or self.backend == "refusing":
            raise InputError("this model does not fit")

    def build(self, model, device, **options):
        if self.backend == "wrong-kernel":
            right = plain.attend
            plain.attend = lambda *given: 2 * right(*given)
        trainer = super().build(model, device, **options)
        second = trainer.topology.data_rank == 1
        if self.backend == "wrong-shard" and second:
            (shard,) = (s for s in trainer.weights() if "layers.1.mlp.down_proj" in s.region.name)
            shard.tensor.data.copy_(shard.tensor.roll(1, 0))
        if self.backend in ("wrong-gradient", "jittering"):
            projection = trainer._network.model.model.layers[0].self_attn.k_proj
            vars(projection).pop("forward", None)  # so that its gradient passes through autograd's hooks
        if self.backend == "wrong-gradient":  # outputs and loss stay right
            projection.weight.register_hook(lambda g: 0.75 * g)
        if self.backend == "jittering":  # as when sums come in any order
            projection.weight.register_hook(lambda g: g * (1 + 1e-6 * noise(g.shape)))
        if self.backend == "unrepeatable":
            torch.zeros(1).put_(torch.tensor([0, 0]), torch.ones(2))
        if self.backend == "wrong-step":
            step = trainer.step
            trainer.step = lambda *given, lr, **rest: step(*given, lr=0 * lr, **rest)
        if self.backend == "hoarding":
            offload = trainer.offload
            trainer.offload = lambda parts: offload(set(parts) - {"optimizer"})
        if self.backend == "crashing" and second:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.backend == "hanging":
            time.sleep(300)
        return trainer


class Rollout(TransformersRolloutConfig):
    backend: str

    def set_environment(self, device):
        os.environ["PLANTED_KERNELS"] = device

    def check_device(self, device):
        if self.backend == "misbuilt":
            raise InputError("it is built for another chip")

    def build(self, model, device, **options):
        assert os.environ["PLANTED_KERNELS"] == "cpu"
        engine = super().build(model, device, **options)
        load, first = engine.load, {}

        def spoilt(shard):
            if "layers.1.mlp.down_proj" not in shard.region.name:
                return shard
            if self.backend == "jittering":
                return type(shard)(shard.region, shard.tensor * (1 + 1e-6 * noise(shard.tensor.shape)))
            if self.backend == "stale":
                return type(shard)(shard.region, first.setdefault(shard.region, shard.tensor.clone()))
            return type(shard)(shard.region, shard.tensor.roll(len(shard.tensor) // 2, 0))

        if self.backend == "sleepless":
            engine.sleep = lambda: None
        else:
            engine.load = lambda buckets, version: load((list(map(spoilt, b)) for b in buckets), version)
        return engine
"""
TRAINERS = ("wrong-shard", "wrong-gradient", "wrong-step", "hoarding", "crashing", "hanging", "refusing")
TRAINERS += ("wrong-kernel", "jittering", "unrepeatable")
ROLLOUTS = ("wrong-shard", "stale", "sleepless", "jittering")


def python_path(*folders):
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "planted_backends.py").write_text(BACKENDS)
    (info := folder / "planted-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1.0\n")
    points = ["[dockrl.trainers]", *(f"{name} = planted_backends:Trainer" for name in TRAINERS)]
    points += ["[dockrl.rollouts]", *(f"{name} = planted_backends:Rollout" for name in ROLLOUTS)]
    (info / "entry_points.txt").write_text("\n".join(points))
    return folder


@pytest.fixture
def outcome(site, monkeypatch):
    monkeypatch.syspath_prepend(site)

    def run(invariant, trainer=None, rollout=None, *, dtype="float32", workers=1, seconds=100):
        layouts = (name and BackendLayout(name) for name in (trainer, rollout))
        return run_check(Check(Invariant(invariant), "cpu", dtype, workers, *layouts), str(site), seconds)

    return run


def test_the_command_fails_on_a_wrong_shard_and_goes_on_after_a_crash(site):
    options = [
        "--run",
        "--json",
        "--device=cpu",
        "--check=gradient",
        "--trainer=crashing",
        "--trainer=wrong-shard",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "rl_launch", "doctor", *options],
        env={**os.environ, "PYTHONPATH": python_path(site)},
        capture_output=True,
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["packages"]["planted"]) == (1, False, "1.0")
    assert [problem for problem in report["problems"] if problem["severity"] == "error"] == []
    assert report["sandbox"] == "works" or sys.platform != "linux"
    # Each on one worker, on two, and in a layout that it refuses.
    usual = [check["status"] for check in report["checks"] if not check["latent"]]
    assert usual == 2 * ["passed", "failed", "skipped"]
    assert report["checks"][1]["summary"].startswith("rank 1 died: Killed")
    assert "model.layers.1.mlp.down_proj.weight is off by" in report["checks"][4]["summary"]


FAULTS = [
    ("gradient", "wrong-gradient", None, "float32", "gradients: model.layers.0.self_attn.k_proj.weight"),
    ("gradient", "wrong-gradient", None, "bfloat16", "gradients: model.layers.0.self_attn.k_proj.weight"),
    ("gradient", "wrong-step", None, "float32", "weight changes: "),
    ("gradient", "refusing", None, "float32", "this model does not fit"),
    ("policy", "transformers", "wrong-shard", "bfloat16", "after 0 update(s)"),
    ("policy", "transformers", "stale", "float32", "after 1 update(s)"),
    ("policy", "wrong-step", "transformers", "float32", "an update moved the trainer's log-probs by only"),
    ("deterministic", "jittering", "transformers", "float32", "two runs differ in the weights after 1"),
    ("deterministic", "transformers", "jittering", "float32", "two runs differ in the samples after 0"),
    (
        "deterministic",
        "unrepeatable",
        "transformers",
        "float32",
        "rank 0 failed: RuntimeError: put_ does not",
    ),
    ("offload", "hoarding", None, "float32", "offloading optimizer freed 0.0 MB"),
    ("offload", None, "sleepless", "float32", "offloading the weights freed 0.0 MB"),
]


@pytest.mark.parametrize(("invariant", "trainer", "rollout", "dtype", "cause"), FAULTS)
def test_a_planted_fault_fails_its_check(outcome, invariant, trainer, rollout, dtype, cause):
    found = outcome(invariant, trainer, rollout, dtype=dtype)
    assert (found.status, found.summary[: len(cause)]) == ("failed", cause)


@pytest.mark.parametrize(
    ("fault", "workers", "cause"),
    [
        ("one name for all", 1, "rank 0 failed: RuntimeError: the name is taken"),
        ("a wrong root", 2, "a broadcast in the actor group gave rank 0 wrong bytes"),
        ("a lost all-to-all", 2, "an all-to-all in the actor group gave rank 0 wrong bytes"),
    ],
)
def test_a_faulty_process_group_fails_its_check(outcome, monkeypatch, fault, workers, cause):
    form, used = Device.process_group, []

    class Faulty:
        def __init__(self, device, store, rank, size, timeout):
            self.group = form(device, store, rank, size, timeout)

        def __getattr__(self, name):
            used.append(self)
            if fault == "one name for all" and used[0] is not self:  # HCCL notices at the first use
                raise RuntimeError("the name is taken")
            if fault == "a wrong root" and name == "broadcast":
                return lambda tensor, root: self.group.broadcast(tensor, 1 - root)
            if fault == "a lost all-to-all" and name == "alltoall_base":
                return lambda *_: self.group.barrier()
            return getattr(self.group, name)

    monkeypatch.setattr(Device, "process_group", lambda *given: Faulty(*given))
    found = outcome("groups", workers=workers)
    assert (found.status, found.summary) == ("failed", cause)


@pytest.mark.parametrize(("invariant", "backend"), [("groups", None), ("deterministic", "transformers")])
def test_three_workers_pass_the_checks_that_span_them(outcome, invariant, backend):
    found = outcome(invariant, backend, backend, workers=3)
    assert found.status == "passed", found


def test_it_runs_without_ray_and_vllm_and_reports_an_engine_that_is_built_for_another_device(site, tmp_path):
    missing = ["ray", "zmq", "vllm", "pytest"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({missing})")
    (info := tmp_path / "misbuilt-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: misbuilt\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[dockrl.rollouts]\nmisbuilt = planted_backends:Rollout")
    options = [
        "--run",
        "--json",
        "--device=cpu",
        "--workers=1",
        "--trainer=transformers",
        "--rollout=transformers",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "rl_launch", "doctor", *options],
        env={**os.environ, "PYTHONPATH": python_path(tmp_path, site)},
        capture_output=True,
    )
    report = json.loads(done.stdout)
    assert {(c["invariant"], c["status"]) for c in report["checks"]} == {(i, "passed") for i in Invariant}
    (problem,) = (problem for problem in report["problems"] if problem["package"] == "misbuilt")
    assert (problem["severity"], done.returncode) == ("error", 1)
    assert problem["message"].endswith("it is built for another chip")


def test_a_kernel_that_the_trainer_finds_wrong_and_avoids_is_reported(outcome):
    found = outcome("gradient", "wrong-kernel")
    assert (found.status, "warning: qwen3 cannot share a prompt" in found.summary) == ("passed", True)


def test_a_hang_is_one_failed_line(outcome):
    found = outcome("gradient", "hanging", seconds=1)
    assert (found.status, found.summary) == ("failed", "ranks [0] did not finish in 1 s")


@pytest.mark.parametrize(("invariant", "rollout"), [("gradient", None), ("policy", "transformers")])
def test_bfloat16_passes_on_two_workers(outcome, invariant, rollout):
    found = outcome(invariant, "transformers", rollout, dtype="bfloat16", workers=2)
    assert found.status == "passed", found
    assert found.measured["gap" if rollout else "gradients"] > 1e-3  # far above float32's


def test_workers_can_be_new_interpreters_without_pytest(outcome, monkeypatch, tmp_path):
    """As they are on an accelerator."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules['pytest'] = None; open({str(tmp_path / 'started')!r}, 'w')"
    )
    monkeypatch.setattr(CheckSetup, "environments", lambda _: [{"PYTHONPATH": python_path(tmp_path)}])
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))  # or they would import pytest's
    found = outcome("policy", "transformers", "transformers")
    assert (found.status, (tmp_path / "started").exists()) == ("passed", True), found


def test_each_worker_sees_one_of_the_users_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-abc,7")
    bench = CheckSetup(Check(Invariant.GRADIENT, "cuda", "float32", 2), None, None, None, None, 1)
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in bench.environments()] == ["5", "GPU-abc"]
    assert "CUBLAS_WORKSPACE_CONFIG" not in bench.environments()[0]
    repeating = replace(bench, check=replace(bench.check, invariant=Invariant.DETERMINISTIC))
    assert "CUBLAS_WORKSPACE_CONFIG" in repeating.environments()[0]


def machine(gpus):
    axes = ["tensor_parallel", "pipeline_parallel", "expert_parallel"]
    backends = [Backend("trainer", "split", "p", axes), Backend("trainer", "broken", "p", error="no")]
    backends.append(Backend("rollout", "plain", "p"))
    devices = {"cuda": Devices(["GPU"] * gpus, [1] * gpus, True), "cpu": Devices(["CPU"], [1], True)}
    return Survey("3.11", "Linux", {}, devices, backends, [])


def test_a_backends_variants_and_latent_attention_are_checked_where_they_fit():
    variants = {"cuda": {"fused": [], "ring": ["context_parallel"]}, "npu": {"other": []}}
    backends = [
        Backend("trainer", "t", "p", variants=variants),
        Backend("rollout", "r", "p", variants=variants),
    ]
    names = {
        gpus: {
            str(check)
            for check in select_checks(
                replace(machine(gpus), backends=backends), DoctorOptions(dtypes=["bfloat16"])
            )
        }
        for gpus in (1, 2)
    }
    wanted = [
        "gradient, t fused trainer",
        "gradient, t trainer, latent attention",
        "policy, t trainer to r fused rollout",
    ]
    assert {f"{name}, 1 x cuda, bfloat16" for name in wanted} <= names[1]
    assert "gradient, t CP2 ring trainer, 2 x cuda, bfloat16" in names[2] - names[1]
    assert not any("other" in name for name in names[2])


def test_an_accelerator_runs_both_dtypes_and_the_layouts_that_fit():
    layouts = [(1, "split"), (5, "split"), *((4, f"split {a}") for a in ("TP2", "PP2", "EP2", "TP2 PP2"))]
    checks = select_checks(machine(5), DoctorOptions())
    found = [
        (c.invariant, c.dtype, c.workers, str(c.trainer))
        for c in checks
        if c.invariant in ("gradient", "policy") and not c.latent
    ]
    kinds = [("gradient", "float32"), ("gradient", "bfloat16"), ("policy", "bfloat16")]
    assert found == [(*kind, *layout) for kind in kinds for layout in layouts]
    assert [str(check) for check in checks[-2:]] == [
        "deterministic, split trainer to plain rollout, 5 x cuda, bfloat16",
        "groups, 5 x cuda, bfloat16",
    ]
    assert {check.device for check in checks} == {"cuda"}
    assert {check.workers for check in select_checks(machine(1), DoctorOptions())} == {1}


@pytest.mark.parametrize(
    ("doctor_options", "message"),
    [
        (DoctorOptions(device="npu"), "--device is npu"),
        (DoctorOptions(workers=3), "has 2 cuda"),
        (DoctorOptions(trainers=["spilt"]), "no backend 'spilt'. Installed: split"),
        (DoctorOptions(rollouts=["plain"], invariants=[Invariant.GRADIENT]), "--rollout takes no effect"),
        (DoctorOptions(trainers=["split"], invariants=[Invariant.GROUPS]), "--trainer takes no effect"),
    ],
)
def test_what_cannot_take_effect_is_refused(doctor_options, message):
    with pytest.raises(InputError, match=message):
        select_checks(machine(2), doctor_options)
