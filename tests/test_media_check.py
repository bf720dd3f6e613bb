"""`rl-launch check` on rows with pictures."""

import json

from PIL import Image

from rl_launch import Config
from rl_launch.tools.check.splits import check_run
from rl_multimodal.testing import MediaCase


def test_one_question_about_another_picture_is_not_in_the_training_set(tmp_path):
    for name, colour in (("red", "red"), ("copy", "red"), ("blue", "blue")):
        Image.new("RGB", (56, 56), colour).save(tmp_path / f"{name}.png")
    files = {split: tmp_path / f"{split}.jsonl" for split in ("train", "eval")}
    for split, names in (("train", ["red"]), ("eval", ["blue", "copy"])):
        rows = ({"prompt": "<image>Which colour?", "images": [f"{name}.png"]} for name in names)
        files[split].write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = Config(
        model={"path": str(MediaCase(tmp_path).spec.folder)},
        data={split: str(path) for split, path in files.items()},
        rewards=[{"name": "format"}],
    )
    found = check_run(config, every_row=False).splits["eval"].also_in_train
    assert found.examples == [{"eval": f"{files['eval']}, row 2", "train": f"{files['train']}, row 1"}]
