"""Small checks of the launcher that need no run."""

import json

import pytest
import torch

from rl_core import InputError, RunError
from rl_core.config import ModelConfig
from rl_core.dock import Dock
from rl_core.records import Batch, Column, Ragged
from rl_launch.preflight import open_inputs
from rl_launch.run.fingerprints import description_fingerprint
from rl_launch.run.record import RECORD_FILE, RunRecord, read_record
from rl_launch.run.saved import SavedRun
from rl_launch.stages.stage import Job, Stage, StageOutput
from rl_launch.workers.jobs import SingleRankChannel, consume


def test_a_stage_writes_only_what_it_declares():
    def work(tools, batch, job):
        yield StageOutput.of(batch, {Column.REWARD: cells, Column.SCORE: cells})

    cells = Ragged.from_scalars(torch.tensor([1.0]))
    stage = Stage("mine", work, (Column.SEED,), (Column.REWARD,))
    dock = Dock.local(stage.consumers, timeout=0)
    dock.add(Batch([0], [0], {Column.SEED: cells}), ["mine"])
    with pytest.raises(RunError, match=f"mine wrote {Column.SCORE}, which"):
        consume(
            stage,
            None,
            Job("mine", [0]),
            dock,
            SingleRankChannel(),
            lambda: dock.claim("mine", "me", among=[0]),
            1,
        )


@pytest.mark.parametrize(("new_tokens", "warns"), [(32, False), (33, True)])
def test_yarn_stretches_the_positions(new_tokens, warns, project, tmp_path, caplog):
    yarn = {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    overrides = f"model.overrides={json.dumps(yarn)}", f"rollout.max_new_tokens={new_tokens}"
    open_inputs(project.config(tmp_path / "run", "data.max_prompt_tokens=32", *overrides))
    warnings = [message for message in caplog.messages if "positions, fewer" in message]
    assert [message.partition(",")[0] for message in warnings] == ["model has 64 positions"] * warns


def test_a_checkpoint_needs_the_description_that_it_was_trained_with(tmp_path):
    (file := tmp_path / "model.json").write_text('{"freeze": true}')
    model = ModelConfig(path="base", description=str(file))
    contents = {"model": "abc", "model.description": description_fingerprint(model)}
    RunRecord({f"the content of {key}": value for key, value in contents.items()}).write(tmp_path)
    SavedRun(tmp_path).check_model(model, "abc")
    file.write_text('{"freeze": false}')
    for other in (model, ModelConfig(path="base")):
        with pytest.raises(InputError, match=r"model\.description is not what"):
            SavedRun(tmp_path).check_model(other, "abc")


@pytest.mark.parametrize(
    ("text", "message"), [("{", "is damaged"), ('{"format": 1}', "is damaged"), ('{"format": 99}', "upgrade")]
)
def test_a_marker_that_cannot_be_read_says_why(text, message, tmp_path):
    (tmp_path / RECORD_FILE).write_text(text)
    with pytest.raises(InputError, match=message):
        read_record(tmp_path)


def test_a_label_cannot_take_the_name_of_a_metric(project, tmp_path):
    with pytest.raises(InputError, match="is taken"):
        project.config(tmp_path, "rewards.0.label=uniform_group_share")
