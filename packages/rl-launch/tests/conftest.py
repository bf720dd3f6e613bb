import gc
import itertools
import textwrap
import time
from contextlib import contextmanager

import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from rl_launch.cluster.session import embedded_ray
from rl_launch.testing import TinyProject


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"))


@pytest.fixture
def train(project, tmp_path):
    """Train the tiny project with these overrides, in a new folder or in the one that is named."""
    numbers = itertools.count()

    def run(*overrides, at=None, callbacks=()):
        return project.train(tmp_path / (at or f"run-{next(numbers)}"), *overrides, callbacks=callbacks)

    return run


@pytest.fixture(scope="module")
def quick_collections():
    """For tests that collect garbage often. Each collection would go through all that torch has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def reward(tmp_path):
    """Save this source, and give the override that makes its `score` the only reward."""

    def save(source):
        (tmp_path / "own_reward.py").write_text(textwrap.dedent(source))
        return f"rewards=[{{path: {tmp_path / 'own_reward.py'}, function: score}}]"

    return save


@pytest.fixture(scope="session")
def two_ray_nodes():
    """Start two nodes with so many CPUs each, and give the ids of the driver's and of the other."""

    @contextmanager
    def start(cpus):
        with embedded_ray(cpus=cpus):
            context = ray.get_runtime_context()
            options = RayParams(
                gcs_address=context.gcs_address,
                num_cpus=cpus,
                object_store_memory=200 * 2**20,
                node_manager_port=0,
                dashboard_agent_listen_port=None,
            )
            other = Node(options, head=False)
            try:
                deadline = time.monotonic() + 30
                while len(ray.nodes()) != 2 or ray.cluster_resources().get("CPU", 0) < 2 * cpus:
                    assert time.monotonic() < deadline, "the second node did not join"
                    time.sleep(0.1)
                yield context.get_node_id(), other.node_id
            finally:
                other.kill_all_processes(check_alive=False, wait=True)

    return start
