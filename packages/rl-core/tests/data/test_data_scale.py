"""A large file is never held in memory, nor read further than the rows that are asked for."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core.data import PromptStream, arrow

ROWS = 200_000
# In a process of its own, since Arrow's high-water mark cannot be reset.
PEAK = """
import sys, pathlib, pyarrow
from rl_core.data.arrow import ParquetTable
from rl_core.data.table import DataFile
table = ParquetTable(DataFile(pathlib.Path(sys.argv[1])))
rows = list(table.rows(range(999, len(table), 1000)))
print(rows[-1].columns["number"], pyarrow.default_memory_pool().max_memory())
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """100 MB of prompts in one row group."""
    path = tmp_path_factory.mktemp("large") / "rows.parquet"
    texts = pa.array([f"{number:500}" for number in range(1000)]).take(np.arange(ROWS) % 1000)
    table = pa.table({"prompt": texts, "number": np.arange(ROWS)})
    pq.write_table(table, path, row_group_size=ROWS, use_dictionary=False)
    return path


def test_a_huge_row_group_is_decoded_a_batch_at_a_time(large):
    last, peak = map(int, subprocess.check_output([sys.executable, "-c", PEAK, large], text=True).split())
    assert last == ROWS - 1
    assert 0 < peak < 20e6


def test_a_resume_deep_in_the_data_reads_no_more_than_a_start(large, load, monkeypatch):
    fetched, rows = [], arrow.ParquetTable.rows
    monkeypatch.setattr(
        arrow.ParquetTable, "rows", lambda t, wanted: fetched.append(len(wanted)) or rows(t, wanted)
    )
    stream = PromptStream(load(large), seed=0)
    stream.restore(stream.state() | {"drawn": 3 * ROWS + 150_000})
    assert len({prompt.origin for prompt in stream.draw(100)}) == 100
    assert len(fetched) == 2  # the rows that tell the layout, and one pass for many steps
    assert sum(fetched) < 10_000
