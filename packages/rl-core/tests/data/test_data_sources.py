import os
import shutil

import pytest
from pydantic import ValidationError

from rl_core import InputError
from rl_core.data import DataConfig, PromptSet, sources, table


def rows(*texts):
    return [{"prompt": text, "answer": "1"} for text in texts]


def texts(prompts):
    return [prompt.prompt for prompt in prompts]


def test_a_folder_is_read_in_name_order_and_each_file_has_its_own_layout(tmp_path, write, load):
    write(rows("c", "d"), "set/b/part.parquet")
    write("question,gold\ne,1\n", "set/c.csv")
    write(rows("a", "b"), "set/a.jsonl")
    for ignored in ("README.md", ".cache/a.jsonl", "_metadata.json", "~$c.csv"):
        write("not data", f"set/{ignored}")
    prompts = load([tmp_path / "set", write(rows("f"))])
    assert texts(prompts) == list("abcdef")
    assert texts(prompts.read([5, 0, 3, 3, 2])) == list("faddc")
    assert (len(prompts), prompts[-2].origin) == (6, f"{tmp_path}/set/c.csv, row 2")


def test_a_folder_that_mixes_training_and_held_out_files_is_refused(tmp_path, write, load):
    write(rows("a"), "train.jsonl")
    write(rows("b"), "test.jsonl")
    with pytest.raises(InputError, match=r"data\.train: .* holds both train\.jsonl and test\.jsonl"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.jsonl", "there is no file or folder"),
        ("openai/gsm8k", "hf://OWNER/NAME"),
        ("", "holds no file"),
    ],
)
def test_a_source_that_is_not_there_names_its_key(tmp_path, load, name, message):
    with pytest.raises(InputError, match=rf"data\.train: .*{message}"):
        load(tmp_path / name)


def test_a_missing_extra_is_named(write, load, monkeypatch):
    path = write(rows("a"), "rows.parquet")
    monkeypatch.setattr(sources, "find_spec", lambda module: None)
    with pytest.raises(InputError, match=r"rl-core\[data\]"):
        load(path)
    with pytest.raises(InputError, match=r"rl-core\[hub\]"):
        load("hf://owner/name")


def test_the_fingerprint_follows_content_and_order_alone(tmp_path, write, load):
    first, second = write(rows("a"), "a.jsonl"), write(rows("b"), "b.jsonl")
    moved = shutil.copy(first, tmp_path / "moved.jsonl")
    assert load([first, second]).fingerprint == load([moved, second]).fingerprint
    assert (
        len({load(files).fingerprint for files in ([first], [second], [first, second], [second, first])}) == 4
    )


def test_a_file_may_be_touched_while_in_use_but_not_changed(write, load):
    path = write(rows("a"))
    prompts = load(path)
    os.utime(path, (0, 0))
    assert prompts[0].prompt == "a"
    write(rows("b"))
    with pytest.raises(InputError, match="changed while it was in use"):
        prompts[0]


@pytest.fixture
def hub_dataset(tmp_path, write, monkeypatch):
    """A dataset repository in a folder, which `datasets` loads as it does one on the Hub."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write(rows("a", "b", "c"), "repo/main/train-0.parquet")
    write(rows("d"), "repo/main/test-0.parquet")
    write(rows("e"), "repo/hard/train-0.parquet")
    configs = "- {config_name: main, data_dir: main, default: true}\n- {config_name: hard, data_dir: hard}"
    write(f"---\nconfigs:\n{configs}\n---\n", "repo/README.md")
    return f"hf://{tmp_path}/repo"


def test_a_hub_dataset_has_configs_and_splits(hub_dataset, load, tokenizer):
    config = DataConfig(train=hub_dataset, eval=hub_dataset)
    train, held_out = (PromptSet(config, split, tokenizer) for split in ("train", "eval"))
    others = [load(f"{hub_dataset}:{rest}") for rest in ("hard", "main:train[1:]", ":test")]
    assert ["".join(texts(found)) for found in (train, held_out, *others)] == ["abc", "d", "e", "bc", "d"]
    assert texts(train.read([2, 0])) == ["c", "a"]
    assert len({found.fingerprint for found in (train, held_out, *others[:2])}) == 4
    with pytest.raises(InputError, match=r"data\.train: cannot load split 'dev'"):
        load(f"{hub_dataset}:main:dev")


def test_a_datasets_loading_script_is_never_run(hub_dataset, write, load, tmp_path):
    write(f"open({str(tmp_path / 'ran')!r}, 'w').close()", "repo/repo.py")
    with pytest.raises(InputError, match="script"):
        load(hub_dataset)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": []}, "at least one"),
        ({"train": ["a", ""]}, "no name empty"),
        ({"chat_template": "chatml.jinja"}, "a path goes in chat_template_file"),
        ({"chat_template": "none", "chat_template_file": "a"}, "not both"),
        ({"chat_template": "none", "system_prompt": "a"}, "take no effect"),
        ({"encoding": "ansi?"}, "is no text encoding"),
        ({"encoding": "base64"}, "is no text encoding"),
        ({"max_eval_prompts": 5}, "only with eval"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(**{"train": "a", **settings})


@pytest.mark.parametrize(
    "names",
    [
        {"a/test.jsonl": "test", "b/hard.jsonl": "hard"},
        {"a/test.jsonl": "a/test", "b/test.jsonl": "b/test", "b/hard.jsonl": "hard"},
        {"a/x/test.jsonl": "a/x/test", "b/x/test.json": "b/x/test", "test.jsonl": "test"},
        {"a/test.jsonl": "test.jsonl", "a/test.json": "test.json"},
    ],
)
def test_files_of_one_name_are_different_sources(write, load, names):
    files = [write(rows("a"), name) for name in names]
    assert [prompt.data_source for prompt in load(files)] == list(names.values())
    assert [prompt.data_source for prompt in load(files[:1] * 2)] == ["test", "test"]


def test_two_configs_of_a_hub_dataset_are_different_sources(hub_dataset, load):
    name = hub_dataset.removeprefix("hf://")
    assert load(f"{hub_dataset}:hard")[0].data_source == name
    both = load([f"{hub_dataset}:hard", f"{hub_dataset}:main:test"])
    assert [prompt.data_source for prompt in both] == [f"{name}:hard:train", f"{name}:main:test"]


def test_a_change_anywhere_in_a_large_file_is_noticed(write, load, monkeypatch):
    monkeypatch.setattr(table, "QUICK_DIGEST_BYTES", 16)
    before = load(write(rows("a", "b")))
    content = before.content_fingerprint
    os.utime(path := write(rows("a", "c")), (0, 0))
    after = load(path)
    assert after.fingerprint == before.fingerprint  # the change lies between its samples
    assert after.content_fingerprint != content
    with pytest.raises(InputError, match="changed while it was in use"):
        before[0]
