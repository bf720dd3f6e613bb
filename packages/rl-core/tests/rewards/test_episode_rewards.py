"""What each form of reward sees of an episode."""

import pytest

from rl_core import InputError
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool

MESSAGES = [
    {"role": "system", "content": "Use the tools."},
    {"role": "user", "content": "What is 6 * 7?"},
    {"role": "assistant", "content": "Let me see."},
    {"role": "tool", "content": "42"},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": "41"},
]
EPISODE = Attempt(
    MESSAGES[:2],
    "41",
    answer="42",
    fields={"extra_info": {"level": 3}},
    messages=MESSAGES,
    prompt_messages=2,
    transcript="Let me see. 42 42 41",
    environment={"items": [1, 2], "score": 0.5},
    tool_rewards=(0.25, 1.0),
)
SOURCE = f"""
    MESSAGES = {MESSAGES}

    def trl(completions, environments, **columns):
        assert completions == [MESSAGES[2:]] and environments[0].items == [1, 2]
        return [environment.score for environment in environments]

    def verl(data_source, solution_str, ground_truth, extra_info):
        assert extra_info == dict(level=3, num_turns=4, tool_rewards=[0.25, 1.0])
        return solution_str == "Let me see. 42 42 41"

    def plain(response, messages, environment):
        assert (response, messages) == ("41", MESSAGES)
        return environment.score + environment["score"]

    def only_messages(messages):
        return len(messages)

    def method(environments, **kwargs):
        return [environment.solved() for environment in environments]
"""


def test_each_form_of_reward_reads_an_episode(user_reward):
    rewards = [user_reward(SOURCE, name) for name in ("trl", "verl", "plain", "only_messages", "method")]
    rewards.append(RewardConfig(name="regex", pattern="42"))
    with ScoringPool(rewards, ScoringConfig(), episodes=True, environment=True) as pool:
        [[verdict]] = pool.score([[EPISODE]])
    assert verdict.parts == {"trl": 0.5, "verl": 1, "plain": 1, "only_messages": 6, "regex": 0}
    assert "no attribute 'solved' here. Only attributes that hold JSON data" in verdict.message
    assert "it has items, score" in verdict.message


@pytest.mark.parametrize(("function", "episodes"), [("trl", True), ("only_messages", False)])
def test_a_reward_that_needs_more_than_the_run_has_is_refused(user_reward, function, episodes):
    with pytest.raises(InputError, match=r"missing a required argument.*Only a run with `agent`"):
        ScoringPool([user_reward(SOURCE, function)], ScoringConfig(), episodes=episodes)
