"""`run.start_from`: branches that take a whole checkpoint, and those that take its weights alone."""

import json
import logging
import shlex
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from rl_core import InputError
from rl_core.testing import tiny_model
from rl_core.testing.oracle import assemble
from rl_core.weights import ShardFiles
from rl_launch import launch, load_config
from rl_launch.callbacks import LoopCallback
from rl_launch.cli import app
from rl_launch.run.record import read_record
from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs

# It has a critic, an adapted KL coefficient, a warm-up and unfinished samples, so all of a checkpoint counts.
EVERYTHING = (
    "algorithm={name: ppo, kl_coef: 0.1, kl_target: 0.001, kl_horizon_samples: 20}",
    "rollout.max_splits=3",
    "trainer.warmup_steps=3",
    "run={steps: 4, save_every: 2, eval_every: 2}",
)


class Crash(LoopCallback):
    def on_start(self, run):
        raise ZeroDivisionError


def stored(run, step, role="actor"):
    return assemble([ShardFiles(run / f"checkpoints/step-{step}" / role).shards()])


def masters(run, step):
    return {k.removeprefix("master/"): v for k, v in stored(run, step).items() if k.startswith("master/")}


def assert_equal(found, expected):
    assert found and found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


@pytest.fixture(scope="module")
def settings(project):
    return (*EVERYTHING, f"data.eval={project.folder / 'test.jsonl'}")


@pytest.fixture(scope="module")
def parent(project, settings, tmp_path_factory):
    return project.train(tmp_path_factory.mktemp("parent") / "a", *settings)


@pytest.fixture
def branch(train, parent, settings):
    def run(*changes, **options):
        return train(*settings, f"run.start_from={parent.folder}/checkpoints/step-2", *changes, **options)

    return run


def test_an_unchanged_branch_is_its_parent_and_outlives_it(train, parent, settings, tmp_path):
    copy = shutil.copytree(parent.folder, tmp_path / "parent")
    before, command = snapshot(copy), (*settings, f"run.start_from={copy}/checkpoints/step-2")
    with pytest.raises(ZeroDivisionError):
        train(*command, at="branch", callbacks=[Crash()])
    assert snapshot(copy) == before
    shutil.rmtree(copy)

    found = train(*command, at="branch")

    assert_identical_runs(found, parent)
    record = read_record(found.folder)
    assert (record.parent.step, record.parent.left, record.changes) == (2, [], [])
    assert "4 prompts that were not yet trained" in str(record.parent.kept)
    manifests = (run.folder / "checkpoints/step-2/manifest.json" for run in (found, parent))
    assert {json.loads(path.read_text())["eval_reward"] for path in manifests} == {
        parent.series("eval/reward")[1]
    }
    assert train(*settings, "run.steps=5", at="branch").series("step") == [0, 1, 2, 3, 4, 5]


def test_longer_responses_and_another_reward_keep_the_optimiser_and_count_what_is_left(
    branch, parent, reward, caplog
):
    changes = (
        "rollout={max_new_tokens: 14, stop_ids: []}",
        reward("def score(response, answer): return len(response)"),
    )
    with caplog.at_level(logging.INFO):
        found = branch(*changes)

    for role in ("actor", "critic"):
        assert_equal(stored(found.folder, 2, role), stored(parent.folder, 2, role))
    assert found.series("actor/lr") == parent.series("actor/lr")
    assert found.series("actor/kl_coef")[:3] == parent.series("actor/kl_coef")[:3]
    new = [sample for sample in found.samples() if sample["step"] > 2]
    assert max(s["tokens"] for s in new) == 14 and all(s["rewards"].keys() == {"score"} for s in new)
    last = json.loads((found.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert [last[f"prompts/{key}"] for key in ("drawn", "trained", "pending", "dropped/branched")] == [
        20,
        16,
        0,
        4,
    ]
    assert len({sample["prompt"] for sample in found.samples()}) == 16  # the data goes on
    assert "Left: the samples of 4 prompts that were not yet trained, since rewards.0" in caplog.text
    record = read_record(found.folder)
    assert ("rollout.max_new_tokens", 2, 8, 14) in [(c.key, c.step, c.was, c.now) for c in record.changes]
    assert record.rescored_after == [2]
    assert json.loads((found.folder / "checkpoints/step-2/manifest.json").read_text())["eval_reward"] is None


def test_a_new_kl_coefficient_takes_the_adapted_ones_place_and_the_samples_stay(branch, parent):
    found = branch("algorithm.kl_coef=0.5")
    assert found.series("actor/kl_coef")[2] == 0.5
    assert [s for s in found.samples() if s["step"] == 3] == [s for s in parent.samples() if s["step"] == 3]


def test_other_data_and_another_algorithm_count_epochs_from_the_branch(train, parent, tmp_path):
    rows = [{"prompt": f"new {n}", "answer": "1"} for n in range(6)]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = f"data.train={tmp_path / 'new.jsonl'}", "run={epochs: 1, prompts_per_step: 3, save_every: 1}"
    found = train(*command, f"run.start_from={parent.folder}", at="branch")

    new = [sample for sample in found.samples() if sample["step"] > 4]
    assert {sample["step"] for sample in new} == {5, 6} and len({sample["prompt"] for sample in new}) == 6
    assert "the critic, since grpo has none" in read_record(found.folder).parent.left
    before = snapshot(found.folder)
    assert snapshot(train(*command, f"run.start_from={parent.folder}", at="branch").folder) == before

    later = train(*command, f"run.start_from={found.folder}/checkpoints/step-5")
    assert later.samples() == found.samples()  # its epoch leaves out the rows that the first run had trained

    with pytest.raises(InputError, match="To warm it up for 2 steps, set it to 8"):
        train("algorithm.name=ppo", "critic.warmup_steps=2", "run.steps=9", f"run.start_from={found.folder}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("run.start_from={parent}/checkpoints/step-3", "no checkpoint of step 3. It has step 2, 4"),
        ("run.start_from={parent}/model", "is no run's folder or checkpoint"),
        ("run.start_from={tmp}/absent", "does not exist"),
        ("run.dir={parent}", "a folder of its own"),
        ("run.dir={parent}/inner", "a folder of its own"),
        ("run.steps=2", "the branch starts after step 2"),
        ("model.path={parent}/model", "is not the model that .* began with"),
    ],
)
def test_a_branch_that_cannot_be_made_writes_nothing(branch, parent, tmp_path, change, message):
    before = snapshot(parent.folder)
    with pytest.raises(InputError, match=message):
        branch(change.format(parent=parent.folder, tmp=tmp_path))
    assert snapshot(parent.folder) == before and not any(tmp_path.iterdir())


def test_a_damaged_checkpoint_is_refused_and_left_in_place(train, parent, settings, tmp_path):
    copy = shutil.copytree(parent.folder, tmp_path / "parent")
    (copy / "checkpoints/step-2/dock/dock.json").write_text("{}")
    before = snapshot(copy)
    with pytest.raises(InputError, match=r"dock\.json does not match its checksum"):
        train(*settings, f"run.start_from={copy}/checkpoints/step-2")
    assert snapshot(copy) == before


def test_a_refused_resume_prints_a_command_that_branches(project, tmp_path):
    run = project.train(tmp_path / "my run", "run.steps=1").folder
    command = [
        "train",
        str(project.config_file),
        f"run.dir={run}",
        "run.steps=1",
        "rollout.max_new_tokens=12",
    ]
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 2 and "rollout.max_new_tokens was 8, and is now 12" in refused.output

    program, *arguments = shlex.split(refused.output.splitlines()[-1])
    assert (program, CliRunner().invoke(app, arguments).exit_code) == ("rl-launch", 0)
    assert FinishedRun(tmp_path / "my run-2", run).series("step") == [1, 2]

    keyed = CliRunner().invoke(app, [*command, "cluster.env={JUDGE: typed-secret}"]).output
    assert "typed-secret" not in keyed and "To branch from it instead, set" in keyed

    with pytest.raises(InputError, match=r"holds a run that began from step 1 of .*my run, and not from"):
        project.train(tmp_path / "my run-2", f"run.start_from={run}/checkpoints/step-7")
    with pytest.raises(InputError, match=r"To branch from it instead, set .*run\.start_from=.*run\.steps=2"):
        project.train(run, "run.steps=1", "trainer.lr=1")
    with pytest.raises(InputError, match=r"To start afresh, set '?run\.dir=[^=]*$"):
        project.train(run, f"model.path={tiny_model(tmp_path / 'other', hidden_size=16).folder}")


@pytest.fixture(scope="module")
def supervised(tmp_path_factory):
    """A project whose base model has no chat template, so that only the `sft` run knows one."""
    project = TinyProject(tmp_path_factory.mktemp("supervised"))
    shutil.copy(project.config_file, project.folder / "rl.yaml")
    project.on_dataset("sft")
    (project.folder / "model/chat_template.jinja").rename(project.folder / "template.jinja")
    prompts = ({"prompt": [{"role": "user", "content": str(n)}]} for n in range(20))
    (project.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    return project


def sft(project, folder, *overrides):
    template = f"data.chat_template_file={project.folder / 'template.jinja'}"
    return project.train(folder, template, "run.steps=2", *overrides).folder


def rl(project, folder, *overrides, **options):
    usual = f"data.train={project.folder / 'prompts.jsonl'}", "algorithm.kl_coef=0.1", "run.steps=2"
    config = load_config(project.folder / "rl.yaml", [f"run.dir={folder}", *usual, *overrides])
    return FinishedRun(launch.train(config, **options), project.folder / "model")


def test_rl_after_sft_in_bfloat16_starts_from_the_float32_weights(supervised, tmp_path):
    first = sft(supervised, tmp_path / "sft", "model.dtype=bfloat16", "trainer={lr: 1.0e-6, eps: 1.0e-8}")
    trained, base = masters(first, 2), load_file(supervised.folder / "model/model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    assert (trained[name] != base[name]).float().mean() > 0.9  # and an export would lose nearly all of it:
    assert (trained[name].bfloat16() != base[name].bfloat16()).float().mean() < 0.1

    found = rl(supervised, tmp_path / "rl", "model.dtype=bfloat16", "trainer.lr=0", f"run.start_from={first}")

    assert_equal(masters(found.folder, 2), trained)
    assert found.series("step") == [1, 2] and found.series("prompts/drawn") == [4, 8]
    assert stored(found.folder, 2)["step"] == 2
    template = AutoTokenizer.from_pretrained(found.folder / "model").chat_template
    assert template == (supervised.folder / "template.jinja").read_text()


def test_the_sft_weights_are_the_reference_also_of_a_later_branch_and_after_a_move(supervised, tmp_path):
    first = sft(supervised, tmp_path / "sft")
    more = "run={steps: 3, save_every: 1, keep_checkpoints: 3}", "reference.trainer.micro_batch_tokens=40"
    expected = rl(supervised, tmp_path / "from-export", *more, f"model.path={first / 'model'}")
    command = (*more, f"run.start_from={first}/checkpoints/step-2")
    with pytest.raises(ZeroDivisionError):
        rl(supervised, tmp_path / "rl", *command, callbacks=[Crash()])
    shutil.rmtree(first)

    found = rl(supervised, tmp_path / "rl", *command)
    assert_identical_runs(found, expected)
    assert found.series("actor/kl")[0] < 1e-9 < found.series("actor/kl")[1]

    command = (*more, f"run.start_from={found.folder}/checkpoints/step-1")
    later = rl(supervised, tmp_path / "later", *command, "run.steps=2")
    assert [change.key for change in read_record(later.folder).changes] == ["run.steps"]
    shutil.rmtree(found.folder)
    moved = (tmp_path / "later").rename(tmp_path / "moved")
    assert yaml.safe_load((moved / "config.yaml").read_bytes())["model"]["path"] == "./start/model"
    launch.train(load_config(moved / "config.yaml", ["run.steps=3"]))
    assert_identical_runs(rl(supervised, moved, *command), expected)


def test_a_reference_that_names_the_base_model_keeps_it(supervised, tmp_path):
    first, base = sft(supervised, tmp_path / "sft"), supervised.folder / "model"
    found = rl(
        supervised, tmp_path / "rl", f"run.start_from={first}", f"reference.model.path={base}", "run.steps=1"
    )
    assert found.series("actor/kl")[0] > 1e-3


def test_an_adapter_is_trained_further_or_merged(supervised, tmp_path):
    first = sft(supervised, tmp_path / "sft", "model.lora.rank=2")
    start = f"run.start_from={first}"

    found = rl(supervised, tmp_path / "same", start, "model.lora.rank=2")
    assert_identical_runs(found, rl(supervised, tmp_path / "loaded", f"model.lora.path={first / 'adapter'}"))
    assert [path.name for path in (found.folder / "start").iterdir()] == ["adapter"]

    for name, lora in (("whole", "null"), ("wider", "{rank: 4}")):
        merged = rl(supervised, tmp_path / name, start, f"model.lora={lora}", "trainer.lr=0", "run.steps=1")
        assert_equal(*(load_file(run / "model/model.safetensors") for run in (merged.folder, first)))

    (later := tmp_path / "wider/run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="written by a later version"):
        rl(supervised, later.parent, start)
    assert later.read_text() == '{"format": 99}'

    with pytest.raises(InputError, match="Leave it out to train a new adapter"):
        rl(supervised, tmp_path / "twice", start, f"model.lora.path={first / 'adapter'}")
    with pytest.raises(InputError, match="holds a different run"):
        rl(supervised, tmp_path / "same", start, "model.lora.rank=4", "run.steps=3")
