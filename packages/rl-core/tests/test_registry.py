from importlib.metadata import EntryPoints

import pytest

from rl_core import InputError, registry
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.registry import rollout_config, trainer_config


@pytest.fixture
def third_party(tmp_path, monkeypatch):
    """An installed package with one good entry point and two bad ones."""
    info = tmp_path / "other_backend-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: other-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[dockrl.trainers]\nother = other_backend:Config\nwrong = other_backend:TrainerConfig.lr_at\n"
        "broken = other_backend_absent:Config\n"
    )
    (tmp_path / "other_backend.py").write_text(
        "from rl_core.config import TrainerConfig\nclass Config(TrainerConfig): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_the_built_in_backends_are_entry_points():
    assert trainer_config("transformers") is TransformersTrainerConfig
    assert rollout_config("transformers") is TransformersRolloutConfig


def test_a_package_that_is_installed_after_a_look_up_is_found(third_party, tmp_path):
    (tmp_path / "other_backend-1.dist-info/entry_points.txt").rename(tmp_path / "later")
    assert trainer_config("transformers")
    (tmp_path / "later").rename(tmp_path / "other_backend-1.dist-info/entry_points.txt")
    assert trainer_config("other").__module__ == "other_backend"


def test_another_package_can_add_a_backend(third_party):
    assert trainer_config("other").__module__ == "other_backend"


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("transformer", r"no backend 'transformer'\. Installed: .*other, transformers"),
        ("wrong", "must name a subclass of TrainerConfig"),
        ("broken", "the broken backend does not load: .*other_backend_absent"),
    ],
)
def test_a_backend_that_cannot_be_used_is_refused(third_party, backend, message):
    with pytest.raises(InputError, match=message):
        trainer_config(backend)


@pytest.mark.parametrize(("look_up", "backend"), [(trainer_config, "megatron"), (rollout_config, "vllm")])
def test_a_backend_that_is_not_installed_gives_the_command(monkeypatch, look_up, backend):
    monkeypatch.setattr(registry, "entry_points", lambda group: EntryPoints())
    registry._installed.cache_clear()
    with pytest.raises(InputError, match=f"pip install .*packages/rl-{backend}"):
        look_up(backend)
