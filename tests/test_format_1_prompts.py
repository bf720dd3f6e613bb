"""A run of format 1 whose rows now give other prompts must not go on with those unnoticed."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from rl_core import InputError
from rl_core.data import DataConfig, PromptSet
from rl_core.testing import tiny_tokenizer
from rl_launch import launch, load_config
from rl_launch.testing import FinishedRun, assert_same_run

FIXTURE = Path(__file__).parent / "format_1"


def begun_on(change, tmp_path):
    """The stored run, as if it had begun on the fixture's rows with `change` made to each."""
    folder, train = shutil.copytree(FIXTURE / "transformers", tmp_path / "run"), tmp_path / "train.jsonl"
    rows = map(json.loads, (FIXTURE / "train.jsonl").read_text().splitlines())
    train.write_text("".join(json.dumps(row | change(row)) + "\n" for row in rows))
    was, now = (
        PromptSet(DataConfig(train=str(path), bad_rows="drop"), "train", tiny_tokenizer()).fingerprint
        for path in (FIXTURE / "train.jsonl", train)
    )
    checkpoint = folder / "checkpoints/step-2"
    for path in (folder / "run.json", folder / "config.yaml", checkpoint / "state.json"):
        path.write_text(path.read_text().replace(was, now))
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"]["state.json"]["crc32"] = zlib.crc32((checkpoint / "state.json").read_bytes())
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))

    def resume(*overrides):
        settings = [f"run.dir={folder}", f"data.train={train}", *overrides]
        launch.train(load_config(FIXTURE / "config.yaml", settings))
        return FinishedRun(folder, FIXTURE / "model")

    return resume


def test_a_system_column_has_to_stay_ignored(tmp_path):
    resume = begun_on(lambda row: {"system": "Hi"}, tmp_path)
    with pytest.raises(InputError, match=r"other prompts .*train\.jsonl, row 1\..* data\.ignore_columns"):
        resume()
    run = resume("data.ignore_columns=[system]", "data.doubtful_cells=keep")
    assert_same_run(run, FinishedRun(FIXTURE / "expected", run.base))


@pytest.mark.parametrize("tools", ['{"name": "f"}', '[{"name": "f"'])
def test_tools_have_to_stay_ignored_even_if_their_rows_could_be_dropped(tmp_path, tools):
    resume = begun_on(lambda row: {"tools": tools}, tmp_path)
    with pytest.raises(InputError, match=r"other prompts .* data\.ignore_columns"):
        resume("data.bad_rows=drop")


def test_prompts_that_were_wrapped_twice_are_refused(tmp_path):
    resume = begun_on(lambda row: {"prompt": f"<s>u:{row['prompt']}\na:"}, tmp_path)
    with pytest.raises(InputError, match=r"other prompts .* cannot be repeated\nTo branch from it"):
        resume()
