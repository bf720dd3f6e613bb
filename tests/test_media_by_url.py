"""Rows at a URL, whose pictures lie beside them."""

import json
import shutil

import pytest

import rl_launch
from rl_core import InputError
from rl_launch.run.record import read_record
from rl_launch.testing import FinishedRun
from rl_multimodal.testing import MediaCase


def test_pictures_that_rows_name_relatively_are_fetched_and_kept_current(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    for folder in (case := tmp_path / "case", rows := tmp_path / "rows"):
        folder.mkdir()
    model = MediaCase(case).spec.folder
    shutil.copy(case / "4-0-0.png", rows / "near.png")
    messages = [{"role": "user", "content": "<image>?"}, {"role": "assistant", "content": "one"}]
    lines = ({"messages": messages, "images": [name]} for name in ("../case/1-0-0.png", "near.png"))
    (rows / "train.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def train(name, scheme):
        settings = {
            "model": {"path": f"{scheme}{model}", "dtype": "float32"},
            "data": {"train": f"{scheme}{rows}/train.jsonl", "max_tokens": 400},
            "algorithm": {"name": "sft"},
            "run": {"dir": tmp_path / name, "steps": 1, "prompts_per_step": 2},
        }
        return FinishedRun(rl_launch.train(settings), model)

    fetched, local = train("fetched", "file://"), train("local", "")
    assert fetched.series("actor/loss") == local.series("actor/loss") != []
    assert read_record(fetched.folder).identity == read_record(local.folder).identity
    assert sorted(path.name for path in cache.rglob("*.png")) == ["1-0-0.png", "near.png"]
    assert all(sample["row"].startswith(f"file://{rows}/train.jsonl") for sample in fetched.samples())

    shutil.copy(case / "1-0-0.png", rows / "near.png")
    with pytest.raises(InputError, match=r"the files of data\.train was"):
        train("fetched", "file://")
    (rows / "near.png").unlink()
    with pytest.raises(InputError, match=f"there is no image file file://{rows}/near.png"):
        train("another", "file://")
