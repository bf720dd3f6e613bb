"""Datasets in memory, and the folders of `save_to_disk`."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict

from rl_core import InputError
from rl_core.data import DataConfig, PromptSet
from rl_core.data.config import InMemoryData
from rl_core.data.sources import save_in_memory

ROWS = [{"prompt": f"q{n}", "answer": str(n), "extra": {"nums": [n, 2], "share": 0.5}} for n in range(6)]


def contents(prompts):
    return [(prompt.ids, prompt.answer, prompt.fields) for prompt in prompts]


def with_suffix(batch):
    return {**batch, "prompt": [f"{text}!" for text in batch["prompt"]]}


VIEWS = {
    "whole": lambda rows: rows,
    "select": lambda rows: rows.select([4, 1, 1]),
    "slice": lambda rows: rows.select(range(2, 5)),
    "filter": lambda rows: rows.filter(lambda row: int(row["answer"]) % 2),
    "shuffle": lambda rows: rows.shuffle(seed=1),
    "joined": lambda rows: datasets.concatenate_datasets([rows.shuffle(seed=2), rows.select([0])]),
    "transform": lambda rows: rows.shuffle(seed=1).with_transform(with_suffix),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_dataset_gives_the_rows_that_it_shows(load, write, view):
    dataset = VIEWS[view](Dataset.from_list(ROWS))
    shown = [dataset[index] for index in range(len(dataset))]
    expected = contents(load(write(shown)))
    assert contents(load(dataset)) == contents(load(shown)) == expected
    assert contents(load(dataset).read([2, 0])) == [expected[2], expected[0]]
    assert load(dataset).fingerprint == load(shown).fingerprint


@pytest.mark.parametrize("kind", ["torch", "numpy", "pandas"])
def test_a_format_changes_nothing(load, kind):
    dataset = Dataset.from_list(ROWS).shuffle(seed=1)
    formatted = dataset.with_format(kind)
    assert contents(load(formatted)) == contents(load(dataset)) and formatted.format["type"] == kind


def test_the_json_feature_is_parsed(load, tmp_path):
    features = {"prompt": datasets.List(datasets.Json()), "more": {"any": datasets.Json()}}
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "more": {"any": value}} for value in ({"x": 1}, [2])
    ]
    dataset = Dataset.from_list(rows, datasets.Features(features))
    for given in (dataset, save_in_memory(DataConfig(train=dataset), "train", tmp_path)):
        assert [prompt.fields for prompt in load(given)] == rows


@pytest.mark.parametrize("form", [list, Dataset.from_list])
def test_the_fingerprint_follows_the_content(load, form):
    changed = [*ROWS[:-1], {**ROWS[-1], "extra": {"nums": [5, 3], "share": 0.5}}]
    prints = [load(form(rows)).content_fingerprint for rows in (ROWS, changed, ROWS[::-1], ROWS[:-1])]
    assert len(set(prints)) == 4 and load(form(copy.deepcopy(ROWS))).content_fingerprint == prints[0]


def test_arrays_become_plain_values_and_later_changes_do_not_count(load):
    rows = [
        {
            "prompt": np.str_("q"),
            "answer": np.float32(0.2),
            "a": np.arange(2),
            "b": (torch.ones(1), Path("x")),
        }
    ]
    prompts = load(rows)
    rows[0]["a"][0], rows[0]["prompt"] = 7, "other"
    assert prompts[0].fields == {"prompt": "q", "answer": 0.2, "a": [0, 1], "b": [[1.0], "x"]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0], "text"], "train_dataset, row 2: expected a dict"),
        ([ROWS[0], {**ROWS[1], "f": object()}], "train_dataset, row 2: 'f' holds a value of the type object"),
        (
            Dataset.from_list([*ROWS, {**ROWS[0], "prompt": ""}]).select([0, 6]),
            "train_dataset, row 2: no prompt",
        ),
        ([ROWS, [{"text": "x"}]], "train_dataset_1: found no prompt column"),
        (InMemoryData([], "rows"), "data.train: <in memory> has no rows"),
        (Dataset.from_list(ROWS).select([]), "data.train: <in memory> has no rows"),
        ("<in memory>", r"Give it again, as in rl_launch.train\(config, train_dataset="),
    ],
)
def test_errors_name_the_row(load, rows, message):
    with pytest.raises(InputError, match=message):
        load(rows)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda rows: DatasetDict(train=rows, test=rows),
            r"splits train, test. Give one, as in dataset\['train'\]",
        ),
        (Dataset.to_iterable_dataset, "is an IterableDataset.* without streaming"),
        (Dataset.to_pandas, r"is a DataFrame. Give frame.to_dict"),
    ],
)
def test_other_kinds_say_what_to_give(make, message):
    given = make(Dataset.from_list(ROWS))
    for train in (given, [given], {"path": given, "name": "a"}):
        with pytest.raises(ValueError, match=message):
            DataConfig(train=train)


def test_rows_can_be_sources_beside_files(load, write):
    with_paths = [{**row, "path": "a.png"} for row in ROWS]
    prompts = load([write(ROWS), {"path": with_paths, "name": "b", "weight": 2}, Dataset.from_list(ROWS)])
    assert [(s.name, s.weight, len(s.indices)) for s in prompts.sources] == [
        ("rows", None, 6),
        ("b", 2, 6),
        ("train_dataset_2", None, 6),
    ]
    assert len(load(with_paths).sources) == 1


def test_the_rows_do_not_travel_with_the_config():
    config = DataConfig(train=[{"path": ROWS, "name": "a"}], eval=Dataset.from_list(ROWS))
    stored = json.loads(config.model_dump_json(exclude_defaults=True, warnings="error"))
    assert stored == {"train": [{"path": "<in memory>", "name": "a"}], "eval": "<in memory>"}
    assert pickle.loads(pickle.dumps(config)).model_dump() == DataConfig(**stored).model_dump()
    for again in (DataConfig(**config.model_dump(warnings="error")), copy.deepcopy(config)):
        assert again.sources("train")[0].path.rows is ROWS


@pytest.mark.parametrize("form", [list, lambda rows: Dataset.from_list(rows).shuffle(seed=1)])
def test_saved_rows_read_the_same(tokenizer, tmp_path, write, form):
    config = DataConfig(train="unused", eval=[form(ROWS), write(ROWS), {"path": form(ROWS[:2]), "name": "b"}])
    saved = DataConfig(train="unused", eval=save_in_memory(config, "eval", tmp_path / "kept"))
    before, after = (list(PromptSet(each, "eval", tokenizer)) for each in (config, saved))
    assert contents(after) == contents(before)
    assert [p.data_source for p in after] == [p.data_source for p in before]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("saved"), Dataset.from_list(ROWS)
    rows.select([3, 1, 2]).with_format("numpy", columns=["answer"]).save_to_disk(
        folder / "one.v2", num_shards=2
    )
    DatasetDict(train=rows.select(range(4)), validation=rows.select([4, 5])).save_to_disk(folder / "both")
    DatasetDict(easy=rows, test=rows, validation=rows).save_to_disk(folder / "odd")
    return folder


def test_a_saved_dataset_loads_wherever_it_is(load, saved, tmp_path):
    prompts = load(saved / "one.v2")
    assert [p.fields for p in prompts] == [ROWS[3], ROWS[1], ROWS[2]] and prompts.data_sources == ["one.v2"]
    moved = shutil.copytree(saved / "one.v2", tmp_path / "moved")
    assert (
        load(moved).content_fingerprint
        == prompts.content_fingerprint
        != load(saved / "both").content_fingerprint
    )
    next(moved.glob("*.arrow")).write_bytes(b"cut")
    with pytest.raises(InputError, match=r"cannot load the dataset that was saved in .*moved"):
        load(moved)


def test_a_saved_dataset_dict_gives_the_fitting_split(tokenizer, saved, load):
    config = DataConfig(train=saved / "both", eval=saved / "both")
    train, held_out = (PromptSet(config, split, tokenizer) for split in ("train", "eval"))
    assert [p.fields for p in (*train, *held_out)] == ROWS and len(held_out) == 2
    assert train.data_sources == held_out.data_sources == ["both"]
    assert len(load(saved / "odd/easy")) == 6


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [
        ("odd", "train", "DatasetDict with the splits easy, test, validation. Name .*odd/easy"),
        ("odd", "eval", "DatasetDict with the splits easy, test, validation. Name .*odd/test"),
        (".", "train", "holds .*both/train, which save_to_disk wrote"),
        ("both/train/data-00000-of-00001.arrow", "train", "name its folder"),
    ],
)
def test_an_unclear_folder_is_refused(tokenizer, saved, name, split, message):
    with pytest.raises(InputError, match=message):
        PromptSet(DataConfig(train=saved / name, eval=saved / name), split, tokenizer)
