"""What `check` says about forks, on real templates. These drop a turn's reasoning once a user has spoken."""

import pytest
from chat_families import FAMILIES

from rl_core.agents.chat_format import ChatFormat
from rl_core.data import DataConfig
from rl_core.data.media import TextOnly
from rl_launch.tools.check.agent import template_forks


@pytest.mark.parametrize("name", FAMILIES)
def test_only_a_reasoning_model_forks_and_only_after_a_user_message(name):
    family = FAMILIES[name]
    tokenizer = family.tokenizer()
    chat = ChatFormat(DataConfig(train="unused"), tokenizer, TextOnly(), family.stop_ids(tokenizer))
    assert not template_forks(chat, {}, family.call_format)
    assert template_forks(chat, {}, None) == bool(family.reasoning)
