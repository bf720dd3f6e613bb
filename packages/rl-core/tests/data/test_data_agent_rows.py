"""An agent's rows: rendered with its tools, and without a prompt if something else writes the question."""

import pytest

from rl_core.data import AgentRows, DataConfig, PromptSet
from rl_core.errors import InputError

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ tone }}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
)
WRITES_QUESTION = AgentRows(needs_prompt=False)
SYSTEM = {"role": "system", "content": "Be brief"}


def tool(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture
def prompts(tokenizer, write):
    def prompts(rows, agent, name="rows.jsonl", **settings):
        config = DataConfig(train=write(rows, name), **{"chat_template": TEMPLATE} | settings)
        return list(PromptSet(config, "train", tokenizer, agent=agent))

    return prompts


def test_the_agents_tools_replace_the_rows_and_count_towards_the_limit(prompts):
    rows = [{"prompt": "Q", "tools": [tool("own")], "chat_template_kwargs": {"tone": "!"}}]
    (prompt,) = prompts(rows, AgentRows([tool("add")]))
    assert (prompt.text, prompt.variables) == ("[add]!<user>Q\n<assistant>", {"tone": "!"})
    assert prompt.messages == [{"role": "user", "content": "Q"}]
    assert prompts(rows, AgentRows([tool("adds")]), max_prompt_tokens=prompt.tokens)[0].unfit == "too_long"
    assert prompts(rows, AgentRows())[0].text == "!<user>Q\n<assistant>"
    (single_turn,) = prompts(rows, None)
    assert (single_turn.text, single_turn.variables) == ("[own]!<user>Q\n<assistant>", {})


@pytest.mark.parametrize(
    ("row", "settings", "messages"),
    [
        ({"seed": 1}, {}, []),
        ({"seed": 1}, {"system_prompt": "Be brief"}, [SYSTEM]),
        ({"seed": 1, "system": "Be brief"}, {}, [SYSTEM]),
        ({"prompt": ""}, {}, []),
        ({"prompt": [SYSTEM]}, {}, [SYSTEM]),
        ({"prompt": [SYSTEM, {"role": "user", "content": ""}]}, {}, [SYSTEM]),
        ({"input": [1, 2], "": 0}, {"prompt_key": "none"}, []),
        ({"prompt": "Q"}, {}, [{"role": "user", "content": "Q"}]),
    ],
)
def test_a_row_needs_no_prompt_if_the_agent_writes_the_question(prompts, row, settings, messages):
    (prompt,) = prompts([row], WRITES_QUESTION, **settings)
    assert (prompt.messages, prompt.fields, prompt.unfit) == (messages, row, None)
    assert prompt.ids


@pytest.mark.parametrize(
    "table", ["seed,size\n1,2\n", "seed;size\n1;2\n", ",seed,size\n0,1,2\n", "Games,\nseed,size\n1,2\n"]
)
def test_a_table_without_prompts_has_its_header_found(prompts, table):
    (prompt,) = prompts(table, WRITES_QUESTION, "rows.csv")
    assert (prompt.fields["seed"], prompt.fields["size"]) == ("1", "2")


@pytest.mark.parametrize(
    ("row", "agent", "settings", "problem"),
    [
        ({"seed": 1}, AgentRows([tool("add")]), {}, "found no prompt column"),
        ({"seed": 1}, WRITES_QUESTION, {"prompt_key": "task"}, "no values in 'task'"),
        ({"seed": 1}, WRITES_QUESTION, {"suffix": "Go"}, "row 1: the row has no prompt, so data.suffix"),
        ({"prompt": "<user>Q\n<assistant>"}, AgentRows(), {}, "row 1: .*through the chat template already"),
        ({"prompt": "Q"}, AgentRows(), {"chat_template": "none"}, "no chat template"),
        ({"prompt": "Q"}, AgentRows([tool("add")]), {"chat_template": "auto"}, "data.chat_template_file"),
    ],
)
def test_what_an_agent_cannot_use_is_refused(prompts, row, agent, settings, problem):
    with pytest.raises(InputError, match=problem):
        prompts([row], agent, **settings)
