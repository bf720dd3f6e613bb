"""Reading calls and reasoning from a turn's text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core.agents.formats import CALL_READERS, REASONING_TAGS, parse_turn

THINK = REASONING_TAGS[0]


def tools(**properties):
    return [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]


TOOLS = tools(a={"type": "integer"}, s={"type": "string"})


def read(call_format, text, schemas=TOOLS):
    turn = parse_turn(text, call_format, schemas, THINK)
    return turn.content, [(call.name, "malformed" if call.problem else call.arguments) for call in turn.calls]


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def harmony(body):
    return f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{body}"


GOOD = {
    "hermes": hermes('{"name": "f", "arguments": {"a": 1}}'),
    "qwen3_coder": xml("<parameter=a>\n1\n</parameter>\n"),
    "glm": "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
    "llama3": '{"name": "f", "parameters": {"a": 1}}',
    "gpt_oss": harmony('{"a": 1}'),
}


@pytest.mark.parametrize(
    ("call_format", "text", "arguments"),
    [
        *((name, text, {"a": 1}) for name, text in GOOD.items()),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}', {"a": 1}),
        ("hermes", hermes(json.dumps({"name": "f", "arguments": '{"a": 1}'})), {"a": 1}),
        ("hermes", hermes('{"name": "f"}'), {}),
        ("hermes", hermes('{"name": "f", "arguments": {"s": "a\n</tool_call>"}}'), {"s": "a\n</tool_call>"}),
        ("qwen3_coder", xml("<parameter=s>\n  if a:\n\tb\n\n</parameter>\n"), {"s": "  if a:\n\tb\n"}),
        ("qwen3_coder", xml("<parameter=s>\n</tool_call>\n</parameter>\n"), {"s": "</tool_call>"}),
        ("qwen3_coder", xml("<parameter=s>\n\n</parameter>\n"), {"s": ""}),
        ("glm", "<tool_call>f\n</tool_call>", {}),
        ("llama3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', {}),
        ("gpt_oss", " to=functions.f<|channel|>commentary json<|message|>{}", {}),
    ],
)
def test_a_call_is_read(call_format, text, arguments):
    assert read(call_format, text) == ("", [("f", arguments)])


@pytest.mark.parametrize(
    ("call_format", "text", "name"),
    [
        ("hermes", hermes('{"name": "f", "arguments": {"a": }}'), "f"),
        ("hermes", hermes('{"name": "f", "arguments": [1]}'), "f"),
        ("hermes", hermes('{"name": "f", "a": 1}'), "f"),
        ("hermes", hermes('{"name": "f", "arguments": {}} and so on'), "f"),
        ("hermes", hermes('{"name": "f", "arguments": {"a": NaN}}'), "f"),
        ("hermes", hermes('{"name": "f", "arguments": {"s": "\\ud800"}}'), "f"),
        ("hermes", hermes('{"name": "f", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}"), "f"),
        pytest.param("hermes", hermes("[" * 100_000), "", id="deep"),
        ("hermes", hermes('{"name": "<|im_end|>", "arguments": {}}'), ""),
        ("hermes", hermes("7"), ""),
        ("qwen3_coder", xml("<parameter=a>\n1\n<parameter=s>\nx\n</parameter>\n"), "f"),
        ("qwen3_coder", hermes('{"name": "f"}'), ""),
        ("glm", "<tool_call>f<arg_key>a</arg_key>1</tool_call>", "f"),
    ],
)
def test_a_malformed_call_stays_in_the_text_and_spares_the_others(call_format, text, name):
    good = ("f", {"a": 1})
    turn = f"Well.\n{GOOD[call_format]}{text}{GOOD[call_format]}"
    assert read(call_format, turn) == (f"Well.\n{text}", [good, (name, "malformed"), good])


@pytest.mark.parametrize("call_format", GOOD)
def test_a_call_that_was_cut_off_is_never_read_with_other_arguments(call_format):
    text = GOOD[call_format]
    found = [call for end in range(len(text)) for call in read(call_format, text[:end])[1]]
    assert ("f", "malformed") in found
    assert all(call[1] == "malformed" or call == ("f", {"a": 1}) for call in found)


@pytest.mark.parametrize("call_format", GOOD)
def test_without_tools_nothing_is_a_call(call_format):
    content = '{"a": 1}' if call_format == "gpt_oss" else GOOD[call_format]
    assert read(call_format, GOOD[call_format], ()) == (content, [])


def test_llama_tells_calls_from_answers_in_json():
    for answer in ('{"answer": 4}', '{"name": "Ada", "born": 1815}', "{4, 5}", 'Use {"name": "f"}'):
        assert read("llama3", answer) == (answer, [])
    assert read("llama3", f"{GOOD['llama3']}; {GOOD['llama3']}") == ("", [("f", {"a": 1})] * 2)
    assert read("llama3", "<|python_tag|>print(1)") == ("print(1)", [("", "malformed")])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "false", False),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string", "nullable": True}, "12", "12"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({}, "words", "words"),
    ],
)
def test_untyped_arguments_are_cast_by_the_schema(schema, text, value):
    for call_format, call in (
        ("qwen3_coder", xml(f"<parameter=x>\n{text}\n</parameter>\n")),
        ("glm", f"<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>{text}</arg_value>\n</tool_call>"),
    ):
        assert repr(read(call_format, call, tools(x=schema))[1]) == repr([("f", {"x": value})])


@pytest.mark.parametrize(
    ("opening", "text", "reasoning", "content", "calls"),
    [
        ("", "<think>\nr\n</think>\n\na", "r", "a", 0),
        ("<think>\n", "r</think>a", "r", "a", 0),
        ("<think>\n", "cut off", "cut off", "", 0),
        ("<think>\n\n</think>\n\n", "a</think>", "", "a</think>", 0),
        ("", f"<think>{GOOD['hermes']}</think>a", GOOD["hermes"], "a", 0),
        ("<think>\n", f"r\n{GOOD['hermes']}", "r", "", 1),
    ],
)
def test_reasoning_is_split_out(opening, text, reasoning, content, calls):
    turn = parse_turn(text, "hermes", TOOLS, THINK, opening)
    assert (turn.reasoning, turn.content, len(turn.calls)) == (reasoning, content, calls)


def test_gpt_oss_has_reasoning_text_and_a_call_in_one_turn():
    messages = ["<|channel|>analysis<|message|>r", "<|channel|>commentary<|message|>Wait.", GOOD["gpt_oss"]]
    turn = parse_turn("<|end|><|start|>assistant".join(messages), "gpt_oss", TOOLS)
    assert (turn.reasoning, turn.content, [call.arguments for call in turn.calls]) == (
        "r",
        "Wait.",
        [{"a": 1}],
    )


_PIECES = """<tool_call> </tool_call> <function=f> </function> <parameter=a> </parameter> <arg_key> </arg_key>
<arg_value> </arg_value> <|python_tag|> <|channel|> <|message|> <|start|>assistant to=f analysis <think>
</think> {"name": "f" ,"arguments": { } [ ] 1 f ;""".split()  # noqa: SIM905


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*_PIECES, *GOOD.values(), "\n", " "]), max_size=12).map("".join))
def test_any_text_gives_a_turn_that_json_can_hold(text):
    for call_format in (*CALL_READERS, "gpt_oss"):
        turn = parse_turn(text, call_format, TOOLS, THINK)
        assert 0 <= turn.answer_start <= len(text)
        assert all(call.problem or (call.name and json.dumps(call.arguments)) for call in turn.calls)
