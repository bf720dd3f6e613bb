"""An exported model is prompted and stopped as it was in its run."""

import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

from rl_launch.run.export import export
from rl_launch.testing import TinyProject

OWN = "{% for m in messages %}Q {{ m.content }}{% endfor %} A"


@pytest.mark.parametrize("template", [None, OWN], ids=["none", "another"])
def test_both_exports_carry_the_run_s_stop_ids_and_template(tmp_path, template):
    project, base = TinyProject(tmp_path), tmp_path / "model"
    settings = json.loads((base / "tokenizer_config.json").read_text())
    settings["chat_template"] = (base / "chat_template.jinja").read_text()  # where older models have it
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    overrides = [f"data.chat_template='{template or 'none'}'", "rollout.stop_ids=[40, 7]", "run.steps=1"]
    run = project.train(tmp_path / "run", *overrides)
    export(run.folder, tmp_path / "out")
    for folder in (run.folder / "model", tmp_path / "out"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, 7, 40]
        assert AutoTokenizer.from_pretrained(folder).chat_template == template
        assert json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template") == template
