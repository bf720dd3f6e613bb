"""The README.md of an export."""

import json
import shutil
from dataclasses import replace
from html import unescape

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from rl_launch.run import identity
from rl_launch.run.export import export
from rl_launch.run.model_card import write_card
from rl_launch.run.record import EarlyStop, Parent, SettingChange, read_record


@pytest.fixture(scope="module")
def resumed(project, tmp_path_factory):
    """A LoRA run of three steps. The first was not evaluated, and the third had a higher rate."""
    folder = tmp_path_factory.mktemp("card") / "run"
    settings = (f"data.eval={project.folder / 'test.jsonl'}", "model.lora={rank: 2}", "run.eval_every=2")
    settings += ("run.save_every=1", "run.keep_checkpoints=3")
    project.train(folder, *settings, "run.steps=2")
    (folder / "adapter/README.md").write_text("mine")
    return project.train(folder, *settings, "trainer.lr=0.5")


@pytest.fixture
def card_with(resumed, tmp_path):
    """The card of step 3, had the run had these settings."""

    def card(settings, **fields):
        for name in ("config.yaml", "metrics.jsonl"):
            shutil.copy(resumed.folder / name, tmp_path)
        record = read_record(resumed.folder)
        replace(record, settings=record.settings | settings, **fields).write(tmp_path)
        write_card(tmp_path, tmp_path, 3, adapter=False)
        return ModelCard.load(tmp_path / "README.md")

    return card


def html(card):
    return MarkdownIt("commonmark").enable("table").render(card.text)


def rows(card):
    """Each table row's other cells as a reader sees them, by its first."""
    found = {}
    for row in html(card).replace("<code>", "").replace("</code>", "").split("<tr>")[1:]:
        cells = [unescape(cell.partition("</td>")[0]) for cell in row.split("<td>")[1:]]
        found |= {cells[0]: cells[1:]} if cells else {}
    return found


def test_the_card_says_how_the_model_was_trained(resumed, project):
    card = ModelCard.load(resumed.folder / "model/README.md")
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["dockrl", "grpo"]}
    assert "after step 3 of a run with the algorithm `grpo`. Its LoRA adapter is merged in." in card.text
    found, rewards = rows(card), resumed.series("eval/reward")
    assert list(map(float, found["eval/reward"])) == pytest.approx([rewards[0], rewards[-1]], rel=1e-3)
    assert found["lowercase"] == ["lowercase in rewards.py", "1.0", "all"]
    assert (found["Base model"], found["Training"][0]) == (["model"], "train.jsonl")
    assert (found["trainer.lr"], found["model.lora.rank"]) == (["0.5"], ["2"])
    assert found["2"] == ["trainer.lr", "0.01", "0.5"] and "torch" in found
    assert str(project.folder.parent) not in card.content


def test_an_earlier_step_has_its_own_settings_and_no_later_figures(resumed, tmp_path):
    export(resumed.folder, tmp_path / "out", "1", adapter=True)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.library_name == "peft" and rows(card)["trainer.lr"] == ["0.01"]
    assert len(rows(card)["eval/reward"]) == 1 and "Step 1 was not evaluated" in card.text
    assert "Changes" not in card.text


def test_the_user_s_readme_stays_and_the_card_goes_beside_it(resumed):
    assert (resumed.folder / "adapter/README.md").read_text() == "mine"
    assert "after step 3" in (resumed.folder / "adapter/TRAINING.md").read_text()
    assert not (resumed.folder / "model/TRAINING.md").exists() and not (resumed.folder / "kept").exists()


def test_hub_ids_go_into_the_front_matter_and_no_licence_does(card_with):
    sources = ["hf://openai/gsm8k:main:train", {"path": "/data/own.jsonl", "name": "own", "weight": 2.0}]
    described = {"model": {"path": "Qwen/Qwen3-8B", "revision": "abc123"}, "data": {"train": sources}}
    card = card_with({"data.train": None} | identity.settings(described, {}))
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "base_model": "Qwen/Qwen3-8B",
        "base_model_relation": "finetune",
        "datasets": ["openai/gsm8k"],
        "tags": ["dockrl", "grpo"],
    }
    assert rows(card)["Training"] == ["own.jsonl", "own", "2.0"]
    assert card_with({"model.path": "models/mine"}).data.base_model is None


def test_a_branch_names_its_parent_and_the_first_model(card_with):
    parent = Parent("/home/me/runs/sft", 40, "", "sft", "Qwen/Qwen3-8B", True, [], [], 0, {"model": []})
    card = card_with({"model.path": "/home/me/runs/rl/start/model"}, parent=parent)
    assert rows(card)["Branched from"] == ["step 40 of the run sft (sft), with its weights alone"]
    assert [card.data.base_model] == rows(card)["Base model"] == ["Qwen/Qwen3-8B"]


def test_a_branch_s_changes_are_listed_and_a_later_reward_is_not(card_with):
    changes = [
        SettingChange(1, "data.train", ["/data/a.jsonl", "/data/b.jsonl"], None),
        SettingChange(2, "data.train.0.path", None, "/data/c.jsonl"),
        SettingChange(3, "rewards.1.name", None, "math"),
    ]
    card = card_with({"rewards.1.name": "math"}, changes=changes)
    assert rows(card)["1"] == ["data.train", "a.jsonl, b.jsonl", "not set"]
    assert rows(card)["2"] == ["data.train.0.path", "not set", "c.jsonl"]
    assert card.text.count("| all |") == 1


def test_figures_of_different_evaluations_are_marked(card_with):
    assert "do not compare" not in card_with({}).text
    changed = [SettingChange(2, "the code of rewards.0", "a", "b")]
    assert "do not compare" in card_with({}, changes=changed).text


def test_nothing_private_is_shown(card_with, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "SECRET-from-the-environment")
    settings = {
        "model.path": "/home/SECRET/base",
        "rewards.0.kwargs.phrase": "SECRET",
        "rewards.1.name": "judge",
        "rewards.1.label": "judge",
        "rewards.1.url": "http://SECRET.corp/v1",
        "rewards.1.model": "/models/SECRET/grader",
        "rewards.1.rubric": "SECRET",
        "agent.tools.0.command.0": "SECRET",
        "algorithm.loss.path": "/home/SECRET/loss.py",
        "algorithm.loss.kwargs.pin": 987654,
        "cluster.address": "SECRET:6379",
        "data.train": ["s3://SECRET/rows.jsonl?signature=SECRET"],
        "data.system_prompt": "Read /home/SECRET/notes first",
        "data.suffix": "text from the environment with the digest SECRET",
        "data.prompt_template": "Use SECRET-from-the-environment",
        "rollout.stop": ["see https://SECRET.corp"],
    }
    changes = [SettingChange(1, "rollout.expert_map", "/SECRET/a", "/SECRET/b")]
    card = card_with(settings, changes=changes, stopped=EarlyStop(3, 9, "Patience", "SECRET"))
    assert "SECRET" not in card.content and "987654" not in card.content
    assert rows(card)["judge"][0] == "the built-in judge, with the model grader"
    assert "`Patience`" in card.text


@pytest.mark.parametrize(
    "text",
    [
        "a | b",
        "`x` and ``y``",
        "<img src=x> **bold** [link](x)",
        "</answer> or a/b",
        "a\n---\n# b",
        "\\| \\boxed{}",
    ],
)
def test_users_text_stays_text(text, card_with):
    card, plain = card_with({"data.system_prompt": text}), card_with({"data.system_prompt": "plain"})
    (shown,) = rows(card)["data.system_prompt"]
    assert shown == text or json.loads(shown) == text
    assert html(card).count("<") == html(plain).count("<") and card.data.to_dict() == plain.data.to_dict()
