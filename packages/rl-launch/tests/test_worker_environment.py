"""What a worker's process is given for its kind of device."""

import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
import torch

from rl_core import InputError
from rl_core.config import RolloutConfig, TrainerConfig
from rl_core.device import Device
from rl_launch.cluster.placement import reserved
from rl_launch.cluster.ray_pool import RayGroup, _environments, _find_devices
from rl_launch.cluster.session import on_loopback
from rl_launch.cluster.worker_groups import group_specs
from rl_launch.config.cluster import ClusterConfig
from rl_launch.testing import assert_same_run
from rl_launch.workers.environment import device_environment, device_index

CALLS = [
    (TrainerConfig, "set_environment", "trainer"),
    (RolloutConfig, "set_environment", "rollout"),
    (Device, "activate", "device"),
]
UNREPEATABLE = """
import torch
def loss(logprobs, old, advantages):
    torch.zeros(1).put_(torch.tensor([0, 0]), torch.ones(2))  # which of the two stays is open
    return -advantages * logprobs
"""


@pytest.mark.parametrize(
    ("seconds", "connect", "execute"), [(5, 120, 68), (900.5, 901, 901), (86400, 7200, 17340)]
)
def test_hccls_time_outs_follow_the_runs_within_what_cann_accepts(seconds, connect, execute):
    variables = device_environment(ClusterConfig(timeout_seconds=seconds), "npu")
    assert (variables["HCCL_CONNECT_TIMEOUT"], variables["HCCL_EXEC_TIMEOUT"]) == (str(connect), str(execute))


@pytest.mark.parametrize(
    ("kind", "settings", "variable"),
    [
        ("npu", {"deterministic": True}, "HCCL_DETERMINISTIC"),
        ("cuda", {"deterministic": True}, "CUBLAS_WORKSPACE_CONFIG"),
        ("npu", {"placement": {"reference": {"share": 0.3}}}, "HCCL_NPU_SOCKET_PORT_RANGE"),
    ],
)
def test_a_variable_is_set_only_where_it_is_needed(kind, settings, variable):
    assert variable in device_environment(ClusterConfig(**settings), kind)
    assert variable not in device_environment(ClusterConfig(), kind)
    assert device_environment(ClusterConfig(**settings), "cpu") == {}


def test_deterministic_refuses_an_operation_that_is_not_and_leaves_the_caller_as_it_was(train, tmp_path):
    (tmp_path / "loss.py").write_text(UNREPEATABLE)
    settings = (f"algorithm.loss={{path: {tmp_path / 'loss.py'}, function: loss}}", "run.steps=1")
    with pytest.raises(Exception, match="does not have a deterministic implementation"):
        train(*settings, "cluster.deterministic=true")
    assert not torch.are_deterministic_algorithms_enabled()
    assert train(*settings).series("step") == [1]


def test_a_deterministic_run_trains_as_any_other(train):
    assert_same_run(train("run.steps=1", "cluster.deterministic=true"), train("run.steps=1"))


def test_only_a_backend_limits_cudas_connections():
    """With one, FSDP2 cannot gather weights while it computes."""
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in device_environment(ClusterConfig(), "cuda")


def test_an_inline_workers_backends_set_their_variables_before_it_takes_its_device(train, monkeypatch):
    called = []
    for owner, method, word in CALLS:
        monkeypatch.setattr(owner, method, lambda *_, word=word: called.append(word))
    train("run.steps=1")
    assert called == ["trainer", "rollout", "device"]


@pytest.fixture(scope="module")
def ray_with_accelerators():
    """Ray is told of two GPUs and two NPUs that are not there, which is enough for it to hand them out."""
    visible = {"CUDA_VISIBLE_DEVICES": "5,7", "ASCEND_RT_VISIBLE_DEVICES": "5,7"}
    with on_loopback(), mock.patch.dict(os.environ, visible):
        ray.init(address="local", num_cpus=2, num_gpus=2, resources={"NPU": 2}, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.fixture
def start_workers(ray_with_accelerators, project, tmp_path):
    """Gives each worker's device index, the devices that it sees, and what was called in it."""

    def pretend(host):
        host.called = []
        for owner, method, word in CALLS:
            setattr(owner, method, lambda *_, word=word: host.called.append(word))
        Device.find, Device.has_bfloat16 = Device, True
        torch.cuda.get_device_properties = lambda index: SimpleNamespace(
            uuid=os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index]
        )

    def start(kind, *overrides):
        config = project.config(tmp_path, f"cluster.device={kind}", *overrides)
        variable = "CUDA_VISIBLE_DEVICES" if kind == "cuda" else "ASCEND_RT_VISIBLE_DEVICES"
        with reserved(config, kind, True) as slots, ExitStack() as cleanup:
            groups = [
                RayGroup(config, t, slots, _environments(config, kind, slots)) for t in group_specs(config)
            ]
            for group in groups:
                cleanup.callback(group.stop)
            actors = [actor for group in groups for actor in group.actors.values()]

            def on_each(function):
                return ray.get([actor.__ray_call__.remote(function) for actor in actors], timeout=200)

            on_each(pretend)
            _find_devices(config, groups, kind, 200)
            return on_each(lambda host: (host._device.index, os.environ[variable], host.called))

    return start


@pytest.mark.parametrize(
    ("kind", "variables", "expected"),
    [
        ("cuda", "{}", [(0, "5"), (0, "7")]),
        ("cuda", "{RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES: 1}", [(0, "5,7"), (1, "5,7")]),
        ("npu", "{}", [(0, "5,7"), (1, "5,7")]),
    ],
)
def test_each_worker_takes_its_own_device_after_its_backends_set_their_variables(
    start_workers, kind, variables, expected
):
    actor, rollout = start_workers(
        kind, "cluster.placement={rollout: {workers: 1}}", f"cluster.env={variables}"
    )
    assert sorted([actor[:2], rollout[:2]]) == expected
    assert (actor[2], rollout[2]) == (["trainer", "device"], ["rollout", "device"])


def test_workers_that_would_take_one_gpu_are_refused(start_workers):
    with pytest.raises(InputError, match=r"actor rank 0 and actor rank 1 both got GPU 3\. .* not in cluster"):
        start_workers("cuda", "cluster.workers=2", "cluster.env={CUDA_VISIBLE_DEVICES: 3}")


def test_a_role_with_a_share_may_take_the_actors_gpu(start_workers):
    sharing = ("algorithm.kl_coef=0.1", "cluster.placement={reference: {share: 0.3}}")
    actor, reference = start_workers("cuda", *sharing)
    assert actor[:2] == reference[:2]


@pytest.mark.parametrize(
    ("kind", "variable"), [("cuda", "CUDA_VISIBLE_DEVICES"), ("npu", "ASCEND_RT_VISIBLE_DEVICES")]
)
def test_a_device_that_the_worker_cannot_single_out_is_refused(monkeypatch, kind, variable):
    monkeypatch.setenv(variable, "5, 7")
    assert device_index(kind, [" 7"]) == 1
    for assigned in (["0"], ["5", "7"]):
        with pytest.raises(InputError, match=f"needs one of {variable}=5, 7"):
            device_index(kind, assigned)
    monkeypatch.delenv(variable)
    assert device_index(kind, ["3"]) == 3
