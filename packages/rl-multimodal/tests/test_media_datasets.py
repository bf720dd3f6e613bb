"""Pictures in a Dataset, a list of dicts and a `save_to_disk` folder, and under a prompt template."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from rl_core.config import EncoderConfig
from rl_core.data import DataConfig, PromptSet, SftSet
from rl_core.data.sources import save_in_memory
from rl_core.device import Device
from rl_core.records import Column
from rl_multimodal.testing import MediaCase

PICTURES = [
    Image.fromarray(np.random.default_rng(n).integers(0, 256, (56, 56, 3), np.uint8)) for n in range(2)
]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return MediaCase(tmp_path_factory.mktemp("case"))


@pytest.fixture
def read(case):
    def read(train, kind=PromptSet, **settings):
        config = DataConfig(train=train, **settings)
        return kind(config, "train", case.tokenizer, case.spec.media.reader(config.media))

    return read


@pytest.fixture
def files(tmp_path):
    for number, picture in enumerate(PICTURES):
        picture.save(tmp_path / f"{number}.png")
    return [str(tmp_path / f"{number}.png") for number in range(2)]


@pytest.fixture(scope="module")
def assert_same(case):
    """By the tower's output, since one picture can be encoded in many ways."""
    encoder = case.spec.media.encoder(EncoderConfig(), case.data.media, case.spec.dtype, Device(), stays=True)

    def assert_same(found, expected):
        ours, theirs = (encoder.encode([p.cells[Column.MEDIA] for p in own])[0] for own in (found, expected))
        assert not torch.equal(*theirs) and all(map(torch.equal, ours, theirs))
        assert [prompt.ids for prompt in found] == [prompt.ids for prompt in expected]

    return assert_same


def test_every_form_gives_the_pictures_of_the_files(read, assert_same, files, tmp_path):
    expected = read([{"prompt": "What?", "image": file} for file in files])
    rows = [{"prompt": "What?", "image": picture} for picture in PICTURES]
    dataset = datasets.Dataset.from_list(rows[::-1]).select([1, 0])
    dataset.save_to_disk(tmp_path / "saved")
    in_lists = datasets.Dataset.from_list([{"prompt": "What?", "images": [picture]} for picture in PICTURES])
    for given in (rows, dataset, in_lists, tmp_path / "saved"):
        assert_same(read(given), expected)
        assert_same(read(save_in_memory(DataConfig(train=given), "train", tmp_path / "kept")), expected)
    assert read(rows).fingerprint != read(rows[::-1]).fingerprint


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("Count {what}.", "<image>Count cats."),
        ("{what} in <image>?", "cats in <image>?"),
        ("{what} in {image}?", "cats in <image>?"),
    ],
)
def test_a_prompt_template_places_the_picture(read, assert_same, files, template, prompt):
    rows = [{"what": "cats", "image": file, "completion": "2"} for file in files]
    written = [{**row, "question": prompt} for row in rows]
    assert_same(read(rows, prompt_template=template), read(written))
    made, expected = read(rows, SftSet, prompt_template=template), read(written, SftSet)
    assert [row.groups for row in made] == [row.groups for row in expected]


def test_the_fingerprint_covers_the_files_of_templated_rows(read, files):
    rows = [{"image": file} for file in files]
    before = read(rows, prompt_template="How many?").content_fingerprint
    PICTURES[0].save(files[1])
    assert read(rows, prompt_template="How many?").content_fingerprint != before
