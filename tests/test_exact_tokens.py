"""An episode's tokens under the chat templates that the installed TRL bundles, against plain transformers."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
from chat_families import FAMILIES, FOLDER, template, tiny_tokenizer
from PIL import Image

from rl_core.agents.chat_format import ChatFormat
from rl_core.agents.conversation import Conversation
from rl_core.config import ModelConfig
from rl_core.data import AgentRows, DataConfig, PromptSet, SftSet
from rl_core.data.media import TextOnly
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import load_model_spec
from rl_multimodal.testing.models import tiny_media_model

EXAMPLE = Path(__file__).parents[1] / "packages/rl-launch/src/rl_launch/tools/init/files/tools.jinja"
PROPERTIES = {"a": {"type": "integer", "description": "A"}, "b": {"type": "boolean", "description": "B"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": PARAMETERS}}]
ADD = ("add", {"a": 41})


def user(content):
    return {"role": "user", "content": content}


def chat_format(tokenizer, **data):
    return ChatFormat(DataConfig(train="rows", **data), tokenizer, TextOnly(), frozenset())


@cache
def family_format(name):
    tokenizer = FAMILIES[name].tokenizer()
    return tokenizer, chat_format(tokenizer)


class Episode:
    """A tool loop that notes where a context does not extend the ids so far."""

    def __init__(self, tokenizer, form, tools=TOOLS, **variables):
        self.tokenizer, self.tools, self.variables = tokenizer, tools, variables
        self.conversation, self.messages = Conversation(form, variables), [user("Question")]
        self.context, self.rows = self.conversation.context(self.messages, tools), 1

    def turn(self, text, answer="Result"):
        """Sample `text` and answer it. `added` is then the text that follows it, if there was no fork."""
        sampled = self.tokenizer.encode(text)
        reply, held = self.conversation.reply(self.context, sampled, self.tools), (*self.context, *sampled)
        results = [
            {"role": "tool", "name": c.name, "tool_call_id": c.id, "content": answer} for c in reply.calls
        ]
        self.messages += [reply.message, *(results or [user(answer)])]
        self.context = self.conversation.context(self.messages, self.tools)
        self.rows += self.context[: len(held)] != held
        self.added = self.tokenizer.decode(self.context[len(held) :])
        return reply

    @property
    def text(self):
        return self.tokenizer.decode(self.context)

    def rendered(self, messages=None):
        messages = [
            m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m
            for m in messages or self.messages
        ]
        options = {"tools": self.tools or None, "add_generation_prompt": True, "return_dict": False}
        return tuple(self.tokenizer.apply_chat_template(messages, **options, **self.variables))


def start(name, **variables):
    return FAMILIES[name], Episode(*family_format(name), **variables)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_episode_in_the_templates_own_style_equals_its_rendering(name):
    (family, episode), (tokenizer, form) = start(name), family_format(name)
    assert (form.check_tools(TOOLS), form.stop_ids) == (family.call_format, family.stop_ids(tokenizer))
    assert episode.context == episode.rendered()
    for _ in range(2):
        reply = episode.turn(family.call(ADD))
        assert [(call.name, call.arguments, call.problem) for call in reply.calls] == [(*ADD, None)]
        assert (episode.context, episode.rows, reply.complete) == (episode.rendered(), 1, True)
    reply = episode.turn(family.answer("Answer"))
    reasoning = {"reasoning_content": "So"} if family.reasoning else {}
    assert reply.message == {"role": "assistant", "content": "Answer", **reasoning}
    # Each of these templates keeps reasoning after a result, and drops it after the user's next message.
    assert (episode.context, episode.rows) == (episode.rendered(), 2 if family.reasoning else 1)
    episode.turn(family.call(ADD))
    assert (episode.context, episode.rows) == (episode.rendered(), 2 if family.reasoning else 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_malformed_call_stays_and_gets_the_result_of_a_call(name):
    (family, episode), (_, sound) = start(name), start(name)
    text = family.call(ADD)
    reply = episode.turn(text[: text.index("41")] + family.call_end)
    sound.turn(text)
    assert "tool_calls" not in reply.message
    assert [(call.name, bool(call.problem)) for call in reply.calls] == [("add", True)]
    assert (episode.rows, episode.added) == (1, sound.added)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_without_its_end_token_gets_the_templates(name):
    family, episode = start(name)
    assert not episode.turn(family.call(ADD).removesuffix(family.call_end)).complete
    assert (episode.context, episode.rows) == (episode.rendered(), 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_special_token_text_in_a_result_stays_text(name):
    (family, episode), (_, harmless) = start(name), start(name)
    special = episode.tokenizer.get_added_vocab()
    episode.turn(family.call(ADD), "".join(special))
    harmless.turn(family.call(ADD))
    assert episode.text == episode.tokenizer.decode(episode.rendered())
    tags = [
        [token for token in ids if token in special.values()] for ids in (episode.context, harmless.context)
    ]
    assert tags[0] == tags[1]


def test_qwen_has_a_line_break_after_a_call_and_two_results_in_one_turn():
    family, episode = start("qwen3")
    episode.turn(family.call(ADD, ADD))
    block = "\n<tool_response>\nResult\n</tool_response>"
    assert episode.added == f"\n<|im_start|>user{block}{block}<|im_end|>\n<|im_start|>assistant\n"


def test_reasoning_that_the_prompt_opened_is_split_out():
    _, episode = start("qwen3_5")
    assert episode.text.endswith("<think>\n")
    assert episode.turn("r</think>a<|im_end|>").message == {
        "role": "assistant",
        "content": "a",
        "reasoning_content": "r",
    }


def test_a_sampled_false_is_not_rendered_again():
    family, episode = start("qwen3_5")
    assert episode.turn(family.call(("add", {"b": False}))).calls[0].arguments["b"] is False
    assert "<parameter=b>\nFalse" in episode.tokenizer.decode(episode.rendered())
    assert ("<parameter=b>\nfalse" in episode.text, episode.rows) == (True, 1)


def test_glm_has_the_next_turns_marker_once():
    family, episode = start("glm")
    episode.turn(family.call(ADD))
    assert (episode.rows, episode.text.count("<|observation|>")) == (1, 1)
    assert "<|observation|>" not in episode.added


def test_glm_keeps_a_system_message_after_a_turn():
    _, episode = start("glm")
    episode.turn("\n<think></think>\nAnswer")
    messages = [*episode.messages[:2], {"role": "system", "content": "Rule"}, user("Again")]
    assert episode.conversation.context(messages, TOOLS) == episode.rendered(messages)


def test_llama_may_end_with_its_other_token_and_make_two_calls():
    family, episode = start("llama3")
    call = family.write_call(*ADD)
    assert len(episode.turn(f"<|python_tag|>{call}; {call}<|eom_id|>").calls) == 2
    result = '<|start_header_id|>ipython<|end_header_id|>\n\n"Result"<|eot_id|>'
    assert (episode.rows, episode.added) == (
        1,
        f"{result * 2}<|start_header_id|>assistant<|end_header_id|>\n\n",
    )


@pytest.mark.parametrize(
    ("name", "variables", "text", "added"),
    [
        ("qwen3", {"enable_thinking": False}, "A<|im_end|>", "\n<|im_start|>user\n"),
        ("qwen3", {}, "<think>\n\n</think>\n\nA<|im_end|>", "\n<|im_start|>user\n"),
        ("qwen3_5", {}, "</think>\n\n A \n<|im_end|>", "\n<|im_start|>user\n"),
        ("qwen2_5", {}, "<think>r</think>A<|im_end|>", "\n<|im_start|>user\n"),
        ("glm", {"enable_thinking": False}, "\nA<|user|>", "\nResult/nothink"),
        ("gpt_oss", {}, "<|channel|>final<|message|>A<|return|>", "<|start|>user"),
    ],
)
def test_a_template_that_drops_no_text_does_not_fork(name, variables, text, added):
    _, episode = start(name, **variables)
    episode.turn(text)
    assert (episode.rows, episode.added[: len(added)]) == (1, added)


@pytest.mark.parametrize(
    ("name", "text"),
    [("gemma4_v5", "<|channel>thought\nr\n<channel|>a<turn|>"), ("deepseek_r1_distill", "r</think>a")],
)
def test_other_templates_drop_reasoning_too(name, text):
    tokenizer = tiny_tokenizer(template(name))
    episode = Episode(tokenizer, chat_format(tokenizer), ())
    assert episode.turn(text).message == {"role": "assistant", "content": "a", "reasoning_content": "r"}
    assert (episode.context, episode.rows) == (episode.rendered(), 2)


def test_the_example_gives_smollm2_tools_for_episodes_and_for_sft(tmp_path):
    tokenizer = tiny_tokenizer(template("smollm2"), eos="<|im_end|>")
    with pytest.raises(InputError, match=r"data\.chat_template_file.*--starter agent"):
        chat_format(tokenizer).check_tools(TOOLS)
    form = chat_format(tokenizer, chat_template_file=str(EXAMPLE))
    episode, call = Episode(tokenizer, form), '<tool_call>{"name": "add", "arguments": {"a": 41}}</tool_call>'
    turns = [f"{call}\n{call}<|im_end|>", "Answer<|im_end|>"]
    episode.turn(turns[0])
    context = episode.text
    episode.turn(turns[1])
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": episode.messages[:-1], "tools": TOOLS}))
    config = DataConfig(train=str(tmp_path / "rows.jsonl"), chat_template_file=str(EXAMPLE))
    (group,) = SftSet(config, "train", tokenizer)[0].groups
    pieces = group.pieces(group.responses[0], tokenizer)
    assert [text for text, trained in pieces if trained] == turns
    assert "".join(text for text, _ in pieces).startswith(context + turns[1])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_first_context_is_the_prompt_of_the_dataset(tmp_path, name):
    tokenizer, form = family_format(name)
    row = {"prompt": [user("One"), {"role": "assistant", "content": "Two"}, user("Use <think> tags")]}
    row |= {"system": "Rule", "chat_template_kwargs": {"enable_thinking": False} if name == "qwen3" else {}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    prompt = PromptSet(
        DataConfig(train=str(tmp_path / "rows.jsonl")), "train", tokenizer, agent=AgentRows(TOOLS)
    )[0]
    assert Conversation(form, prompt.variables, prompt.messages).context(prompt.messages, TOOLS) == prompt.ids


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    folder = tiny_media_model(tmp_path_factory.mktemp("vision") / "model")
    return load_model_spec(ModelConfig(path=str(folder)), Device())


@pytest.mark.parametrize(("name", "in_result"), [("qwen3_vl", True), ("qwen2_5", True), ("only_user", False)])
def test_images_get_placeholders_and_their_markers_in_text_do_not(tmp_path, vision_model, name, in_result):
    spec, tokenizer = vision_model
    source = template("qwen3_vl" if name == "only_user" else name)
    if name == "only_user":
        before, found, after = source.partition('message.role == "tool"')
        source = before + found + after.replace("<|vision_start|><|image_pad|><|vision_end|>", "")
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "See <image> here", "images": ["a.png"]}))
    config = DataConfig(train=str(tmp_path / "rows.jsonl"), chat_template=source, max_prompt_tokens=2000)
    media = spec.media.reader(config.media)
    prompt = PromptSet(config, "train", tokenizer, media, AgentRows(TOOLS))[0]
    messages = [{**m, "content": media.content(m["content"], typed=True)} for m in prompt.messages]
    conversation = Conversation(ChatFormat(config, tokenizer, media, spec.stop_ids), {}, messages)
    context = conversation.context(messages, TOOLS)
    assert tokenizer.decode(context).endswith(prompt.text)

    sampled = tokenizer.encode(
        FAMILIES["qwen2_5"].call(ADD, ADD).removesuffix("<|im_end|>"), add_special_tokens=False
    )
    reply = conversation.reply(context, sampled, TOOLS)
    shown = [{"type": "text", "text": "<image><|image_pad|>"}, {"type": "image"}]
    results = [{"role": "tool", "content": shown}, {"role": "tool", "content": "Last"}]
    added = conversation.context([*messages, reply.message, *results], TOOLS)[len(context) + len(sampled) :]
    (place,) = [place for place, token in enumerate(added) if token in media.placeholder_ids]
    assert "<image><|image_pad|>" in tokenizer.decode(added[:place])
    assert ("Last" in tokenizer.decode(added[place:])) == in_result


def test_a_vision_models_row_without_a_prompt_keeps_its_columns(tmp_path, vision_model):
    spec, tokenizer = vision_model
    (tmp_path / "rows.jsonl").write_text('{"seed": 1}')
    config = DataConfig(train=str(tmp_path / "rows.jsonl"))
    prompt = PromptSet(
        config, "train", tokenizer, spec.media.reader(config.media), AgentRows(needs_prompt=False)
    )[0]
    assert (prompt.messages, prompt.fields, prompt.unfit) == ([], {"seed": 1}, None)


@pytest.mark.parametrize("given", [{}, {"prompt": None}, {"prompt": [{"role": "system", "content": "Look"}]}])
def test_a_row_without_a_question_still_shows_its_media(tmp_path, vision_model, given):
    spec, tokenizer = vision_model
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({**given, "images": ["a.png"]}))
    config = DataConfig(train=str(tmp_path / "rows.jsonl"))
    media = spec.media.reader(config.media)
    prompt = PromptSet(config, "train", tokenizer, media, AgentRows(needs_prompt=False))[0]
    assert prompt.messages[-1] == user("<image>")
    assert media.placeholder_ids & set(prompt.ids) and prompt.fields.keys() == {*given, "images"}


def canonical_turn(episode, form, message):
    """The text after the header with which the template writes this message into the history."""
    before = episode.tokenizer.decode(episode.rendered([*episode.messages, message, user("Next")]))
    turn = before.rpartition("Next")[0]
    mark = turn.rindex("41" if "tool_calls" in message else message["content"])
    return turn[turn.rindex(form.header, 0, mark) + len(form.header) : form.turn_end.search(turn, mark).end()]


def survey(name):
    """The template's call format, or why it has none. An episode is checked under each that can be used."""
    tokenizer = tiny_tokenizer(template(name))
    form = chat_format(tokenizer)
    try:
        verdict, tools = form.check_tools(TOOLS), TOOLS
    except InputError as error:
        verdict, tools = "other format" if "none of the formats" in str(error) else "no tools", ()
    episode, call = Episode(tokenizer, form, tools), {"name": "add", "arguments": {"a": 41}}
    assert episode.context == episode.rendered()
    calling = {"role": "assistant", "content": "", "tool_calls": [{"id": "abcdefghi", "function": call}]}
    written = [user("Question")]
    for message in [calling] * bool(tools) + [
        {"role": "assistant", "content": text} for text in ("Uno", "Dos")
    ]:
        text = canonical_turn(episode, form, message)
        if "tool_calls" in message:
            text = text.replace("<|user|>", "<|observation|>")
        if episode.text.rstrip().endswith("<think>"):
            text = "</think>" + text.rpartition("</think>")[2]
        reply = episode.turn(text)
        assert [(c.name, c.arguments) for c in reply.calls] == [ADD] * ("tool_calls" in message)
        # What follows the turn is what the template writes after it.
        written += [message, episode.messages[-1]]
        assert tokenizer.decode(episode.rendered(written)).endswith(text[-4:] + episode.added)
        # The token that ends gpt-oss's answer in the history is not the one that it stops on.
        assert (reply.complete, episode.rows) == (name != "gptoss" or "tool_calls" in message, 1)
    return verdict


NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))


TAKE_ONLY_PARTS = [name for name in NAMES if re.fullmatch(r"idefics\d|llava_next|smolvlm", name)]
VERDICTS = {
    "hermes": r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_\w+_2507.*)?",
    "qwen3_coder": r"qwen3_(\d|coder).*|nemotron.*",
    "glm": r"glm.*|laguna.*",
    "llama3": r"llama3_[12]",
    "gpt_oss": r"gptoss",
    "other format": r"(deepseekv4|diffusion|gemma4|inkling|lfm2_2|lfm2_v2|mistral_[lm]|muse|olmo3_i).*",
    "no tools": r".*",
}


@pytest.mark.parametrize("name", sorted({*NAMES} - {*TAKE_ONLY_PARTS}))
def test_under_every_template_turns_without_reasoning_are_appended(name):
    assert survey(name) == next(verdict for verdict, names in VERDICTS.items() if re.fullmatch(names, name))


@pytest.mark.parametrize("name", TAKE_ONLY_PARTS)
def test_so_they_are_under_templates_that_take_only_parts(vision_model, name):
    config, tokenizer = DataConfig(train="rows"), tiny_tokenizer(template(name))
    form = ChatFormat(config, tokenizer, vision_model[0].media.reader(config.media), frozenset())
    episode = Episode(tokenizer, form, ())
    assert episode.turn(" Answer" + ("</s>" if name == "llava_next" else "<end_of_utterance>")).complete
    parts = [m | {"content": [{"type": "text", "text": m["content"].strip()}]} for m in episode.messages]
    assert episode.rows == 1
    assert episode.text.replace(" ", "") == tokenizer.decode(episode.rendered(parts)).replace(" ", "")
