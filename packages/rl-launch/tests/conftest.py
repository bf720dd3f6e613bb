import itertools
import textwrap

import pytest

from rl_launch.testing import TinyProject


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"))


@pytest.fixture
def train(project, tmp_path):
    """Train the tiny project with these overrides, in a new folder or in the one that is named."""
    numbers = itertools.count()
    return lambda *overrides, at=None: project.train(tmp_path / (at or f"run-{next(numbers)}"), *overrides)


@pytest.fixture
def reward(tmp_path):
    """Save this source, and give the override that makes its `score` the only reward."""

    def save(source):
        (tmp_path / "own_reward.py").write_text(textwrap.dedent(source))
        return f"rewards=[{{path: {tmp_path / 'own_reward.py'}, function: score}}]"

    return save
