"""Whole runs of `sft` and `offline_dpo`. The tiny template writes a turn as a line, `u:TEXT` or `a:TEXT`."""

import json
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig
from rl_launch.callbacks import LoopCallback
from rl_launch.cli import app
from rl_launch.testing import TinyProject, assert_identical_runs, assert_same_run

BOTH = pytest.mark.parametrize("name", ["sft", "offline_dpo"])


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    names = ("sft", "offline_dpo")
    return {
        name: TinyProject(tmp_path_factory.mktemp(name), vocab_size=100).on_dataset(name) for name in names
    }


def held_out(project):
    return f"data.eval={project.folder / 'test.jsonl'}"


def lowercase(project):
    return f"rewards=[{{path: {project.folder / 'rewards.py'}, function: lowercase}}]"


def saved(folder, rows, split="train"):
    (path := folder / f"{split}-rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.{split}={path}"


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout) if "--json" in words else result.stdout


def plain_loss(model_folder, rows_file):
    """The mean cross-entropy of each assistant turn and its newline, by plain transformers."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model_folder),
        AutoTokenizer.from_pretrained(model_folder),
    )
    total = count = 0
    for line in rows_file.read_text().splitlines():
        ids, labels = [1], [-100]
        for message in json.loads(line)["messages"]:
            turn = tokenizer.encode(f"{message['role'][0]}:{message['content']}\n", add_special_tokens=False)
            ids += turn
            labels += [-100, -100, *turn[2:]] if message["role"] == "assistant" else [-100] * len(turn)
        trained = sum(label >= 0 for label in labels)
        total += trained * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += trained
    return total / count


def test_sft_losses_are_those_of_plain_transformers_and_no_engine_is_built(projects, tmp_path, monkeypatch):
    monkeypatch.delattr(TransformersRolloutConfig, "build")
    project = projects["sft"]
    run = project.train(tmp_path / "run", held_out(project), "run.prompts_per_step=10")
    first, last = run.series("eval/loss")
    assert run.series("actor/loss")[0] == pytest.approx(plain_loss(run.base, project.folder / "train.jsonl"))
    assert first == pytest.approx(plain_loss(run.base, project.folder / "test.jsonl"))
    assert first > last == pytest.approx(plain_loss(run.folder / "model", project.folder / "test.jsonl"))
    assert not (run.folder / "evaluations").exists() and not run.series("reward/mean")


def test_uniform_logits_give_the_log_of_the_vocabulary(tmp_path):
    project = TinyProject(tmp_path).on_dataset("sft")
    weights = load_file(path := tmp_path / "model/model.safetensors")
    save_file(weights | {"lm_head.weight": torch.zeros(101, 32)}, path, {"format": "pt"})
    assert project.train(tmp_path / "run", "run.steps=1").series("actor/loss") == [
        pytest.approx(math.log(100))
    ]


def test_dpo_starts_at_log_2_and_learns_the_preference(projects, tmp_path):
    project = projects["offline_dpo"]
    run = project.train(tmp_path / "run", held_out(project), "run.steps=5")
    assert [run.series(key)[0] for key in ("actor/loss", "eval/loss")] == pytest.approx(
        [0.6931] * 2, abs=1e-4
    )
    assert run.series("eval/accuracy")[-1] == run.series("actor/accuracy")[-1] == 1
    assert run.series("eval/loss")[-1] < 0.5 and run.series("actor/margin")[-1] > 0.5
    assert [sample["label"] for sample in run.samples()[:2]] == ["chosen", "rejected"]


def test_a_pairs_prompt_is_run_once_and_its_reference_once_for_all_epochs(projects, tmp_path):
    project, tokens = projects["offline_dpo"], []

    def count(module, given, output):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            tokens.append(given[0].numel())

    settings = (
        saved(tmp_path, [{"prompt": "p" * 30, "chosen": "yes", "rejected": "no"}]),
        "run.prompts_per_step=1",
    )
    with torch.nn.modules.module.register_module_forward_hook(count):
        project.train(tmp_path / "one", *settings, "run.steps=1")
    assert tokens[-1] == 30 + 3 + 2  # the end tokens predict nothing

    project.train(tmp_path / "run", "run.steps=2")
    resumed = project.train(tmp_path / "run", "run.epochs=2")
    counts = resumed.series("reference/computed_rows")
    assert counts[:2] == [4, 4] and counts[3:] == [0, 0] and len(resumed.series("time/reference")) == 3


def test_the_kept_reference_is_the_right_one_for_each_pair(projects, tmp_path):
    """With a rate of 0 and another model as the reference, every epoch must give the same margins."""
    other = TinyProject(tmp_path, vocab_size=100, seed=1).folder / "model"
    settings = (f"reference.model.path={other}", "trainer.lr=0", "run={prompts_per_step: 10, epochs: 2}")
    run = projects["offline_dpo"].train(tmp_path / "run", *settings)
    assert run.series("reference/computed_rows") == [10, 0]
    for key in ("actor/loss", "actor/chosen_reward", "actor/rejected_reward"):
        first, second = run.series(key)
        assert abs(first) > 0.01 and second == pytest.approx(first, abs=1e-5)


class Crash(LoopCallback):
    def on_step_end(self, run, result):
        if result.step == 3:
            raise KeyboardInterrupt


@BOTH
def test_a_resumed_run_is_the_unbroken_one_and_accounts_for_every_row(projects, tmp_path, name):
    project = projects[name]
    settings = (held_out(project), "data.max_tokens=36", "run={steps: 5, save_every: 2, eval_every: 2}")
    unbroken = project.train(tmp_path / "unbroken", *settings)
    with pytest.raises(KeyboardInterrupt):
        project.train(tmp_path / "resumed", *settings, callbacks=[Crash()])
    assert_identical_runs(project.train(tmp_path / "resumed", *settings), unbroken)
    drawn, trained, dropped = (
        unbroken.series(f"prompts/{k}") for k in ("drawn", "trained", "dropped/too_long")
    )
    assert trained == [4, 8, 12, 16, 20] and dropped[-1] > 0
    assert drawn == [a + b for a, b in zip(trained, dropped, strict=True)]


@BOTH
def test_under_lora(projects, tmp_path, name):
    """The reference is the actor with its adapter off. It must give what a model of its own gives."""
    project = projects[name]
    settings = (held_out(project), "model.lora={rank: 4}", "trainer.lr=0.05")
    run = project.train(tmp_path / "run", *settings)
    first, last = run.series("eval/loss")
    assert last < first and all("proj" in name for name in run.weight_changes())
    if name == "sft":
        assert last == pytest.approx(plain_loss(run.folder / "model", project.folder / "test.jsonl"))
    else:
        assert_same_run(project.train(tmp_path / "apart", *settings, f"reference.model.path={run.base}"), run)
    project.train(tmp_path / "resumed", *settings, "run={steps: 2}")
    resumed = project.train(tmp_path / "resumed", *settings)
    assert resumed.series("actor/loss") == run.series("actor/loss")
    assert command("eval", run.folder, "--json")["eval/loss"] == last == resumed.series("eval/loss")[-1]
    # Rank 4, times the inputs and outputs of seven matrices, in two layers.
    assert f"model.lora: {4 * 512 * 2:,} parameters on 14 matrices" in command(
        "check", run.folder / "config.yaml"
    )


@BOTH
def test_packing_does_not_change_a_run(projects, tmp_path, name):
    project = projects[name]
    alone = project.train(tmp_path / "alone", held_out(project), "trainer.micro_batch_tokens=1")
    assert_same_run(alone, project.train(tmp_path / "packed", held_out(project)))


def test_cut_rows_are_trained_and_counted(projects, tmp_path):
    rows = [{"text": "x" * length} for length in (5, 50)]
    settings = (
        saved(tmp_path, rows),
        "data={max_tokens: 11, too_long: cut}",
        "run={steps: 2, prompts_per_step: 2}",
    )
    run = projects["sft"].train(tmp_path / "run", *settings)
    assert (run.series("prompts/cut"), run.series("actor/tokens")) == ([1, 2], [5 + 10] * 2)


def test_a_row_whose_turns_are_many_samples_trains_each_once(projects, tmp_path):
    """The template rewrites earlier replies, so each of the 18 turns is a sample: more than a group holds."""
    (tmp_path / "template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:"
        "{{ m.content if loop.last or m.role == 'user' else m.content[-1] }}</s>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    turns = [{"role": role, "content": text} for role, text in (("user", "?"), ("assistant", "hm. 1"))]
    settings = (f"data.chat_template_file={tmp_path / 'template.jinja'}", "data.max_tokens=200")
    settings += (saved(tmp_path, [{"messages": turns * 18}]), "run={steps: 1, prompts_per_step: 1}")
    run = projects["sft"].train(tmp_path / "run", *settings)
    assert run.series("actor/tokens") == [18 * 6] and len(run.samples()) == 18
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run.base), AutoTokenizer.from_pretrained(run.base)
    losses = []
    for earlier in range(18):
        text = "u:?</s>a:1</s>" * earlier + "u:?</s>a:hm. 1</s>"
        ids = tokenizer.encode(text, add_special_tokens=False)
        labels = [-100] * (len(ids) - 6) + ids[-6:]
        losses.append(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item())
    assert run.series("actor/loss") == [pytest.approx(sum(losses) / 18)]


@BOTH
def test_the_token_that_ends_a_turn_stops_the_trained_model(projects, tmp_path, name):
    """As with a base model, the template ends a turn with another token than EOS: here `<pad>`, id 0."""
    (tmp_path / "template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<pad>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    template = f"data.chat_template_file={tmp_path / 'template.jinja'}"
    rows = [json.loads(line) for line in (projects[name].folder / "train.jsonl").read_text().splitlines()]
    long = {key: [{**m, "content": "x" * 80} for m in messages] for key, messages in rows[0].items()}
    settings = (template, saved(tmp_path, [long] * 40 + rows))  # no row at the start has a trained end
    projects[name].train(tmp_path / "run", *settings, "run.steps=1")
    run = projects[name].train(tmp_path / "run", *settings, "run.steps=2")
    command("export", run.folder, "--to", tmp_path / "export")
    for folder in (run.folder / "model", tmp_path / "export"):
        assert set(GenerationConfig.from_pretrained(folder).eos_token_id) == {0, 2}


def test_the_best_checkpoint_has_the_lowest_held_out_loss(projects, tmp_path):
    data = (saved(tmp_path, [{"text": "abababababa"}]), saved(tmp_path, [{"text": "abababa ba"}], "eval"))
    schedule = "run={steps: 16, eval_every: 1, save_every: 100, keep_checkpoints: 1, prompts_per_step: 1}"
    run = projects["sft"].train(tmp_path / "run", *data, schedule, "trainer.lr=0.03")
    losses = run.series("eval/loss")
    assert 1 < (best := losses.index(min(losses))) < 16
    assert {path.name for path in (run.folder / "checkpoints").iterdir()} == {f"step-{best}", "step-16"}
    found = command("eval", run.folder, "--checkpoint", "best", "--json")
    assert (found["weights"]["step"], found["eval/loss"]) == (best, min(losses))


@pytest.mark.parametrize(("name", "lora"), [("sft", "null"), ("offline_dpo", "{rank: 4}")])
def test_with_rewards_an_evaluation_generates_with_the_current_weights(projects, tmp_path, name, lora):
    project, model_key = projects[name], f"model.lora={lora}"
    run = project.train(
        tmp_path / "run", held_out(project), lowercase(project), "rollout.max_new_tokens=6", model_key
    )
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(run.folder / "model"),
        AutoTokenizer.from_pretrained(run.base),
    )
    before, after = (samples := run.samples("evaluations"))[:5], samples[5:]
    assert [s["response"] for s in before] != [s["response"] for s in after]
    for sample in after:
        ids = torch.tensor([tokenizer.encode(sample["prompt"], add_special_tokens=False)])
        new = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert sample["response"] == tokenizer.decode(new, skip_special_tokens=True)
    assert run.series("actor/loss") == project.train(tmp_path / "without", model_key).series("actor/loss")
    found = command("eval", run.folder, "--samples", 2, "--json")
    assert [found[key] for key in ("eval/loss", "eval/reward")] == [
        run.series(key)[-1] for key in ("eval/loss", "eval/reward")
    ]
    checked = command("check", run.folder / "config.yaml", "--json")
    assert checked["eval"]["rewards"]["lowercase"]["tried"] == 5 and not checked["train"]["rewards"]
    assert "rollout" in command("plan", run.folder / "config.yaml", "--json")["roles"]


@BOTH
def test_eval_and_export(projects, tmp_path, name):
    run = projects[name].train(tmp_path / "run", held_out(projects[name]))
    first, last = run.series("eval/loss")
    assert command("eval", run.folder, "--checkpoint", "base", "--json")["eval/loss"] == first
    assert f"{last:.4f}" in command("eval", run.folder)
    refused = CliRunner().invoke(app, ["eval", str(run.folder), "--samples", "4"])
    assert refused.exit_code == 2 and "--samples takes effect only with rewards" in refused.stderr
    command("export", run.folder, "--to", tmp_path / "export")
    exported, final = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "export", run.folder / "model")
    )
    torch.testing.assert_close(exported, final, rtol=0, atol=0)


def test_check_marks_the_trained_tokens(projects, tmp_path):
    turns = [("user", "hi"), ("assistant", "yo"), ("user", "and?"), ("assistant", "bye")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    arguments = (
        "check",
        projects["sft"].config_file,
        saved(tmp_path, [row, row, {"messages": row["messages"] * 9}]),
    )
    shown = command(
        *arguments, "run={epochs: 3, prompts_per_step: 2}", arguments[-1].replace("train=", "eval=")
    )
    assert "  | <s>u:hi\n  | a:[[yo\n  | ]]u:and?\n  | a:[[bye\n  | ]]" in shown
    assert "3 rows, 1 dropped (1 too_long)" in shown and "makes 3 step(s)" in shown
    assert "rows that are also in data.train: 2" in shown
    found = command(*arguments, "--json")["train"]
    assert (found["rows"], found["dropped"], found["tokens"]["min"]) == (3, 1, 24)
    assert [piece["text"] for piece in found["first"]["samples"][0] if piece["trained"]] == ["yo\n", "bye\n"]
    pair = command("check", projects["offline_dpo"].config_file)
    assert "  chosen\n  | <s>u:0\n  | a:[[it is 0\n  | ]]\n  rejected\n  | <s>u:0\n  | a:[[it NO\n" in pair


@pytest.mark.parametrize(("name", "roles"), [("sft", ["actor"]), ("offline_dpo", ["actor", "reference"])])
def test_a_plan_has_no_engine_and_needs_no_data(projects, name, roles):
    arguments = ("plan", projects[name].config_file, "data.train=missing.jsonl", "run.epochs=2")
    plan = command(*arguments, "--json")
    assert list(plan["roles"]) == roles and {p["phase"] for p in plan["phases"]} == {
        "start",
        "forward",
        "train",
    }
    assert (plan["batch"]["steps"], plan["batch"]["tokens_per_step"]) == (None, 4 * len(roles) * 64)
    assert "Each step of 2 epoch(s)\n  rows     4\n" in command(*arguments)
    longer = command(*arguments, "data.max_tokens=500", "--json")
    assert longer["phases"][-1]["parts"]["activations"] > 4 * plan["phases"][-1]["parts"]["activations"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sft", "algorithm.samples_per_prompt=8", "samples_per_prompt takes no effect with sft"),
        ("sft", "algorithm.epochs=2", "epochs takes no effect with sft: set run.epochs"),
        ("sft", "algorithm.beta=1", "algorithm.beta: unknown key"),
        ("sft", "rewards=[{name: math}]", "rewards: sft uses rewards only to evaluate"),
        ("sft", "rollout.temperature=0.5", "rollout.temperature takes no effect"),
        (
            "sft",
            "rollout.max_splits=2; data.eval=x; rewards=[{name: math}]",
            "rollout.max_splits takes no effect",
        ),
        ("sft", "run.save_rollouts=true", "run.save_rollouts takes no effect"),
        ("sft", "scoring.processes=3", "scoring.processes takes effect only with rewards"),
        ("sft", "reference={}", "reference takes no effect"),
        ("sft", "cluster.placement.rollout.workers=1", "this run has no rollout"),
        ("sft", "data.max_prompt_tokens=9", "data.max_prompt_tokens takes no effect"),
        ("sft", "algorithm.name=grpo; data.max_tokens=2048", "rewards is required for grpo"),
        ("sft", "algorithm.name=grpo; rewards=[{name: math}]", "data.max_tokens takes no effect"),
        ("offline_dpo", "algorithm.filter={}", "filter takes no effect with offline_dpo"),
        ("offline_dpo", "algorithm.loss=ipo; algorithm.label_smoothing=0.1", "only with loss: sigmoid"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(projects, tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        projects[name].config(tmp_path, *settings.split("; "))


def test_learned_positions_limit_a_row(tmp_path):
    project = TinyProject(tmp_path, "gpt2", max_position_embeddings=32).on_dataset("sft")
    with pytest.raises(InputError, match=r"32 positions, fewer than data.max_tokens \(64\)"):
        project.train(tmp_path / "run")


def test_their_configs_load_without_torch(projects):
    loads = "; ".join(f"load_config({str(project.config_file)!r})" for project in projects.values())
    source = (
        f"import sys; from rl_launch.config import load_config; {loads}; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], check=True)
