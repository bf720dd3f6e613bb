"""The tutorial and each guide, followed in an empty folder. A tiny random model stands in for SmolLM2."""

import logging
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast
from walkthrough import Commands, File, follow, in_shell, missing_lines, read_steps

from rl_core.testing import tiny_model
from rl_launch import cli

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page.read_text() for page in [ROOT / "docs/tutorial.md", *ROOT.glob("docs/guides/*.md")]}
THOROUGH = ["laptop-to-cluster"]  # it starts Ray
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders that are named like the pages' Hub models, and so are found first."""
    folder = tmp_path_factory.mktemp("models")
    # Pieces of words, since with a token for each character a prompt with tools would be too long.
    pieces = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces.train_from_iterator(sorted(PAGES.values()), 1500, show_progress=False, special_tokens=special)
    small = folder / "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny_model(small, vocab_size=1500, tie_word_embeddings=True, max_position_embeddings=2048)
    tokens = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=pieces, chat_template=CHATML, **tokens).save_pretrained(small)
    (folder / "Qwen").symlink_to(ROOT / "examples/recipes/dimensions")
    return folder


@pytest.fixture
def in_process(monkeypatch, capfd, tmp_path):
    """Runs `rl-launch` and `python` without the seconds that a new interpreter spends on its imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for logger in map(logging.getLogger, ("rl_core", "rl_launch")):  # which `main` sets up for a terminal
        for name in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logger, name, getattr(logger, name))

    def execute(command, folder):
        program, *words = shlex.split(command, comments=True)
        if program not in ("rl-launch", "python"):
            return in_shell(command, folder)
        words, redirect = (words[:-2], words[-1]) if ">" in words else (words, None)
        monkeypatch.setattr(sys, "argv", words if program == "python" else [program, *words])
        capfd.readouterr()
        status = 0
        try:
            runpy.run_path(words[0], run_name="__main__") if program == "python" else cli.main()
        except SystemExit as ended:
            status = ended.code or 0
        output, errors = capfd.readouterr()
        if redirect:
            (folder / redirect).write_text(output)
        return status, errors if redirect else output + errors

    return execute


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name in THOROUGH)) for name in sorted(PAGES)]
)
def test_a_page_works_as_written(name, models, in_process, tmp_path):
    assert any(isinstance(step, Commands) for step in read_steps(PAGES[name]))
    for owner in models.iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    follow(PAGES[name], tmp_path, in_process, real_model=False)


@pytest.mark.thorough
def test_the_script_that_is_ported_runs_on_trl_with_the_stated_batch(models, in_process, tmp_path):
    (tmp_path / "HuggingFaceTB").symlink_to(models / "HuggingFaceTB")
    for step in read_steps(PAGES["from-trl"]):
        if isinstance(step, File):
            (tmp_path / step.name).write_text(step.text)
    config = runpy.run_path("with_trl.py")["config"]
    assert config.generation_batch_size / config.num_generations == 4
    assert config.lr_scheduler_type == "linear"
    assert (tmp_path / "runs/trl/checkpoint-2").is_dir()


@pytest.mark.parametrize("name", sorted(PAGES))
def test_a_page_needs_no_checkout(name):
    assert "examples/" not in PAGES[name]
    assert "./packages" not in PAGES[name]


SAMPLE = """Save this as `note.txt`:

```text
step 12 of 20
```

```sh
cat note.txt
```

```text
step 3 of ...
```
"""


def test_a_page_is_followed(tmp_path):
    follow(SAMPLE + "<!-- not run: it fails -->\n```sh\nfalse\n```\n", tmp_path)
    assert (tmp_path / "note.txt").read_text() == "step 12 of 20\n"


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("cat note.txt", "cat other.txt", "ended with status 1, and not 0"),
        ("step 3 of ...", "stage 3 of ...", "did not print:\nstage 3"),
        ("step 3 of ...", "error: no", "ended with status 0, and not 2"),
        ("```sh", "<!-- not run: a reason -->\n```sh", "neither a command nor the output of one"),
        ("```sh", "<!-- skipped -->\n```sh", "neither a command nor the output of one"),
    ],
)
def test_a_wrong_page_is_noticed(right, wrong, message, tmp_path):
    with pytest.raises((AssertionError, ValueError), match=message):
        follow(SAMPLE.replace(right, wrong), tmp_path)


def test_shown_output_may_differ_only_in_numbers_and_spacing():
    output = "step  1/16  reward -0.5  lr 1e-05\nrows: 1,500.\n"
    assert missing_lines(["step 9/9 reward 1.25 lr 0.1", "", "...", "rows: 3."], output) == []
    assert missing_lines(["step 9/9", "rows: many."], output) == ["step 9/9", "rows: many."]
