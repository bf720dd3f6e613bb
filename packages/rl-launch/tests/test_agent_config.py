"""The `agent` section in a config file: its paths, its secrets, what may change on resume, and its files."""

import json
import pickle
import shutil

import pytest

from rl_core import InputError
from rl_core.agents.tools.verl import class_modules
from rl_launch.cluster import code_bundle
from rl_launch.config import load_config
from rl_launch.config.references import as_stored, shareable
from rl_launch.library import _packed
from rl_launch.run.identity import differences, identity

SECRET = "sk-0123456789abcdef"
AGENT = """
model: {path: some/model}
data: {train: rows.jsonl}
agent:
  environment: {path: games.guess, class: Guess}
  tools:
    - {path: tools.py, function: add}
    - {path: settings/tools.yaml}
    - {command: [python, server.py, --key, "${oc.env:MCP_KEY}"], env: {KEY: "${oc.env:MCP_KEY}"}}
    - {url: "http://127.0.0.1:1/mcp?key=${oc.env:MCP_KEY}", headers: {Auth: "Bearer ${oc.env:MCP_KEY}"}}
"""
FILES = {
    "run.yaml": AGENT,
    "games/guess.py": "class Guess: ...",
    "tools.py": "def add(): ...",
    "server.py": "",
    "python/a_folder_named_like_the_program": "",
    "settings/tools.yaml": "tools: [{class_name: games.hint.Hint}]",
    "games/hint.py": "class Hint: ...",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_KEY", SECRET)
    for name, text in FILES.items():
        (file := tmp_path / "project" / name).parent.mkdir(exist_ok=True)
        file.write_text(text)
    return tmp_path / "project"


def test_paths_are_relative_to_the_config_file(folder):
    agent = load_config(folder / "run.yaml", []).agent
    assert agent.environment.path == str(folder / "games/guess.py")
    assert agent.tools[2].command == ["python", str(folder / "server.py"), "--key", SECRET]
    with pytest.raises(InputError, match=r"Did you mean agent.environment.class\?"):
        load_config(folder / "run.yaml", ["agent.environment.clas=A"])


def test_secrets_are_neither_stored_nor_shared(folder):
    config = load_config(folder / "run.yaml", [])
    for shown in (as_stored(config), identity(config, {}), shareable(config.model_dump(mode="json"))):
        assert SECRET not in json.dumps(shown)


def test_a_tracker_gets_no_credential_from_any_key():
    settings = {
        "data": {"train": "https://me:hunter2@host/a", "eval": "https://host/b?sig=1", "suffix": "Why?"}
    }
    hidden = {"data.train": "(not shown)", "data.eval": "(not shown)"}
    assert shareable(settings) == {**hidden, "data.suffix": "Why?"}


def test_a_resume_may_move_the_project_and_change_limits_but_not_the_tools(folder, tmp_path):
    before = identity(load_config(folder / "run.yaml", []), {})
    moved = shutil.move(folder, tmp_path / "moved") / "run.yaml"
    free = [
        "timeout_seconds=5",
        "patience_seconds=0",
        "max_concurrent_calls=2",
        "tools.3.url=http://127.0.0.1:2",
    ]
    assert not differences(before, identity(load_config(moved, [f"agent.{key}" for key in free]), {}))
    changed = identity(load_config(moved, ["agent.tools.0.function=sub"]), {})
    assert differences(before, changed) == ["agent.tools.0.function was add, and is now sub"]


def test_a_node_that_lacks_the_files_gets_them(folder, tmp_path, monkeypatch):
    def write_files(files):
        for path, data in files.items():
            (copy := tmp_path / "node" / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        return tmp_path / "node"

    config = load_config(folder / "run.yaml", [])
    bundle = code_bundle.UserCodeBundle.of(config)
    shutil.rmtree(folder)
    monkeypatch.setattr(code_bundle, "_write_files", write_files)  # it asks a running Ray for a folder
    agent, copy = bundle.unpack(config).agent, tmp_path / "node" / folder.relative_to("/")
    assert (agent.environment.load().__name__, agent.tools[0].load().__name__) == ("Guess", "add")
    assert agent.tools[2].command[1] == str(copy / "server.py")
    assert class_modules(agent.tools[1].path) == [str(copy / "games/hint.py")]


def test_callables_reach_a_worker_and_are_stored_by_name(folder):
    class Guess:
        secret = 7

    config = load_config(folder / "run.yaml", [])
    given = {**config.model_dump(), "agent": {"environment": Guess, "tools": [lambda: 3]}}
    config = pickle.loads(pickle.dumps(_packed(type(config).model_validate(given))))
    assert (config.agent.environment.load().secret, config.agent.tools[0].load()()) == (7, 3)
    with pytest.raises(InputError, match=r"agent.tools.0: lambda was a callable .* was not saved"):
        _packed(type(config).model_validate(as_stored(config)))
