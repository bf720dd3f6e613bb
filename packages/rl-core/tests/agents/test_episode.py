"""One episode's budget, stop strings and replay, when a program asks for turns as it likes."""

import asyncio
import json

import pytest

from rl_core.agents.chat_format import ChatFormat
from rl_core.agents.conversation import Conversation
from rl_core.agents.episode import Budget, Episode, Record
from rl_core.agents.media import GroupMedia
from rl_core.agents.records import EpisodeEnded, OutOfBudget
from rl_core.data import DataConfig
from rl_core.data.media import TextOnly
from rl_core.records import Sampling
from rl_core.stop_strings import StopMatcher
from rl_core.testing import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
STOP_IDS = frozenset({TOKENIZER.eos_token_id})


def episode_of(text, *, turns=8, tokens=1000, record=None, stop=()):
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
    matcher = StopMatcher(lambda: TOKENIZER)
    return Episode(generate, conversation, matcher, media, sampling, budget, 0, record or Record(), stop)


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


@pytest.mark.parametrize(
    ("of_run", "asked"), [([], ["END"]), (["END"], []), (["b"], ["END"]), (["END"], ["b"])]
)
def test_a_turn_is_cut_at_the_first_stop_string_if_its_engine_ran_on(of_run, asked):
    episode = episode_of("aaENDbb", stop=of_run)
    (reply,) = ask(episode, "a", stop=asked)
    assert (reply.message["content"], reply.complete, reply.tokens) == ("aaEND", True, 5)
    assert ask(episode_of("other", record=saved(episode), stop=of_run), "a", stop=asked) == [reply]


def test_a_turn_that_was_saved_at_its_stop_string_is_not_continued():
    ask(first := episode_of("aaEND"), "a", max_tokens=5)
    ask(again := episode_of("aaENDbb", record=saved(first), stop=["END"]), "a")
    assert again.record.turns == first.record.turns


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
