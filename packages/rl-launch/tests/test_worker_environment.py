"""What a worker's process is given for its kind of device."""

import os

import pytest
import ray
import torch

from rl_core import InputError
from rl_launch.cluster.embedded import on_loopback
from rl_launch.cluster.placement import reserved
from rl_launch.cluster.ray_crew import _environments
from rl_launch.config.cluster import ClusterConfig
from rl_launch.testing import assert_same_run
from rl_launch.workers.environment import device_environment, npu_index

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


def test_workers_count_their_npus_among_those_that_the_node_shows(project, tmp_path, monkeypatch):
    """Ray is told of two NPUs that are not there, which is enough for it to hand them out."""
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "5,7")
    config = project.config(tmp_path, "cluster={device: npu, workers: 2}")

    @ray.remote
    class Host:
        def look(self):
            (assigned,) = ray.get_runtime_context().get_accelerator_ids()["NPU"]
            return assigned, os.environ["ASCEND_RT_VISIBLE_DEVICES"]

    with on_loopback():
        ray.init(address="local", num_cpus=2, resources={"NPU": 2}, include_dashboard=False)
    try:
        with reserved(config, "npu", False) as slots:
            (variables,) = _environments(config, "npu", slots).values()
            hosts = [
                Host.options(**s.options(1), runtime_env={"env_vars": variables}).remote() for s in slots
            ]
            seen = sorted(ray.get([host.look.remote() for host in hosts], timeout=200))
    finally:
        ray.shutdown()
    assert seen == [("5", "5,7"), ("7", "5,7")]
    assert [npu_index(assigned) for assigned, _ in seen] == [0, 1]
    with pytest.raises(InputError, match="Ray gave this worker NPU 0"):
        npu_index("0")
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES")
    assert npu_index("3") == 3
