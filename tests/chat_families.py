"""Tiny tokenizers with the real chat templates that TRL bundles, and turns as their models write them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
_TAGS = re.compile(r"<[\w|/\uff5c\u2581]+>|\[/?[A-Z_]{4,}\]|\[gMASK\]")


@cache
def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tiny_tokenizer(chat_template, *, eos="</s>", bos="<s>", more=()):
    """One token for each byte and for each tag in the template. As in Qwen's, only `<|...|>` are special."""
    alphabet = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token="<|pad|>"
    )
    tags = sorted({*_TAGS.findall(chat_template), *more} - {eos, bos})
    tokenizer.add_tokens([tag for tag in tags if "|" in tag], special_tokens=True)
    tokenizer.add_tokens([tag for tag in tags if "|" not in tag])
    tokenizer.chat_template = chat_template
    return tokenizer


def _value(value):
    return value if isinstance(value, str) else json.dumps(value)


def _hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _xml(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{_value(v)}\n</parameter>\n" for key, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _glm(name, arguments):
    pairs = "".join(
        f"<arg_key>{k}</arg_key>\n<arg_value>{_value(v)}</arg_value>\n" for k, v in arguments.items()
    )
    return f"<tool_call>{name}\n{pairs}</tool_call>"


def _llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


def _harmony(name, arguments):
    return f" to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments)}"


@dataclass(frozen=True)
class Family:
    template_name: str
    call_format: str
    write_call: Callable[[str, dict], str]
    eos: str
    """The token that ends an answer."""
    call_end: str
    reasoning: str | None = None
    """How a turn opens, with {} for its reasoning, if the model reasons."""
    answer_start: str = ""
    more_tokens: tuple[str, ...] = ()

    def tokenizer(self):
        return tiny_tokenizer(template(self.template_name), eos=self.eos, more=self.more_tokens)

    def stop_ids(self, tokenizer):
        """The ids at which the family's models end a turn."""
        ends = {self.eos, self.call_end} | ({"<|eom_id|>"} & set(self.more_tokens))
        return frozenset(tokenizer.convert_tokens_to_ids(sorted(ends)))

    def call(self, *calls, reasoning="Hm"):
        """The text of a turn with these (name, arguments), end token included."""
        return self._opening(reasoning) + "\n".join(self.write_call(*call) for call in calls) + self.call_end

    def answer(self, text, reasoning="So"):
        return self._opening(reasoning) + self.answer_start + text + self.eos

    def _opening(self, reasoning):
        return self.reasoning.format(reasoning) if self.reasoning else ""


_END = "<|im_end|>"
FAMILIES = {
    "qwen2_5": Family("qwen2_5", "hermes", _hermes, _END, _END),
    "qwen3": Family("qwen3", "hermes", _hermes, _END, _END, "<think>\n{}\n</think>\n\n"),
    "qwen3_coder": Family("qwen3_coder", "qwen3_coder", _xml, _END, _END),
    "qwen3_5": Family("qwen3_5_think", "qwen3_coder", _xml, _END, _END, "{}\n</think>\n\n"),
    "llama3": Family("llama3_1", "llama3", _llama, "<|eot_id|>", "<|eot_id|>", more_tokens=("<|eom_id|>",)),
    "glm": Family("glm4moe", "glm", _glm, "<|user|>", "<|observation|>", "\n<think>{}</think>\n"),
    "gpt_oss": Family(
        "gptoss",
        "gpt_oss",
        _harmony,
        "<|return|>",
        "<|call|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        ("<|constrain|>",),
    ),
}
