"""One episode's budget, stop strings and replay, when a program asks for turns as it likes."""

import asyncio
import json

import pytest

from rl_core.agents.chat_format import ChatFormat
from rl_core.agents.conversation import Conversation
from rl_core.agents.episode import STOP_CHECK_TOKENS, Budget, Episode, Record
from rl_core.agents.media import GroupMedia
from rl_core.agents.records import EpisodeEnded, OutOfBudget
from rl_core.data import DataConfig
from rl_core.data.media import TextOnly
from rl_core.records import Sampling
from rl_core.testing import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
STOP_IDS = frozenset({TOKENIZER.eos_token_id})


def episode_of(text, *, turns=8, tokens=1000, record=None):
    """Its model says `text` in every turn, a character a token, and lets other turns go on in between."""
    ids = [*TOKENIZER.encode(text, add_special_tokens=False), *STOP_IDS]

    async def generate(turn):
        while turn.tokens_left:
            await asyncio.sleep(0)
            turn.sampled.tokens.append(ids[len(turn.sampled.tokens)])
            turn.sampled.logprobs.append(-1.0)
            turn.sampled.versions.append(0)

    conversation = Conversation(ChatFormat(DataConfig(train="unused"), TOKENIZER, TextOnly(), STOP_IDS))
    sampling, budget = Sampling(stop_ids=STOP_IDS), Budget(turns, tokens, 200, prompt_is_known=False)
    media = GroupMedia(TextOnly(), None)
    return Episode(generate, conversation, TOKENIZER.decode, media, sampling, budget, 0, record or Record())


def user(text):
    return [{"role": "user", "content": text}]


def ask(episode, *questions, **options):
    """All at once."""

    async def together():
        replies = (episode.reply(user(question), **options) for question in questions)
        return await asyncio.gather(*replies, return_exceptions=True)

    return asyncio.run(together())


def saved(episode):
    return Record.from_json(json.loads(json.dumps(episode.record.as_json())))


def test_turns_that_overlap_share_the_episodes_tokens():
    episode = episode_of("abc", tokens=6)
    whole, cut, refused = ask(episode, "a", "b", "c")
    assert [(reply.tokens, reply.complete) for reply in (whole, cut)] == [(4, True), (2, False)]
    assert isinstance(refused, OutOfBudget) and (episode.spent_tokens, episode.finish) == (6, "length")


@pytest.mark.parametrize(
    ("limits", "questions", "options", "finish"),
    [
        ({"tokens": 4}, "a", {}, "stop"),
        ({"tokens": 3}, "a", {}, "length"),
        ({"tokens": 3}, "a", {"stop": ["bc"]}, "stop"),
        ({}, "a", {"max_tokens": 2}, "stop"),
        ({"turns": 1}, "ab", {}, "max_turns"),
    ],
)
def test_only_the_episodes_own_limits_cut_it_short(limits, questions, options, finish):
    ask(episode := episode_of("abc", **limits), *questions, **options)
    assert episode.finish == finish


@pytest.mark.parametrize("before", [0, STOP_CHECK_TOKENS - 3, STOP_CHECK_TOKENS - 1])
def test_generation_ends_soon_after_a_stop_string(before):
    episode = episode_of("a" * before + "END" + "b" * 500)
    (reply,) = ask(episode, "a", stop=["END"])
    assert (reply.message["content"], reply.complete) == ("a" * before + "END", True)
    (generated,) = episode.record.turns.values()
    assert len(generated.tokens) < reply.tokens + STOP_CHECK_TOKENS
    assert ask(episode_of("other", record=saved(episode)), "a", stop=["END"]) == [reply]


def test_overlapping_turns_are_replayed_in_any_order_but_all_must_be():
    ask(first := episode_of("old"), "a", "b")
    again = episode_of("new", record=saved(first))
    assert [reply.message["content"] for reply in ask(again, "b", "next")] == ["old", "new"]
    assert again.diverged
    assert ask(again, "a")[0].message["content"] == "old" and not again.diverged

    ask(alone := episode_of("old"), "a")
    assert isinstance(ask(episode_of("new", record=saved(alone)), "b")[0], EpisodeEnded)


def test_the_messages_are_those_of_the_last_request_with_its_own_prompt():
    episode, example = episode_of("abc"), [*user("a"), {"role": "assistant", "content": "b"}, *user("c")]

    async def program():
        first = await episode.reply(example)
        await episode.reply([*example, first.message, *user("d")])
        assert (episode.prompt_messages, len(episode.messages)) == (3, 6)
        await asyncio.gather(episode.reply(user("slow")), episode.reply(user("quick"), max_tokens=1))

    asyncio.run(program())
    assert [message["content"] for message in episode.messages] == ["quick", "a"]
    assert (episode.prompt_messages, len(episode.turns[-1].sampled.tokens)) == (1, 1)
