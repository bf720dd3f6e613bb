"""A run folder's copies of its inputs, and the folder on a machine that has none of the originals."""

import json
import shutil
import textwrap

import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

import rl_launch
from rl_core import InputError
from rl_core.agents.tools.verl import class_modules
from rl_core.testing import tiny_model
from rl_launch import durable, safe_text
from rl_launch.cli import app
from rl_launch.config import load_config
from rl_launch.config.references import as_stored, holds_key
from rl_launch.run import copies, copying
from rl_launch.run.export import export
from rl_launch.run.moved import StoredInputs
from rl_launch.testing import TinyProject
from rl_launch.tools.eval.config import load_evaluated
from rl_launch.tools.eval.evaluation import evaluate

FILES = {
    "graders/reward.py": """
        from handed_lib.weights import SCALE
        def score(response, answer):
            return SCALE * sum(map(ord, response)) / 1000
    """,
    "handed_lib/__init__.py": "",
    "handed_lib/weights.py": "SCALE = 1",
    "handed_lib/unused.py": "",
    "register.py": "",
    "template.jinja": "{% for m in messages %}Q {{ m.content }}{% endfor %} A",
    "a/held.jsonl": '{"prompt": "one", "answer": "1"}',
    "b/held.jsonl": '{"prompt": "two?", "answer": "2"}',
    ".env": "KEY=1",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def make_project(folder, family="llama"):
    folder.mkdir()
    project = TinyProject(folder, family)
    write(folder, FILES)
    settings = yaml.safe_load(project.config_file.read_text())
    settings["model"]["imports"] = ["register.py"]
    settings["rewards"] = [{"path": "graders/reward.py", "function": "score"}]
    sources = [{"path": "test.jsonl", "name": "numbers"}, "a", "b/held.jsonl"]
    settings["data"] |= {"eval": sources, "chat_template_file": "template.jinja"}
    settings["run"] |= {"steps": 2, "save_every": 1, "eval_every": 1}
    project.config_file.write_text(yaml.safe_dump(settings))
    return project


@pytest.fixture
def own(tmp_path):
    return make_project(tmp_path / "project")


def move(project, run):
    moved = run.folder.rename(project.folder.parent / "moved ${here}")
    shutil.rmtree(project.folder)
    return moved


@pytest.fixture(scope="module")
def handed(tmp_path_factory):
    """Its model has weights that are not trained: each router's bias."""
    project = make_project(tmp_path_factory.mktemp("handed") / "project", "deepseek_v3")
    run = project.train(project.folder / "runs/a")
    before = evaluated(run.folder)
    return move(project, run), before


@pytest.fixture
def moved(handed, tmp_path):
    return shutil.copytree(handed[0], tmp_path / "run")


def evaluated(run, *overrides, which=None, samples=2, **options):
    return evaluate(load_evaluated(run, overrides), which, samples=samples, **options)


def logged(run, step):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    (line,) = (line for line in lines if line["step"] == step)
    return {key: value for key, value in line.items() if key.startswith("eval/")}


def assert_as_logged(found, run, step):
    expected = logged(run, step)
    assert found["weights"]["step"] == step and expected != logged(run, 0)
    assert {key: found[key] for key in expected} == expected


def contents(folder):
    names = (name for name in durable.files_in(folder) if "__pycache__" not in name)
    return {name: (folder / name).read_bytes() for name in names}


def test_only_what_the_config_names_or_imports_is_copied(handed):
    assert list(contents(handed[0] / "inputs/code-1")) == [
        "copy.json",
        "graders/reward.py",
        "handed_lib/__init__.py",
        "handed_lib/weights.py",
        "register.py",
        "template.jinja",
    ]
    assert durable.files_in(handed[0] / "inputs/data-1") == [
        "a/held.jsonl",
        "b/held.jsonl",
        "copy.json",
        "test.jsonl",
    ]
    untrained = load_file(handed[0] / "inputs/model-1/untrained.safetensors")
    assert untrained and all(name.endswith("e_score_correction_bias") for name in untrained)


def test_a_moved_run_gives_the_same_figures_export_and_report(handed, tmp_path):
    (run, before), files = handed, contents(handed[0])
    found = evaluated(run)
    assert found | {"weights": None} == before | {"weights": None}
    assert list(found["sources"]) == ["a/held", "b/held", "numbers"]
    assert_as_logged(found, run, 2)
    export(run, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(run / "model")
    assert CliRunner().invoke(app, ["report", str(run), "--to", str(tmp_path / "r.html")]).exit_code == 0
    assert contents(run) == files


def test_so_does_one_that_has_not_finished(handed, moved, tmp_path):
    shutil.rmtree(moved / "model")
    found = evaluated(moved, which="1", samples=0, against=str(handed[0]))
    assert_as_logged(found, moved, 1)
    assert_as_logged(found["against"], moved, 2)
    export(moved, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(handed[0] / "model")


def test_the_base_model_is_asked_for_where_it_is_needed(moved):
    for options in ({"which": "base"}, {"against": "base"}):
        with pytest.raises(
            InputError, match=r"an evaluation of the base model needs it.*Add model.path=FOLDER"
        ):
            evaluated(moved, **options)
    shutil.rmtree(moved / "checkpoints")
    with pytest.raises(InputError, match=r"Add model.path=FOLDER. The run's final model is whole in"):
        evaluated(moved)
    assert (
        evaluated(moved, f"model.path={moved / 'model'}", samples=0)["eval/reward"]
        == logged(moved, 2)["eval/reward"]
    )


def test_a_moved_run_leaves_its_cluster_behind_unless_told(moved):
    stored = yaml.safe_load((moved / "config.yaml").read_text())
    variables = {"CUDA_VISIBLE_DEVICES": "4,5", "NCCL_SOCKET_IFNAME": "ib0", "MODE": "strict"}
    stored["cluster"] |= {"address": "127.0.0.1:1", "device": "cuda", "workers": 8, "env": variables}
    stored["cluster"] |= {"resource_wait_seconds": 60, "placement": {"rollout": {"workers": 2}}}
    (moved / "config.yaml").write_text(yaml.safe_dump(stored))
    cluster = load_evaluated(moved, []).cluster
    assert (cluster.inline, cluster.device, cluster.env) == (True, "auto", {"MODE": "strict"})
    cluster = load_evaluated(
        moved / "config.yaml", ["cluster={device: cuda, address: '127.0.0.1:1'}"]
    ).cluster
    assert (cluster.device, cluster.address) == ("cuda", "127.0.0.1:1")


def test_edits_keep_the_earlier_code_and_never_reach_an_evaluation_unasked(own, tmp_path, caplog):
    run, helper = own.train(tmp_path / "run", "run.steps=1").folder, own.folder / "handed_lib/weights.py"
    reward = str(own.folder / "graders/reward.py")
    helper.write_text("SCALE = 1  # the same code")
    assert load_evaluated(run, []).rewards[0].path == reward
    helper.write_text("SCALE = -1")
    (own.folder / "test.jsonl").write_text('{"prompt": "other", "answer": "1"}')
    assert_as_logged(evaluated(run, samples=0), run, 1)
    assert f"For the other, add rewards.0.path={reward}" in caplog.text
    assert "add data.eval.0.path=" in caplog.text and "add data.eval.1=" not in caplog.text
    assert (
        evaluated(run, f"rewards.0.path={reward}", samples=0)["eval/reward"] == -logged(run, 1)["eval/reward"]
    )
    assert load_evaluated(own.config_file, [f"run.dir={run}"]).rewards[0].path == reward

    (run / "inputs/.code-2.0123abcd.partial").mkdir()  # as a crash leaves it
    own.train(run)
    assert sorted(path.name for path in (run / "inputs").iterdir()) == [
        "code-1",
        "code-2",
        "data-1",
        "data-2",
        "model-1",
    ]
    kept = [(run / f"inputs/code-{number}/handed_lib/weights.py").read_text() for number in (1, 2)]
    assert kept == ["SCALE = 1", "SCALE = -1"] and copies.latest(run, "code")[1].after_step == 1
    assert load_evaluated(run, []).rewards[0].path == reward


def test_what_the_folder_cannot_hold_is_named_with_its_override(own, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "MAX_DATA_BYTES", 100)
    (own.folder / "handed_lib/weights.py").write_text(
        "SCALE, API_KEY = 1, None\nAPI_KEY = 'a1b2c3d4e5f6a7b8c9'"
    )
    tiny_model(own.folder / "judge", head="score")
    settings = ("model.lora={rank: 2}", f"reward_model.model.path={own.folder / 'judge'}", "run.steps=1")
    trained = own.train(tmp_path / "run", *settings, f"data.eval={own.folder / 'test.jsonl'}")
    there = shutil.copytree(own.folder, tmp_path / "there")
    run = move(own, trained)
    assert not any(b"a1b2c3d4" in content for content in contents(run).values())
    given = []
    for key, path, reason in (
        ("rewards.0.path", "graders/reward.py", "seems to hold a key"),
        ("data.eval", "test.jsonl", "MiB with its media"),
        ("reward_model.model.path", "judge", "the reward_model needs it"),
        ("model.path", "model", "the adapter needs it"),
    ):
        with pytest.raises(InputError, match=rf"{reason}.* Add {key}="):
            evaluated(run, *given)
        given.append(f"{key}={there / path}")
    assert_as_logged(evaluated(run, *given, samples=0), run, 1)
    export(run, tmp_path / "out", overrides=given[-1:], adapter=True)
    tensors = [
        load_file(folder / "adapter_model.safetensors") for folder in (tmp_path / "out", run / "adapter")
    ]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ["sft", "offline_dpo"])
def test_a_held_out_loss_moves_too_unless_it_needs_the_base_model(algorithm, tmp_path):
    (folder := tmp_path / "project").mkdir()
    project = TinyProject(folder).on_dataset(algorithm)
    run = move(project, project.train(tmp_path / "run", "run.steps=1", f"data.eval={folder / 'test.jsonl'}"))
    if algorithm == "sft":
        assert_as_logged(evaluated(run, samples=None), run, 1)
    else:
        with pytest.raises(InputError, match=r"the reference needs it.* Add model.path=FOLDER"):
            evaluated(run, samples=None)


def test_rows_in_memory_are_kept_and_a_callable_is_asked_for_again(own, tmp_path):
    def length(response, answer):
        return len(response) / 8

    rows = [{"prompt": f"{n}!", "answer": "1"} for n in range(4)]
    sources = [rows[:1], {"path": rows[1:], "name": "rest"}, str(own.folder / "test.jsonl")]
    settings = own.config(tmp_path / "run", "run.steps=1").model_dump()
    settings["data"] |= {"train": rows, "eval": sources}
    run = rl_launch.train(settings, rewards=[length])
    source = run / "inputs/code-1/from-python/rewards.0.py"
    assert source.read_text() == "def length(response, answer):\n    return len(response) / 8\n"
    with pytest.raises(
        InputError, match=r"rewards\.0\.py\. Give it again from Python.* add rewards\.0\.path=FILE"
    ):
        load_evaluated(run, [])
    assert load_evaluated(run, [f"rewards.0.path={source}"]).rewards[0].path == str(source)
    found = rl_launch.evaluate(run, rewards=[length], samples=0)
    assert {key: found[key] for key in logged(run, 1)} == logged(run, 1) and len(found["sources"]) == 3


def test_every_kind_of_code_is_copied_and_no_environment_or_file_of_keys(project, tmp_path):
    files = {
        "kit/__init__.py": "",
        "kit/env.py": "from . import base\ndef make(name): __import__(f'kit.{name}')",
        "kit/base.py": "",
        "kit/chosen_by_name.py": "",
        "kit/venv/pyvenv.cfg": "",
        "kit/venv/bin/activate_this.py": "",
        "server.py": "",
        "keys.txt": "",
        "loss.py": "",
        "watch.py": "",
        "tools.yaml": "tools: [{class_name: handed_tool.Tool}]",
        "handed_tool.py": "",
    }
    write(tmp_path, files)
    agent = {
        "environment": {"path": "kit/env.py", "class": "make"},
        "tools": [{"command": ["python", "server.py", "--keys", "keys.txt"]}, {"path": "tools.yaml"}],
    }
    settings = {"model": {"path": "a/b"}, "data": {"train": "keys.txt"}, "agent": agent}
    settings |= {"algorithm": {"loss": {"path": "loss.py", "function": "f"}}}
    settings |= {"callbacks": [{"path": "watch.py", "class": "Watch"}], "run": {"dir": "run"}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    config = load_config(tmp_path / "config.yaml")
    copying.copy_inputs(config, None, None, {}, 0)
    expected = {"copy.json", *files} - {"keys.txt", "kit/venv/pyvenv.cfg", "kit/venv/bin/activate_this.py"}
    assert set(durable.files_in(tmp_path / "run/inputs/code-1")) == expected

    (stored := tmp_path / "run/config.yaml").write_text(yaml.safe_dump(as_stored(config)))
    for name in files:
        (tmp_path / name).unlink()
    found = load_config(stored, StoredInputs(stored.parent).copy_overrides)
    server, verl = found.agent.tools
    paths = [
        found.agent.environment.path,
        server.command[1],
        *class_modules(verl.path),
        found.algorithm.loss.path,
    ]
    names = ["kit/env.py", "server.py", "handed_tool.py", "loss.py"]
    assert paths == [str(tmp_path / "run/inputs/code-1" / name) for name in names]


@pytest.mark.parametrize(
    ("text", "is_key"),
    [
        ('OpenAI(api_key="sk-proj-Ab3dEf6hIj9kLm2nOp")', True),
        ("HF_TOKEN: str = 'Zx81kQw72mNb63vCx54l'", True),
        ("  secret: 0123456789abcdef0123", True),
        ("headers = {'x': 'from-the-environment'}", True),
        ('headers = {"Authorization": "Bearer 4f9a1c770b3e62d5aa"}', True),
        ('connect("postgres://me:hunter22@db/answers")', True),
        ('key = os.getenv("GRADER_KEY", "4f9a1c770b3e62d5aa")', True),
        ('grade("named-by-the-config")', True),
        ("key = os.environ['JUDGE_KEY']", False),
        ('f"Bearer {key}", f"postgres://me:{password}@db", "http://localhost:8000/@me"', False),
        ('EOS_TOKEN = "<|endoftext|>"; answer_key = "ground_truth_answer"', False),
        ("token = first_token_of_qwen2_reply(text)", False),
        ("token = first_token_of_qwen2_reply", False),
        ('task = "task-0123456789abcdef"', False),
    ],
)
def test_a_typed_key_is_told_from_other_code(text, is_key, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "from-the-environment")
    monkeypatch.setattr(safe_text, "_variables", {"named-by-the-config": "GRADER"})
    assert holds_key(text) == is_key


def test_a_damaged_manifest_is_named(moved):
    (moved / "inputs/code-1/copy.json").write_text("{")
    with pytest.raises(InputError, match=r"code-1/copy\.json is damaged"):
        load_evaluated(moved, [])
