import textwrap

import pytest

from rl_core.rewards import RewardConfig


@pytest.fixture
def user_reward(tmp_path):
    """Writes a reward file, and gives the config for one of its functions."""

    def write(source, function="score", **settings):
        path = tmp_path / f"{function}_file.py"
        path.write_text(textwrap.dedent(source))
        return RewardConfig(path=path, function=function, **settings)

    return write
