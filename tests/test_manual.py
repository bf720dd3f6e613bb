"""The manual and the examples, held against the code."""

import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from rl_core.registry import rollout_config, trainer_config
from rl_launch import Config, load_config

ROOT = Path(__file__).parent.parent
PAGES = [page for where in ("*.md", "docs/**/*.md", "*/*/README.md") for page in sorted(ROOT.glob(where))]


def keys_of(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from keys_of(field.annotation)
    for inner in get_args(annotation):
        yield from keys_of(inner)


def test_every_config_key_is_in_the_manual():
    sections = [Config, *map(trainer_config, ["transformers", "megatron"])]
    sections += map(rollout_config, ["transformers", "vllm"])
    quoted = " ".join(re.findall(r"`[^`\n]+`", "".join(page.read_text() for page in PAGES)))
    keys = {key for section in sections for key in keys_of(section)}
    assert len(keys) > 100
    assert keys - set(re.findall(r"\w+", quoted)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_an_example_loads_and_finds_its_data(example):
    data = load_config(example).data
    assert Path(data.train).is_file()
    assert Path(data.eval).is_file()
