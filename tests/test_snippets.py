"""The commands and snippets in the docs. What needs no download, cluster or device runs, on a tiny model."""

import ast
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner
from walkthrough import Commands, read_steps

from rl_core.errors import how_to_install
from rl_core.testing.ranks import run_apart
from rl_launch import load_config
from rl_launch.cli import app
from rl_launch.testing import TinyProject
from rl_launch.tools.sweep.grid import read_grid

ROOT = Path(__file__).parent.parent
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for where in ("*.md", "docs/**/*.md", "*/*/README.md")
    for page in sorted(ROOT.glob(where))
}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLLOWED = ("docs/tutorial.md", "docs/guides/")  # test_guides.py runs their files and commands
COMMANDS = typer.main.get_command(app).commands
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in FENCED.findall(PAGES[page]) if language in languages]


def pages_with(*languages):
    return [page for page in PAGES if blocks(page, *languages)]


def shell_lines(page):
    lines = "".join(blocks(page, "sh", "")).replace("\\\n", " ").splitlines()
    return lines + re.findall(r"^\$ (.*)", "".join(blocks(page, "text")), re.MULTILINE)


def spans(page):
    return re.findall(r"`([^`]+)`", FENCED.sub("", PAGES[page]))


def launches(lines):
    """For each mention of `rl-launch`, the words after it."""
    for line in lines:
        yield from map(shlex.split, re.findall(r"(?:^|(?<=[\s:]))rl-launch +(.*?)(?= &&| \| | >| #|$)", line))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"))


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    """A reader's working directory. The tiny model lies where the docs' model is looked for first."""
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tiny.folder / "model", tmp_path / HUB_MODEL)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_a_yaml_snippet_is_a_valid_part_of_a_config(page, tmp_path):
    least = {"model": {"path": HUB_MODEL}, "data": {"train": "train.jsonl"}, "rewards": [{"name": "math"}]}
    if page == "docs/clusters.md":  # which places a critic and a reference
        least["algorithm"] = {"name": "ppo", "kl_coef": 0.1}
    for snippet in map(yaml.safe_load, blocks(page, "yaml")):
        for key in snippet.keys() & {"model", "data"}:
            snippet[key] = least[key] | snippet[key]
        if snippet.get("algorithm", {}).get("name") in ("sft", "offline_dpo"):
            snippet.setdefault("rewards", [])
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(least | snippet))
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize("page", pages_with("toml"))
def test_a_toml_snippet_parses(page):
    assert all(map(tomllib.loads, blocks(page, "toml")))


OPEN_MODEL = """
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
spec, tokenizer = load_model_spec(ModelConfig(path="model"), Device())
"""
# What a page takes as given.
BEFORE = {
    "docs/data.md": f"{OPEN_MODEL}import shutil; shutil.copy('train.jsonl', 'sums.jsonl')",
    "docs/weights.md": f"""{OPEN_MODEL}
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.weights import Transfer
trainer = TransformersTrainerConfig().build(spec, Device())
rollout, device, version = TransformersRolloutConfig().build(spec, Device()), Device().torch, 1
""",
}


@pytest.mark.parametrize("page", [page for page in pages_with("python") if not page.startswith(FOLLOWED)])
def test_a_pages_python_runs(page, folder):
    def run():
        names = {"__name__": "__main__"}
        for source in (BEFORE.get(page, ""), *blocks(page, "python")):
            exec(compile(source, page, "exec"), names)

    run_apart([run], timeout=280)  # Megatron and vLLM change their process for good


def test_the_shown_advantage_loss_and_rewards_train(folder, tiny):
    rows = ({"prompt": f"{n}?", "answer": "a", "level": n % 3} for n in range(8))
    (folder / "levels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "mine.py").write_text(blocks("docs/algorithms.md", "python")[0])
    (folder / "shown.py").write_text(source := blocks("docs/rewards.md", "python")[0])
    names = [function.name for function in ast.parse(source).body]
    (own,) = (yaml.safe_load(text) for text in blocks("docs/algorithms.md", "yaml") if "mine.py" in text)
    run = tiny.train(
        folder / "run",
        f"algorithm={json.dumps(own['algorithm'])}",
        f"rewards={json.dumps([{'path': 'shown.py', 'function': name} for name in names])}",
        "data.train=levels.jsonl",
        "run.steps=1",
    )
    assert [len(run.series(f"reward/{name}")) for name in names] == [1, 1, 1]
    assert run.series("scoring/errors") == [0]
    assert run.series("actor/grad_norm")[0] > 0


def parse(words, config):
    """Raises unless the command and its flags exist, and its overrides are valid."""
    name, *rest = words
    flags = {flag for one in COMMANDS[name].params for flag in (*one.opts, *one.secondary_opts)}
    assert set(re.findall(r"(?<![\w-])--[\w-]+", " ".join(rest))) <= {*flags, "--help"}, words
    if name == "convert-config":  # its overrides are verl's
        return
    overrides = [word for word in rest if re.fullmatch(r"[a-z_]+(\.\w+)*=.*", word)]
    (read_grid if name == "sweep" else load_config)(config, overrides)


@pytest.mark.parametrize("page", PAGES)
def test_every_mention_of_rl_launch_has_a_real_command_flags_and_keys(page, tiny):
    steps = read_steps(PAGES[page]) if page.startswith(FOLLOWED) else []
    really_run = list(launches(line for step in steps if isinstance(step, Commands) for line in step.lines))
    for words in launches([*shell_lines(page), *spans(page)]):
        if words not in [["--help"], *really_run]:
            parse(words, tiny.config_file)


# These pages' commands run in order. Others need a download, a cluster or a device, or have their own test.
RUN = ["check", "evaluating", "migrating", "planning", "profiling", "watching"]
# For what a reader would have, or for a real model.
STAND_INS = {
    "FILE": str(ROOT / "packages/rl-launch/tests/mindspeed/grpo.yaml"),
    "cluster.device=npu": "cluster.device=cpu",
    "configs/grpo_qwen25_7b_A3.yaml": str(ROOT / "packages/rl-launch/tests/mindspeed/grpo.yaml"),
    "data.train=deepscaler.json": "data.train=train.jsonl",
    "data.train=gsm8k.jsonl": "data.train=train.jsonl",
    "deepseek-v3-grpo.yaml": str(ROOT / "examples/recipes/qwen2.5-7b-grpo.yaml"),
    "examples/quickstart.yaml": "config.yaml",
    "grpo.yaml": "config.yaml",
    "model.megatron_hf_config=/models/Qwen2.5-7B": "model.megatron_hf_config=model",
    "model.path=/ckpt/qwen25-7b-tp4": "model.path=model",
    "model.path=dimensions/DeepSeek-V3": f"model.path={ROOT}/examples/recipes/dimensions/Qwen2.5-7B-Instruct",
    "run.yaml": "config.yaml",
    "run_grpo.sh": str(ROOT / "packages/rl-launch/tests/verl/dapo.sh"),
    "run_sft.sh": str(ROOT / "packages/rl-launch/tests/verl/sft.sh"),
}


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("run"), f"data.eval={tiny.folder / 'test.jsonl'}").folder


@pytest.mark.parametrize("page", [f"docs/{name}.md" for name in RUN])
def test_a_pages_commands_run(page, folder, finished):
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    settings["data"]["eval"] = "test.jsonl"
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    for name in {"docs/evaluating.md": ["config"], "docs/watching.md": ["quickstart", "dapo"]}.get(page, ()):
        shutil.copytree(finished, folder / "runs" / name)
    commands = [words for words in launches(shell_lines(page)) if "CONFIG" not in words]
    assert commands
    for words in commands:
        result = CliRunner().invoke(
            app, [STAND_INS.get(word, word) for word in words], catch_exceptions=False
        )
        assert result.exit_code == 0, (words, result.output)


def test_hatch_has_the_environments_and_scripts_and_the_checkout_the_files():
    environments = tomllib.loads((ROOT / "hatch.toml").read_text())["envs"]
    lines = [line for page in PAGES for line in (*shell_lines(page), *spans(page))]
    targets = set(re.findall(r"hatch run (?:([\w-]+):)?([\w-]+)", "\n".join(lines)))
    assert ("test", "all") in targets
    for name, script in targets:
        scripts = environments[name or "default"].get("scripts", ())
        assert script in {*scripts, "python", "pip", "rl-launch", "rl-vllm-balance"}
    assert set(re.findall(r"hatch env (?:create|find) ([\w-]+)", "\n".join(lines))) <= environments.keys()
    files = re.findall(
        r"(?<![\w/.])(?:benchmarks|docs|examples|tests)/[\w/.-]+\.(?:py|yaml)\b", " ".join(lines)
    )
    assert [file for file in files if not (ROOT / file).exists()] == []


def by_name(command):
    """Our packages that this `pip install` would look for on an index: those it names, and rl-core."""
    words = [word.strip("'\"") for word in command.split()]
    named = [
        word for word in words if re.fullmatch(r"(rl[-_]\w+|dockrl)(\[.*|[<>=~!].*)?", word, re.IGNORECASE)
    ]
    if " @ " in command:
        named = [word for word in named if not re.search(rf"{re.escape(word)} @ (git\+|file:)", command)]
    ours = set(re.findall(r"(?:examples/|(?:packages|dist)/rl[-_])([a-z]+|\{\w+\})", command))
    return named + ["rl-core"] * bool(ours and "core" not in ours and "--no-deps" not in words)


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("pip install 'rl-core[math]'", ["rl-core[math]"]),
        ("pip install ./packages/rl-core rl_launch==0.1", ["rl_launch==0.1"]),
        ("pip install -e ./packages/rl-vllm", ["rl-core"]),
        ("pip install --no-deps ./packages/rl-vllm", []),
        ("pip install ./packages/rl-core './packages/rl-launch[ray]'", []),
        ("pip install 'rl-core @ git+file:///dockrl#subdirectory=packages/rl-core'", []),
    ],
)
def test_a_name_that_an_index_would_be_asked_for_is_found(command, names):
    assert by_name(command) == names


def messages():
    for path in ROOT.glob("packages/*/src/**/*.py"):
        if "install" in (source := path.read_text()):
            nodes = list(ast.walk(ast.parse(source)))
            parts = {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
            texts = (node for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant))
            yield from (ast.unparse(node) for node in texts if id(node) not in parts)
            yield from map(how_to_install, re.findall(r"""how_to_install\(f?['"](.+?)['"]\)""", source))


def test_no_install_command_or_hint_looks_for_our_packages_on_an_index():
    """They are not on PyPI, where anyone could take their names."""
    shown = [line for page in PAGES for line in (*shell_lines(page), *spans(page))]
    pattern = r"(?:pipx?|uv|poetry) (?:tool )?(?:install|add) (.*?)(?= &&| #|$)"
    for lines in (shown, messages()):
        commands = [command for line in lines for command in re.findall(pattern, " ".join(line.split()))]
        assert len(commands) > 3
        assert {command: by_name(command) for command in commands if by_name(command)} == {}
    for package, extras in re.findall(r"\b(rl-[a-z]+)\[([\w, ]+)\]", "".join(PAGES.values())):
        project = tomllib.loads((ROOT / "packages" / package / "pyproject.toml").read_text())["project"]
        assert set(re.findall(r"\w+", extras)) <= project["optional-dependencies"].keys(), package
