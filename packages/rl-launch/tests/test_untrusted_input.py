"""Code that comes with a model runs only when asked for, and text from data never steers the terminal."""

import json
import logging
import shutil
import sys

import pytest
from transformers import dynamic_module_utils

from rl_core import InputError
from rl_launch import cli
from rl_launch.safe_text import escape_controls

ESCAPES = "\x1b[2J\x1b]52;c;eA==\x07\x9b1m\r\x08[/][blink]"
SPELT = r"\x1b[2J\x1b]52;c;eA==\x07\x9b1m\r\x08[/][blink]"
SHIPPED = """
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
open({marker!r}, "w").close()
class Config(LlamaConfig): pass
class Model(LlamaForCausalLM): config_class = Config
class Tokenizer(PreTrainedTokenizerFast): pass
def generate(model, **settings): pass
"""


@pytest.fixture
def shipping(project, tmp_path, monkeypatch):
    """The tiny model with classes of its own for these auto classes. Importing them creates `ran`."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.input", lambda question: "y")  # transformers asks when it is not told
    model = shutil.copytree(project.folder / "model", tmp_path / "shipped")
    (model / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (model / name).write_text(SHIPPED.format(marker=str(tmp_path / "ran")))

    def change(name, **fields):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | fields))

    def shipping(tokenizer_class="PreTrainedTokenizerFast"):
        classes = ("AutoModelForCausalLM", "AutoModelForSequenceClassification")
        change("config.json", auto_map={"AutoConfig": "own.Config"} | dict.fromkeys(classes, "own.Model"))
        own = {"AutoTokenizer": [None, "own.Tokenizer"]}
        change("tokenizer_config.json", auto_map=own, tokenizer_class=tokenizer_class)
        return model

    return shipping


def test_no_role_runs_a_models_own_code_unasked(shipping, train, tmp_path):
    path = f"model.path={shipping()}"
    run = train(path, "algorithm={name: ppo, kl_coef: 0.1}", "run.steps=1")
    assert not (tmp_path / "ran").exists()
    assert not list((run.folder / "model").rglob("*.py"))
    train(path, "model.trust_remote_code=true", "run.steps=1")
    assert (tmp_path / "ran").exists()


def test_a_tokenizers_own_code_does_not_run_unasked(shipping, train, tmp_path):
    try:
        train(f"model.path={shipping('Tokenizer')}", "run.steps=1")
    except InputError as error:  # whether transformers falls back on its own class depends on its version
        if "trust_remote_code" not in str(error):
            raise
    assert not (tmp_path / "ran").exists()


def test_trust_in_the_actor_is_not_passed_on_to_another_model(shipping, train, tmp_path):
    other = f"reference.model.path={shipping()}"
    train("model.trust_remote_code=true", "algorithm.kl_coef=0.1", other, "run.steps=1")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def stderr_of(project, tmp_path, monkeypatch, capsys):
    """What `rl-launch train` leaves on standard error as it fails."""
    for package in ("rl_core", "rl_launch"):  # `main` sets these for good
        for name in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logging.getLogger(package), name, getattr(logging.getLogger(package), name))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def stderr_of(*overrides):
        arguments = [
            "rl-launch",
            "train",
            str(project.config_file),
            f"run.dir={tmp_path / 'run'}",
            *overrides,
        ]
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return capsys.readouterr().err + (ended.value.code if isinstance(ended.value.code, str) else "")

    return stderr_of


def test_a_rewards_error_stays_text(stderr_of, reward):
    text = stderr_of(reward(f"def score(response, answer): raise ValueError({ESCAPES!r})"))
    assert f"ValueError: {SPELT}" in text


def test_a_traceback_stays_text(stderr_of, tmp_path):
    (tmp_path / "own.py").write_text(f"def loss(new, old, advantages): raise ValueError({ESCAPES!r})")
    text = stderr_of(f"algorithm.loss={{path: {tmp_path / 'own.py'}, function: loss}}")
    assert (f"ValueError: {SPELT}" in text, "\x1b" in text) == (True, False)


def test_a_files_name_stays_text_in_a_warning_and_in_an_error(stderr_of, tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/\x1b[31m.csv").write_text("prompt,answer\nsome,1\nmore,")
    data = f"data.train={tmp_path / 'rows'}"
    assert r"\x1b[31m.csv, row 3: no answer" in stderr_of(data)
    warning = stderr_of(data.replace("train", "eval", 1), "data.bad_rows=drop", "data.max_prompt_tokens=1")
    assert r"\x1b[31m.csv, row 3: no answer" in warning.partition("error:")[0]


def test_ordinary_text_is_left_as_it_is():
    text = "Café\t\\boxed{答案}\n\U0001f468\u200d\U0001f52c \u05e9\u05dc\u05d5\u05dd"
    assert escape_controls(text) == text
