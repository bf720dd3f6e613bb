"""What a run leaves on disk, and how it goes on from there."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_core import InputError
from rl_core.builtin.trainer import TransformersTrainer
from rl_launch import durable, launch, load_config
from rl_launch.callbacks import LoopCallback
from rl_launch.run import checkpoints
from rl_launch.run.folder import RunFolder
from rl_launch.testing import assert_same_run


class Crash(BaseException):
    pass


class Watcher(LoopCallback):
    """Notes the steps that are trained. It may crash after one is logged, and before it is saved."""

    def __init__(self, crash_in=None):
        self.trained, self.crash_in = [], crash_in

    def on_step_end(self, run, result):
        self.trained.append(result.step)
        if result.step == self.crash_in:
            raise Crash


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_the_folder_and_its_model(project, train):
    run = train(f"data.eval={project.folder / 'test.jsonl'}", "run.eval_every=2", "run.save_every=2")
    assert run.series("step") == [0, 1, 2, 3]
    for key in ("reward/mean", "actor/grad_norm", "response/tokens_mean", "time/step", "time/generate"):
        assert len(run.series(key)) == 3
    assert saved_steps(run.folder) == ["step-2", "step-3"]
    assert {"step", "group", "prompt", "response", "finish_reason", "rewards"} < run.samples()[0].keys()
    assert load_config(run.folder / "config.yaml").run.eval_every == 2

    for step, folder in ((0, run.base), (3, run.folder / "model")):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        samples = [sample for sample in run.samples("evaluations") if sample["step"] == step]
        texts = []
        for sample in samples:
            ids = torch.tensor([tokenizer.encode(sample["prompt"], add_special_tokens=False)])
            stops = [2, *range(4, 14)]
            output = model.generate(ids, max_new_tokens=8, eos_token_id=stops, suppress_tokens=[100])
            texts.append(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
        assert [sample["response"] for sample in samples] == texts
        expected = sum(map(str.islower, "".join(texts))) / 8 / 5
        assert run.series("eval/reward")[-1 if step else 0] == pytest.approx(expected)


def test_a_seed_repeats_a_run_and_another_changes_it(train):
    run = train()
    assert_same_run(train(), run, tolerance=0)
    with pytest.raises(AssertionError, match="the sample"):
        assert_same_run(train("run.seed=1", "data.shuffle=false"), train("data.shuffle=false"))
    with pytest.raises(AssertionError, match="off"):
        assert_same_run(train("run.steps=1", "trainer.eps=0.00101"), train("run.steps=1"))


def test_runs_that_both_lack_a_metric_are_not_the_same(train):
    run = train("algorithm={name: ppo, kl_coef: 0.1}", "run.steps=1")
    metrics = (run.folder / "metrics.jsonl").read_text()
    assert_same_run(run, run)
    for key in ("actor/grad_norm", "critic/grad_norm", "actor/kl", "actor/lr", "prompts/drawn"):
        (run.folder / "metrics.jsonl").write_text(metrics.replace(f'"{key}"', '"renamed"'))
        with pytest.raises(AssertionError, match=f"has the metric {key}"):
            assert_same_run(run, run)


@pytest.mark.parametrize(
    "settings",
    [
        [
            "algorithm={kl_coef: 0.1, epochs: 2, prompts_per_update: 3, shuffle: true}",
            "trainer.warmup_steps=4",
        ],
        ["algorithm.name=dapo", "rollout={max_new_tokens: 24, max_splits: 3}"],
        [
            "algorithm={name: ppo, kl_coef: 0.1, kl_target: 0.01}",
            "critic.warmup_steps=1",
            "trainer.decay=cosine",
        ],
        ["algorithm={name: dapo, kl_coef: 0.1}", "rollout={max_staleness: 2, run_ahead: true}"],
    ],
    ids=["grpo with kl", "dapo with partial rollout", "ppo", "dapo that runs ahead"],
)
def test_a_resumed_run_equals_one_that_never_stopped(settings, project, train, tmp_path, monkeypatch):
    settings = [*settings, "run.steps=6", "run.save_every=3"]
    evaluating = [
        f"data.eval={project.folder / 'test.jsonl'}",
        "run.eval_every=1",
    ]  # which must change nothing
    with pytest.raises(Crash):
        train(*settings, *evaluating, at="resumed", callbacks=[Watcher(crash_in=5)])
    saved = int(saved_steps(tmp_path / "resumed")[-1].removeprefix("step-"))
    assert saved in (3, 4)  # the later if it evaluated best
    resumed = train(*settings, at="resumed", callbacks=[watcher := Watcher()])
    assert watcher.trained == list(range(saved + 1, 7))
    assert resumed.series("step") == [0, 1, 2, 3, 4, 5, 6]
    assert_same_run(resumed, train(*settings), tolerance=0)


def test_raising_the_steps_continues_a_finished_run_into_the_next_epoch(project, train, tmp_path):
    rows = (project.folder / "train.jsonl").read_text().splitlines()[:4]
    (tmp_path / "four.jsonl").write_text("\n".join(rows))
    settings = (f"data.train={tmp_path / 'four.jsonl'}", "run.prompts_per_step=2")
    train(*settings, "run.steps=2", at="run")
    run = train(*settings, "run.steps=4", at="run")
    assert sorted(s["answer"] for s in run.samples()[::4] if s["step"] > 2) == ["0", "1", "2", "3"]
    assert_same_run(run, train(*settings, "run.steps=4"), tolerance=0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(TransformersTrainer, "save"), (durable, "checksums"), (durable, "flush"), (Path, "rename")],
)
def test_a_full_disk_at_any_stage_of_a_save_leaves_the_earlier_checkpoint(owner, name, train, monkeypatch):
    settings = ("run.keep_checkpoints=1", "run.save_every=1", "run.save_in_background=false")
    folder = train(*settings, "run.steps=1", at="run").folder

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def failing_save(*arguments, save=checkpoints.Checkpoints.save):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, no_space)
            save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints.Checkpoints, "save", failing_save)
        train(*settings, at="run")
    assert saved_steps(folder) == ["step-1"]
    assert_same_run(train(*settings, at="run"), train(), tolerance=0)
    assert saved_steps(folder) == ["step-3"]


def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(train, caplog):
    folder = train("run.save_every=1", at="run").folder
    victim = max((folder / "checkpoints/step-3/actor").rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(victim.read_bytes())
    data[len(data) // 2] ^= 1
    victim.write_bytes(data)
    resumed = train("run.steps=4", at="run")
    assert "step-3 is damaged" in caplog.text
    assert_same_run(resumed, train("run.steps=4"), tolerance=0)


def test_the_best_checkpoint_is_kept_beside_the_latest(tmp_path):
    store = checkpoints.Checkpoints(tmp_path, keep=2)
    for step, reward in enumerate([0.1, 0.9, 0.3, None, 0.5], start=1):
        store.save(step, {}, reward)
    assert store.steps() == [2, 4, 5]


def test_a_later_format_is_refused_and_left_alone(train):
    manifest = train(at="run").folder / "checkpoints/step-3/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 99}))
    with pytest.raises(InputError, match="format 99"):
        train("run.steps=4", at="run")
    assert manifest.exists()


def test_a_different_run_is_refused_with_the_difference_and_a_harmless_change_passes(
    project, train, tmp_path
):
    folder = train("run.steps=2", at="run").folder
    before = (folder / "metrics.jsonl").read_text()
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }}")
    edited = shutil.copytree(project.folder / "model", tmp_path / "edited") / "config.json"
    edited.write_text(json.dumps({**json.loads(edited.read_text()), "rms_norm_eps": 0.1}))
    for change, message in (
        (f"model.path={edited.parent}", "the content of model"),
        ("algorithm.clip_high=0.3", "algorithm.clip_high was the default, and is now 0.3"),
        (f"data.train={project.folder / 'test.jsonl'}", "the content of data.train"),
        (f"data.chat_template_file={tmp_path / 'other.jinja'}", "the content of data.chat_template"),
        ("model.overrides.rms_norm_eps=0.1", "model.overrides.rms_norm_eps was"),
        ("rollout={max_staleness: 1, run_ahead: true}", "rollout.run_ahead was"),
        ("run.steps=1", "has reached step 2"),
    ):
        with pytest.raises(InputError, match=message):
            train(change, at="run")
    assert (folder / "metrics.jsonl").read_text() == before

    harmless = ["trainer.micro_batch_tokens=64", "cluster={max_restarts: 9, timeout_seconds: 99}"]
    moved = shutil.copytree(project.folder, tmp_path / "moved")
    saved_again = {**json.loads((moved / "model/config.json").read_text()), "transformers_version": "9.0.0"}
    (moved / "model/config.json").write_text(json.dumps(saved_again))
    launch.train(load_config(moved / "config.yaml", [f"run.dir={folder}", *harmless]))
    assert (folder / "metrics.jsonl").read_text().startswith(before)
    assert "step-3" in saved_steps(folder)


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_overwritten(train):
    run = train(at="run")
    shutil.rmtree(run.folder / "checkpoints")
    described = (run.folder / "config.yaml").read_text()
    with pytest.raises(InputError, match="holds a finished model, but no checkpoint"):
        train("run.steps=4", at="run")
    assert (run.folder / "config.yaml").read_text() == described
    assert run.series("step") == [1, 2, 3]


def test_a_folder_that_is_not_a_run_or_is_in_use_is_refused(project, train, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/draft.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        train(at="papers")
    assert [path.name for path in (tmp_path / "papers").iterdir()] == ["draft.txt"]
    with (
        RunFolder(project.config(tmp_path / "busy")).owned({}),
        pytest.raises(InputError, match="another process"),
    ):
        train(at="busy")
