"""Parquet columns of every type are read, and a small file that stands for a huge one is refused."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core import InputError

TEXT = pa.string()
NOON = 1_700_049_600 * 10**9  # 2023-11-15, in UTC
COLUMNS = [
    (pa.float32(), 0.2, 0.2),
    (pa.float16(), np.float16(0.2), 0.2),
    (pa.struct({"a": pa.struct({"b": pa.float32()})}), {"a": {"b": 0.2}}, {"a": {"b": 0.2}}),
    (pa.large_list(pa.float32()), [0.2, None], [0.2, None]),
    (pa.list_(pa.float32(), 2), [0.2, 0.3], [0.2, 0.3]),
    (pa.map_(TEXT, pa.float32()), [("a", 0.2)], {"a": 0.2}),
    (pa.string_view(), "longer than twelve bytes", "longer than twelve bytes"),
    (pa.binary_view(), b"a", "a"),
    (pa.list_(pa.string_view()), ["a", "b"], ["a", "b"]),
    (pa.list_view(TEXT), ["a", "b"], ["a", "b"]),
    (pa.dictionary(pa.int8(), TEXT), "a", "a"),
    (pa.timestamp("ns"), NOON, "2023-11-15T12:00:00"),
    (pa.timestamp("ns"), NOON + 1000, "2023-11-15T12:00:00.000001"),
    (pa.list_(pa.timestamp("ns", "UTC")), [NOON + 1], ["2023-11-15T12:00:00.000000001+00:00"]),
    (pa.time64("ns"), 1, "00:00:00.000000001"),
    (pa.duration("ns"), 10**9 + 1, "0:00:01"),
]


@pytest.fixture
def parquet(tmp_path):
    def parquet(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "rows.parquet", **options)
        return tmp_path / "rows.parquet"

    return parquet


@pytest.mark.parametrize(("kind", "stored", "read"), COLUMNS, ids=[str(case[0]) for case in COLUMNS])
def test_a_column_of_any_type_reads_as_it_was_written(parquet, load, kind, stored, read):
    prompts = load(parquet({"prompt": list("abcd"), "more": pa.array([stored, None, stored, stored], kind)}))
    assert [prompt.fields["more"] for prompt in prompts] == [read, None, read, read]
    assert [prompt.fields["more"] for prompt in prompts.read([3, 1])] == [read, None]


def test_verls_layout_with_views_and_a_float32_gold(parquet, load):
    message = pa.struct({"role": pa.string_view(), "content": pa.string_view()})
    prompt = pa.array([[{"role": "user", "content": "1/5?"}]], pa.list_(message))
    gold = pa.array([{"ground_truth": 0.2}], pa.struct({"ground_truth": pa.float32()}))
    [found] = load(parquet({"prompt": prompt, "reward_model": gold}))
    assert (found.text, found.answer) == ("<s>u:1/5?\na:", "0.2")
    assert found.fields["reward_model"] == {"ground_truth": 0.2}


def test_a_column_that_python_cannot_hold_is_named(parquet, load):
    with pytest.raises(InputError, match=r"rows\.parquet: cannot read the column 'when'"):
        load(parquet({"prompt": ["?"], "when": pa.array([2**60], pa.timestamp("us"))}))


def test_a_repeated_column_is_refused(parquet, load):
    with pytest.raises(InputError, match="the column 'answer' appears twice"):
        load(parquet(pa.table([["?"], ["1"], ["2"]], names=["prompt", "answer", "answer"])))


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False, "column_encoding": {"prompt.list.element.content": "DELTA_BYTE_ARRAY"}}],
    ids=["dictionary, then plain", "delta"],
)
def test_a_system_message_that_every_row_repeats_is_no_cause_for_refusal(parquet, load, options):
    system = {"role": "system", "content": "Be brief. " * 200}
    prompts = [[system, {"role": "user", "content": f"{number:500}"}] for number in range(6000)]
    found = load(parquet({"prompt": prompts}, compression="zstd", **options))
    assert [prompt.prompt for prompt in found.read([0, 5999])] == [prompts[0], prompts[-1]]


# The limit keeps a reader that does decode such a file from taking the machine's memory.
READ_WITHIN_2_GIB = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from rl_core.data.arrow import ParquetTable
from rl_core.data.table import DataFile
try:
    table = ParquetTable(DataFile(pathlib.Path(sys.argv[1])))
    print(len(list(table.rows(range(len(table))))), "rows")
except Exception as error:
    print(type(error).__name__, error)
"""


def repeats(count):
    """A short text, and then 8 MB again and again."""
    return pa.DictionaryArray.from_arrays(np.minimum(np.arange(count), 1).astype("i4"), ["?", "a" * 2**23])


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize("shape", ["rows", "list", "struct"])
def test_a_long_text_that_a_dictionary_repeats_is_refused_without_decoding(parquet, shape, store_schema):
    texts, message = repeats(1000), "unpacks to more than 1,000 times its size"
    if shape != "rows":
        items = texts if shape == "list" else pa.StructArray.from_arrays([texts], ["content"])
        texts, message = pa.ListArray.from_arrays([0, 1, 1000], items), "row 2: more than 268,435,456 bytes"
    path = parquet({"prompt": texts}, compression="zstd", store_schema=store_schema, write_batch_size=2000)
    assert path.stat().st_size < 2000
    printed = subprocess.check_output([sys.executable, "-c", READ_WITHIN_2_GIB, path], text=True, timeout=100)
    assert printed.startswith("InputError")
    assert message in printed


def test_a_few_long_rows_among_short_ones_are_decoded_a_few_at_a_time(parquet, load):
    notes = pa.DictionaryArray.from_arrays(np.repeat([0, 1], [2000, 200]).astype("i4"), ["", "a" * 2**19])
    prompts = load(parquet({"prompt": ["?"] * 2200, "notes": notes}, store_schema=False))
    tracemalloc.start()
    try:
        assert sum(len(prompt.fields["notes"]) for prompt in prompts) == 200 * 2**19
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


def test_a_prompt_of_megabytes_is_dropped_without_tokenising_it_all(write, load):
    [prompt] = load(write([{"prompt": "a" * 2**19}]))
    assert prompt.unfit == "too_long"
    assert 512 < len(prompt.ids) <= 2**18


def test_a_prompt_that_starts_with_very_many_spaces_is_read(write, load):
    """A search for turn markers that took quadratic time would need an hour."""
    [prompt] = load(write([{"prompt": " " * 2**20 + "?"}]))
    assert prompt.unfit == "too_long"
