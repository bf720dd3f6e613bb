import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core.data import DataConfig, PromptSet
from rl_core.testing import tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    """One token a character. A user's message `x` becomes `<s>u:x\\na:`."""
    return tiny_tokenizer()


@pytest.fixture
def write(tmp_path):
    """Saves bytes or text as they are, and rows as Parquet or JSON Lines. Gives the path."""

    def write(content, name="rows.jsonl", **parquet_options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(content), path, **parquet_options)
            return path
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(tokenizer):
    def load(source, tokenizer=tokenizer, **settings):
        return PromptSet(DataConfig(train=source, **settings), "train", tokenizer)

    return load
