"""The judge against a real server on loopback."""

import asyncio
import importlib
import itertools
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from rl_core import InputError
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool
from rl_core.rewards.judge.reward import JudgeReward
from rl_core.rewards.records import Failure
from rl_core.testing.judge_server import MODEL, JudgeServer, Reply, grade_lowercase

KEY = "sk-0123456789abcdef"
SOON = {"retry-after-ms": "1"}


@pytest.fixture
def server():
    with JudgeServer() as server:
        yield server


def config_for(server, **settings):
    return RewardConfig(**{"name": "judge", "url": server.url, "model": MODEL, "rubric": "Small."} | settings)


def score(server, *groups, **settings):
    """The outcomes of one call for each group, all made at once."""
    judge = JudgeReward(config_for(server, **settings))

    async def calls():
        attempts = [[Attempt("Why?", text) for text in group] for group in groups]
        return await asyncio.gather(*map(judge.score, attempts))

    return [outcome for outcomes in asyncio.run(calls()) for outcome in outcomes]


def test_a_group_is_ranked_in_one_request_and_one_response_is_graded_alone(server):
    texts = ["aaaa", "aaaB", "aaBB", "aBBB", "BBBB"]
    outcomes = score(server, texts, ["aB"], mode="group", request={"temperature": 0})
    assert [outcome.value for outcome in outcomes] == [1, 0.75, 0.5, 0.25, 0, 0.5]
    alone, ranking = sorted(server.calls, key=lambda call: len(call.responses))
    assert sorted(ranking.responses) == sorted(texts) != texts != ranking.responses
    assert "Compare" in ranking.text and "Compare" not in alone.text and alone.body["temperature"] == 0
    place = ranking.responses.index("aaaa") + 1
    assert outcomes[0].notes == {"reason": f"(This was response {place}.) I counted the small letters."}


def test_a_burst_of_429s_that_outlasts_the_retries_loses_no_sample(server):
    refusals = iter([Reply("Slow down", 429, {"Retry-After": "0.01"})] * 100)
    server.answer = lambda request: next(refusals, None) or grade_lowercase(request)
    outcomes = score(server, *(["a" * n + "B" * (10 - n)] for n in range(10)), max_retries=2)
    assert [outcome.value for outcome in outcomes] == [n / 10 for n in range(10)]
    assert len(server.calls) == 110


def test_retry_after_is_obeyed_by_the_client_and_after_its_last_retry(server):
    refusals = iter([Reply("Slow down", 429, {"Retry-After": "0.6"})] * 2)  # its own first pause is 0.5 s
    server.answer = lambda request: next(refusals, None) or grade_lowercase(request)
    assert score(server, ["a"], max_retries=1)[0].value == 1
    assert [b.time - a.time >= 0.6 for a, b in itertools.pairwise(server.calls)] == [True, True]


def test_a_short_outage_is_ridden_out(server):
    faults = iter([None, Reply("Down", 503, SOON), Reply("Down", 500, SOON)])
    server.answer = lambda request: next(faults, grade_lowercase(request))
    assert score(server, ["a"])[0].value == 1


@pytest.mark.parametrize(
    ("reply", "requests", "cause"),
    [
        (Reply("Down", 503, SOON), 2, "got status 503"),
        (None, 2, "could not be reached"),
        (Reply("Too many tokens", 400), 1, "Too many tokens"),
        (Reply("Pay first", 429, SOON, error_code="insufficient_quota"), 2, "Pay first"),
        (Reply("Tomorrow", 429, {"Retry-After": "86400"}), None, "Tomorrow"),
        (Reply('{"score": 1} or rather', finish_reason="length"), 1, "cut off"),
        (Reply(None, finish_reason="content_filter"), 1, "no verdict"),
        (Reply("Lovely."), 1, "no verdict. Its reply ends 'Lovely.'"),
    ],
)
def test_a_lasting_fault_fails_each_sample_of_the_call(server, reply, requests, cause):
    server.answer = lambda request: reply
    outcomes = score(server, ["a", "B"], mode="group", max_retries=1)
    assert [(type(o), o.kind, cause in o.cause) for o in outcomes] == [(Failure, "error", True)] * 2
    assert requests in (None, len(server.calls))


def test_in_a_lasting_outage_calls_fail_unsent_until_the_judge_is_back(server, monkeypatch):
    judge = JudgeReward(config_for(server, max_retries=1))

    async def calls(count):
        server.received.clear()
        return await asyncio.gather(*(judge.score([Attempt("Why?", "a")]) for _ in range(count)))

    def down(path, request):
        server.received.append(request)
        return Reply("Down", 503, SOON)

    async def outage():
        with monkeypatch.context() as patch:
            patch.setattr(server, "reply", down)
            await calls(1)
            assert all("status 503" in outcome.cause for (outcome,) in await calls(100))
            assert len(server.received) == 2 and not server.calls  # the test request and its retry
            assert (await calls(1))[0][0].kind == "error" and not server.received
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 5)
        monkeypatch.setattr(f"{JudgeReward.__module__}.time", later)
        assert [outcome.value for (outcome,) in await calls(3)] == [1] * 3
        assert len(server.received) == 1 + 3

    asyncio.run(outage())


def test_a_short_key_does_not_spoil_the_verdict(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "1")
    assert score(server, "a", api_key_env="JUDGE_KEY")[0].value == 1


def test_a_wrong_key_model_or_url_is_refused_after_one_request(server, monkeypatch):
    server.key = KEY
    monkeypatch.setenv("WRONG", "sk-wrong-wrong-wrong")
    monkeypatch.setenv("RIGHT", f"{KEY}\n")
    for settings, message in [
        ({}, "401.*Name a key's variable in api_key_env"),
        ({"api_key_env": "WRONG"}, r"provided: \$WRONG. Check the key in WRONG"),
        ({"api_key_env": "RIGHT", "model": "huge"}, "404.*serves the model 'huge'"),
        ({"api_key_env": "RIGHT", "url": server.url.removesuffix("/v1")}, "end in /v1"),
    ]:
        server.received.clear()
        with pytest.raises(InputError, match=message):
            JudgeReward(config_for(server, **settings))
        assert len(server.received) == 1
    with pytest.raises(InputError, match="UNSET_KEY, which is not set"):
        JudgeReward(config_for(server, api_key_env="UNSET_KEY"))
    assert score(server, ["a"], api_key_env="RIGHT", url=f"{server.url}/chat/completions")[0].value == 1


def test_a_server_that_is_gone_is_refused_and_a_busy_one_is_not(monkeypatch, caplog):
    with JudgeServer() as server:
        monkeypatch.setattr(server, "reply", lambda path, request: Reply("Busy", 429))
        JudgeReward(config_for(server))
    assert "Busy. The run goes on" in caplog.text
    with pytest.raises(InputError, match=f"could not be reached at {server.url}"):
        JudgeReward(config_for(server))


def test_the_users_openai_settings_do_not_go_to_another_server(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
    assert score(server, ["a"])[0].value == 1
    assert "private" not in str(server.received)


def test_a_key_that_the_server_repeats_is_hidden(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    replies = {"a": Reply(f"{'.' * 290}{KEY}", 403), "b": Reply(KEY), "c": Reply(KEY + '{"score": 1}')}
    server.answer = lambda request: replies[request.responses[0]]
    outcomes = score(server, "a", "b", "c", api_key_env="JUDGE_KEY")
    assert str(outcomes).count("$JUDGE_KEY") == 3 and KEY[:6] not in str(outcomes)


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    monkeypatch.delitem(sys.modules, JudgeReward.__module__)
    with pytest.raises(InputError, match=r"rl-core\[judge\]"):
        importlib.import_module(JudgeReward.__module__)


def test_in_a_pool_calls_overlap_and_a_hanging_judge_is_an_error_and_no_slow_response(server):
    together, ended = threading.Barrier(8, timeout=60), threading.Event()

    def answer(request):
        if request.responses == ["hang"]:
            ended.wait(60)
            return None
        together.wait()
        return grade_lowercase(request)

    server.answer = answer
    hasty = config_for(server, label="hasty", sources=["stuck"], timeout_seconds=0.2)
    with ScoringPool([config_for(server, sources=["fine"]), hasty], ScoringConfig()) as pool:
        fine = [Attempt("Why?", text, data_source="fine") for text in "abcdEFGH"]
        verdicts, (stuck,) = pool.score([fine, [Attempt("Why?", "hang", data_source="stuck")]])
    ended.set()
    assert [verdict.reward for verdict in verdicts] == [1, 1, 1, 1, 0, 0, 0, 0]
    assert (stuck.reward, stuck.failure) == (None, "error")
