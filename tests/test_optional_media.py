"""Gemma 3, Qwen3.5 and Qwen3-VL read media only in a run that has some."""

import json
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_launch import load_config, train
from rl_launch.config import Role
from rl_launch.preflight import read_inputs
from rl_launch.run.export import export
from rl_launch.run.identity import identity
from rl_launch.testing import FinishedRun
from rl_launch.tools.plan.plan import make_plan
from rl_multimodal.testing import MediaCase

ROWS = {
    "text": {"prompt": "Is <image> a tag?", "images": None},
    "column": {"prompt": "What is <image>?", "images": ["1-0-0.png"]},
    "part": {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": "1-0-0.png"}]}]},
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Loads the config of a family's project, whose `data.train` is by default text."""
    folders = {}

    def config(*overrides, family="qwen3_vl", **files):
        if family not in folders:
            MediaCase(folder := folders.setdefault(family, tmp_path_factory.mktemp(family)), family)
            for name, row in ROWS.items():
                rows = [{"prompt": "Hello", "answer": "1"}, {**row, "answer": "2"}]
                (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            (folder / "reward.py").write_text(
                "def score(response):\n    return sum(map(ord, response)) % 7\n"
            )
            settings = {
                "model": {"path": "./model", "dtype": "float32"},
                "data": {"train": "text.jsonl"},
                "rewards": [{"path": "reward.py", "function": "score"}],
                "algorithm": {"samples_per_prompt": 4},
                "rollout": {"max_new_tokens": 6},
                "trainer": {"lr": 1e-2},
                "cluster": {"device": "cpu"},
                "run": {"steps": 1, "prompts_per_step": 2, "dir": str(folder / "run")},
            }
            (folder / "config.yaml").write_text(yaml.safe_dump(settings))
        data = [f"data.{split}={folders[family] / name}.jsonl" for split, name in files.items()]
        return load_config(folders[family] / "config.yaml", [*data, *overrides])

    return config


@pytest.mark.parametrize(
    ("overrides", "files", "reads"),
    [
        ([], {}, False),
        ([], {"train": "column"}, True),
        ([], {"eval": "part"}, True),
        (["model.media=true"], {}, True),
        (["model.freeze=[]"], {}, True),
        (["data.media.max_images=1"], {}, True),
    ],
    ids=str,
)
def test_the_data_or_a_setting_turns_media_on(config, overrides, files, reads):
    given = config(*overrides, **files)
    assert bool(make_plan(given).specs[Role.ACTOR].media.kinds) == reads


def test_a_run_on_text_is_what_it_was_for_a_text_model(config):
    """So it resumes, and a marker is only text."""
    inputs = read_inputs(config())
    assert inputs.config.encoder is None and "Is <image> a tag?" in inputs.data.train[1].text
    assert identity(inputs.config, {}) == identity(config("model.media=false"), {})
    assert not [key for key in identity(inputs.config, {}) if "media" in key]


def test_turning_media_off_refuses_what_needs_them(config):
    with pytest.raises(InputError, match=r"'images' holds media.*set model\.media to true"):
        read_inputs(config("model.media=false", train="column"))
    with pytest.raises(InputError, match="freeze takes no effect, since media is false"):
        config("model.media=false", "model.freeze=[]")


@pytest.mark.parametrize(
    ("family", "backend", "ability", "message"),
    [
        (
            "qwen3_vl",
            TransformersTrainerConfig,
            "takes_media_layers",
            "trainer.backend: .* add image features",
        ),
        (
            "gemma3",
            TransformersRolloutConfig,
            "takes_two_way_media",
            "rollout.backend: .* attend to one another",
        ),
    ],
)
def test_a_backend_that_would_run_images_differently_takes_only_text(
    config, monkeypatch, family, backend, ability, message
):
    monkeypatch.setattr(backend, ability, False)
    make_plan(config(family=family))
    with pytest.raises(InputError, match=message):
        make_plan(config(family=family, train="column"))


def test_a_run_with_images_trains_the_projector_and_records_that(config, tmp_path):
    model = config().model.path
    given = config("algorithm.kl_coef=0.1", f"reference.model.path={model}", train="column")
    run = FinishedRun(train(given), folder := Path(model))
    assert max(run.series("rollout/logprob_gap")) < 1e-5 and run.series("actor/kl")[0] < 1e-9
    changed = {name for name, change in run.weight_changes().items() if change.any()}
    stored = load_file(folder / "model.safetensors")
    assert changed == {name for name in stored if "merger" in name or "visual" not in name}
    export(run.folder, tmp_path / "export")
    exported, final = (
        load_file(own / "model.safetensors") for own in (tmp_path / "export", run.folder / "model")
    )
    assert exported.keys() == final.keys() and all(exported[name].equal(final[name]) for name in final)
