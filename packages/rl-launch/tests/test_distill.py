"""On-policy distillation, against worked values and plain transformers."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from rl_core import InputError
from rl_core.algorithms import PolicyLoss
from rl_core.builtin import TransformersTrainerConfig
from rl_core.records import Batch, Column, Ragged
from rl_core.testing import tiny_model
from rl_launch.algorithms.distill import TEACHER_LOGPROBS, DistillationLoss
from rl_launch.cli import app
from rl_launch.preflight import read_inputs
from rl_launch.testing import assert_identical_runs

ALONE = "rewards=[]"
TEMPERATURE = 0.7  # the tiny project's


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and size than the student, and with more unused rows in its embedding."""
    folder = tmp_path_factory.mktemp("teacher")
    return tiny_model(folder, "qwen2", seed=1, num_hidden_layers=3, vocab_size=192).folder


@pytest.fixture(scope="module")
def distill(teacher):
    return "algorithm.name=distill", f"teacher.model.path={teacher}"


def two_tokens(logprobs, advantages=(0.0, 0.0), **more):
    """Each of two tokens sampled once. The teacher gives them 0.9 and 0.1."""
    columns = {
        Column.LOGPROBS: logprobs,
        TEACHER_LOGPROBS: torch.tensor([0.9, 0.1]).log(),
        Column.ADVANTAGES: torch.tensor(advantages),
        Column.LOSS_MASK: torch.tensor([True, True]),
    }
    return Batch([0, 1], [0, 0], {name: Ragged(v, [1, 1]) for name, v in (columns | more).items()})


@pytest.mark.parametrize(
    ("coef", "task", "expected"), [(1, (0.0, 0.0), [0.588, -1.609]), (0.5, (-1.0, 1.0), [-0.706, 0.195])]
)
def test_each_advantage_gains_the_teachers_log_prob_minus_the_students(coef, task, expected):
    logprobs = torch.tensor([0.5, 0.5]).log().requires_grad_()
    loss, batch = DistillationLoss(PolicyLoss(), coef), two_tokens(logprobs, task)
    value, stats = loss(batch)
    value.backward()
    assert (-logprobs.grad).tolist() == pytest.approx(expected, abs=1e-3)
    assert stats["reverse_kl"].value == pytest.approx(0.5108, abs=1e-4)  # the forward KL is 0.3681
    assert loss.bundles(batch) == [[0], [1]]


def test_the_expected_gradient_is_that_of_the_exact_reverse_kl():
    logits = torch.zeros(2, requires_grad=True)
    value, _ = DistillationLoss(PolicyLoss())(two_tokens(logits.log_softmax(0)))
    exact = (logits.softmax(0) * (logits.log_softmax(0) - torch.tensor([0.9, 0.1]).log())).sum()
    torch.testing.assert_close(torch.autograd.grad(value / 2, logits), torch.autograd.grad(exact, logits))


def test_later_updates_keep_the_advantages_of_the_weights_that_sampled():
    logprobs, old = torch.tensor([0.55, 0.45]).log().requires_grad_(), torch.tensor([0.5, 0.5]).log()
    DistillationLoss(PolicyLoss())(two_tokens(logprobs, old_logprobs=old))[0].backward()
    assert (-logprobs.grad).tolist() == pytest.approx([1.1 * 0.588, 0.9 * -1.609], abs=1e-3)


def distributions(model, tokenizer, prompt, response):
    """[response tokens, vocabulary]: tempered log-probs."""
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    logits = model(torch.tensor([ids + response])).logits[0, len(ids) - 1 : -1, : len(tokenizer)]
    return (logits / TEMPERATURE).log_softmax(-1)


@pytest.mark.parametrize("with_rewards", [False, True])
def test_a_step_is_the_one_that_plain_transformers_takes(train, distill, teacher, with_rewards):
    settings = ["algorithm.teacher_coef=0.3", "run={steps: 1, save_rollouts: true}"]
    run = train(*distill, *settings, *([] if with_rewards else [ALONE]))
    (saved,) = map(load_file, (run.folder / "rollouts").rglob("*.safetensors"))
    responses = saved["response_ids"].split(saved["lengths"].tolist())
    responses = dict(zip(saved["samples"].tolist(), responses, strict=True))
    student, guide = map(AutoModelForCausalLM.from_pretrained, (run.base, teacher))
    tokenizer, samples = AutoTokenizer.from_pretrained(run.base), run.samples()
    rewards = torch.tensor([sample["reward"] if with_rewards else 0.0 for sample in samples]).view(4, 4)
    task = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    assert task.any() == with_rewards

    losses, log_ratios = [], []
    for row, sample in enumerate(samples):
        tokens = responses[row]
        ours, theirs = (
            distributions(model, tokenizer, sample["prompt"], tokens.tolist())[range(len(tokens)), tokens]
            for model in (student, guide)
        )
        log_ratios.append((ours - theirs).detach())
        losses.append(-(task[row] - 0.3 * log_ratios[-1]) * ours)
    torch.cat(losses).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)

    assert run.series("actor/reverse_kl") == pytest.approx([torch.cat(log_ratios).mean().item()], rel=1e-4)
    assert run.series("actor/grad_norm") == pytest.approx([norm.item()], rel=1e-4)
    changes = run.weight_changes()
    for name, weight in student.named_parameters():
        step = -1e-2 * weight.grad / (weight.grad.abs() + 1e-3)  # Adam's first
        assert (changes[name] - step).norm() < 1e-3 * step.norm(), name
    assert bool(run.series("reward/mean")) == with_rewards


def test_the_held_out_figure_estimates_the_exact_reverse_kl_with_fixed_seeds(
    train, distill, teacher, tmp_path
):
    """Training samples only the likeliest token here, and the evaluation must not."""
    (held_out := tmp_path / "held-out.jsonl").write_text(500 * '{"prompt": "77?", "answer": ""}\n')
    settings = ["rollout={max_new_tokens: 1, top_k: 1}", "trainer.lr=0", "run.steps=1"]
    run = train(*distill, ALONE, f"data.eval={held_out}", *settings)
    tokenizer, prompt = AutoTokenizer.from_pretrained(run.base), run.samples("evaluations")[0]["prompt"]
    with torch.no_grad():
        student, guide = (
            distributions(AutoModelForCausalLM.from_pretrained(folder), tokenizer, prompt, [0])[0]
            for folder in (run.base, teacher)
        )
    exact = (student.exp() * (student - guide)).sum().item()
    error = math.sqrt((student.exp() * (student - guide - exact) ** 2).sum() / 500)
    assert abs((student - guide)[student.argmax()] - exact) > 6 * error, "a greedy figure would fail"
    before, after = run.series("eval/reverse_kl")
    assert before == after == pytest.approx(exact, abs=3 * error)


@pytest.fixture(scope="module")
def evaluated(project, distill):
    settings = ("run={steps: 12, save_every: 8, eval_every: 4}", "algorithm.samples_per_prompt=8")
    return *distill, ALONE, f"data.eval={project.folder / 'train.jsonl'}", *settings


@pytest.fixture(scope="module")
def finished(project, evaluated, tmp_path_factory):
    return project.train(tmp_path_factory.mktemp("finished") / "run", *evaluated)


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_reverse_kl_falls_and_a_resumed_run_is_the_unbroken_one(finished, evaluated, train, tmp_path):
    curve = finished.series("eval/reverse_kl")
    assert curve[-1] < 0.7 * curve[0]
    shutil.copytree(finished.folder, tmp_path / "again", ignore=shutil.ignore_patterns("step-12", "model"))
    assert_identical_runs(train(*evaluated, at="again"), finished)


def test_a_resume_refuses_another_teacher(finished, evaluated, train, tmp_path):
    shutil.copytree(finished.folder, tmp_path / "again")
    other = tiny_model(tmp_path / "other", seed=2).folder
    with pytest.raises(InputError, match=r"teacher\.model"):
        train(*evaluated, f"teacher.model.path={other}", "run.steps=13", at="again")


def test_eval_export_and_report_take_the_run(finished, teacher, tmp_path, monkeypatch):
    curve, built, build = finished.series("eval/reverse_kl"), set(), TransformersTrainerConfig.build

    def noting_build(self, model, *arguments, **options):
        built.add(model.folder)
        return build(self, model, *arguments, **options)

    monkeypatch.setattr(TransformersTrainerConfig, "build", noting_build)
    for options, expected in (([], curve[-1]), (["--checkpoint", "base"], curve[0])):
        found = json.loads(command("eval", finished.folder, "--json", *options))
        assert found["eval/reverse_kl"] == pytest.approx(expected, rel=1e-4)
    assert f"{curve[-1]:.4f}" in command("eval", finished.folder)
    assert built == {teacher}, "the student needs no trainer"
    command("export", finished.folder, "--to", tmp_path / "out")
    torch.testing.assert_close(
        *(load_file(f / "model.safetensors") for f in (tmp_path / "out", finished.folder / "model"))
    )
    command("report", finished.folder)
    assert "actor/reverse_kl" in (finished.folder / "report.html").read_text()


def test_check_and_plan_know_the_teacher(project, evaluated, teacher):
    assert json.loads(command("check", project.config_file, *evaluated, "--json"))["train"]["rows"] == 40
    placed = "cluster.placement.teacher.workers=1"
    phases = json.loads(command("plan", project.config_file, *evaluated, placed, "--json"))["phases"]
    (forward,) = (p["parts"] for p in phases if (p["role"], p["phase"]) == ("teacher", "forward"))
    size = sum(p.numel() for p in AutoModelForCausalLM.from_pretrained(teacher).parameters())
    assert (forward["parameters"], forward["gradients"], forward["optimizer"]) == (4 * size, 0, 0)


def test_an_adapter_learns_from_a_teacher_that_has_none(project, train, evaluated, tmp_path):
    config = project.config(tmp_path, *evaluated, "model={lora: {}, quantization: nf4}")
    assert (config.teacher.model.lora, config.teacher.model.quantization) == (None, None)
    run = train(*evaluated, "model.lora.rank=8")
    curve = run.series("eval/reverse_kl")
    assert curve[-1] < 0.85 * curve[0]
    assert (run.folder / "adapter/adapter_model.safetensors").is_file()
    found = json.loads(command("eval", run.folder, "--json"))
    assert found["eval/reverse_kl"] == pytest.approx(curve[-1], rel=1e-4)


def test_the_student_stops_where_the_teacher_does(project, train, distill, teacher, tmp_path):
    """Here the teacher stops at every token, so no response has a second one."""
    other = shutil.copytree(teacher, tmp_path / "other")
    GenerationConfig(eos_token_id=list(range(192))).save_pretrained(other)
    settings = (*distill, f"teacher.model.path={other}", f"data.eval={project.folder / 'test.jsonl'}")
    run = train(*settings, "run.steps=1")
    assert set(GenerationConfig.from_pretrained(run.folder / "model").eos_token_id) == set(range(100))
    responses = tmp_path / "responses.jsonl"
    command("eval", project.config_file, *settings, f"run.dir={run.folder}", "--responses", responses)
    for samples in (run.samples(), map(json.loads, responses.read_text().splitlines())):
        assert {sample["tokens"] for sample in samples} == {1}


def test_it_reads_the_files_of_sft_and_needs_answers_only_for_rewards(project, distill, tmp_path):
    rows = [{"instruction": "q", "input": "i", "output": "x", "answer": answer} for answer in ("1", "")]
    (path := tmp_path / "alpaca.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = (tmp_path / "run", *distill, f"data.train={path}")
    assert [row.text for row in read_inputs(project.config(*settings, ALONE)).data.train] == [
        "<s>u:q\ni\na:"
    ] * 2
    with pytest.raises(InputError, match="row 2: no answer"):
        read_inputs(project.config(*settings))


def test_a_teacher_with_another_vocabulary_is_refused(project, distill, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(other)
    short = tiny_model(tmp_path / "short", vocab_size=len(tokenizer) - 5).folder
    for folder, words in ((other, "its tokenizer differs"), (short, "has only 96 of")):
        with pytest.raises(InputError, match=f"teacher.*{words}"):
            read_inputs(project.config(tmp_path / "run", *distill, f"teacher.model.path={folder}"))


def test_a_teacher_with_another_chat_template_is_warned_of(project, distill, teacher, tmp_path, caplog):
    read_inputs(project.config(tmp_path / "run", *distill))
    assert "template" not in caplog.text
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content }} =")
    read_inputs(project.config(tmp_path / "run", *distill, f"teacher.model.path={other}"))
    assert "teacher's chat template" in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["teacher=null"], r"teacher\.model\.path"),
        (["teacher=null", "teacher.trainer.micro_batch_tokens=9"], r"teacher\.model\.path"),
        (["algorithm.name=grpo"], "teacher takes effect only with algorithm.name: distill"),
        (["algorithm={loss: dpo, advantage: best_worst}"], "loss: dpo"),
        (["algorithm.samples_per_prompt=1"], "rewards are compared"),
        ([ALONE, "algorithm.advantage=gae"], "advantage takes effect only with rewards"),
    ],
)
def test_what_cannot_take_effect_is_refused(project, distill, tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        read_inputs(project.config(tmp_path, *distill, *settings))


def test_without_rewards_one_sample_a_prompt_trains_in_several_updates(train, distill):
    run = train(*distill, ALONE, "algorithm={samples_per_prompt: 1, prompts_per_update: 2}", "run.steps=1")
    assert run.series("actor/grad_norm")[0] > 0
    assert run.series("rollout/logprob_gap")[0] < 1e-4
