"""`rl-launch eval --against` on small runs."""

import json
import shutil
from statistics import fmean

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from rl_core.testing import tiny_model
from rl_launch.cli import app
from rl_launch.testing import TinyProject

pytestmark = pytest.mark.usefixtures("quick_collections")

REWARD = """
def lowercase(completions, trainer_state, **_):
    return [sum(map(ord, str(own))) % 97 / 50 + trainer_state.global_step for own in completions]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = TinyProject(folder := tmp_path_factory.mktemp("project"))
    (folder / "rewards.py").write_text(REWARD)
    (folder / "more.jsonl").write_text("".join(f'{{"prompt": "x{n}", "answer": "50"}}\n' for n in range(3)))
    settings = yaml.safe_load(project.config_file.read_text())
    settings["data"]["eval"] = ["test.jsonl", "more.jsonl"]
    settings["run"] |= {"steps": 2, "save_every": 1}
    project.config_file.write_text(json.dumps(settings))
    return project


@pytest.fixture(scope="module")
def run(project):
    return project.train(project.folder / "run").folder


@pytest.fixture(scope="module")
def lora(project):
    return project.train(project.folder / "lora", "model.lora={rank: 4}", "trainer.lr=0.1").folder


def command(*arguments, status=0):
    result = CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def evaluated(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(run, step):
    return [sample["response"] for sample in lines(run / f"evaluations/step-{step:06}.jsonl")]


def test_each_side_is_as_evaluated_alone_and_the_difference_follows_from_the_pairs(run, tmp_path):
    found = evaluated(run, "--against", "base", "-k", 2, "--responses", tmp_path / "both")
    command(run, "--checkpoint", "base", "-k", 2, "--responses", tmp_path / "base")
    own, other = (
        [s for s in lines(tmp_path / "both") if s["weights"] == side["weights"]["path"]]
        for side in (found, found["against"])
    )
    assert [s["response"] for s in other] == [s["response"] for s in lines(tmp_path / "base")]
    assert [s["response"] for s in own if s["greedy"]] == logged(run, 2) != logged(run, 0)
    assert all(2 <= s["reward"] < 4 for s in own + other)  # the reward was told step 2 on both sides
    for source, prompts in (("test", 5), ("more", 3), (None, 8)):
        figures = found["difference"]["sources"][source] if source else found["difference"]["all"]
        for kind in ("greedy", "sampled"):
            changes = {}
            for a, b in zip(own, other, strict=True):
                if source in (None, a["data_source"]) and a["greedy"] == (kind == "greedy"):
                    changes.setdefault(a["prompt"], []).append(a["reward"] - b["reward"])
            means, figure = list(map(fmean, changes.values())), figures[kind]["reward"]
            assert (figure["value"], figure["prompts"]) == (pytest.approx(fmean(means)), prompts)
            assert (figure["better"], figure["worse"]) == (
                sum(m > 0 for m in means),
                sum(m < 0 for m in means),
            )
            assert figure["low"] < figure["value"] < figure["high"]

    text = command(run, "--against", "base", "-k", 2, "--correct-from", 3).stdout
    row = "{against:.3f} {mean:.3f} {value:+.3f} [{low:+.3f}, {high:+.3f}] {better} {worse}".format(**figure)
    assert f"reward {row}" in " ".join(text.partition("All sources: 8 prompts")[2].split())
    assert "more: 3 prompts" in text and "pass@2" in text


@pytest.mark.parametrize(
    ("subject", "against", "trained_by", "step"),
    [
        ("run", "1", "run", 1),
        ("run", "{lora}", "lora", 2),
        ("run", "{lora}/adapter", "lora", 2),
        ("lora", "base", "lora", 0),
        ("lora", "{run}/checkpoints/step-2/", "run", 2),
        ("lora", "{run}/model", "run", 2),
    ],
)
def test_against_takes_a_step_a_run_a_checkpoint_and_a_model(
    subject, against, trained_by, step, run, lora, tmp_path
):
    runs = {"run": run, "lora": lora}
    assert len({str(logged(*each)) for each in ((run, 0), (run, 2), (lora, 2))}) == 3
    if step == 1:  # which the run did not evaluate
        command(run, "--checkpoint", 1, "-k", 0, "--responses", tmp_path / "alone")
    expected = (
        [s["response"] for s in lines(tmp_path / "alone")] if step == 1 else logged(runs[trained_by], step)
    )
    command(runs[subject], "--against", against.format(**runs), "-k", 0, "--responses", tmp_path / "both")
    assert [s["response"] for s in lines(tmp_path / "both")] == logged(runs[subject], 2) + expected


@pytest.mark.parametrize(
    ("against", "message"),
    [("last", "both sides are"), ("7", "has no checkpoint '7'"), ("runs/typo", "'runs/typo' is not base")],
)
def test_what_cannot_be_compared_is_refused_before_anything_is_generated(against, message, run):
    error = command(run, "--against", against, status=2).stderr
    assert error.startswith("error: --against: ") and message in error and "--checkpoint:" not in error


def test_other_prompts_on_one_side_are_refused(project, run, tmp_path):
    other = shutil.copytree(project.folder / "model", tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.chat_template = "{{ 'x' * 27 }}{{ messages[0].content }}"  # so that only the short ones fit
    tokenizer.save_pretrained(other)
    assert "other rows of data.eval fit each" in command(run, "--against", other, status=2).stderr


def test_failures_on_the_other_side_are_counted_against_the_gain(run, reward):
    base = logged(run, 0)
    rewards = reward(f"""
        def score(response, answer):
            return 1 / (response not in {base[:1]!r})
    """)
    found = evaluated(run, rewards, "scoring.max_failure_share=1", "--against", "base", "-k", 0)
    failed = sum(response == base[0] for response in base)
    assert found["difference"]["unscored"] == {"this": 0, "against": failed}
    assert found["eval/reward"] > found["against"]["eval/reward"]
    assert [found["difference"]["all"]["greedy"][name]["value"] for name in ("reward", "accuracy")] == [0, 0]


def test_a_branch_s_base_is_its_start_and_a_model_folder_is_itself(project, run, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "it is so"}\n' * 4)
    as_sft = [
        "algorithm={name: sft, samples_per_prompt: 1}",
        "rewards=null",
        "rollout=null",
        "data.eval=null",
    ]
    sft = project.train(tmp_path / "sft", *as_sft, f"data={{train: {rows}, max_prompt_tokens: 512}}").folder
    unbegun = [project.config_file, f"run.dir={tmp_path / 'branch'}", f"run.start_from={sft}"]
    assert "has no checkpoint yet" in command(*unbegun, status=2).stderr

    branch = project.train(tmp_path / "branch", f"run.start_from={sft}").folder
    command(
        *unbegun,
        "--checkpoint",
        "base",
        "--against",
        project.folder / "model",
        "-k",
        0,
        "--responses",
        tmp_path / "both",
    )
    assert logged(branch, 0) != logged(run, 0)
    assert [s["response"] for s in lines(tmp_path / "both")] == logged(branch, 0) + logged(run, 0)
    command(run, "--against", branch, "-k", 0, "--responses", tmp_path / "other")
    assert [s["response"] for s in lines(tmp_path / "other")] == logged(run, 2) + logged(branch, 2)


def row_losses(folder, rows):
    """By plain transformers, for rows of plain text."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row in rows:
        ids = torch.tensor([[*tokenizer(row).input_ids, tokenizer.eos_token_id]])
        logits = model(ids).logits[0, :-1, : len(tokenizer)]  # the embedding has rows of padding
        yield torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item(), len(logits)


def test_the_held_out_loss_is_paired_by_row(tmp_path):
    project = TinyProject(tmp_path).on_dataset("sft")
    texts = {
        "train": ["it is so"] * 4,
        "test": ["it is", "it is so, it is so", "QZ#"],
        "more": ["so", "WWWWWW"],
    }
    for name, own in texts.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in own))
    run = project.train(tmp_path / "run", f"data.eval=[{tmp_path}/test.jsonl, {tmp_path}/more.jsonl]")

    found = evaluated(run.folder, "--against", "base")["difference"]["held_out"]

    before, *_, after = run.series("eval/loss")
    assert (found["all"]["against"], found["all"]["mean"]) == pytest.approx((before, after))
    for source in ("test", "more"):
        pairs = list(
            zip(*(row_losses(m, texts[source]) for m in (run.folder / "model", run.base)), strict=True)
        )
        change = sum((new - old) * n for (new, n), (old, _) in pairs) / sum(n for (_, n), _ in pairs)
        assert found["sources"][source]["value"] == pytest.approx(change, rel=1e-4)
        assert found["sources"][source]["better"] == sum(new < old for (new, _), (old, _) in pairs)
    assert 0 < found["all"]["better"] < 5
    assert f"{found['all']['value']:+.4f}" in command(run.folder, "--against", "base").stdout


def test_dpo_keeps_its_reference_on_both_sides(tmp_path):
    project = TinyProject(tmp_path).on_dataset("offline_dpo")
    run = project.train(tmp_path / "run", f"data.eval={tmp_path}/test.jsonl")
    found = evaluated(run.folder, "--checkpoint", "base", "--against", run.folder / "model")
    before, *_, after = run.series("eval/loss")
    assert found["difference"]["held_out"]["all"]["value"] == pytest.approx(before - after, rel=1e-4) != 0


def test_a_teacher_s_kl_and_the_rewards_are_both_compared(project, tmp_path):
    teacher = tiny_model(tmp_path / "teacher", "qwen3").folder
    run = project.train(tmp_path / "run", "algorithm.name=distill", f"teacher.model.path={teacher}")
    found = evaluated(run.folder, "--against", "base", "-k", 0)
    before, *_, after = run.series("eval/reverse_kl")
    assert found["difference"]["held_out"]["all"]["value"] == pytest.approx(after - before, rel=1e-4) != 0
    assert found["against"]["eval/reverse_kl"] == pytest.approx(before)
    assert found["difference"]["all"]["greedy"]["reward"]["mean"] == pytest.approx(
        run.series("eval/reward")[-1]
    )
