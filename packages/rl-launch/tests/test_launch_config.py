import subprocess
import sys

import pytest

from rl_core import InputError
from rl_launch import load_config
from rl_launch.config import Role

LEAST = "model: {path: org/model}\ndata: {train: train.jsonl}\nrewards: [{name: math}]\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in ("configs", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def load(*overrides, text=LEAST, encoding="utf-8"):
        (tmp_path / "configs/demo.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "configs/demo.yaml", overrides)

    return load


def test_three_keys_are_enough(load, tmp_path):
    config = load()
    assert (config.model.path, config.algorithm.name, config.cluster.inline) == ("org/model", "grpo", True)
    assert config.run.dir == str(tmp_path / "here/runs/demo")
    assert list(config.models) == [Role.ACTOR]


def test_paths_follow_the_file_and_overridden_paths_the_working_directory(load, tmp_path):
    text = LEAST.replace("{name: math}", "{path: mine.py, function: f}") + "run: {dir: out}"
    config = load("data.eval=[a.csv, ../b.csv]", text=text)
    assert config.data.train == str(tmp_path / "configs/train.jsonl")
    assert config.rewards[0].path == str(tmp_path / "configs/mine.py")
    assert config.run.dir == str(tmp_path / "configs/out")
    assert config.data.eval == [str(tmp_path / "here/a.csv"), str(tmp_path / "b.csv")]


def test_an_override_that_is_a_mapping_moves_only_the_paths_that_it_sets(load, tmp_path):
    config = load("run={steps: 3}", "data={eval: b.csv}", text=LEAST + "run: {dir: out}")
    assert config.run.dir == str(tmp_path / "configs/out")
    assert config.data.train == str(tmp_path / "configs/train.jsonl")
    assert config.data.eval == str(tmp_path / "here/b.csv")


def test_overrides_reach_into_lists_and_interpolations(load):
    config = load("rewards.0.weight=2", "run.steps=7", text=LEAST + "run: {save_every: '${run.steps}'}")
    assert (config.rewards[0].weight, config.run.save_every) == (2, 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("rate", ["1e-6", "1E-6", "0.000001"])
def test_files_as_editors_save_them(encoding, rate, load):
    text = f"# café\n{LEAST}trainer:\n  lr: {rate}\ncluster:\n".replace("\n", "\r\n")
    assert load(text=text, encoding=encoding).trainer.lr == 1e-6


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.lrr=1", r"trainer.lrr: unknown key. Did you mean trainer.lr\?"),
        ("rolout.temperature=1", r"Did you mean rollout\?"),
        ("trainer.kl_coef=1", r"Did you mean algorithm.kl_coef\?"),
        ("rewards.0.wieght=1", r"Did you mean rewards.0.weight\?"),
        ("trainer.tensor_parallel=2", "The transformers backend has"),
        ("trainer.backend=nothing", "trainer.backend: .*nothing"),
        ("rewards.0.name=maths", "did you mean 'math'"),
        ("run.steps=many", "run.steps: should be a valid integer.*'many'"),
        ("trainer.lr=.nan", "trainer.lr: should be a finite number"),
        ("trainer=3", "trainer: should be a mapping"),
        ("run.steps", "write it as key=value"),
        ("run.steps=${nowhere}", "run.steps: .*nowhere"),
        ("algorithm.samples_per_prompt=1", "compares the samples of a prompt"),
        ("algorithm.gae_lambda=0.5", "takes effect only with advantage: gae"),
        ("algorithm.prompts_per_update=9", "more than run.prompts_per_step"),
        ("critic.warmup_steps=1", "critic takes effect only with"),
        ("reference.model.path=other/model", "reference takes effect only with"),
        ("cluster.placement.critic.workers=1", "this run has no critic"),
        ("cluster.placement.rollout.share=0.5", "takes workers, not share"),
        ("rollout.run_ahead=true", "run_ahead needs a max_staleness of 1"),
        ("rollout.max_staleness=1", "takes effect only with cluster.placement.rollout"),
    ],
)
def test_a_bad_setting_is_named(override, message, load):
    with pytest.raises(InputError, match=message):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model is required\ndata is required"),
        ("- model", "must be a mapping"),
        ("7", "must be a mapping"),
        (LEAST + "run: {steps: 1\n", r"demo.yaml, line \d"),
        (LEAST + "model: {path: again}", "line 4: .*duplicate key"),
        (LEAST + "run:\n\tsteps: 1", "line 5: YAML is indented with spaces, not tabs"),
        ("```yaml\n" + LEAST, "line 1: .*, in '```yaml'"),
        ("#" * 2**20 + "\n" + LEAST, "too large"),
        ("a: " + "[" * 5000 + "]" * 5000, "line 1: exceeded maximum nesting depth"),
    ],
    ids=["empty", "list", "number", "syntax", "duplicate", "tab", "fence", "large", "deep"],
)
def test_a_bad_file_is_named(text, message, load):
    with pytest.raises(InputError, match=message):
        load(text=text)


def test_a_name_only_sets_defaults(load):
    algorithm = load("algorithm={name: dapo, clip_low: 0.1, filter: null}").algorithm
    assert (algorithm.clip_low, algorithm.clip_high, algorithm.filter) == (0.1, 0.28, None)


def test_other_roles_inherit_from_the_actor(load):
    models = load(
        "algorithm={name: ppo, kl_coef: 0.1}",
        "model={dtype: float32, overrides: {rope_theta: 5}}",
        "trainer={lr: 0.5, micro_batch_tokens: 99}",
        "critic={model: {path: other/model}, trainer: {lr: 0.25}}",
    ).models
    critic = models[Role.CRITIC]
    assert (critic.trainer.lr, critic.trainer.micro_batch_tokens) == (0.25, 99)
    assert (critic.model.dtype, critic.model.overrides) == ("float32", {})
    assert models[Role.REFERENCE] == models[Role.ACTOR]


def test_reading_a_config_imports_nothing_heavy(project):
    code = f"import sys, rl_launch; rl_launch.load_config({str(project.config_file)!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"torch", "ray", "transformers", "omegaconf"} & set(modules.split()) == {"omegaconf"}


@pytest.mark.parametrize(
    ("command", "key"), [("train", "model.path"), ("train", "data.train"), ("check", "data.eval")]
)
def test_a_mistyped_path_is_refused_without_loading_torch(tmp_path, command, key):
    (tmp_path / "rows.jsonl").touch()
    config = tmp_path / "config.yaml"
    config.write_text("{model: {path: .}, data: {train: rows.jsonl}, rewards: [{name: math}]}")
    program = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules));"
        " from rl_launch.cli import main; main()"
    )
    arguments = [sys.executable, "-c", program, command, config, f"{key}={tmp_path / 'mistyped'}"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2 and done.stderr.startswith(f"error: {key}: there is no ")
    assert {"torch", "transformers", "omegaconf"} & set(done.stdout.split()) == {"omegaconf"}
