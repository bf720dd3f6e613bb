from types import MappingProxyType

import pytest

from rl_core import InputError
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool, Verdict

CHAT = [{"role": "user", "content": "2 + 2?"}]


def score(rewards, groups):
    with ScoringPool(rewards, ScoringConfig()) as pool:
        return pool.score(groups)


def responses(*texts):
    return [Attempt("?", text) for text in texts]


def test_a_verl_function_gets_its_four_keywords(user_reward, capfd):
    reward = user_reward(
        """
        def score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
            print((data_source, solution_str, ground_truth, extra_info))
            return {"score": 1 + bonus, "acc": True, "pred": "text"}
        """,
        kwargs={"bonus": 0.5},
    )
    text_row = {"reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}}
    dict_row = {"reward_model": {"ground_truth": {"target": 24}}, "extra_info": None}
    groups = [
        [Attempt(CHAT, "four", [1], "4", text_row, "sums")],
        [Attempt(CHAT, "", [], "x", dict_row, "game")],
    ]
    assert score([reward], groups) == [[Verdict(1.5, {"score": 1.5, "score/acc": 1.0})]] * 2
    assert capfd.readouterr().err.splitlines() == [
        "('sums', 'four', '4', {'index': 7})",
        "('game', '', {'target': 24}, {})",
    ]


def test_a_trl_function_is_called_once_per_group_with_columns(user_reward, capfd):
    reward = user_reward(
        """
        def score(prompts, completions, completion_ids, **columns):
            print((prompts, completions, completion_ids, columns))
            return [len(ids) for ids in completion_ids]
        """
    )
    row = MappingProxyType({"level": 3})
    groups = [
        [Attempt("p", "a", (1,), None, row), Attempt("p", "b", (2, 3), None, row)],
        [Attempt(CHAT, "c")],
        [],
    ]
    assert [[v.reward for v in group] for group in score([reward], groups)] == [[1, 2], [0], []]
    assert capfd.readouterr().err.splitlines() == [
        str((["p", "p"], ["a", "b"], [[1], [2, 3]], {"level": [3, 3]})),
        str(([CHAT], [[{"role": "assistant", "content": "c"}]], [[]], {})),
    ]


def test_a_verl_batch_function_is_called_once_per_group(user_reward, capfd):
    reward = user_reward(
        """
        def score(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
            print((data_sources, solution_strs, ground_truths, extra_infos, kwargs))
            return [{"score": s == g, "size": len(s)} for s, g in zip(solution_strs, ground_truths)]
        """
    )
    group = [Attempt(CHAT, text, [], "4", {"extra_info": {"index": 7}}, "sums") for text in ("4", "55")]
    assert score([reward], [group])[0] == [
        Verdict(1.0, {"score": 1.0, "score/size": 1.0}),
        Verdict(0.0, {"score": 0.0, "score/size": 2.0}),
    ]
    expected = (["sums"] * 2, ["4", "55"], ["4", "4"], [{"index": 7}] * 2, {})
    assert capfd.readouterr().err.splitlines() == [str(expected)]


def test_what_a_trl_function_logs_is_reported(user_reward):
    reward = user_reward("""
        def score(completions, log_metric=None, log_extra=None):
            if log_metric and log_extra:
                log_metric("size", len(completions))
                log_extra("letters", list(map(len, completions)))
                log_extra("text", completions)
            return [1, 0]
    """)
    verdicts = score([reward], [responses("a", "bcd")])[0]
    assert verdicts[1].notes == {"score/letters": 3, "score/text": "bcd"}
    assert [v.parts for v in verdicts] == [
        {"score": 1, "score/size": 2, "score/letters": 1},
        {"score": 0, "score/size": 2, "score/letters": 3},
    ]


def test_signatures_are_told_apart(user_reward):
    sources = [
        "def score(response, answer): return response == answer",
        "def score(response): return response == 'a'",
        "def score(solution_str, ground_truth): return solution_str == ground_truth",
        "async def score(solution_str, **rest): return solution_str == rest['ground_truth']",
        "def score(completions, gold): return [c == g for c, g in zip(completions, gold)]",
        "async def score(completions, log_extra=None, **_): return [c == 'a' for c in completions]",
        "import numpy\ndef score(completions, **_): return numpy.array(completions) == 'a'",
        "class A:\n async def __call__(self, response, answer): return response == answer\nscore = A()",
    ]
    names = [f"score{number}" for number in range(len(sources))]
    rewards = [user_reward(s.replace("score", name), name) for s, name in zip(sources, names, strict=True)]
    group = [Attempt("?", text, answer="a", fields={"gold": "a", "unused": 1}) for text in "ab"]
    assert [v.parts for v in score(rewards, [group])[0]] == [dict.fromkeys(names, value) for value in (1, 0)]


def test_async_calls_share_one_event_loop(user_reward):
    source = """
        import asyncio
        loops = set()
        async def score(response):
            loops.add(asyncio.get_running_loop())
            return len(loops)
    """
    assert [v.reward for v in score([user_reward(source)], [responses("a", "b")])[0]] == [1, 1]


def test_numbers_dicts_and_none_mix_in_one_group(user_reward):
    source = "def score(completions, **_): return [1, {'score': 0.5, 'length': 9}, None]"
    rewards = [user_reward(source, weight=2, label="mine"), RewardConfig(name="regex", pattern="x")]
    assert score(rewards, [responses("x", "x", "x")])[0] == [
        Verdict(3.0, {"mine": 1.0, "regex": 1.0}),
        Verdict(2.0, {"mine": 0.5, "mine/length": 9.0, "regex": 1.0}),
        Verdict(1.0, {"regex": 1.0}),
    ]


def test_a_sample_to_which_no_reward_applies_is_not_scored_zero(user_reward):
    [[judged, skipped]] = score(
        [user_reward("def score(completions): return [0, None]")], [responses("a", "b")]
    )
    assert judged == Verdict(0.0, {"score": 0.0})
    assert (skipped.reward, skipped.failure) == (None, "error")
    assert "no reward applies" in skipped.message


@pytest.mark.parametrize(
    ("parameter", "result", "cause"),
    [
        ("completions", "[1.0]", "returned 1 values for 2 completions"),
        ("completions", "[1.0] * 3", "returned 3 values for 2 completions"),
        ("completions", "1.0", "not a list of 2 values"),
        ("completions", "'10'", "not a list of 2 values"),
        ("completions, level", "[1, 1]", "'level'"),
        ("response", "float('nan')", "returned nan"),
        ("response", "'1.0'", "returned '1.0'"),
        ("response", "None", "returned None"),
        ("solution_str", "{'acc': 1}", "under 'score'"),
        ("solution_str", "{'score': float('inf')}", "returned {'score': inf}"),
        ("response", "1 / 0", "judge_file.py, line 1"),
        ("response", "__import__('sys').exit(3)", "raised SystemExit: 3"),
    ],
)
def test_a_bad_result_is_a_failure_that_names_the_function(user_reward, parameter, result, cause):
    rewards = [user_reward(f"def judge({parameter}): return {result}", "judge"), RewardConfig(name="format")]
    [verdicts] = score(rewards, [responses("a", "b")])
    assert [(v.reward, v.parts, v.failure) for v in verdicts] == [(None, {"format": 0.0}, "error")] * 2
    assert "the reward judge in" in verdicts[0].message
    assert cause in verdicts[0].message


def test_one_bad_value_of_a_group_fails_only_its_sample(user_reward):
    reward = user_reward("def score(completions): return [1, float('nan'), 'no']")
    assert [v.failure for v in score([reward], [responses("a", "b", "c")])[0]] == [None, "error", "error"]


def test_a_row_that_cannot_be_sent_fails_only_its_sample(user_reward):
    group = [Attempt("?", "a", fields={"column": lambda: 0}), Attempt("?", "b")]
    [[unsent, sent]] = score([user_reward("def score(response): return 1")], [group])
    assert "cannot be sent the row" in unsent.message
    assert sent.reward == 1


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        ("def scores(response): ...", {}, "no function 'score'; did you mean 'scores'"),
        ("score = 3", {}, "not a function"),
        ("def score(:", {}, "SyntaxError"),
        ("import a_module_that_is_absent", {}, "a_module_that_is_absent"),
        ("import os; os._exit(7)", {}, "exited with status 7"),
        ("def score(text, gold): ...", {}, r"it takes \(text, gold\)"),
        ("def score(solution_str, method): ...", {}, "missing a required argument: 'method'"),
        ("def score(completions, environments, **_): ...", {}, "argument: 'environments'"),
        ("def score(solution_strs, method): ...", {}, "missing a required argument: 'method'"),
        ("def score(completions): ...", {"scale": 2}, "unexpected keyword argument 'scale'"),
        ("def score(response, answer): ...", {"answer": 2}, "kwargs may not set answer"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_at_the_start(user_reward, source, kwargs, message):
    with pytest.raises(InputError, match=message):
        ScoringPool([user_reward(source, kwargs=kwargs)], ScoringConfig())


def test_a_missing_file_is_refused_with_its_key(tmp_path):
    rewards = [RewardConfig(name="exact"), RewardConfig(path=tmp_path / "absent.py", function="score")]
    with pytest.raises(InputError, match=r"rewards\.1: there is no file .*absent\.py"):
        ScoringPool(rewards, ScoringConfig())


def test_a_module_is_found_on_the_callers_import_path(tmp_path, monkeypatch):
    (tmp_path / "installed_reward.py").write_text("def score(response): return 2")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        score([RewardConfig(path="installed_reward", function="score")], [responses("a")])[0][0].reward == 2
    )
