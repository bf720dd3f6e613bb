"""The judge in a run and in `check`, against a real server on loopback."""

import json
from collections import Counter

import pytest
from typer.testing import CliRunner

from rl_core import InputError
from rl_core.testing.judge_server import MODEL, JudgeServer, Reply, grade_lowercase
from rl_launch.cli import app
from rl_launch.testing import TinyProject

KEY = "sk-0123456789abcdef"
ADVANTAGE = """
import json, pathlib

def loss(new, old, advantages):
    with pathlib.Path(__file__).with_suffix(".jsonl").open("a") as file:
        file.write(json.dumps(advantages.tolist()) + "\\n")
    return -advantages * new
"""


@pytest.fixture
def server():
    with JudgeServer() as server:
        yield server


def judge(server, **settings):
    return {"name": "judge", "url": server.url, "model": MODEL, "rubric": "Small letters."} | settings


def rewards(*entries):
    return f"rewards={json.dumps(entries, separators=(',', ':'))}".replace('"', "'")


def check(project, *arguments):
    return CliRunner().invoke(app, ["check", str(project.config_file), *arguments], catch_exceptions=False)


def test_a_run_counts_a_failure_keeps_the_reasons_and_makes_the_calls_that_check_said(
    project, train, tmp_path, monkeypatch, capfd
):
    def answer(request):
        """The three samples of each training prompt get 1, an outage and 0, after a rate limit."""
        topic = int(request.text.split("The gold is ")[1].split(".")[0])
        if topic >= 40:
            return grade_lowercase(request)
        if request.text not in limited:
            limited.add(request.text)
            return Reply("Slow down", 429, {"Retry-After": "0.01"})
        if (grade := next(grades.setdefault(topic, iter([1, None, 0])))) is None:
            return Reply(f"Down, for the key {KEY}", 503)
        return Reply(f"Judged with {KEY}. {request.verdict(lambda _: grade)}")

    limited, grades = set(), {}
    monkeypatch.setenv("JUDGE_KEY", KEY)
    (tmp_path / "rubric.md").write_text(r"The gold is {answer}. It belongs in \boxed{}.")
    (tmp_path / "loss.py").write_text(ADVANTAGE)
    with JudgeServer(key=KEY) as server:
        own = judge(server, rubric=None, rubric_file=str(tmp_path / "rubric.md"), api_key_env="JUDGE_KEY")
        settings = (
            rewards(own | {"max_retries": 0}),
            f"algorithm={{samples_per_prompt: 3, loss: {{path: {tmp_path / 'loss.py'}, function: loss}}}}",
            f"data.eval={project.folder / 'test.jsonl'}",
            "run={steps: 3, prompts_per_step: 1, eval_every: 2}",
            "rollout.stop_ids=[]",
            "scoring.max_failure_share=0.5",
        )
        checked = check(project, *settings, "--json")
        report = json.loads(checked.stdout)["judges"]["judge"]
        assert len(server.received) == 1 + report["tried"] == 4
        server.received.clear()
        server.answer = answer
        run = train(*settings)

    assert report["calls"] == {
        "total": len(server.calls) - len(limited),
        "training": 9,
        "evaluation": 15,
        "evaluations": len(run.series("eval/reward")),
        "estimated": False,
        "lower_bound": None,
    }
    assert (run.series("reward/mean"), run.series("scoring/errors")) == ([0.5] * 3, [1] * 3)
    assert Counter(sample["reward"] for sample in run.samples()) == {1: 3, None: 3, 0: 3}
    for sample in run.samples():
        if sample["reward"] is None:
            assert sample["failure"] == "error" and "status 503" in sample["message"]
        else:
            assert sample["extras"] == {"judge/reason": "Judged with $JUDGE_KEY."}
    # Only the tokens of the samples with 1 and 0 have an advantage, and theirs are opposite.
    lines = (tmp_path / "loss.jsonl").read_text().splitlines()
    advantages = [round(value, 4) for line in lines for value in json.loads(line) if value]
    assert set(advantages) == {max(advantages), -max(advantages)}
    assert len(advantages) == sum(s["tokens"] for s in run.samples() if s["reward"] is not None)

    assert "The gold is" in (run.folder / "config.yaml").read_text()
    stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert KEY.encode() not in stored and KEY not in checked.output + str(capfd.readouterr())


def test_an_unknown_column_is_refused_before_any_call(server, train):
    with pytest.raises(InputError, match=r"rewards.0: .*train.jsonl.*\{topic\}.*It has prompt, answer"):
        train(rewards(judge(server, rubric="Stay on {topic}.")))
    assert not server.received


def test_a_judge_of_groups_reads_each_episodes_conversation(server, tmp_path):
    project = TinyProject(tmp_path).with_agent()
    run = project.train(tmp_path / "run", rewards(judge(server, mode="group")), "run.steps=1")
    assert len(server.calls) == 4 and all(sample["reward"] is not None for sample in run.samples())
    results = {m["content"] for s in run.samples() for m in s["messages"] if m["role"] == "tool"}
    shown = "".join(call.text.replace(f"-{call.code}>", ">") for call in server.calls)
    assert results and all(f"<tool>\n{result}\n</tool>" in shown for result in results)


@pytest.fixture
def two_sources(tmp_path):
    """Ten rows of arithmetic, and thirty essays, of which ten are too long. Only the essays have a topic."""
    rows = {
        "sums": [{"prompt": f"{n}+0", "answer": str(n)} for n in range(10)],
        "essays": [{"prompt": "x" * (50 if n < 10 else 5), "topic": f"t{n}"} for n in range(30)],
    }
    for name, own in rows.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    entries = [
        f"{{path: {tmp_path / name}.jsonl, name: {name}, weight: {w}}}"
        for name, w in zip(rows, (3, 1), strict=True)
    ]
    return f"data.train=[{', '.join(entries)}]"


def test_check_shows_the_sources_and_tries_each_reward_on_its_own(server, project, two_sources):
    own = judge(server, rubric="On {topic}.", sources=["essays"], mode="group")
    settings = (two_sources, rewards({"name": "exact", "sources": ["sums"]}, own), "run.steps=100")
    found = json.loads(check(project, *settings, "--json", "--judge-calls", "7").stdout)
    assert found["train"]["sources"] == [
        {"name": "sums", "rows": 10, "dropped": 0, "weight": 3, "share": 0.75},
        {"name": "essays", "rows": 30, "dropped": 10, "weight": 1, "share": 0.25},
    ]
    assert (found["train"]["rewards"]["exact"]["tried"], len(server.calls)) == (10, 7)
    assert found["judges"]["judge"]["calls"]["total"] == 100  # a quarter of 100 steps of 4 prompts
    assert all("essays" in trial["row"] for trial in found["judges"]["judge"]["trials"])

    server.received.clear()
    text = check(project, *settings, "algorithm.name=dapo", "--all").stdout
    assert "source essays: 30 rows, 10 dropped, 25% of training (weight 1)" in text
    assert "will make at least about 100 calls" in text and "I counted the small letters." in text
    assert len(server.calls) == 3


def test_check_refuses_a_weighted_source_of_which_nothing_fits(project, two_sources):
    result = check(project, two_sources, "data.max_prompt_tokens=9")
    assert result.exit_code == 2 and "none of 30 prompts of the source essays" in result.stderr


def test_check_refuses_a_judge_whose_verdicts_cannot_be_read(server, project):
    server.answer = lambda request: Reply(request.verdict(lambda _: 8))
    result = check(project, rewards(judge(server)))
    assert result.exit_code == 2 and "gave the score 8, and its scale is [0, 1]" in result.stderr


def test_check_names_the_row_and_the_columns_for_a_bad_prompt_template(project):
    result = check(project, "data.prompt_template='Say {answr}'")
    assert result.exit_code == 2 and not result.stdout
    assert all(part in result.stderr for part in ("prompt_template", "train.jsonl", "did you mean 'answer'"))


def test_check_says_what_a_branch_keeps_and_counts_only_its_own_steps(server, project, train, tmp_path):
    parent = train("run.steps=2").folder
    branch = (f"run.dir={tmp_path / 'branch'}", f"run.start_from={parent}", "run.steps=5")
    evaluated = (f"data.eval={project.folder / 'test.jsonl'}", "data.max_eval_prompts=2")
    found = json.loads(check(project, *branch, *evaluated, rewards(judge(server)), "--json").stdout)
    assert (found["branch"]["parent"], found["branch"]["step"]) == (str(parent), 2)
    assert "the optimiser" in found["branch"]["kept"][0] and not (tmp_path / "branch").exists()
    assert f"Branching from step 2 of {parent}" in check(project, *branch).stdout
    server.received.clear()
    train(*branch[1:], *evaluated, rewards(judge(server)), at="branch")
    assert found["judges"]["judge"]["calls"]["total"] == len(server.calls) == 3 * 16 + 2
