"""Datasets in the layouts of other frameworks load as they are."""

import json

import pytest

from rl_core import InputError
from rl_core.rewards import math_reward

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "2+2?"}
PLAIN = "<s>u:2+2?\na:"
WITH_SYSTEM = "<s>s:Be brief.\nu:2+2?\na:"
VERL = {
    "data_source": "openai/gsm8k",
    "prompt": [USER],
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 0, "question": "2+2?", "answer": "Two and two make 5, or rather\n#### 4"},
    "images": None,
}
# A row, its rendered prompt, and its gold answer.
LAYOUTS = {
    "verl": (VERL, PLAIN, "4"),
    "dapo": ({**VERL, "extra_info": {"index": "9a9b6eb4-a1cb"}}, PLAIN, "4"),
    "verl with its source columns": ({**VERL, "question": "2 and 2?", "answer": "four"}, PLAIN, "4"),
    "trl text": ({"prompt": "2+2?", "level": 3}, PLAIN, None),
    "trl chat": ({"prompt": [SYSTEM, USER], "solution": "4"}, WITH_SYSTEM, "4"),
    "gsm8k": ({"question": "2+2?", "answer": "So 2*2=<<2*2=4>>4.\n#### -1,004"}, PLAIN, "-1,004"),
    "easyr1": ({"images": [], "problem": "2+2?", "answer": "4", "ground_truth": "B"}, PLAIN, "4"),
    "mindspeed": ({"problem": "2+2?", "solution": "Add them.", "answer": "4"}, PLAIN, "4"),
    "mindspeed chat": ({"prompt": [SYSTEM, USER], "extra_info": {"answer": "4"}}, WITH_SYSTEM, "4"),
    "messages": ({"messages": [{"role": " User", "content": "2+2?"}], "label": 4}, PLAIN, "4"),
    "parts": ({"prompt": [{**USER, "content": [{"type": "text", "text": "2+2?"}]}]}, PLAIN, None),
    "a list of one answer": ({"Question": "2+2?", "Final Answer": ["4"]}, PLAIN, "4"),
    "columns that agree": ({"question": "2+2?", "query": "2+2?", "answer": 4, "gold": 4}, PLAIN, "4"),
}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_loads_with_no_settings(write, load, layout, name):
    row, text, answer = LAYOUTS[layout]
    prompts = load(write([row], name))
    assert [(p.text, p.answer, p.fields) for p in prompts] == [(text, answer, row)]
    assert (prompts.subsets[0].layout.answer_key is None) == (answer is None)


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_nested_columns_that_an_export_wrote_as_text_are_read(write, load, spell):
    cells = [spell(VERL[column]).replace('"', '""') for column in ("prompt", "reward_model")]
    [prompt] = load(write('prompt,reward_model\n"{}","{}"\n'.format(*cells), "rows.csv"))
    assert (prompt.prompt, prompt.answer) == ([USER], "4")


def test_the_data_source_is_the_column_or_else_the_file(write, load):
    prompts = load([write([VERL]), write([{"prompt": "?", "answer": "1"}], "sums.jsonl")])
    assert [prompt.data_source for prompt in prompts] == ["openai/gsm8k", "sums"]


def test_an_index_may_be_a_number_in_one_row_and_text_in_the_next(write, load):
    rows = [{**VERL, "extra_info": {"index": index}} for index in (7, "a7")]
    assert [prompt.fields["extra_info"]["index"] for prompt in load(write(rows))] == [7, "a7"]


def test_a_gold_answer_scores_one_against_its_own_solution(write, load):
    solutions = [
        "Ann has 4*3 = <<4*3=12>>12 pens.\n#### 12",
        "It costs $1,000 + $250 = $<<1000+250=1250>>1,250.\n#### 1,250",
        "It falls to 3-10 = <<3-10=-7>>-7 degrees.\n#### -7",
    ]
    prompts = list(load(write([{"question": "?", "answer": solution} for solution in solutions])))
    assert [prompt.answer for prompt in prompts] == ["12", "1,250", "-7"]
    scores = [[math_reward(solution, prompt.answer) for solution in solutions] for prompt in prompts]
    assert scores == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "problem": "b"}, "could be in question or problem. Set data.prompt_key"),
        ({"prompt": "a", "answer": "1", "target": "2"}, "could be in answer or target. Set data.answer_key"),
        ({"task": "a"}, "no prompt column; its columns are 'task'. Set data.prompt_key"),
        ({"question": "", "answer": "1"}, "the column 'question' is empty"),
    ],
)
def test_an_unclear_layout_names_the_key_to_set(write, load, row, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl: .*{message}"):
        load(write([row]))


def test_keys_choose_columns_and_follow_dotted_paths(write, load):
    path = write([{"question": "a", "task": {"text": "b"}, "answer": "1", "golds": ["2", "3"]}])
    [prompt] = load(path, prompt_key="task.text", answer_key="golds.1")
    assert (prompt.prompt, prompt.answer) == ("b", "3")
    assert load(path, answer_key="none")[0].answer is None


@pytest.mark.parametrize(("setting", "key"), [("prompt_key", "q"), ("answer_key", "a")])
def test_a_key_that_the_file_lacks_is_refused(write, load, setting, key):
    with pytest.raises(
        InputError, match=f"data.{setting}: .* no values in '{key}'; its columns are 'prompt'"
    ):
        load(write([{"prompt": "?"}]), **{setting: key})


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"images": [{"path": "a.png"}], "problem": "<image>Find x.", "answer": "3"},
        {**VERL, "videos": ["a.mp4"]},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]},
    ],
)
def test_a_row_with_media_is_refused(write, load, row, name):
    with pytest.raises(InputError, match=f"{name}, row 1: .*takes only text prompts"):
        load(write([row], name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": " "}, "no prompt in 'prompt'"),
        ({"prompt": 5}, "must be text or a list of messages"),
        ({"prompt": [{"from": "human", "value": "?"}]}, "needs a role"),
        ({"prompt": [{"role": "user"}]}, "needs text as its content"),
        ({"prompt": [SYSTEM]}, "no user message"),
        ({"prompt": [USER, {"role": "assistant", "content": "4"}]}, "ends with an assistant message"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"answer": None}, "no answer in 'answer'"),
        ({"answer": float("nan")}, "no answer in 'answer'"),
    ],
)
def test_a_bad_row_is_named_when_the_set_is_opened(write, load, change, message):
    good = {"prompt": "?", "answer": "1"}
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 2: .*{message}"):
        load(write([good, {**good, **change}]))
