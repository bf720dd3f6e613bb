"""Whole runs with tools and environments, on a model that either calls `double` or answers."""

import json
import shutil
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from statistics import fmean

import pytest

from rl_core import InputError, RunError
from rl_core.testing import tiny_model
from rl_launch.callbacks import LoopCallback
from rl_launch.preflight.inputs import open_inputs
from rl_launch.testing import TinyProject, assert_identical_runs
from rl_launch.tools.eval.evaluation import evaluate

PRELUDE = """
import os, pathlib, signal, time

HERE = pathlib.Path(__file__).parent

def note(text):
    with (HERE / "notes").open("a") as file:
        file.write(f"{text}\\n")

def tool(function):
    function.__doc__ = "Double it.\\n\\nArgs:\\n    n: A number."
    return function
"""
# Each pass gives an episode five tokens, and a turn has three or four.
PAUSING = ("rollout={max_splits: 60, max_new_tokens: 300}", "run={prompts_per_step: 1, steps: 4}")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project")).with_agent()


@pytest.fixture
def code(tmp_path):
    """Save this source, and give the overrides that use the tool and the environment that it defines."""

    def save(source):
        (path := tmp_path / "own.py").write_text(PRELUDE + textwrap.dedent(source))
        keys = {
            "def double": f"agent.tools=[{{path: {path}, function: double}}]",
            "class Game": f"agent.environment={{path: {path}, class: Game}}",
            "def score": f"rewards=[{{path: {path}, function: score}}]",
        }
        return [override for mark, override in keys.items() if mark in source]

    return save


def notes(folder):
    return Counter((folder / "notes").read_text().splitlines())


def roles(sample, role):
    return [message for message in sample["messages"] if message["role"] == role]


def test_the_records_and_metrics_say_what_the_model_did(train):
    run = train("run.steps=1")
    samples = run.samples()
    for sample in samples:
        turns, results = roles(sample, "assistant"), roles(sample, "tool")
        asked = [
            turn["tool_calls"][0]["function"]["arguments"]["n"] for turn in turns if "tool_calls" in turn
        ]
        assert [result["content"] for result in results] == [str(2 * n) for n in asked[:3]]
        assert sample["finish_reason"] == ("max_turns" if len(asked) == 4 else "stop")
        assert sample["tokens"] == 3 * len(turns) + len(asked)
        own, between = sample["spans"][::2], sample["spans"][1::2]
        assert [(span["tokens"], span["loss_mask"]) for span in own] == [
            (3 + ("tool_calls" in turn), True) for turn in turns
        ]
        assert [(span["text"], span["loss_mask"]) for span in between] == [
            (f"tool:{2 * n}</s>assistant:", False) for n in asked[: len(turns) - 1]
        ]
    turns = [len(roles(sample, "assistant")) for sample in samples]
    assert run.series("agent/turns_mean") == [fmean(turns)] and len(set(turns)) > 2
    assert run.series("rollout/tokens") == run.series("actor/tokens") == [sum(s["tokens"] for s in samples)]
    assert run.series("agent/forks_mean") == [0] and not run.series("rollout/stale_logprob_gap")
    assert run.series("rollout/logprob_gap")[0] < 1e-5


def test_the_token_limit_spans_turns_and_results(train):
    """A call has 4 tokens, and 17 more come before the next turn."""
    for limit, most_turns in ((21, 1), (23, 2)):
        samples = train("run.steps=1", f"rollout.max_new_tokens={limit}").samples()
        called = [sample for sample in samples if "tool_calls" in sample["messages"][1]]
        assert {(len(roles(s, "assistant")), s["finish_reason"]) for s in called} == {(most_turns, "length")}


def test_a_tool_that_hangs_floods_or_crashes_costs_only_its_own_call(train, code):
    source = """
    @tool
    def double(n: int):
        if n == 1:
            time.sleep(1000)
        return os._exit(1) if n == 2 else "x" * 10**7
    """
    run = train(
        *code(source), "agent={timeout_seconds: 1, max_result_characters: 64, max_turns: 2}", "run.steps=1"
    )
    calls = Counter(
        sample["messages"][1]["tool_calls"][0]["function"]["arguments"]["n"]
        for sample in run.samples()
        if roles(sample, "tool")
    )
    keys = ("agent/failed_calls/timeout", "agent/failed_calls/error", "agent/cut_results")
    assert [run.series(key)[0] for key in keys] == [calls[n] for n in (1, 2, 3)] and len(calls) == 3
    assert all(sample["reward"] is not None for sample in run.samples())


def test_an_environment_opens_the_episode_adds_up_its_steps_and_is_read_before_it_is_closed(
    train, code, tmp_path
):
    source = """
    class Game:
        def reset(self, answer, **row):
            note("opened")
            self.said = []
            return f"B{answer}"

        def step(self, text):
            self.said.append(text)
            return "Again", 0.25 + ("X" in text), len(self.said) == 2

        def close(self):
            self.said = None
            note("closed")

    def score(environments, completions, **_):
        answers = [[m["content"] for m in own if m["content"].startswith("It is")] for own in completions]
        return [float(game.said == own) for game, own in zip(environments, answers)]
    """
    samples = train(*code(source), "run.steps=1").samples()
    assert notes(tmp_path) == {"opened": 16, "closed": 16}
    for sample in samples:
        number, said = (
            int(sample["answer"]),
            [m["content"] for m in roles(sample, "assistant") if m["content"]],
        )
        assert sample["messages"][0]["content"] == f"{number}{'?' * (number % 7)}B{number}"
        own = sum(0.25 + ("X" in text) for text in said)
        assert (sample["rewards"], sample["reward"]) == ({"score": 1, "environment": own}, 1 + own)


def test_trls_form_needs_neither_rewards_nor_a_prompt_and_is_evaluated(project, code, tmp_path):
    source = """
    class Game:
        def reset(self, goal, **row):
            self.left = goal
            return f"Reach {goal}"

        @tool
        def  double(self, n: int):
            self.left -= n
            return self.left

        def get_reward(self):
            return float(self.left == 0)
    """
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"goal": n}) + "\n" for n in range(4)))
    settings = [*code(source), "agent.tools=[]", "rewards=[]", f"data={{train: {rows}, eval: {rows}}}"]
    run = project.train(tmp_path / "run", *settings, "run.steps=1")
    for sample in run.samples():
        left = [
            sample["messages"][0]["content"][-1],
            *(result["content"] for result in roles(sample, "tool")),
        ]
        assert sample["reward"] == (left[-1] == "0")
    assert 0 < run.series("reward/environment")[0] < 1
    found = evaluate(project.config(run.folder, *settings), samples=2)
    assert found["eval/reward"] == run.series("eval/reward")[-1]


FAILING = """
class Game:
    def reset(self, answer, **row):
        note("opened")
        if answer == "39":
            raise OSError("no database")

    def step(self, text):
        return "", 1 / ("X" not in text) + ("Y" in text), True

    def close(self):
        note("closed")
"""


def test_a_failure_of_the_environment_is_not_a_wrong_answer(train, code, tmp_path):
    settings = [
        *code(FAILING),
        "rewards=[]",
        "agent.max_turns=1",
        "run.steps=1",
        "algorithm.samples_per_prompt=8",
    ]
    run = train(*settings, "scoring.max_failure_share=1")
    failed = [sample for sample in run.samples() if sample.get("failure")]
    causes = {"no database" in sample["message"] for sample in failed}
    assert causes == {True, False} and {sample["reward"] for sample in failed} == {None}
    assert run.series("agent/failures") == [len(failed)]
    scored = [sample["reward"] for sample in run.samples() if sample not in failed]
    assert run.series("reward/mean") == [pytest.approx(fmean(scored))]
    assert notes(tmp_path) == {"opened": 32, "closed": 32}
    given = train(*settings, "scoring.max_failure_share=1", "agent.on_failure=-1").samples()
    assert {sample["reward"] for sample in given if sample.get("failure")} == {-1}
    with pytest.raises(RunError, match="reset raised OSError: no database"):
        train(*settings, "scoring.max_failure_share=0.1")


@pytest.mark.parametrize("name", ["dpo", "dapo"])
def test_an_episode_without_a_turn_has_no_part_in_its_group(name, train, code, tmp_path):
    source = """
    OPENED = iter(range(99))

    class Game:
        def reset(self, **row):
            assert next(OPENED), "the first one fails"

        def step(self, text):
            return "", float("X" in text), True
    """
    judge = tiny_model(tmp_path / "judge", head="score").folder
    settings = [*code(source), f"reward_model.model.path={judge}"]
    settings += [
        f"algorithm.name={name}",
        "scoring.max_failure_share=1",
        "run={steps: 1, prompts_per_step: 1}",
    ]
    run = train(*settings, "agent.on_failure=-100")
    assert [sample["reward"] for sample in run.samples() if not sample["tokens"]] == [-100]
    assert run.series("actor/grad_norm")[0] > 0


def test_an_evaluation_opens_only_so_many_episodes_at_once(project, code, tmp_path, monkeypatch):
    source = """
    class Game:
        def reset(self, **row):
            note("+")

        def step(self, text):
            return "", 0.0, True

        def close(self):
            note("-")
    """
    monkeypatch.setattr("rl_launch.preflight.inputs._EVALUATED_EPISODES", 2)
    found = evaluate(
        project.config(tmp_path / "run", *code(source), f"data.eval={project.folder / 'test.jsonl'}"),
        samples=0,
    )
    assert (found["eval/prompts"], "".join((tmp_path / "notes").read_text().split())) == (5, "++--++--+-")


def test_learned_positions_must_cover_what_an_environment_may_add_to_a_prompt(project, code, tmp_path):
    model = tiny_model(tmp_path / "gpt2", "gpt2", max_position_embeddings=600).folder
    settings = [f"model.path={model}", "agent.tools=[]", *code(FAILING), "rollout.max_new_tokens=500"]
    open_inputs(project.config(tmp_path / "run", *settings, "data.max_prompt_tokens=100"))
    with pytest.raises(InputError, match="model has 600 positions"):
        open_inputs(project.config(tmp_path / "run", *settings, "data.max_prompt_tokens=101"))


KILLED = """
@tool
def double(n: int):
    note("tool")
    return 2 * n

class Game:
    def reset(self, answer, **row):
        note("opened")
        self.steps, self.last = 0, 2 if answer == "39" else 6  # the first row ends before the others
        return "!" * (HERE / "changed").exists()

    def step(self, text):
        self.steps += 1
        if (HERE / "kill").exists() and (HERE / "killed/checkpoints/step-1").exists():
            (HERE / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return f"{self.steps} so far", 0.1 * ("X" in text), self.steps == self.last

    def close(self):
        note("closed")
"""


def test_a_run_killed_in_mid_episode_equals_the_uninterrupted_one(project, code, tmp_path):
    settings = [*code(KILLED), *PAUSING, "run.save_every=1", "cluster.threads=1", "agent.patience_seconds=60"]
    settings += ["agent.max_turns=12", "run.save_in_background=false"]  # so that the kill falls in step 2
    unbroken = project.train(tmp_path / "unbroken", *settings)
    calls = sum(len(roles(sample, "tool")) for sample in unbroken.samples())
    assert notes(tmp_path) == {"opened": 16, "closed": 16, "tool": calls}  # a pause repeats nothing

    (tmp_path / "kill").touch()
    command = [
        sys.executable,
        "-m",
        "rl_launch",
        "train",
        project.config_file,
        f"run.dir={tmp_path / 'killed'}",
    ]
    assert subprocess.run([*command, *settings], check=False).returncode == -signal.SIGKILL
    copy = shutil.copytree(tmp_path / "killed", tmp_path / "copy")
    (tmp_path / "notes").unlink()
    assert_identical_runs(project.train(tmp_path / "killed", *settings), unbroken)
    later = sum(len(roles(sample, "tool")) for sample in unbroken.samples() if sample["step"] > 1)
    assert notes(tmp_path)["tool"] < later and notes(tmp_path)["opened"] == notes(tmp_path)["closed"] > 0
    assert sum(unbroken.series("agent/restarts")) == 0

    (tmp_path / "changed").touch()
    changed = project.train(copy, *settings)
    restarted = [sample for sample in changed.samples() if sample["episode"].get("restarts")]
    assert sum(changed.series("agent/restarts")) == len(restarted) > 0
    assert all(s["messages"][0]["content"].endswith("!") and s["version"] >= 1 for s in restarted)


def test_a_program_is_rebuilt_from_its_record(project, tmp_path):
    source = """
    from openai import OpenAI

    def run(row, base_url, api_key):
        client, messages = OpenAI(base_url=base_url, api_key=api_key), []
        for text in (row["prompt"], "Sure?", "Really?"):
            messages.append({"role": "user", "content": text})
            messages.append(client.chat.completions.create(model="m", messages=messages).choices[0].message)
            messages = messages[-2:]
        return sum(map(ord, messages[-1].content)) % 5
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(source))
    settings = [
        f"agent={{tools: [], program: {{path: {tmp_path / 'program.py'}, function: run}}}}",
        "rewards=[]",
    ]
    settings += [*PAUSING, "run.save_every=1", "run.keep_checkpoints=4", "agent.patience_seconds=60"]
    unbroken = project.train(tmp_path / "unbroken", *settings)
    later = shutil.ignore_patterns("step-2", "step-3", "step-4", "model")
    again = shutil.copytree(unbroken.folder, tmp_path / "again", ignore=later)
    assert_identical_runs(project.train(again, *settings), unbroken)
    assert (
        unbroken.series("agent/forks_mean") == [1] * 4 and max(unbroken.series("rollout/staleness_max")) > 0
    )


@pytest.mark.parametrize(("last_step", "stale", "open_then"), [(1, 0, 4), (3, 1, 0)])
def test_a_slow_episode_holds_up_no_step_and_is_closed_when_it_is_dropped_or_the_run_fails(
    last_step, stale, open_then, train, code, tmp_path
):
    source = """
    import asyncio

    class Game:
        async def reset(self, answer, **row):
            self.slow = answer == "39"  # the first row that is drawn
            note(f"opened {self.slow}")
            await asyncio.sleep(1000 * self.slow)

        def step(self, text):
            return "", 0.0, True

        def close(self):
            note(f"closed {self.slow}")
    """

    class Failing(LoopCallback):
        def on_step_end(self, run, result):
            if result.step == last_step:
                assert result.training.prompts.dropped["stale"] == stale
                assert notes(tmp_path)["closed True"] == 4 - open_then
                raise KeyError

    settings = [
        "rollout={max_splits: 2, split: interrupt, wait_for_oldest: false}",
        "agent.patience_seconds=0",
    ]
    with pytest.raises(KeyError):
        train(*code(source), *settings, "run={steps: 9, prompts_per_step: 1}", callbacks=[Failing()])
    assert notes(tmp_path)["opened True"] == notes(tmp_path)["closed True"] == 4


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm={name: ppo, kl_coef: 0.1, epochs: 2}", "probe={layers: all}"],
        ["algorithm={name: dapo}", "model.lora.rank=4", "reward_model.model.path=JUDGE"],
        ["algorithm={name: dpo}"],
        ["algorithm={name: distill}", "teacher.model.path=MODEL", "rewards=[]"],
    ],
    ids=["ppo", "dapo", "dpo", "distill"],
)
def test_every_algorithm_trains_only_the_models_tokens(settings, project, train, tmp_path):
    judge = tiny_model(tmp_path / "judge", head="score").folder
    paths = {"JUDGE": str(judge), "MODEL": str(project.folder / "model")}
    settings = [s.replace("JUDGE", paths["JUDGE"]).replace("MODEL", paths["MODEL"]) for s in settings]
    run = train(*settings, "run.steps=2", f"data.eval={project.folder / 'test.jsonl'}")
    assert max(run.series("rollout/logprob_gap")) < 1e-5 and min(run.series("agent/turns_max")) > 1
    # A tool's result is very unlikely under the model, and has a sampling log-prob of 0.
    assert all(abs(value) < 1e-5 for value in run.series("eval/reverse_kl")[:1])
    assert min(run.series("actor/grad_norm")) > 1e-3 or "rewards=[]" in settings


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.save_rollouts=true", "run.save_rollouts works only with single turns"),
        ("data.chat_template=none", "chat template"),
        ("data.max_prompt_tokens=100", "max_prompt_tokens"),
        ("rewards=[]", "rewards is required"),
    ],
)
def test_what_cannot_work_is_refused(train, override, message):
    with pytest.raises(InputError, match=message):
        train(override)
