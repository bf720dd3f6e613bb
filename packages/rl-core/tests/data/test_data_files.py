"""A file gives the clean file's rows however it was saved, or a message with the row and the cause."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core import InputError
from rl_core.data import arrow, json_csv
from rl_core.data.table import MAX_ROW_CHARACTERS

PAIRS = [('Café, "noir"; 2 €?', "007"), ("Two\nlines", "12345678901234567890123"), ("3-10?", "-7")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    quoted = [('"{}"'.format(question.replace('"', '""')), answer) for question, answer in PAIRS]
    return "".join(delimiter.join(cells) + "\n" for cells in [header, *quoted])


def pairs(prompts):
    return [(prompt.prompt, prompt.answer) for prompt in prompts]


SAVED = {
    "utf-8": lambda text: text,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": lambda text: text.rstrip(),
    "blank lines": lambda text: f"\n \n{text}\n\n",
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
}
FORMS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "excel.txt": table("\t"),
    "title.CSV": "Sums, week 3, with answers\n,\n" + table(),
    "markdown.csv": f"```csv\n{table()}```\n",
    "hint.csv": "sep=;\n" + table(";"),
    "header.csv": table(", ", (" Question ", "FINAL ANSWER")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_however_it_was_saved(write, load, name):
    found = {how: pairs(load(write(save(FORMS[name]), name))) for how, save in SAVED.items()}
    assert found == dict.fromkeys(SAVED, PAIRS)


@pytest.mark.parametrize(("name", "text"), [("rows.jsonl.gz", JSONL), ("rows.csv.gz", table())])
def test_compressed_files_joined_end_to_end(write, load, name, text):
    assert pairs(load(write(gzip.compress(text.encode("utf-8-sig")) * 2, name))) == PAIRS * 2


LEGACY = {
    "cp1252": "Café, 2 €?",
    "cp1250": "Ile to pięć?",
    "cp1254": "Beş kaç?",
    "shift_jis": "表は何",
    "gbk": "多少",
}


@pytest.mark.parametrize("encoding", LEGACY)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("rows.jsonl", '{"prompt": "a"}\n{"prompt": "%s"}'),
        ("rows.json", '[{"prompt": "a"}, {"prompt": "%s"}]'),
        ("rows.csv", 'prompt\n"%s"'),
    ],
    ids=["lines", "array", "table"],
)
def test_an_encoding_is_never_guessed(write, load, name, form, encoding):
    path = write((form % LEGACY[encoding]).encode(encoding), name)
    with pytest.raises(InputError, match=rf"{name}, row 2: not UTF-8 .* data\.encoding"):
        load(path, bad_rows="drop")
    assert load(path, encoding=encoding)[-1].prompt == LEGACY[encoding]


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_counts_for_more_than_the_configured_encoding(write, load, marked):
    assert pairs(load(write(JSONL.encode(marked)), encoding="cp1250")) == PAIRS


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("name", "form"), [("rows.jsonl", '{"prompt": "%s"}'), ("rows.csv", "prompt\n%s")])
def test_a_utf8_file_beside_others_is_not_garbled(write, load, name, form, pack):
    files = [write(pack((form % text).encode("cp1250")), f"{text}-{name}") for text in ("pięć", "plain")]
    assert [prompt.prompt for prompt in load(list(map(str, files)), encoding="cp1250")] == ["pięć", "plain"]
    files.append(write(pack((form % "sześć").encode()), name))
    with pytest.raises(InputError, match=rf"/{name} is valid UTF-8, which data\.encoding would garble"):
        load(list(map(str, files)), encoding="cp1250")
    assert load(files[-1], encoding="UTF8")[0].prompt == "sześć"


def test_a_bad_byte_is_named_by_its_row_wherever_it_is(write, load):
    with pytest.raises(InputError, match="row 3002: not CP1252"):
        load(write(b"prompt\n" + b'"a\nb"\n' * 3000 + b"\x81", "rows.csv"), encoding="Windows-1252")
    with pytest.raises(InputError, match="row 1: not UTF-8"):
        load(write(b"prompt,r\xe9sum\xe9\na,b", "rows.csv"))
    with pytest.raises(InputError, match="row 2: not UTF-16"):
        load(write("prompt\nab".encode("utf-16")[:-1], "rows.csv"))


@pytest.mark.parametrize("inner", [",", ";", "\t", " | "])
@pytest.mark.parametrize("title", ["", "Week 3\n\n"])
def test_a_table_within_a_cell_is_no_header(write, load, inner, title):
    cell = "Sum it:\n" + inner.join(["input", "label", "target"]) + "\n" + inner.join("123") + "\nNow."
    path = write(f'{title}id,question,answer\n1,First,1\n2,"{cell}",6\n3,Last,3\n', "rows.csv")
    assert pairs(load(path)) == [("First", "1"), (cell, "6"), ("Last", "3")]
    path = write(f'{title}id,task,result\n1,"{cell}",6\n', "rows.csv")
    with pytest.raises(InputError, match="no prompt column; its columns are 'id', 'task', 'result'"):
        load(path)
    assert pairs(load(path, prompt_key="task", answer_key="result")) == [(cell, "6")]


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.txt"])
@pytest.mark.parametrize(
    "second", ["Define these: bias, label, target", "question, answer", "input;label;gold"]
)
def test_a_prompt_in_a_file_of_one_column_is_no_header(write, load, name, second):
    texts = ["First", second, "Last"]
    assert [prompt.prompt for prompt in load(write("\n".join(["prompt", *texts]), name))] == texts


def test_a_header_cell_may_have_two_lines(write, load):
    assert pairs(load(write('question,"final\nanswer"\na,1\n', "rows.csv"))) == [("a", "1")]


def test_numeric_answers_keep_their_digits(write, load):
    numbers = {"0": "0", "18.0": "18", "1e3": "1000", "0.10000000000000000001": "0.10000000000000000001"}
    numbers["9" * 30] = "9" * 30
    path = write("".join(f'{{"prompt": "?", "answer": {number}}}\n' for number in numbers))
    assert [prompt.answer for prompt in load(path)] == list(numbers.values())


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [(0.1, pa.float32(), "0.1"), (18.0, pa.float64(), "18"), (2**63 - 1, pa.int64(), str(2**63 - 1))],
)
def test_numeric_answers_in_parquet(tmp_path, load, value, kind, text):
    pq.write_table(pa.table({"prompt": ["?"], "answer": pa.array([value], kind)}), tmp_path / "rows.parquet")
    assert load(tmp_path / "rows.parquet")[0].answer == text


def test_commas_that_are_no_decimal_commas_pass_among_semicolons(write, load):
    path = write("prompt;answer;weight\na;1,000;0,5\nb;1, 2;0,5\nc;0.5;1\n", "rows.csv")
    assert pairs(load(path)) == [("a", "1,000"), ("b", "1, 2"), ("c", "0.5")]


@pytest.mark.parametrize(
    "answers", [["1,2", "0.5"], ["1,2", "1,2,3"], ["1,2", r"\pi"], ["(1)", "(2)"], ["(1)", "3", "-7"]]
)
def test_other_answers_can_show_that_a_list_or_a_label_is_meant(write, load, answers):
    path = write("prompt\tanswer\n" + "".join(f"?\t{answer}\n" for answer in answers), "rows.tsv")
    assert [prompt.answer for prompt in load(path)] == answers


@pytest.mark.parametrize("last", [("Roots?", "2,5"), ("Which line?", "(7)"), ("Ion?", "2-"), ("Sum", "3")])
@pytest.mark.parametrize("delimiter", ";\t")
def test_a_doubtful_cell_can_be_kept_as_typed(write, load, last, delimiter):
    path = write("\n".join(map(delimiter.join, [("prompt", "answer"), ("a", "1"), last])), "rows.csv")
    with pytest.raises(InputError, match=r"row 3: .* data\.doubtful_cells to keep"):
        load(path)
    assert pairs(load(path, doubtful_cells="keep")) == [("a", "1"), last]


GOOD = '{"prompt": "?"}\n'
BROKEN = [
    ("rows.jsonl", GOOD + '\n{"prompt": "?",}', """row 3: not valid JSON at column 1[56], near .*"\\?",}"""),
    ("rows.jsonl", GOOD + '"text"', "row 2: expected an object"),
    ("rows.jsonl", '{"prompt": "a", "prompt": "b"}', "row 1: the key 'prompt' appears twice"),
    ("rows.jsonl", '{"prompt": "?", "a": ' + "[" * 70 + "]" * 70 + "}", "row 1: nested more than 64"),
    ("rows.jsonl", GOOD + '{"a": ' + "[" * 100_000, "row 2: nested more than 64"),
    ("rows.jsonl", "\n", "has no rows"),
    ("rows.jsonl", '{"prompt": "Сколько"}'.encode("cp1251"), "row 1: not UTF-8"),
    ("rows.jsonl", '{"prompt": "é"}\n'.encode() + '{"prompt": "é"}'.encode("cp1252"), "row 2: not UTF-8"),
    ("rows.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-6], "damaged gzip"),
    ("rows.json", '[{"prompt": "?"},\n', "row 2: the array has no closing"),
    ("rows.json", '[{"prompt": "?"}] []', "row 2: text follows the array's closing"),
    (
        "rows.jsonl",
        '{"prompt": "?", "answer": ' + "9" * 5000 + "}",
        "row 1: .*4,300 digits; put it in quotes",
    ),
    ("rows.csv", "prompt,answer\n", "has no rows"),
    ("rows.csv", "\n" * 50 + "prompt\na", "no header in the first 50 lines"),
    ("rows.csv", "prompt," + ",".join(map(str, range(100_000))) + ",7\na", "the column '7' appears twice"),
    ("rows.csv", "prompt,answer\na,1\nb, c,2\n", "row 3: more cells than the header"),
    ("rows.csv", 'prompt,answer\n"a,1\nb,2\n', "row 2: .*a quoted cell must end"),
    ("rows.csv", "prompt\na,1\nb,2\n", "row 2: more cells than the header in row 1"),
    ("rows.csv", "Question\nprompt;answer\na;1\n", "row 2: more cells than the header in row 1 has"),
    ("rows.csv", "id,kind,text\n1,question,Why?\n2,order,Go.\n", "its columns are 'id', 'kind', 'text'"),
    ("rows.csv", "prompt,prompt\na,b\n", "row 1: the column 'prompt' appears twice"),
    ("rows.csv", "prompt;answer\na;1\nb;2,5\n", "row 3: '2,5' in 'answer' may have a decimal comma"),
    ("rows.csv", "prompt;answer\na;1.250,75\n", "row 2: '1.250,75' in 'answer' may have a decimal comma"),
    ("rows.csv", "prompt;answer\na;2,125\n", "row 2: '2,125' in 'answer' may be thousands or a fraction"),
    ("rows.csv", "prompt;answer\na;1.000\n", "row 2: '1.000' in 'answer' may be thousands or a fraction"),
    ("rows.tsv", "prompt\tanswer\na\t1\nb\t2,5\n", "row 3: '2,5' in 'answer' may have a decimal"),
    ("rows.csv", 'prompt,answer\na,1.000\nb,"0,25"\n', "row 3: '0,25' in 'answer' may have a decimal"),
    ("rows.csv", "prompt,answer\na,1\nb,(7)\n", "row 3: .* may be a negative number"),
    ("rows.csv", "prompt,answer\na,7.5-\nb,1\n", "row 2: .* may be a negative number"),
    ("rows.csv", "prompt,answer\na,1\nb,2\nTotal,3\n", "row 4: it looks like a total"),
    ("rows.csv", "prompt,answer\na,#DIV/0!\n", "row 2: 'answer' holds the spreadsheet error #DIV/0!"),
    ("rows.csv", b"PK\x03\x04", "is a workbook"),
    ("rows.xlsx", b"PK\x03\x04", "does not end in one of"),
    ("rows.parquet", GOOD, "not a readable Parquet file"),
    ("rows.parquet", [{"prompt": "?", "answer": 1e20}], "row 1: .*too large for a float"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_named_with_the_cause(write, load, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(write(content, name))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("rows.jsonl", '{"prompt": "?"}\n{"prompt": "%s"}'),
        ("rows.json", '[{"prompt": "?"}, {"prompt": "%s"}]'),
        ("rows.csv", "prompt\n%s"),
    ],
    ids=["lines", "array", "table"],
)
def test_a_row_over_the_limit_is_refused(write, load, name, form):
    with pytest.raises(InputError, match="row 2: longer than 16,777,216 characters"):
        load(write(form % ("a" * 2 * MAX_ROW_CHARACTERS), name))


@pytest.mark.parametrize("longest_row", [90, 97, 131])
def test_an_array_is_read_a_part_at_a_time(write, load, monkeypatch, longest_row):
    monkeypatch.setattr(json_csv, "MAX_ROW_CHARACTERS", longest_row)
    text = json.dumps(ROWS * 20, indent=1, ensure_ascii=False)
    assert pairs(load(write(text, "rows.json"))) == PAIRS * 20
    with pytest.raises(InputError, match=r"row 60 \(line 240\): not valid JSON"):  # four lines a row
        load(write(text[::-1].replace(":", "", 1)[::-1], "rows.json"))


@pytest.mark.timeout(60)
def test_a_gzip_file_that_unpacks_without_end_is_refused(write, load):
    with pytest.raises(InputError, match=r"rows\.jsonl\.gz unpacks to more than 200 times its size"):
        load(write(gzip.compress(b"\n" * 2**20) * 5000, "rows.jsonl.gz"))


def test_a_parquet_row_of_too_many_values_is_refused(tmp_path, load):
    zeros = pa.ListArray.from_arrays([0, 2**24 + 1], np.zeros(2**24 + 1, bool))
    pq.write_table(pa.table({"prompt": ["?"], "more": zeros}), tmp_path / "rows.parquet")
    with pytest.raises(InputError, match=r"rows 1 to 1 has more than .* 16,777,216 values"):
        load(tmp_path / "rows.parquet")


def test_a_large_parquet_row_among_small_ones_is_named(write, load, monkeypatch):
    monkeypatch.setattr(arrow, "_MAX_ROW_BYTES", 1000)
    with pytest.raises(InputError, match="row 31: more than"):
        load(write([{"prompt": "?" * (2000 if n == 30 else 1)} for n in range(50)], "rows.parquet"))


def test_a_value_that_parquet_stores_once_counts_in_every_row(write, load):
    path = write([{"prompt": "?", "notes": "a" * 2**20}] * 100, "rows.parquet")
    assert path.stat().st_size < 2**20
    assert load(path).read_ahead <= 65  # 64 MiB of rows at a time
