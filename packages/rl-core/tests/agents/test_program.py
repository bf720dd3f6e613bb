"""`agent.program` and its endpoint, with the real openai client and a scripted model."""

import asyncio
import base64
import json
import logging
import socket
import sys
import threading
import time
import types
import urllib.error
import urllib.request
from contextlib import asynccontextmanager

import openai
import pytest

from rl_core.agents.config import ProgramConfig
from rl_core.agents.endpoint import MAX_BODY_BYTES
from rl_core.agents.program import Program
from rl_core.agents.records import EpisodeEnded, EpisodeFailed, OutOfBudget, Reply, ToolCall
from rl_core.errors import InputError, warn_once
from rl_core.records import Sampling

HI = [{"role": "user", "content": "hi"}]
ADD = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
}


def say(content="ok", calls=(), complete=True, **more):
    return Reply({"role": "assistant", "content": content, **more}, calls, complete, 7, 3)


class Script:
    """A `Chat` that gives these replies or errors in order, and then repeats the last."""

    def __init__(self, *replies, delay=0.0):
        self.replies, self.delay, self.asked = replies or [say()], delay, []

    async def reply(self, messages, tools=(), *, max_tokens=None, stop=()):
        reply = self.replies[min(len(self.asked), len(self.replies) - 1)]
        self.asked.append({"messages": messages, "tools": tools, "max_tokens": max_tokens, "stop": stop})
        await asyncio.sleep(self.delay)
        if isinstance(reply, Exception):
            raise reply
        return reply


@pytest.fixture(autouse=True)
def _clean_process(monkeypatch):
    warn_once.cache_clear()
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setitem(sys.modules, "my_agent", types.ModuleType("my_agent"))


@asynccontextmanager
async def serving(function, **config):
    sys.modules["my_agent"].run = function
    program = Program(ProgramConfig(path="my_agent", function="run", **config), Sampling(temperature=0.7))
    await program.start()
    try:
        yield program
    finally:
        await program.close()


def play(function, chat=None, row=None, **config):
    async def main():
        async with serving(function, **config) as program:
            return await program.run(row or {}, chat or Script())

    return asyncio.run(main())


def with_client(use, chat=None, **config):
    """What `use(client)` returns inside an episode."""
    results = []

    def run(row, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            results.append(use(client))
        return 1

    assert play(run, chat, **config) == 1.0
    return results[0]


def ask(client, **options):
    return client.chat.completions.create(**{"model": "gpt-x", "messages": HI, **options})


def refusal(request, *args, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        request(*args, **options)
    assert caught.value.response.request.headers["x-stainless-retry-count"] == "0"
    return caught.value


def streamed(client, **options):
    options = {"model": "gpt-x", "messages": HI, "stream_options": {"include_usage": True}, **options}
    with client.chat.completions.stream(**options) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("send", [ask, streamed])
def test_a_tool_call_goes_out_and_comes_back(send):
    arguments = {"b": False, "a": "é"}
    calls = [ToolCall("c0", "add", arguments), ToolCall("c1", "", {}, "not JSON"), ToolCall("c2", "add", {})]
    chat = Script(say("<tool_call>{oops", calls, reasoning_content="hm"), say("5"))

    def use(client):
        first = send(client, tools=[ADD])
        result = {"role": "tool", "tool_call_id": "c0", "content": "5"}
        return first, send(client, messages=[*HI, first.choices[0].message, result], tools=[ADD])

    first, second = with_client(use, chat)
    assert [answer.choices[0].finish_reason for answer in (first, second)] == ["tool_calls", "stop"]
    assert (first.model, first.usage.prompt_tokens, first.usage.completion_tokens) == ("gpt-x", 7, 3)
    assert first.choices[0].message.tool_calls[0].function.arguments == '{"b": false, "a": "é"}'
    assert second.choices[0].message.content == "5"
    assert chat.asked[1]["tools"] == [ADD]
    assert chat.asked[1]["messages"][1:] == [
        {
            "role": "assistant",
            "content": "<tool_call>{oops",
            "reasoning_content": "hm",
            "tool_calls": [
                {"id": "c0", "type": "function", "function": {"name": "add", "arguments": arguments}},
                {"id": "c2", "type": "function", "function": {"name": "add", "arguments": {}}},
            ],
        },
        {"role": "tool", "content": "5", "tool_call_id": "c0", "name": "add"},
    ]


def test_roles_parts_limits_and_stop_strings():
    def text(words):
        return {"type": "text", "text": words}

    url = "data:image/png;base64," + base64.b64encode(b"\x89PNG").decode()
    messages = [
        {"role": "developer", "content": [text("a"), text("b")]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text("c")]},
    ]
    chat = Script(say("one END two;"), say("cut", complete=False))

    def use(client):
        stopped = ask(
            client, messages=messages, stop=[";", "END"], max_tokens=9, tools=[ADD], tool_choice="none"
        )
        return stopped.choices[0], ask(client, max_completion_tokens=2, stop="x").choices[0]

    stopped, cut = with_client(use, chat)
    assert (stopped.message.content, stopped.finish_reason, cut.finish_reason) == ("one ", "stop", "length")
    seen = [
        {"role": "system", "content": "a\nb"},
        {"role": "user", "content": [{"type": "image", "image": b"\x89PNG"}, text("c")]},
    ]
    assert chat.asked == [
        {"messages": seen, "tools": [], "max_tokens": 9, "stop": [";", "END"]},
        {"messages": HI, "tools": [], "max_tokens": 2, "stop": ["x"]},
    ]


def test_what_cannot_be_served_is_refused_with_its_cause():
    def part(**fields):
        return {"messages": [{"role": "user", "content": [fields]}]}

    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "[1"}}
    cases = {
        "value of n": {"n": 2},
        "tool_choice": {"tool_choice": "required", "tools": [ADD]},
        "response_format": {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}},
        "log-probs": {"logprobs": True},
        "guided_regex": {"extra_body": {"guided_regex": "a"}},
        "max_tokens": {"max_tokens": 0},
        "messages": {"messages": []},
        "messages.0.role": {"messages": [{"role": "robot", "content": ""}]},
        "tools.0.type": {"tools": [{"type": "custom"}]},
        "not a JSON object": {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        "input_audio": part(type="input_audio"),
        "not downloaded": part(type="image_url", image_url={"url": "cat.png"}),
        "not valid base64": part(type="image_url", image_url={"url": "data:image/png;base64,?"}),
    }
    chat = Script()

    def use(client):
        for cause, options in cases.items():
            error = refusal(ask, client, **options)
            assert (error.status_code, cause in error.body["message"]) == (400, True), error
        assert "chat completions" in refusal(client.responses.create, model="m", input="hi").message
        large = [{"role": "user", "content": "a" * MAX_BODY_BYTES}]
        assert "32 MiB" in refusal(ask, client, messages=large).message
        return [model.id for model in client.models.list()], client.models.retrieve("a/b").id

    assert with_client(use, chat) == (["policy"], "a/b")
    assert chat.asked == []


def test_plain_http_gets_events_and_errors_after_a_long_wait(monkeypatch):
    monkeypatch.setattr("rl_core.agents.endpoint._KEEP_ALIVE_SECONDS", 0.02)

    def run(row, base_url, api_key):
        def post(body):
            request = urllib.request.Request(f"{base_url}/chat/completions", body)
            request.add_header("Authorization", f"Bearer {api_key}")
            with urllib.request.build_opener().open(request) as response:
                return response.read().decode()

        with pytest.raises(urllib.error.HTTPError) as caught:
            post(b"{")
        assert "Invalid JSON" in json.load(caught.value)["error"]["message"]
        events = post(json.dumps({"messages": HI, "stream": True}).encode())
        return events.endswith('"finish_reason": "stop"}]}\n\ndata: [DONE]\n\n')

    assert play(run, Script(delay=0.1)) == 1.0


def test_sampling_settings_are_overridden_with_one_notice(caplog):
    def use(client):
        ask(client, temperature=0.7, top_p=1, presence_penalty=0, user="me")
        assert not caplog.messages
        for value in (0, 1):
            ask(client, temperature=value, seed=value)

    with caplog.at_level(logging.WARNING):
        with_client(use)
    assert [message.split(",")[0].split()[-1] for message in caplog.messages] == ["seed", "temperature"]


def test_a_key_serves_only_its_own_episode_and_stays_out_of_logs(caplog):
    keys = []

    def run(row, base_url, api_key):
        for key in ["wrong", *keys]:
            assert refusal(ask, openai.OpenAI(base_url=base_url, api_key=key)).status_code == 401
        keys.append(api_key)
        ask(openai.OpenAI(base_url=base_url, api_key=api_key))
        raise ValueError(f"my key is {api_key}")

    async def main():
        async with serving(run) as program:
            for _ in range(2):
                with pytest.raises(
                    EpisodeFailed, match=r"ValueError: my key is <key> \(.*test_program.py, line \d+"
                ):
                    await program.run({}, Script())

    with caplog.at_level(logging.DEBUG):
        asyncio.run(main())
    assert len(set(keys)) == 2
    assert not any(key in caplog.text for key in keys)


@pytest.mark.parametrize("stream", [False, True])
def test_a_pause_outlasts_the_timeouts_of_both_client_and_program(stream):
    async def run(row, base_url, api_key):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=0.8, max_retries=0)
        answer = await ask(client, stream=stream)
        return len([chunk async for chunk in answer] if stream else answer.choices)

    with_client(ask)  # the client's first request imports much
    assert play(run, Script(delay=2.0), timeout_seconds=1.5) == (3 if stream else 1)


def test_a_retry_joins_its_turn_but_a_repeat_is_a_new_one():
    chat = Script(say("a"), say("b"), say("c"), delay=0.8)

    def use(client):
        # With this header the server does not learn of the timeout, so the client really retries.
        retried = ask(client, timeout=0.5, extra_headers={"x-stainless-read-timeout": "600"})
        chat.delay = 0
        repeated = ask(client)
        lost = ask(client, extra_headers={"x-stainless-retry-count": "1"})
        return [answer.choices[0].message.content for answer in (retried, repeated, lost)]

    assert with_client(use, chat) == ["a", "b", "b"]
    assert len(chat.asked) == 2


def test_proxy_variables_do_not_divert_requests(monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # it does not listen, so a request through it fails
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "example.invalid")
        assert with_client(ask).choices[0].message.content == "ok"
    assert urllib.request.getproxies()["no"] == "example.invalid,127.0.0.1"


def test_errors_of_the_model_side():
    def run(row, base_url, api_key):
        ask(openai.OpenAI(base_url=base_url, api_key=api_key))

    assert play(run, Script(OutOfBudget("8 turns")), unfinished_reward=-1.0) == -1.0
    with pytest.raises(ZeroDivisionError):  # not the program's fault
        play(run, Script(ZeroDivisionError()))
    chat = Script(InputError("roles must alternate"), EpisodeEnded(), OutOfBudget("8 turns"))
    errors = with_client(lambda client: [refusal(ask, client) for _ in range(3)], chat)
    assert [error.code for error in errors] == ["invalid_request", "episode_ended", "context_length_exceeded"]
    assert "roles must alternate" in errors[0].message


async def exits(row, base_url, api_key):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (exits, "raised SystemExit: 3"),
        (lambda *_: sys.exit(3), "raised SystemExit: 3"),
        (lambda *_: None, "returned None"),
        (lambda *_: "1", "returned '1'"),
        (lambda *_: float("nan"), "returned nan"),
    ],
)
def test_a_failing_program_fails_its_episode(function, cause):
    with pytest.raises(EpisodeFailed, match=rf"agent.program \(run in my_agent\) {cause}"):
        play(function)


def test_a_program_that_retries_a_refusal_forever_times_out():
    def run(row, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        while refusal(ask, client).status_code != 401:
            time.sleep(0.05)

    with pytest.raises(EpisodeFailed, match="timeout_seconds"):
        play(run, Script(OutOfBudget()), timeout_seconds=0.5)


def test_a_busy_loop_is_interrupted_when_it_times_out():
    ended = threading.Event()

    def run(row, base_url, api_key):
        try:
            while True:
                row.clear()
        finally:
            ended.set()

    with pytest.raises(EpisodeFailed, match="timeout_seconds"):
        play(run, timeout_seconds=0.2)
    assert ended.wait(30)


def test_a_paused_episode_holds_up_no_other_and_ends_when_cancelled():
    ended = threading.Semaphore(0)

    async def run(row, base_url, api_key):
        row["log"].append(1)
        try:
            if row["sleeps"]:
                await asyncio.sleep(3600)
            ask(openai.OpenAI(base_url=base_url, api_key=api_key))  # this blocks the coroutine's loop
            return len(row["log"])
        finally:
            ended.release()

    async def main():
        log, paused = [], Script(delay=3600)
        async with serving(run) as program:
            held = [asyncio.create_task(program.run({"log": log, "sleeps": s}, paused)) for s in (0, 1)]
            while not paused.asked:
                await asyncio.sleep(0.01)
            assert await program.run({"log": log, "sleeps": 0}, Script()) == 1.0
            for task in held:
                task.cancel()
            assert all([await asyncio.to_thread(ended.acquire, timeout=30) for _ in range(3)])

    asyncio.run(main())


def test_the_function_is_checked_at_once(tmp_path, monkeypatch):
    file = tmp_path / "agent.py"
    file.write_text("def two(row, url): ...\n")
    for name, cause in [("two", r"must take \(row, base_url, api_key\)"), ("run", "has no function 'run'")]:
        with pytest.raises(InputError, match=cause):
            Program(ProgramConfig(path=str(file), function=name), Sampling())
    assert play(lambda api_key, base_url, *, row: row["x"], row={"x": 2}) == 2.0
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(InputError, match=r"rl-core\[endpoint\]"):
        Program(ProgramConfig(path=str(file), function="two"), Sampling())
