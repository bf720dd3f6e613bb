"""The tokens that sft trains on, under every chat template that the installed TRL bundles.

DockRL ignores `{% generation %}` markers. The expected turns come from those that TRL's maintainers put in
each template's training variant, and the expected context from plain transformers.
"""

import json
import re
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from rl_core.config import ModelConfig
from rl_core.data import DataConfig, SftSet
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import load_model_spec
from rl_multimodal.testing.models import tiny_media_model

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TAKES_ONLY_PARTS = re.compile(r"(idefics\d|llava_next|smolvlm)(_training)?")
# These have no markers and no variant with markers.
UNMARKED = {
    name: ["<|tool_call>call:add_up{a:41}<tool_call|><turn|>", "Reply one<turn|>", "Reply two<turn|>"]
    for name in ("gemma4_v2", "gemma4_v6")
}

PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "integer", "description": "A"}},
    "required": ["a"],
}
TOOLS = [
    {"type": "function", "function": {"name": "add_up", "description": "Adds", "parameters": PARAMETERS}}
]


def conversation(*, tools, reasoning, name=""):
    """With the `name` of a template, as plain transformers must be given it for that one."""
    json_arguments = re.fullmatch(r"deepseekv3(_v[2456])?", name)

    def assistant(content, thought, **more):
        thoughts = {"reasoning_content": thought, "thinking": thought} if reasoning else {}
        return {"role": "assistant", "content": content, **thoughts, **more}

    function = {"name": "add_up", "arguments": '{"a": 41}' if json_arguments else {"a": 41}}
    use_of_tool = [
        assistant(
            "", "Thought zero", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}]
        ),
        {"role": "tool", "name": "add_up", "tool_call_id": "abcdefghi", "content": "Tool result"},
    ]
    return [
        {"role": "user", "content": "Question one"},
        *(use_of_tool if tools else []),
        assistant("Reply one", "Thought one"),
        {"role": "user", "content": "Question two"},
        assistant("Reply two", "Thought two"),
    ]


@cache
def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def render(name, messages, variables, **options):
    """The text, and the spans that the template's markers cover if they are asked for."""
    if TAKES_ONLY_PARTS.fullmatch(name):
        messages = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    texts, spans = render_jinja_template(
        [messages], chat_template=source(name), bos_token="<s>", eos_token="</s>", **variables, **options
    )
    return texts[0], spans[0] if spans else []


def split_at_turn(name, messages, variables):
    """The last message's generation prompt, as far as the finished turn agrees with it, and the rest."""
    before = messages[-2]["content"]
    prompt = render(name, messages[:-1], variables, add_generation_prompt=True)[0]
    earlier, _, opening = prompt.rpartition(before)
    rest = render(name, messages, variables)[0].rpartition(before)[2]
    shared = "".join(
        a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(opening, rest, strict=False))
    )
    shared = re.sub(r"<[^<>]*$", "", shared)  # not half of a tag
    return earlier + before + shared, rest.removeprefix(shared)


def with_markers(name):
    candidates = (name, f"{name}_training", re.sub(r"_v\d+$", "_training", name))
    return next(other for other in candidates if other in NAMES and "endgeneration" in source(other))


def marked_turn(name, messages, variables):
    """The last turn by TRL's markers, without what the generation prompt supplies or outer white space."""
    marked = with_markers(name)
    text, spans = render(marked, messages, variables, return_assistant_tokens_mask=True)
    supplied = len(text) - len(split_at_turn(marked, messages, variables)[1])
    turn = "".join(text[max(start, supplied) : end] for start, end in spans).strip()
    if name.startswith("phi"):  # TRL also marks the EOS that ends the whole conversation
        return turn.removesuffix("</s>").strip()
    if name.startswith("olmo3") and marked != name:  # the original ends its last turn with EOS
        return turn.replace("<|im_end|>", "</s>")
    if name.startswith("diffusion_gemma") and messages[-2]["role"] == "tool":
        return f"<|turn>model\n{turn}"  # there the generation prompt leaves the header to the model
    return turn


def turns_of(messages):
    return [messages[: i + 1] for i, message in enumerate(messages) if message["role"] == "assistant"]


@pytest.fixture(scope="module")
def samples_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    config = ModelConfig(path=str(tiny_media_model(folder / "model", "idefics3")))
    spec, media_tokenizer = load_model_spec(config, Device())
    alphabet = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}

    @lru_cache(maxsize=1)
    def tokenizer_for(name):
        """One token for each byte, and for each tag in the template."""
        tokenizer = media_tokenizer
        if not TAKES_ONLY_PARTS.fullmatch(name):
            backend = Tokenizer(models.BPE(alphabet, []))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        tokenizer.add_tokens(sorted({*re.findall(r"<[\w|/\uff5c\u2581]+>|\[/?[A-Z_]{4,}\]", source(name))}))
        tokenizer.chat_template = source(name)
        return tokenizer

    def samples_of(name, messages, variables):
        """Each sample as runs of (text, trained)."""
        config, tokenizer = DataConfig(train=str(folder / "rows.jsonl"), max_tokens=9000), tokenizer_for(name)
        media = spec.media.reader(config.media) if tokenizer is media_tokenizer else None
        Path(config.train).write_text(json.dumps({"messages": messages, "chat_template_kwargs": variables}))
        (group,) = SftSet(config, "train", tokenizer, media)[0].groups
        return [group.pieces(response, tokenizer) for response in group.responses]

    return samples_of


def variables_for(name, *, tools, reasoning):
    wanted = ({"tools": TOOLS} if tools else {}) | ({"enable_thinking": True} if reasoning else {})
    return {key: value for key, value in wanted.items() if re.search(rf"\b{key}\b", source(name))}


@cache
def writes_tool_use(name):
    """Whether plain transformers gets the call and its result out of the template."""
    form = {"tools": True, "reasoning": False}
    try:
        text = render(name, conversation(**form, name=name), variables_for(name, **form))[0]
    except Exception:  # templates refuse roles by raising
        return False
    return "41" in text.partition("Question one")[2] and "Tool result" in text


def check_turns(samples_of, name, **form):
    variables = variables_for(name, **form)
    samples = samples_of(name, conversation(**form), variables)
    found = [
        ("".join(text for text, _ in pieces[:place]), turn)
        for pieces in samples
        for place, (turn, trained) in enumerate(pieces)
        if trained
    ]
    found.sort(key=lambda pair: ("Question two" in pair[0], "Tool result" in pair[0]))
    expected = UNMARKED.get(name) or [
        marked_turn(name, turn, variables) for turn in turns_of(conversation(**form, name=with_markers(name)))
    ]
    assert [turn.lstrip() for _, turn in found] == expected

    for (context, turn), messages in zip(found, turns_of(conversation(**form, name=name)), strict=True):
        prompt, rest = split_at_turn(name, messages, variables)
        if name.startswith("glm") and with_markers(name) != name:  # it ends a turn by opening the next
            rest += "<|observation|>" if "tool_calls" in messages[-1] else "<|user|>"
        assert (context, turn) == (prompt, rest[: len(turn)])
    assert "".join(text for text, _ in samples[-1]) == prompt + rest


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_trained_once_in_the_context_of_generation(samples_of, name):
    if not writes_tool_use(name):
        form = {"tools": True, "reasoning": False}
        with pytest.raises(
            InputError, match=r"row 1: .*template (does not write tool calls|leaves out a tool)"
        ):
            samples_of(name, conversation(**form), variables_for(name, **form))
    for reasoning in (False, True):
        check_turns(samples_of, name, tools=writes_tool_use(name), reasoning=reasoning)


def test_the_manual_has_the_counts():
    right = sum(map(writes_tool_use, NAMES))
    manual = " ".join((Path(__file__).parents[1] / "docs/data.md").read_text().split())
    assert f"bundles {len(NAMES)} templates" in manual
    assert f"the mask is right for {right}. The other {len(NAMES) - right} " in manual
