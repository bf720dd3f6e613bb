"""What a worker asks of an engine's config before it builds anything."""

import pytest

from rl_core import InputError
from rl_core.device import Device
from rl_core.dock import Dock
from rl_launch.config import Role
from rl_launch.stages.plan import StagePlan
from rl_launch.workers.worker import RankInfo, Worker


def start(config, roles):
    Worker(config, roles, Dock.local(StagePlan(config).consumers()), Device(), RankInfo())


def test_an_engine_refuses_its_device_before_a_trainer_is_built(project, tmp_path, monkeypatch):
    def refuse(self, device):
        raise InputError("not on this device")

    config = project.config(tmp_path)
    monkeypatch.setattr(type(config.rollout), "check_device", refuse)
    monkeypatch.setattr(type(config.trainer), "build", lambda *_, **__: pytest.fail("a trainer was built"))
    with pytest.raises(InputError, match="not on this device"):
        start(config, config.roles)


@pytest.mark.parametrize("apart", [False, True])
def test_an_engine_on_its_own_devices_is_built_with_its_settings_for_that(
    project, tmp_path, monkeypatch, apart
):
    config, built = project.config(tmp_path, *["cluster.placement.rollout.workers=1"] * apart), []
    kind, build = type(config.rollout), type(config.rollout).build
    monkeypatch.setattr(kind, "alone_on", lambda self, device: self.model_copy(update={"top_k": 7}))
    monkeypatch.setattr(kind, "build", lambda self, *a, **k: built.append(self.top_k) or build(self, *a, **k))
    start(config, [Role.ROLLOUT] if apart else config.roles)
    assert built == [7 if apart else None]
