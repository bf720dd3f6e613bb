"""`rl-launch eval` and `rl-launch export`, on one small run."""

import errno
import json
import os
import shutil
import threading
import zlib
from itertools import combinations
from statistics import fmean

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.testing import tiny_model
from rl_core.weights import export as writing
from rl_launch import durable
from rl_launch.cli import app
from rl_launch.config import Role
from rl_launch.testing import TinyProject
from rl_launch.tools.eval.config import for_evaluation

TEMPLATE = "{% for m in messages %}Q {{ m.content }}{% endfor %} A"
REWARDS = """
def lowercase(response, answer):
    if int(answer) >= 40:  # held out: any other response earns another reward, and the last is not the best
        return sum(map(ord, response)) / 10**4 - sum(map(str.islower, response))
    return sum(map(str.islower, response)) / 8

def fails_on_41(response, answer):
    return float(any(map(str.isdigit, response))) / (answer != "41")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = TinyProject(folder := tmp_path_factory.mktemp("project"))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "more.jsonl").write_text("".join(f'{{"prompt": "x{n}", "answer": "50"}}\n' for n in range(3)))
    settings = yaml.safe_load(project.config_file.read_text())
    settings["data"] |= {"eval": ["test.jsonl", "more.jsonl"], "chat_template": TEMPLATE}
    settings["run"] |= {"dir": "run", "steps": 4, "eval_every": 1, "save_every": 1, "keep_checkpoints": 4}
    project.config_file.write_text(json.dumps(settings))
    return project


@pytest.fixture(scope="module")
def run(project):
    return project.train(project.folder / "run")


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "copy")


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def evaluated(*arguments):
    return json.loads(command("eval", *arguments, "--json").stdout)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(run, step):
    return [sample for sample in run.samples("evaluations") if sample["step"] == step]


def contents(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in (folder, *folder.rglob("*"))}


def weights(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def best_step(run):
    rewards = run.series("eval/reward")
    return max(range(4, 0, -1), key=rewards.__getitem__)


@pytest.mark.parametrize("which", ["default", "base", "best", "3"])
def test_the_greedy_figures_are_the_run_s(which, project, run, tmp_path, monkeypatch):
    step = {"default": 4, "base": 0, "best": best_step(run), "3": 3}[which]
    assert len(set(run.series("eval/reward"))) == 5 and best_step(run) != 4
    monkeypatch.setattr(
        TransformersTrainerConfig, "build", lambda *_, **__: pytest.fail("a trainer was built")
    )
    before, options = contents(run.folder), [] if which == "default" else ["--checkpoint", which]

    found = evaluated(project.config_file, *options, "-k", 0, "--responses", tmp_path / "all.jsonl")

    metrics = lines(run.folder / "metrics.jsonl")[step]
    assert {k: v for k, v in found.items() if "/" in k} == {
        k: v for k, v in metrics.items() if k[:5] == "eval/"
    }
    assert found["all"]["greedy"]["reward"]["value"] == metrics["eval/reward"]
    assert found["sources"]["more"]["greedy"]["reward"]["value"] == metrics["eval/source/more"]
    assert [s["response"] for s in lines(tmp_path / "all.jsonl")] == [
        s["response"] for s in logged(run, step)
    ]
    assert {s["version"] for s in lines(tmp_path / "all.jsonl")} == {step}  # the step that a reward is told
    assert (found["weights"]["step"], found["all"]["sampled"]) == (step or None, None)
    assert contents(run.folder) == before


def test_sampled_figures_follow_from_the_responses_and_count_a_failed_scorer(run, tmp_path, monkeypatch):
    arguments = [run.folder, "rewards.0={function: fails_on_41, label: digit}", "--checkpoint", "base"]
    found = evaluated(*arguments, "--responses", tmp_path / "all.jsonl")
    drawn = [sample for sample in lines(tmp_path / "all.jsonl") if not sample["greedy"]]
    assert len({sample["response"] for sample in drawn}) > 24
    for name, prompts, failed in (("test", 5, 4), ("more", 3, 0)):
        own = [sample for sample in drawn if sample["data_source"] == name and sample["answer"] != "41"]
        marks = [any(map(str.isdigit, sample["response"])) for sample in own]
        groups = [marks[first : first + 4] for first in range(0, len(marks), 4)]
        figures = found["sources"][name]["sampled"]
        assert 0 < figures["mean@4"]["value"] == pytest.approx(sum(marks) / (4 * prompts))
        pairs = sum(fmean(map(any, combinations(group, 2))) for group in groups) / prompts
        assert figures["pass@2"]["value"] == pytest.approx(pairs)
        cut = sum(s["finish_reason"] == "length" and not mark for s, mark in zip(own, marks, strict=True))
        expected = {"correct": sum(marks), "truncated": cut, "wrong": len(own) - sum(marks) - cut}
        assert figures["outcomes"] == {**expected, "bad_format": 0, "unscored": failed}
        assert found["sources"][name]["prompts"] == prompts

    monkeypatch.setattr("rl_launch.tools.eval.evaluation._PASS_SAMPLES", 1)
    shown = command("eval", *arguments, "run.prompts_per_step=3")
    assert "Sampling" not in shown.stdout
    figure = found["all"]["sampled"]["pass@2"]
    numbers = f"{figure['value']:.3f}  [{figure['low']:.3f}, {figure['high']:.3f}]"
    assert f"pass@2    {numbers}\n" in shown.stdout.partition("All sources: 8 prompts")[2]

    failure = command("eval", *arguments, "scoring.max_failure_share=0", status=1)
    assert "ZeroDivisionError" in failure.stderr and not failure.stdout


def test_a_reward_model_takes_turns_with_an_engine_that_reads_its_weights_again(run, tmp_path):
    judge = tiny_model(tmp_path / "judge", head="score", seed=1).folder
    settings = [f"reward_model.model.path={judge}", "rewards=[]", "algorithm={name: ppo, kl_coef: 0.1}"]
    options = ["-k", 1, "--responses", tmp_path / "all.jsonl", "rollout.top_k=1"]
    found = evaluated(run.folder, *settings, "cluster.offload={rollout: true, parameters: true}", *options)
    samples = lines(tmp_path / "all.jsonl")
    assert [s["response"] for s in samples] == [s["response"] for s in logged(run, 4)] * 2
    whole = next(sample for sample in samples if len(sample["response"]) == sample["tokens"])
    question = whole["prompt"].removeprefix("Q ").removesuffix(" A")
    ids = AutoTokenizer.from_pretrained(judge).encode(f"<s>u:{question}\na:{whole['response']}\n")
    score = AutoModelForSequenceClassification.from_pretrained(judge)(torch.tensor([ids])).logits.item()
    assert whole["reward"] == pytest.approx(score, abs=1e-5)
    assert "reward_model gives graded rewards" in found["correct"]["doubt"]


def test_a_base_model_in_an_older_format_is_read_through_transformers(project, run, tmp_path):
    old = shutil.copytree(run.base, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(weights(run.base), old / "pytorch_model.bin")
    found = evaluated(
        project.config_file, f"model.path={old}", "-k", 0, "--responses", tmp_path / "all.jsonl"
    )
    assert [s["response"] for s in lines(tmp_path / "all.jsonl")] == [s["response"] for s in logged(run, 0)]
    assert found["weights"] == {"path": str(old), "step": None}


def test_every_layout_keeps_its_workers_and_training_s_roles_go(project, tmp_path):
    placement = "{rollout: {workers: 4}, critic: {workers: 1}, reference: {share: 0.2}}"
    settings = [
        "algorithm={name: ppo, kl_coef: 0.1}",
        "reward_model.model.path=judge",
        "rollout.max_splits=2",
    ]
    config = project.config(
        tmp_path, *settings, f"cluster={{workers: 2, placement: {placement}}}", "probe={}"
    )
    cut = for_evaluation(config, 3)
    workers = {role: cut.cluster.workers_of(role) for role in cut.roles}
    assert (workers, list(cut.cluster.placement)) == (
        {Role.ROLLOUT: 4, Role.REWARD_MODEL: 2},
        ["reward_model"],
    )
    assert cut.probe is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.eval=null"], "data.eval is not set"),
        (["--checkpoint", "9"], "It has step 1, 2, 3, 4"),
        (["--checkpoint", "last", "run.dir=nowhere"], "is not a run folder"),
        (["--correct-by", "mth"], "none of lowercase, reward"),
        (["--correct-from", "nan"], "finite"),
        (["--responses", __file__], "must be a new file"),
        (["-k", "-1"], "--samples"),
        (["-k", "1000000000"], "--samples"),
        (["model.overrides.rms_norm_eps=0.1"], "model.overrides.rms_norm_eps was the default"),
    ],
)
def test_bad_input_to_eval_is_status_2(arguments, message, project, run):
    assert message in command("eval", project.config_file, *arguments, status=2).stderr


def test_the_last_checkpoint_s_export_is_the_run_s_own_model(run, tmp_path):
    before = contents(run.folder)
    command("export", run.folder, "--to", out := tmp_path / "new/out")
    found, expected = ({p.name: p.read_bytes() for p in f.iterdir()} for f in (out, run.folder / "model"))
    assert found == expected
    assert {"tokenizer.json", "generation_config.json"} < found.keys()
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1, "all as the umask says"
    assert contents(run.folder) == before


def test_an_export_reproduces_its_step_in_transformers_and_in_eval(project, run, tmp_path):
    step = best_step(run)
    command("export", run.folder, "--to", tmp_path, "--checkpoint", "best")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for row, sample in zip(lines(project.folder / "test.jsonl"), logged(run, step), strict=False):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], return_tensors="pt")
        settings = {"eos_token_id": [2, *range(4, 14)], "suppress_tokens": [100], "do_sample": False}
        response = model.generate(**ids, max_new_tokens=8, **settings)[0, ids["input_ids"].shape[1] :]
        assert tokenizer.decode(response, skip_special_tokens=True) == sample["response"]
    found = evaluated(project.config_file, f"model.path={tmp_path}", "-k", 0)
    assert (found["eval/reward"], found["weights"]["step"]) == (run.series("eval/reward")[step], None)


def test_the_dtype_is_what_auto_came_to_in_the_run_unless_one_is_named(run, copy, tmp_path):
    state = copy / "checkpoints/step-4/state.json"
    assert json.loads(state.read_text())["dtype"] == "float32"
    state.write_text(state.read_text().replace("float32", "bfloat16"))
    assert "state.json does not match" in command("export", copy, "--to", tmp_path / "a", status=2).stderr
    manifest = json.loads(state.with_name("manifest.json").read_text())
    manifest["files"]["state.json"] = {"bytes": state.stat().st_size, "crc32": zlib.crc32(state.read_bytes())}
    state.with_name("manifest.json").write_text(json.dumps(manifest))
    for name, setting, dtype in (("a", "auto", torch.bfloat16), ("b", "float32", torch.float32)):
        command("export", copy, "--to", tmp_path / name, f"model.dtype={setting}")
        expected = {name: tensor.to(dtype) for name, tensor in weights(run.folder / "model").items()}
        torch.testing.assert_close(weights(tmp_path / name), expected, rtol=0, atol=0)
        assert AutoModelForCausalLM.from_pretrained(tmp_path / name).dtype == dtype


def test_a_checkpoint_that_is_pruned_meanwhile_is_still_exported(run, copy, tmp_path, monkeypatch):
    def pruning(data, start, crc32=zlib.crc32, lock=threading.Lock()):  # noqa: B008
        with lock:
            durable.remove_folder(copy / "checkpoints/step-4")
        return crc32(data, start)

    monkeypatch.setattr("zlib.crc32", pruning)
    command("export", copy, "--to", tmp_path / "out")
    assert not (copy / "checkpoints/step-4").exists()
    torch.testing.assert_close(weights(tmp_path / "out"), weights(run.folder / "model"), rtol=0, atol=0)


def test_one_that_is_pruned_before_it_is_open_gives_way_to_the_new_last(run, copy, tmp_path, monkeypatch):
    newer = (copy / "checkpoints/step-4").rename(tmp_path / "step-4")

    def pruning(folder, open_checkpoint=TransformersTrainerConfig.open_checkpoint):
        if newer.exists():
            newer.rename(copy / "checkpoints/step-4")
            durable.remove_folder(folder.parent)
        return open_checkpoint(folder)

    monkeypatch.setattr(TransformersTrainerConfig, "open_checkpoint", pruning)
    command("export", copy, "--to", tmp_path / "out")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(run.folder / "model"), rtol=0, atol=0)


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "missing"])
def test_a_damaged_checkpoint_is_refused_and_left_alone(damage, copy, tmp_path):
    (path,) = (copy / "checkpoints/step-4/actor").glob("*.safetensors")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if damage == "a flipped bit" else data[:100])
    if damage == "missing":
        path.unlink()
    before = contents(copy)
    for arguments in (["export", copy, "--to", tmp_path / "out"], ["eval", copy]):
        assert "step-4 is damaged: " in (message := command(*arguments, status=2).stderr)
        assert path.name in message
    assert contents(copy) == before and not (tmp_path / "out").exists()


@pytest.mark.parametrize("trouble", ["a full disk", "someone's new folder"])
def test_an_export_appears_whole_or_not_at_all(trouble, run, tmp_path, monkeypatch):
    def troubled(*arguments, save=writing.save_tensors):
        save(*arguments)
        assert not (tmp_path / "out").exists()
        if trouble == "a full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        (tmp_path / "out").mkdir()
        (tmp_path / "out/thesis").touch()

    monkeypatch.setattr(writing, "save_tensors", troubled)
    assert "cannot write" in command("export", run.folder, "--to", tmp_path / "out", status=1).stderr
    assert [path.name for path in tmp_path.rglob("*")] == (
        [] if trouble == "a full disk" else ["out", "thesis"]
    )


def test_bad_input_to_export_is_status_2(run, tmp_path):
    other, out = tiny_model(tmp_path / "other", seed=1).folder, tmp_path / "out"
    before = contents(tmp_path)
    for arguments, message in (
        ([run.folder, "--to", other], "is not an empty folder"),
        ([run.folder, "--to", other / "config.json/out"], "is not a folder"),
        ([run.folder, "--to", run.folder / "checkpoints/step-9"], "the run itself replaces"),
        ([other, "--to", out], "is not a run folder"),
        ([run.folder, "--to", out, "--checkpoint", "newest"], "no checkpoint 'newest'"),
        ([run.folder, "--to", out, "trainer.lr=1"], "trainer.lr takes no effect"),
        ([run.folder, "--to", out, f"model.path={other}"], "is not the model that"),
        ([run.folder, "--to", out, f"model.path={out}"], "If the model has moved"),
    ):
        assert message in command("export", *arguments, status=2).stderr
    assert contents(tmp_path) == before
