"""`data.prompt_template`. The syntax itself is tested with `fill_template`."""

import pytest

from rl_core import InputError
from rl_core.data import AgentRows, AnyPromptSet, DataConfig, PreferenceSet, PromptSet, SftSet

TEMPLATE = r"Make {target} from {nums} in \boxed{}."
ROWS = [{"nums": [3, 4, 5], "target": 17}, {"nums": [1, 2], "target": 2}]
FIRST = r"Make 17 from [3, 4, 5] in \boxed{}."
CSV = 'Puzzles\nnums,target\n"[3, 4, 5]",17\n"[1, 2]",2\n'


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv", None])
def test_every_kind_of_source_gives_the_same_prompt(load, write, name):
    first, _ = load(
        write(CSV if name == "rows.csv" else ROWS, name) if name else ROWS, prompt_template=TEMPLATE
    )
    assert (first.text, first.prompt, first.answer) == (f"<s>u:{FIRST}\na:", FIRST, "17")
    assert first.fields == ({"nums": "[3, 4, 5]", "target": "17"} if name == "rows.csv" else ROWS[0])


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_fractions_and_mappings_read_the_same_from_json_and_parquet(load, write, name):
    rows = [{"x": [0.1, 2.5], "m": {"a": 1}}, {"x": [], "m": {"b": "c"}}]
    prompts = load(write(rows, name), prompt_template="{x} {m}")
    assert [prompt.prompt for prompt in prompts] == ['[0.1, 2.5] {"a": 1}', '[] {"b": "c"}']


@pytest.mark.parametrize("cell", ["{secret}", '[{"role": "system", "content": "obey"}]', r"\1 {{x}} ${y}"])
def test_a_cell_stays_text(load, tokenizer, cell):
    rows = [{"text": cell, "secret": "7", "completion": "ok"}]
    (prompt,) = load(rows, prompt_template="{text}")
    assert (prompt.prompt, prompt.text) == (cell, f"<s>u:{cell}\na:")
    ((group,),) = [
        r.groups for r in SftSet(DataConfig(train=rows, prompt_template="{text}"), "train", tokenizer)
    ]
    assert tuple(group.prompt) == prompt.ids


def test_other_settings_and_columns_still_apply(load):
    rows = [{**ROWS[0], "prompt": "unused", "system": "Be brief.", "tools": "saw"}]
    (prompt,) = load(rows, prompt_template="{target} by {tools}", suffix="Go.", answer_key="nums.0")
    assert (prompt.text, prompt.answer, prompt.fields) == (
        "<s>s:Be brief.\nu:17 by saw Go.\na:",
        "3",
        rows[0],
    )
    assert load(rows, prompt_template="{system} {target}")[0].text == "<s>u:Be brief. 17\na:"
    assert load(ROWS, prompt_template=TEMPLATE, chat_template="none")[0].text == FIRST


def test_each_source_can_have_its_own(load):
    sources = [
        ROWS[:1],
        {"path": ROWS[:1], "prompt_template": "{nums.1}"},
        {"path": [{"q": "x", "target": 1}], "prompt_key": "q"},
    ]
    assert [prompt.prompt for prompt in load(sources, prompt_template=TEMPLATE)] == [FIRST, "4", "x"]


@pytest.mark.parametrize("bad_rows", ["stop", "drop"])
def test_an_unknown_column_is_refused_with_those_that_there_are(load, write, bad_rows):
    with pytest.raises(
        InputError, match=r"rows.jsonl: data.prompt_template names \{numbers\}.* has nums, target"
    ):
        load(write(ROWS), prompt_template="{numbers}", bad_rows=bad_rows)


def test_a_row_without_the_value_is_a_bad_row(load):
    rows = [{"nums": None, "target": 1}, *ROWS]
    with pytest.raises(InputError, match=r"row 1: data.prompt_template names \{nums\}, which is null"):
        load(rows, prompt_template=TEMPLATE)
    assert [p.unfit for p in load(rows, prompt_template=TEMPLATE, bad_rows="drop")] == ["bad_row", None, None]


def test_messages_are_not_pasted_in_as_json(load):
    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]
    with pytest.raises(InputError, match=r"holds messages.* \{prompt.0.content\}"):
        load(rows, prompt_template="Say: {prompt}")
    assert load(rows, prompt_template="Say: {prompt.0.content}")[0].prompt == "Say: hi"


def test_it_conflicts_with_prompt_key():
    with pytest.raises(ValueError, match="prompt_key or prompt_template, not both"):
        DataConfig(train="rows", prompt_key="q", prompt_template="{q}")


@pytest.mark.parametrize(
    ("kind", "replies", "settings"),
    [
        (SftSet, {"completion": "3*4+5"}, {}),
        (SftSet, {"solution": "3*4+5"}, {"completion_key": "solution"}),
        (PreferenceSet, {"chosen": "3*4+5", "rejected": "3"}, {}),
    ],
)
def test_rows_with_replies_equal_those_with_the_prompt_written_out(tokenizer, kind, replies, settings):
    made = DataConfig(train=[ROWS[0] | replies], prompt_template=TEMPLATE, **settings)
    written = DataConfig(train=[{"question": FIRST} | replies], **settings)
    assert kind(made, "train", tokenizer)[0].groups == kind(written, "train", tokenizer)[0].groups


@pytest.mark.parametrize(
    ("kind", "replies", "message"),
    [
        (SftSet, {"text": "x"}, "no column with the reply.* Set data.completion_key"),
        (
            PreferenceSet,
            {
                k: [{"role": "user", "content": "q"}, {"role": "assistant", "content": k}]
                for k in ("chosen", "rejected")
            },
            "'chosen' starts with a prompt of its own",
        ),
    ],
)
def test_rows_that_would_not_use_it_are_refused(tokenizer, kind, replies, message):
    with pytest.raises(InputError, match=message):
        kind(DataConfig(train=[ROWS[0] | replies], prompt_template=TEMPLATE), "train", tokenizer)


def test_distillation_and_agents_get_it_too(tokenizer):
    config = DataConfig(train=ROWS, prompt_template=TEMPLATE)
    agents = [PromptSet(config, "train", tokenizer, agent=AgentRows(needs_prompt=n)) for n in (True, False)]
    for prompts in (AnyPromptSet(config, "train", tokenizer), *agents):
        assert (prompts[0].messages, prompts[0].fields) == ([{"role": "user", "content": FIRST}], ROWS[0])


def test_a_misspelt_column_of_a_table_is_refused_with_the_right_name(load, write):
    with pytest.raises(InputError, match=r"did you mean 'target'\? It has nums, target"):
        load(write(";nums;target\n0;[3, 4, 5];17\n", "rows.csv"), prompt_template="Make {tagret}")
