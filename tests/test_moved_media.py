"""A vision-language run that is evaluated without its model's folder, its data and its images."""

import json
import shutil

import pytest
from datasets import Dataset, DatasetDict
from safetensors.torch import load_file

import rl_launch
from rl_core import InputError
from rl_launch.run import copying
from rl_launch.run.export import export
from rl_launch.testing import FinishedRun
from rl_launch.tools.eval.config import load_evaluated
from rl_launch.tools.eval.evaluation import evaluate
from rl_multimodal.testing import MediaCase


@pytest.mark.parametrize("keeps_tower", [True, False])
def test_the_images_and_the_frozen_tower_move_with_the_run(keeps_tower, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "MAX_WEIGHT_BYTES", copying.MAX_WEIGHT_BYTES * keeps_tower)
    for folder in (home := tmp_path / "home", home / "case", home / "project", home / "rows"):
        folder.mkdir()
    model = MediaCase(home / "case").spec.folder
    messages = [{"role": "user", "content": "<image>?"}, {"role": "assistant", "content": "one"}]
    images = ["../case/1-0-0.png", str(home / "case/4-0-0.png")]
    data = home / "rows/held.jsonl"
    data.write_text("".join(json.dumps({"messages": messages, "images": [name]}) + "\n" for name in images))
    monkeypatch.chdir(home / "project")
    in_memory = Dataset.from_list([{"messages": messages, "images": [name]} for name in images])
    DatasetDict(train=in_memory, test=in_memory.select([0])).save_to_disk(saved := home / "rows/saved")
    settings = {
        "model": {"path": model, "dtype": "float32"},
        "data": {"train": data, "eval": [data, in_memory, saved], "max_tokens": 400},
        "algorithm": {"name": "sft"},
        "trainer": {"lr": 1e-2},
        "run": {"dir": tmp_path / "run", "steps": 1, "prompts_per_step": 1},
    }
    run = FinishedRun(rl_launch.train(settings), model)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(home)

    def loss():
        return evaluate(load_evaluated(run.folder, []))["eval/loss"]

    if not keeps_tower:  # the final model has it too
        assert loss() == run.series("eval/loss")[-1]
    final = (run.folder / "model").rename(tmp_path / "final")
    if keeps_tower:
        assert loss() == run.series("eval/loss")[-1]
        export(run.folder, tmp_path / "out")
        found, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", final))
        assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in found)
    else:
        with pytest.raises(InputError, match=r"weights that it does not train.* Add model\.path=FOLDER"):
            loss()
