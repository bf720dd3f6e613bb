"""Runs on several sources, and runs that skip solved prompts."""

import json
from collections import Counter, defaultdict
from statistics import fmean

import pytest

from rl_core import InputError
from rl_launch.callbacks import LoopCallback
from rl_launch.config.solved import solved_rule
from rl_launch.preflight import open_inputs
from rl_launch.preflight.inputs import read_inputs
from rl_launch.results import SampleResult
from rl_launch.run.metrics import evaluation_metrics
from rl_launch.testing import TinyProject, assert_identical_runs

# A prompt whose answer divides by 3 is solved by every sample, and any other by all but the first.
THIRDS_ARE_SOLVED = """
    def score(completion_ids, answer, **_):
        return [10.0 * (int(answer[0]) % 3 == 0 or i > 0) for i, _ in enumerate(completion_ids)]
"""


@pytest.fixture
def rows(tmp_path):
    def rows(name, numbers, answers=True, padding=""):
        lines = (
            {"prompt": f"{n}{padding * (n % 4)}"} | ({"answer": str(n)} if answers else {}) for n in numbers
        )
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return str(tmp_path / f"{name}.jsonl")

    return rows


class KilledError(Exception):
    pass


def killed_after(step):
    class Kill(LoopCallback):
        def on_step_end(self, run, result):
            if result.step == step:
                raise KilledError

    return [Kill()]


def lines_of(run, step):
    return list(map(json.loads, (run.folder / f"samples/step-{step:06}.jsonl").read_text().splitlines()))


def sample(source="a", failure=None, **rewards):
    fields = {"prompt": "", "response": "", "finish_reason": "stop", "answer": "", "tokens": 1, "version": 0}
    total = sum(rewards.values())
    return SampleResult(**fields, data_source=source, reward=total, rewards=rewards, failure=failure)


def test_shares_match_the_weights_and_a_resume_draws_the_same_prompts(train, rows):
    # Three of four rows of `long` are over the limit.
    sources = [
        {"path": rows("long", range(20), padding="?" * 40), "name": "hard"},
        rows("short", range(50, 53)),
    ]
    settings = (f"data.train={json.dumps(sources)}", "data.train.0.weight=3", "run.steps=4")
    run = train(*settings)
    for step in range(1, 5):
        by_source = defaultdict(list)
        for line in lines_of(run, step):
            by_source[line["data_source"]].append(line)
        assert {name: len(own) // 4 for name, own in by_source.items()} == {"hard": 3, "short": 1}
        for name, own in by_source.items():
            assert run.series(f"source/share/{name}")[step - 1] == len(own) / 16
            assert run.series(f"source/reward/{name}")[step - 1] == fmean(line["reward"] for line in own)
            assert run.series(f"source/tokens_mean/{name}")[step - 1] == fmean(line["tokens"] for line in own)
    assert run.series("source/epoch/short") == pytest.approx([1 / 3, 2 / 3, 1, 4 / 3])
    assert run.series("prompts/drawn")[-1] == 16 + run.series("prompts/dropped/too_long")[-1] > 40

    train(*settings, "run.steps=2", at="resumed")
    with pytest.raises(InputError, match=r"data\.train\.0\.weight was 3\.0, and is now 2\.0"):
        train(*settings, "data.train.0.weight=2", at="resumed")
    assert_identical_runs(train(*settings, at="resumed"), run)


@pytest.mark.parametrize("algorithm", ["sft", "offline_dpo"])
def test_a_mix_of_datasets_trains_by_weight_for_its_epochs_and_resumes(algorithm, tmp_path):
    project = TinyProject(tmp_path).on_dataset(algorithm)
    sources = [
        {"path": str(tmp_path / f"{name}.jsonl"), "weight": w} for name, w in (("train", 1), ("test", 3))
    ]
    mixed = f"data.train={json.dumps(sources)}"
    run = project.train(tmp_path / "run", mixed, "run.epochs=1")
    assert run.series("source/share/test") == [0.75] * 4  # for the 15 rows of both
    assert run.series("source/epoch/test") == pytest.approx([0.6, 1.2, 1.8, 2.4])
    assert run.series("prompts/epoch") == [0, 0, 0, 1]
    with pytest.raises(KilledError):
        project.train(
            tmp_path / "resumed", mixed, "run.epochs=1", "run.save_every=2", callbacks=killed_after(3)
        )
    assert_identical_runs(project.train(tmp_path / "resumed", mixed, "run.epochs=1"), run)


def test_a_rare_source_of_which_nothing_fits_is_refused_before_the_run(project, rows, tmp_path):
    sources = [{"path": rows("often", range(4)), "weight": 1000}, rows("rare", [1, 2], padding="?" * 40)]
    with pytest.raises(InputError, match=r"none of 2 prompts of the source rare of data\.train fits"):
        open_inputs(project.config(tmp_path / "run", f"data.train={json.dumps(sources)}"))


def test_the_held_out_loss_of_a_source_is_that_of_the_source_alone(tmp_path):
    project, paths = (
        TinyProject(tmp_path).on_dataset("sft"),
        [tmp_path / "train.jsonl", tmp_path / "test.jsonl"],
    )
    both = project.train(tmp_path / "both", f"data.eval=[{paths[0]}, {paths[1]}]", "run.steps=1")
    alone = project.train(tmp_path / "alone", f"data.eval={paths[1]}", "run.steps=1")
    assert both.series("eval/source_loss/test") == pytest.approx(alone.series("eval/loss"), rel=1e-5)
    assert both.series("eval/source_loss/train") != pytest.approx(alone.series("eval/loss"), rel=1e-5)
    assert not alone.series("eval/source_loss/test")


def test_an_evaluation_on_hundreds_of_sources_reports_each():
    samples = [sample(f"s{n}", score=float(n)) for n in range(300)]
    found = {
        key: value for key, value in evaluation_metrics(samples).items() if key.startswith("eval/source/")
    }
    assert found == {f"eval/source/s{n}": n for n in range(300)}


@pytest.mark.parametrize(
    ("rewards", "entry", "message"),
    [
        ("[{name: math, sources: [sums]}, {name: format}]", {}, None),
        ("[{name: format}]", {"answer_key": "none"}, None),
        ("[{name: format}]", {"name": "talk"}, None),
        ("[{name: format}]", {}, r"sums\.jsonl has answers, but .*chat\.jsonl has no answer column"),
        ("[{name: math}]", {"name": "talk"}, r"math needs gold answers, but .*chat\.jsonl has none"),
        ("[{name: math, sources: [sums]}]", {}, "no reward applies to the rows whose data_source is 'chat'"),
        (
            "[{name: math, sources: [sum]}, {name: format}]",
            {},
            r"rewards\.0\.sources: .* 'sum'.* has sums, chat",
        ),
    ],
)
def test_only_the_sources_whose_rewards_need_an_answer_must_have_one(
    project, rows, tmp_path, rewards, entry, message
):
    sources = [rows("sums", range(3)), {"path": rows("chat", range(3), answers=False), **entry}]
    config = project.config(tmp_path / "run", f"data.train={json.dumps(sources)}", f"rewards={rewards}")
    if message:
        with pytest.raises(InputError, match=message):
            open_inputs(config)
    else:
        assert [row.answer for row in open_inputs(config).data.train] == ["0", "1", "2", None, None, None]


@pytest.mark.parametrize(
    "extra",
    [
        (),
        ("algorithm.name=dapo", "rollout={max_splits: 2, split: cap}"),
        ("rollout={run_ahead: true, max_staleness: 1}",),
    ],
    ids=["grpo", "dapo with partial rollout", "running ahead"],
)
def test_solved_prompts_are_skipped_and_a_killed_run_skips_the_same(train, reward, rows, extra, caplog):
    settings = (
        *(
            f"data.train={rows('sums', range(15))}",
            "data.skip_solved.threshold=10",
            reward(THIRDS_ARE_SOLVED),
        ),
        *("run.steps=8", "run.save_every=1", *extra),
    )
    run = train(*settings)
    visits = Counter(int(line["answer"]) for line in run.samples() if line["sample"] == 0)
    assert min(visits[n] for n in range(15) if n % 3) >= 2
    # With partial rollout, a prompt may be drawn again before its first group is scored.
    assert sum(visits[n] for n in range(0, 15, 3)) in ((5, 6) if "algorithm.name=dapo" in extra else (5,))
    counts = [run.series(f"prompts/{key}") for key in ("drawn", "trained", "pending")]
    counts += [run.series(f"prompts/dropped/{reason}") for reason in ("filtered", "stale", "solved")]
    assert all(drawn == sum(rest) for drawn, *rest in zip(*counts, strict=True))
    assert counts[-1][0] == 0 < 5 <= counts[-1][-1]
    assert "dropped: solved" not in caplog.text

    with pytest.raises(KilledError):
        train(*settings, at="killed", callbacks=killed_after(4))
    assert_identical_runs(train(*settings, at="killed"), run)


def test_only_the_rewards_that_judge_the_answer_decide_what_is_solved(project, tmp_path):
    rewards = "rewards=[{name: math, weight: 0.1, sources: [a]}, {name: code, sources: [b]}, {name: format}]"
    solves = solved_rule(project.config(tmp_path, rewards, "data.skip_solved=true")).solves
    right = sample(math=1.0, format=0.0, overlong=-1.0)
    assert solves([right, right])
    assert solves([sample("b", code=1.0)])
    assert not solves([right, sample(math=0.0, format=1.0)])
    assert not solves([sample("b", code=0.9)])
    assert not solves([sample("c", format=1.0)])
    assert not solves([right, sample(failure="timeout", math=1.0)])  # as `on_failure: 1` would leave it


def test_a_further_number_of_a_reward_can_decide(project, tmp_path, caplog):
    solves = solved_rule(
        project.config(tmp_path, "data.skip_solved={metric: lowercase/acc, threshold: 1}")
    ).solves
    # A reward may return a bare number where it finds no answer.
    assert not solves([sample(lowercase=1.0)]) and not solves([sample(lowercase=0.0)])
    assert caplog.text.count("metric is lowercase/acc, but a group has only lowercase") == 1
    assert solves([sample(**{"lowercase": 0.2, "lowercase/acc": 1.0})])


def test_a_limit_on_the_evaluation_says_which_sources_it_leaves_out(project, rows, tmp_path, caplog):
    held_out = f"data.eval=[{rows('sums', range(3))}, {rows('more', range(3))}]"
    for limit in (4, 3):
        read_inputs(project.config(tmp_path, held_out, f"data.max_eval_prompts={limit}"))
    (warning,) = [message for message in caplog.messages if "max_eval_prompts" in message]
    assert "first 3 prompts" in warning and warning.endswith("leaves out all of more")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.skip_solved=true"], "threshold: give the least value of lowercase"),
        (["data.skip_solved={metric: typo}"], "'typo' is none of lowercase"),
        (["data.skip_solved=true", "rewards=[{name: format}]"], "metric: name the reward"),
        (["data.skip_solved.threshold=5", "rewards=[{name: math}]"], "so no prompt would be solved"),
        (["data.skip_solved.threshold=0", "rewards=[{name: math}]"], "so every prompt would be solved"),
        (["data.skip_solved.time=2"], r"Did you mean data\.skip_solved\.times"),
        (
            ["data.skip_solved=true", "rewards=[]", "algorithm.name=distill", "teacher.model.path=x"],
            "takes effect only with rewards",
        ),
    ],
)
def test_skip_solved_is_refused_where_it_is_unclear_or_takes_no_effect(project, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        project.config(tmp_path, *overrides)


def test_skip_solved_is_refused_for_a_dataset(tmp_path):
    with pytest.raises(InputError, match="skip_solved takes no effect: sft trains on no generated responses"):
        TinyProject(tmp_path).on_dataset("sft").config(tmp_path, "data.skip_solved=true")


@pytest.mark.parametrize("template", ["{nums}", "Q: {nums}", "{target} from {nums}"])
def test_a_template_that_yaml_misreads_is_refused_with_advice(project, tmp_path, template):
    with pytest.raises(InputError, match=r"data\.prompt_template: .* put it in quotes"):
        project.config(tmp_path, f"data.prompt_template={template}")
    assert project.config(tmp_path, f'data.prompt_template="{template}"').data.prompt_template == template
