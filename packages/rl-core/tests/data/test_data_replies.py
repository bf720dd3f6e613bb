"""The rows of sft and offline_dpo. In the expected text, what is trained on stands in «»."""

import json
import logging

import pytest
from tokenizers import AddedToken

from rl_core.data import AnyPromptSet, DataConfig, PreferenceSet, PromptStream, SftSet
from rl_core.errors import InputError
from rl_core.testing import tiny_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools|tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments|tojson }}{% endfor %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
FORGETS = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def reply(text):
    return [{"role": "assistant", "content": text}]


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.fixture
def rows(write, tokenizer):
    def rows(content, kind=SftSet, name="rows.jsonl", **settings):
        config = DataConfig(train=str(write(content, name)), **{"chat_template": TEMPLATE, **settings})
        return kind(config, "train", tokenizer)

    return rows


@pytest.fixture
def marked(tokenizer):
    def marked(row):
        samples = [group.pieces(response, tokenizer) for group in row.groups for response in group.responses]
        return ["".join(f"«{text}»" if trained else text for text, trained in sample) for sample in samples]

    return marked


ONE = "<s>u:q</s>\na:«x</s>»\n"
TWO = "<s>u:q</s>\na:«x</s>»\nu:r</s>\na:«y</s>»\n"
LAST = "<s>u:q</s>\na:x</s>\nu:r</s>\na:«y</s>»\n"
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "x"}]
CALLED = 'u:q</s>\na:«f{"n": 1}</s>»\nt:2</s>\na:«x</s>»\n'
RESULT = [{"role": "tool", "content": "2"}, *reply("x")]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": chat("q", "x", "r", "y"), "prompt": "q"}, {}, TWO),
        ({"Messages": json.dumps(chat("q", "x", "r", "y"))}, {}, TWO),
        ({"messages": chat("q", "x", "unanswered")}, {}, ONE),
        ({"messages": [*chat("q"), {**reply("x")[0], "weight": 0}, *chat("r", "y")]}, {}, LAST),
        ({"messages": reply("hi") + chat("q", "x")}, {}, "<s>a:hi</s>\nu:q</s>\na:«x</s>»\n"),
        ({"dialogue": chat("q", "x")}, {"prompt_key": "dialogue"}, ONE),
        ({"prompt": chat("q", "x", "r"), "completion": reply("y")}, {}, LAST),
        ({"prompt": chat("q"), "completion": reply("x") + chat("r", "y")}, {}, TWO),
        ({"prompt": chat("q"), "completion": "x"}, {}, ONE),
        ({"prompt": "q", "completion": " x"}, {}, "q« x</s>»"),
        ({"prompt": "q", "completion": 18.0}, {}, "q«18</s>»"),
        ({"prompt": "q", "completion": "x"}, {"text_as_messages": True}, ONE),
        ({"question": "q", "answer": "x"}, {"completion_key": "answer"}, ONE),
        ({"text": "abc"}, {}, "a«bc</s>»"),
        ({"text": "<s>abc</s>"}, {}, "<s>«abc</s>»"),
        ({"conversations": SHAREGPT, "system": "be"}, {}, "<s>s:be</s>\nu:q</s>\na:«x</s>»\n"),
        ({"instruction": "q", "input": "", "output": "x", "text": "unused"}, {}, ONE),
        ({"instruction": "q", "input": "i", "output": "x"}, {}, "<s>u:q\ni</s>\na:«x</s>»\n"),
        ({"instruction": "r", "output": "y", "history": [["q", "x"]]}, {}, LAST),
        ({"instruction": "q", "output": "x", "prompt": "Task: q. Output: x"}, {}, ONE),
        ({"instruction": "q", "input": "i", "output": "x"}, {"chat_template": "none"}, "q\ni«\nx</s>»"),
        (
            {"question": "q ", "answer": "x"},
            {"chat_template": "none", "completion_key": "answer"},
            "q «x</s>»",
        ),
        (
            {
                "messages": [
                    *chat("q"),
                    {"role": "assistant", "function_call": {"name": "f", "arguments": '{"n": 1}'}},
                    {"role": "function", "name": "f", "content": "2"},
                    *reply("x"),
                ],
                "functions": [{"name": "f"}],
            },
            {},
            '<s>[{"type": "function", "function": {"name": "f"}}]' + CALLED,
        ),
        (
            {"messages": chat("q", "x", "r", "y")},
            {"system_prompt": "be", "suffix": "so"},
            "<s>s:be</s>\nu:q</s>\na:«x</s>»\nu:r so</s>\na:«y</s>»\n",
        ),
        (
            {"messages": [*chat("q"), call({"n": 1}), *RESULT], "tools": [{"a": 1}]},
            {},
            '<s>[{"a": 1}]' + CALLED,
        ),
        ({"messages": [*chat("q"), call('{"n":1}'), *RESULT]}, {}, "<s>" + CALLED),
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": '{"name": "f", "arguments": {"n": 1}}'},
                    {"from": "observation", "value": "2"},
                    SHAREGPT[1],
                ],
                "tools": '[{"name": "f"}]',
            },
            {},
            '<s>[{"type": "function", "function": {"name": "f"}}]' + CALLED,
        ),
    ],
)
def test_each_sft_shape(rows, marked, name, row, settings, expected):
    assert marked(rows([row], name=name, **settings)[0]) == [expected]


TRIP, MESSAGE, MESSAGES = '{"from": "Paris"}', json.dumps(reply("hi")[0]), json.dumps(chat("hi"))


@pytest.mark.parametrize("text", [TRIP, MESSAGE, MESSAGES, MESSAGES[:-1]])
def test_alpacas_columns_and_plain_text_are_never_messages(rows, marked, text):
    row = {"instruction": text, "input": text, "output": text}
    assert marked(rows([row])[0]) == [f"<s>u:{text}\n{text}</s>\na:«{text}</s>»\n"]
    assert marked(rows([{"text": text}])[0]) == [f"{text[0]}«{text[1:]}</s>»"]
    assert rows([{**row, "input": ""}], AnyPromptSet)[0].text == f"<s>u:{text}</s>\na:"


@pytest.mark.parametrize("text", [TRIP, '[{"value": 3}]', '{"role": "user", "id": 1}', '[{"content": "a"}]'])
def test_json_is_text_unless_it_has_a_known_role_and_content(rows, marked, text):
    assert marked(rows([{"prompt": text, "completion": text}])[0]) == [f"{text}«{text}</s>»"]
    pair = rows([{"prompt": "q", "chosen": text, "rejected": "y"}], PreferenceSet)[0]
    assert marked(pair)[0] == f"q«{text}</s>»"


def test_other_columns_may_hold_messages_as_json(rows, marked):
    row = {"prompt": json.dumps(chat("q")), "completion": f"\n{reply('x')}"}
    assert marked(rows([row])[0]) == [ONE]
    with pytest.raises(InputError, match="'completion' must be text or a list of messages"):
        rows([{**row, "completion": json.dumps(reply("x"))[:-1]}])


TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    "tools",
    [[json.dumps(TOOL)], TOOL, json.dumps(TOOL), f"\n{json.dumps([TOOL])}", json.dumps([json.dumps(TOOL)])],
)
def test_each_spelling_of_tools_reaches_the_template(rows, marked, load, write, tools):
    start = f"<s>{json.dumps([TOOL])}u:q</s>\na:"
    for row in ({"messages": chat("q", "x")}, {"conversations": SHAREGPT}):
        assert marked(rows([{**row, "tools": tools}])[0]) == [f"{start}«x</s>»\n"]
    assert load(str(write([{"prompt": "q", "tools": tools}])), chat_template=TEMPLATE)[0].text == start


@pytest.mark.parametrize(
    "tools", [json.dumps([TOOL])[:-1], [TOOL, "g"], {"f": {}}, f"Tools: {TOOL}", [[TOOL]]]
)
def test_tools_that_are_not_clearly_schemas_are_refused(rows, marked, tools):
    data = [{"conversations": SHAREGPT, "tools": tools}]
    with pytest.raises(InputError, match=r"row 1: 'tools' must be a list of tool schemas.*ignore_columns"):
        rows(data)
    assert marked(rows(data, ignore_columns=["tools"])[0]) == [ONE]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, ["</s>"]),
        (TEMPLATE.replace("eos_token", "'<pad>' if m.tool_calls else '</s>'"), ["</s>", "<pad>"]),
        ("auto", []),
        ("none", []),
    ],
)
def test_the_tokens_that_end_a_turn_are_the_templates(rows, tokenizer, caplog, template, expected):
    found = rows([{"text": "abc"}], chat_template=template).end_of_turn_ids()
    assert found == set(tokenizer.convert_tokens_to_ids(expected)) and not caplog.text


def test_only_the_nulls_that_parquet_adds_to_arguments_are_removed(rows, marked):
    data = [{"messages": [*chat("q"), call(arguments)]} for arguments in ({"n": 1}, {"m": 2, "k": None})]
    assert 'f{"n": 1}' in marked(rows(data, name="rows.parquet")[0])[0]
    assert 'f{"m": 2, "k": null}' in marked(rows(data)[1])[0]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Export\n\nprompt,completion\r\nq, x\r\n", "q« x</s>»"),
        ("prompt, completion\nq, x\n", "q«x</s>»"),
        ("My texts\ntext\na, b\nc\n", "a«, b</s>»"),
        ("instruction;input;output\nq;;x\n", ONE),
    ],
)
def test_tables(rows, marked, table, expected):
    assert marked(rows(table, name="rows.csv")[0]) == [expected]


def test_a_turn_whose_reasoning_is_dropped_later_gets_its_own_sample(rows, marked):
    row = rows(
        [{"messages": chat("q", "why</think>x", "r", "y", "s", "so</think>z")}], chat_template=FORGETS
    )[0]
    assert len(row.groups) == 1
    assert marked(row) == [
        "<s>u:q</s>\na:«why</think>x</s>»",
        "<s>u:q</s>\na:x</s>\nu:r</s>\na:«y</s>»\nu:s</s>\na:«so</think>z</s>»\n",
    ]


def test_a_row_is_too_long_if_any_of_its_samples_is(rows):
    data = [{"messages": chat("q", "why " * 9 + "</think>x", "r", "y")}]
    row = rows(data, chat_template=FORGETS, max_tokens=30)[0]
    assert (row.unfit, row.tokens) == ("too_long", 54)


def test_a_call_that_the_template_leaves_out_is_refused(rows):
    twice = {"role": "assistant", "tool_calls": call({})["tool_calls"] * 2}
    template = TEMPLATE.replace("in m.tool_calls", "in m.get('tool_calls', [])[:1]")
    with pytest.raises(InputError, match="row 1: the chat template does not write every call"):
        rows([{"messages": [*chat("q"), twice]}], chat_template=template)[0]


def test_files_of_different_shapes_share_a_split(write, tokenizer, marked):
    files = [write([{"messages": chat("q", "x")}]), write("prompt,completion\nq,x\n", "more.csv")]
    config = DataConfig(train=list(map(str, files)), chat_template=TEMPLATE, text_as_messages=True)
    assert list(map(marked, SftSet(config, "train", tokenizer))) == [[ONE], [ONE]]


@pytest.mark.parametrize("strips", ["lstrip", "rstrip"])
def test_an_end_token_that_takes_in_white_space(write, strips):
    tokenizer, messages = tiny_tokenizer(), chat("q", "x", "r", "y")
    tokenizer.add_tokens([AddedToken("<end>", **{strips: True})])
    tokenizer.chat_template = TEMPLATE.replace("{{ eos_token }}", " <end>")
    (group,) = SftSet(DataConfig(train=str(write([{"messages": messages}]))), "train", tokenizer)[0].groups
    (response,) = group.responses
    assert [*group.prompt, *response.ids] == tokenizer.apply_chat_template(messages)["input_ids"]
    trained = [text.replace(" ", "") for text, is_trained in group.pieces(response, tokenizer) if is_trained]
    assert trained == ["x<end>", "y<end>"]


def test_a_system_message_that_moves_to_the_last_prompt_stays_in_each_context(rows, marked):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = rows([{"messages": chat("q", "x", "r", "y"), "system": "be "}], chat_template=template)[0]
    assert marked(row) == ["[be q]«x</s>»", "[q]x</s>[be r]«y</s>»"]


def test_a_template_without_an_end_token_trains_its_plain_ending_and_warns(rows, marked, caplog):
    with caplog.at_level(logging.WARNING):
        row = rows([{"messages": chat("q", "x", "r", "y")}], chat_template="auto")[0]
    assert marked(row) == ["<s>u:q\na:«x\n»u:r\na:«y\n»"]
    assert caplog.text.count("no token on which generation could stop") == 1


def test_reasoning_that_the_template_has_no_place_for_is_reported(rows, caplog):
    rows([{"messages": [*chat("q"), {**reply("x")[0], "reasoning_content": "why"}]}])[0]
    assert "reasoning is not trained on" in caplog.text


CHATS = ["<s>u:q</s>\na:«x</s>\n»", "<s>u:q</s>\na:«y</s>\n»"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "chosen": " x", "rejected": " y"}, ["q« x</s>»", "q« y</s>»"]),
        ({"chosen": "q is x", "rejected": "q is y"}, ["q is« x</s>»", "q is« y</s>»"]),
        ({"prompt": chat("q"), "chosen": reply("x"), "rejected": reply("y")}, CHATS),
        ({"chosen": chat("q", "x"), "rejected": chat("q", "y")}, CHATS),
        ({"chosen": [{**chat("q")[0], "id": 1}, *reply("x")], "rejected": chat("q", "y")}, CHATS),
        ({"prompt": chat("q"), "chosen": chat("q", "x"), "rejected": chat("q", "y")}, CHATS),
        (
            {"prompt": "q", "chosen": chat("q", "x"), "rejected": chat("q", "y"), "messages": chat("q", "x")},
            CHATS,
        ),
        ({"prompt": "q", "chosen": reply("x"), "rejected": reply("y")}, CHATS),
        ({"question": "q", "system": "", "chosen": "x", "rejected": "y"}, CHATS),
        (
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "y"}},
            CHATS,
        ),
    ],
)
def test_each_preference_shape(rows, marked, row, expected):
    pair = rows([row], PreferenceSet)[0]
    assert (len(pair.groups), marked(pair)) == (1, expected)


def test_text_as_messages_leaves_pairs_without_a_prompt_column_as_they_are(rows, marked):
    for chosen, rejected, expected in (
        (chat("q", "x"), chat("q", "y"), CHATS),
        ("q is x", "q is y", ["q is« x</s>»", "q is« y</s>»"]),
    ):
        pairs = rows([{"chosen": chosen, "rejected": rejected}], PreferenceSet, text_as_messages=True)
        assert marked(pairs[0]) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "", "chosen": "It is x", "rejected": "It is y"}, "'prompt' is empty"),
        ({"prompt": chat("r"), "chosen": chat("q", "x"), "rejected": chat("q", "y")}, "another prompt"),
    ],
)
def test_a_prompt_column_is_not_silently_replaced_by_the_shared_start(rows, row, cause):
    with pytest.raises(InputError, match=cause):
        rows([row], PreferenceSet)


def test_long_rows_and_equal_replies_are_dropped_and_counted(rows):
    data = [{"prompt": "q", "chosen": chosen, "rejected": "y"} for chosen in ("long", "y", "xxx")]
    stream = PromptStream(rows(data, PreferenceSet, max_tokens=5, shuffle=False), seed=0)
    (row,) = stream.draw(1)
    assert (row.tokens, row.cut, stream.dropped) == (5, False, {"too_long": 1, "same_replies": 1})
    with pytest.raises(InputError, match=r"data.max_tokens is 3, and none of 1 rows .* 6 to 6 tokens"):
        PromptStream(rows(data[:1], PreferenceSet, max_tokens=3), seed=0).draw(1)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (8, []),
        (9, ["<s>u:q</s>\na:«x»"]),
        (18, ["<s>u:q</s>\na:«x</s>»"]),
        (19, ["<s>u:q</s>\na:«x</s>»\nu:r</s>\na:«y»"]),
    ],
)
def test_a_cut_row_keeps_its_start_and_gains_no_end_token(rows, marked, limit, expected):
    row = rows([{"messages": chat("q", "x", "r", "y")}], max_tokens=limit, too_long="cut")[0]
    assert (marked(row), row.tokens, row.cut) == (expected, 21, bool(expected))
    assert row.unfit == (None if expected else "too_long")


def test_a_pair_is_cut_only_while_its_replies_still_differ(rows, marked):
    data = [{"prompt": "q", "chosen": chosen, "rejected": "ab"} for chosen in ("xyz", "abc")]
    kept, lost = rows(data, PreferenceSet, max_tokens=3, too_long="cut")
    assert (marked(kept), lost.unfit) == (["q«xy»", "q«ab»"], "too_long")


def test_huge_text_is_tokenised_only_at_its_start(rows, marked):
    huge = "z" * 300_000
    data = [{"messages": chat("q", "x", huge, "y")}, {"messages": chat(huge, "x")}]
    kept, lost = rows(data, max_tokens=50, too_long="cut")
    assert (marked(kept), lost.unfit) == (["<s>u:q</s>\na:«x</s>»"], "too_long")
    assert lost.tokens < len(huge)


def test_a_stream_resumes_at_the_same_row(rows):
    data = rows([{"text": f"row {number}"} for number in range(7)])
    stream, resumed = PromptStream(data, seed=3), PromptStream(data, seed=3)
    stream.draw(5)
    resumed.restore(json.loads(json.dumps(stream.state())))
    assert resumed.draw(6) == stream.draw(6)


@pytest.mark.parametrize(
    ("kind", "row", "text", "answer"),
    [
        (SftSet, {"messages": chat("q", "x", "r", "y")}, "<s>u:q</s>\na:x</s>\nu:r</s>\na:", "y"),
        (SftSet, {"messages": chat("q", "x"), "answer": 4}, "<s>u:q</s>\na:", "4"),
        (SftSet, {"prompt": "q", "completion": " so #### 4"}, "q", "4"),
        (PreferenceSet, {"chosen": chat("q", "x"), "rejected": chat("q", "y")}, "<s>u:q</s>\na:", "x"),
    ],
)
def test_prompts_for_generation_are_those_that_training_has(rows, kind, row, text, answer):
    prompts = rows([row], kind).prompts()
    assert (prompts[0].text, prompts[0].answer) == (text, answer)


@pytest.mark.parametrize(
    ("row", "settings", "text"),
    [
        ({"instruction": "q", "input": "i", "output": "x", "prompt": "q i x"}, {}, "u:q\ni"),
        ({"instruction": "q", "input": "i"}, {}, "u:q\ni"),
        ({"instruction": "q", "input": "i", "output": "x"}, {"prompt_key": "instruction"}, "u:q\ni"),
        ({"messages": chat("q", "x", "r", "y")}, {}, "u:q</s>\na:x</s>\nu:r"),
        ({"messages": chat("q", "x", "r")}, {}, "u:q</s>\na:x</s>\nu:r"),
        ({"messages": [*chat("q"), call('{"n":1}'), *RESULT]}, {}, 'u:q</s>\na:f{"n": 1}</s>\nt:2'),
        ({"conversations": SHAREGPT}, {}, "u:q"),
        ({"prompt": "q", "completion": "x"}, {}, "u:q"),
        ({"question": "q"}, {}, "u:q"),
    ],
)
def test_a_file_of_any_shape_gives_its_prompts(rows, row, settings, text):
    assert rows([row], AnyPromptSet, **settings)[0].text == f"<s>{text}</s>\na:"


def test_plain_text_has_no_prompts(rows):
    with pytest.raises(InputError, match="no prompt to generate from"):
        rows([{"text": "abc"}]).prompts()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat("q")}, "no assistant message"),
        ({"messages": reply("x")}, "no assistant message"),
        ({"messages": chat("q", " ")}, "assistant message is empty"),
        ({"messages": chat("q", 7)}, "needs text"),
        ({"messages": chat("q", "x") + reply("y")}, "follow each other"),
        ({"messages": chat("q", "x</s>")}, "holds </s>"),
        ({"messages": chat("q", [{"type": "image"}])}, "only text"),
        ({"messages": [{"from": "narrator", "value": "x"}]}, "needs a role"),
        ({"messages": [*chat("q"), {**call({}), "function_call": {"name": "g"}}]}, "has both"),
        ({"messages": [*chat("q"), call("{oops")]}, "not valid JSON"),
        ({"messages": [*chat("q"), {"role": "assistant", "tool_calls": [7]}]}, "name of a function"),
        ({"messages": [*chat("q"), {**reply("x")[0], "weight": 0.5}]}, "weight must be 0 or 1"),
        ({"messages": "[{'role': 'user'"}, "must be a list of messages"),
        ({"text": "of another shape"}, "'messages' is empty"),
        ({"chosen": chat("q", "x"), "rejected": chat("r", "y")}, "do not start with the same prompt"),
        (
            {"chosen": chat("q", "x", "r", "y"), "rejected": chat("q", "x", "s", "y")},
            "with an assistant message",
        ),
        ({"chosen": chat("q", "x"), "rejected": "y"}, "both be text"),
        ({"chosen": chat("q", "x")}, "'rejected' is empty"),
    ],
)
def test_a_bad_row_is_named_or_dropped(rows, row, cause):
    kind = PreferenceSet if "chosen" in row else SftSet
    good = (
        {"chosen": chat("q", "x"), "rejected": chat("q", "y")}
        if "chosen" in row
        else {"messages": chat("q", "x")}
    )
    with pytest.raises(InputError, match=rf"rows.jsonl, row 2: .*{cause}.*data.bad_rows to drop"):
        list(rows([good, row], kind))
    assert [own.unfit for own in rows([good, row], kind, bad_rows="drop")] == [None, "bad_row"]


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"question": "q", "response": "x"}, {}, "'question', 'response'. Name others with data.prompt_key"),
        ({"question": "q", "response": "x"}, {"prompt_key": "question"}, "data.completion_key"),
        ({"prompt": "q", "completion": "x"}, {"completion_key": "reply"}, "no values in 'reply'"),
        ({"prompt": "q", "completion": "x"}, {"system_prompt": "be"}, "data.system_prompt cannot apply"),
        ({"text": "abc"}, {"chat_template": "none", "suffix": "so"}, "data.suffix cannot apply"),
        ({"text": "abc"}, {"text_as_messages": True}, "text_as_messages takes no effect"),
        ({"messages": chat("q", "x")}, {"chat_template": "none"}, "need a chat template"),
        ({"messages": [*chat("q"), call({})]}, {"chat_template": "auto"}, "does not write tool calls"),
        (
            {"messages": chat("q", "why</think>x")},
            {"chat_template": FORGETS.replace("loop.last", "false")},
            "does not write 'why'",
        ),
        (
            {"messages": chat("q", "x")},
            {"chat_template": "{% for m in messages %} {{ m.content }}{% endfor %}"},
            "could not learn to stop",
        ),
    ],
)
def test_settings_that_do_not_suit_the_rows_are_refused(rows, row, settings, cause):
    with pytest.raises(InputError, match=cause):
        list(rows([row], **settings))


@pytest.mark.parametrize(
    ("setting", "refused", "accepted"),
    [
        ({"max_tokens": 9}, ("prompts", True), ("preference", False)),
        ({"too_long": "cut"}, ("prompts", True), ("sft", False)),
        ({"completion_key": "a"}, ("preference", True), ("sft", False)),
        ({"max_prompt_tokens": 9}, ("sft", False), ("sft", True)),
        ({"answer_key": "a"}, ("preference", False), ("prompts", True)),
    ],
)
def test_a_key_without_effect_is_refused(setting, refused, accepted):
    config = DataConfig(train="rows.jsonl", **setting)
    config.check_keys(accepted[0], generates=accepted[1])
    with pytest.raises(ValueError, match=f"data.{next(iter(setting))} takes no effect"):
        config.check_keys(refused[0], generates=refused[1])
