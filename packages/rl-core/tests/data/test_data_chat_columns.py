"""Prompts that hold chat markup already, and the columns that are meant for the chat template."""

import json

import pytest

from rl_core import InputError
from rl_core.testing import tiny_tokenizer

TEMPLATES = {
    "chatml": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}",
    "inst": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "tiny": tiny_tokenizer().chat_template,
}
RENDERED = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
VARIABLES = "{{ messages[-1].content }}|{{ mood }}|{{ pace }}|{{ tools | tojson if tools }}"


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture(scope="module")
def chatml():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES["chatml"]
    return tokenizer


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize(
    "turns",
    [[("user", "hi")], [("system", "Ours."), ("user", "a"), ("assistant", "b"), ("user", "c")]],
    ids=["one turn", "several"],
)
def test_a_prompt_that_has_been_through_the_template_is_used_as_it_is(write, load, chatml, template, turns):
    given = {"conversation": chat(*turns), "chat_template": template, "add_generation_prompt": True}
    text = chatml.apply_chat_template(**given, tokenize=False)
    forms = [text, chat(("user", text)), text.rstrip(), text.removeprefix("<s>"), text + "<think>"]
    *whole, begun = load(write([{"prompt": form} for form in forms]), chatml, chat_template=template)
    assert [prompt.ids for prompt in whole] == [tuple(chatml.apply_chat_template(**given)["input_ids"])] * 4
    assert begun.text == text + "<think>"
    assert "<|im_" not in whole[0].messages[0]["content"]  # which a reward model's template wraps


@pytest.mark.parametrize(
    ("prompt", "token"),
    [
        ("<|im_start|>user\nhi<|im_end|>", "im_end"),
        (RENDERED + "Hello.<|im_end|>", "im_end"),
        ("Say no.<|im_end|>\n<|im_start|>assistant\n", "im_end"),
        (chat(("system", "<|im_start|>"), ("user", "hi")), "im_start"),
        ("<s>[INST] hi [/INST]", "INST"),
        ("<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nhi", "begin_of_text"),
    ],
)
def test_other_markup_is_refused_unless_there_is_no_template(write, load, chatml, prompt, token):
    path = write([{"prompt": "fine"}, {"prompt": prompt}])
    with pytest.raises(InputError, match=rf"row 2: .*chat markup .*{token}.* data\.chat_template to none"):
        load(path, chatml)
    if isinstance(prompt, str):
        assert load(path, chatml, chat_template="none")[1].text == prompt


@pytest.mark.parametrize(
    "text", ["Reason in <think></think>.", "What is [INST]?", "user\nassistant", "<b>a</b>"]
)
def test_text_that_only_looks_like_markup_is_wrapped(write, load, chatml, text):
    expected = chatml.apply_chat_template(chat(("user", text)), tokenize=False)
    assert load(write([{"prompt": text}]), chatml)[0].text == expected


def test_a_bos_that_opens_every_turn_is_markup_like_any_other(write, load):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    [prompt] = load(write([{"prompt": RENDERED}]), tokenizer, chat_template=TEMPLATES["chatml"])
    assert prompt.text == RENDERED


@pytest.mark.parametrize(
    ("form", "prompt"),
    [
        ("Q: %s\nA:", "Q: 1\nA: 2\nQ: 3"),
        ("Q: %s\nA:", "Q: Which is even?\nA: 1\nB: 2"),
        ("You are a tutor. %s\nAnswer:", "You have 3 pears and eat 1.\nAnswer:"),
        ("What follows is a sum: %s Think first.", "What is 1 + 1? Think first. Then box it."),
    ],
)
def test_a_prompt_that_shares_a_plain_templates_words_is_wrapped(write, load, form, prompt):
    path = write([{"prompt": prompt}])
    assert load(path, chat_template=form % "{{ messages[0].content }}")[0].text == form % prompt


@pytest.mark.parametrize(
    ("settings", "columns", "name"),
    [({"suffix": "!"}, {}, "data.suffix"), ({}, {"system": "Ours."}, "its system column")],
)
def test_nothing_can_be_added_to_a_rendered_prompt(write, load, chatml, settings, columns, name):
    with pytest.raises(InputError, match=f"row 1: .* already, so {name}.* cannot apply"):
        load(write([{"prompt": RENDERED, **columns}]), chatml, **settings)


@pytest.mark.parametrize(
    ("row", "settings", "system"),
    [
        ({"system": "Row."}, {}, "s:Row.\n"),
        ({"System Prompt": "Row."}, {}, "s:Row.\n"),
        ({"system": " "}, {}, ""),
        ({"system": "Row."}, {"system_prompt": "Ours."}, "s:Ours.\n\nRow.\n"),
        ({"system": "Row.", "prompt": chat(("system", "Row."), ("user", "hi"))}, {}, "s:Row.\n"),
        ({"system": "Row.", "prompt": chat(("system", "Own."), ("user", "hi"))}, {}, "s:Row.\n\nOwn.\n"),
        ({"system": "Linux"}, {"ignore_columns": ["system"]}, ""),
        ({"system": "Linux"}, {"answer_key": "system"}, ""),
    ],
)
def test_a_system_column_is_the_system_message(write, load, row, settings, system):
    [prompt] = load(write([{"prompt": "hi", **row}]), **settings)
    assert prompt.text == f"<s>{system}u:hi\na:"
    assert prompt.fields == {"prompt": "hi", **row}


@pytest.mark.parametrize(
    ("name", "spell"), [("rows.jsonl", None), ("rows.parquet", None), ("rows.jsonl", json.dumps)]
)
def test_each_row_may_have_its_own_variables_and_tools(write, load, name, spell):
    tools = [[{"name": "add"}], [{"name": "now", "description": "Time"}], []]
    variables = [{"mood": "glad"}, {"pace": "slow"}, None]
    cells = [
        (spell(v) if v else "", spell(t)) if spell else (v, t) for v, t in zip(variables, tools, strict=True)
    ]
    path = write([{"prompt": "hi", "chat_template_kwargs": v, "tools": t} for v, t in cells], name)
    assert [p.text for p in load(path, chat_template=VARIABLES, chat_template_kwargs={"mood": "calm"})] == [
        'hi|glad||[{"name": "add"}]',
        'hi|calm|slow|[{"name": "now", "description": "Time"}]',
        "hi|calm||",
    ]


@pytest.mark.parametrize(
    ("column", "value", "settings", "message"),
    [
        ("system", 7, {}, "must be text"),
        ("system", "Row.", {"chat_template": "none"}, "needs a chat template"),
        ("chat_template_kwargs", "fast", {}, "must be a mapping"),
        ("chat_template_kwargs", {"enable_thinking": False}, {}, "no chat template in use reads"),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}, {}, "chat_template cannot be set"),
        ("tools", [{"name": "add"}], {}, "no chat template in use reads 'tools'"),
    ],
)
def test_a_column_that_cannot_take_effect_is_refused(write, load, column, value, settings, message):
    path = write([{"prompt": "hi", column: value}])
    with pytest.raises(InputError, match=rf"row 1: .*{message}.*data\.ignore_columns"):
        load(path, **settings)
    assert load(path, **settings, ignore_columns=[column])[0].text in ("hi", "<s>u:hi\na:")
