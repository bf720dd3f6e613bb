"""Separating a model's reasoning from its final reply."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HEADER_END = r"(?:[^<]|<\|constrain\|>)*+(?:<\|message\|>)?"
# The opening and closing reasoning tags of each model family.
_MODEL_TAGS = (
    (r"<(?:\w+[:_])?think>", r"</(?:\w+[:_])?think>"),  # most; Seed-OSS writes <seed:think>
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),  # Kimi-VL
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command A
    (r"<\|channel>(?:thought\b)?", r"<channel\|>"),  # Gemma 4
    (  # gpt-oss: every channel except `final` is reasoning
        rf"<\|channel\|>(?!final){_HEADER_END}",
        rf"(?:<\|end\|>\s*)?(?:<\|start\|>assistant)?<\|channel\|>final{_HEADER_END}",
    ),
)
# Tags that prompts and fine-tunes ask for. They mark reasoning, but do not satisfy a `<think>` format.
_PROMPTED_TAGS = (
    (r"<(?:thinking|thought|reasoning)>", r"</(?:thinking|thought|reasoning)>"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
)
_CHANNEL_TOKENS = frozenset({"<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"})
_MESSAGE_END = re.compile(r"<\|(?:end|return)\|>\s*$")
_ASSISTANT = re.compile(r"assistant\W*$", re.IGNORECASE)


def _tag_pattern(pairs: Sequence[tuple[str, str]]) -> re.Pattern[str]:
    openings, closings = zip(*pairs, strict=True)
    return re.compile(f"(?P<opening>{'|'.join(openings)})|{'|'.join(closings)}")


_THINK_TAG, _TAG = _tag_pattern(_MODEL_TAGS), _tag_pattern((*_MODEL_TAGS, *_PROMPTED_TAGS))


def reply_of(response: str) -> str:
    """The response without its reasoning. It is empty if the first reasoning block is never closed."""
    reply, start, inside, closed = "", 0, False, False
    for tag in _TAG.finditer(response):
        if not inside:
            reply += response[start : tag.start()]
        start = tag.end()
        if tag["opening"]:
            inside = True
            continue
        # The prompt opened this reasoning, or an earlier closing tag was only mentioned in it.
        if not inside and (not closed or response[start:].strip()):
            reply = ""
        elif inside:
            reply += "\n"
        inside, closed = False, True
    if inside:
        return reply.strip() if closed else ""
    return _MESSAGE_END.sub("", reply + response[start:]).strip()


def with_think_tags(response: str) -> str:
    """Replace the model family's reasoning tags with `<think>` and `</think>`."""
    return _THINK_TAG.sub(
        lambda tag: "<think>" if tag["opening"] else "</think>", _MESSAGE_END.sub("", response)
    )


def with_opening(prompt: str, response: str) -> str:
    """Prepend the opening reasoning tag to the response, if the chat template put it in the prompt."""
    *_, tag = None, *_TAG.finditer(prompt)
    repeated = _TAG.match(response.lstrip())
    if tag is None or not tag["opening"] or (repeated and repeated["opening"]):
        return response
    prefill = prompt[tag.end() :]
    # Text after the tag is a prefill only in the assistant's turn. Elsewhere it is an instruction.
    in_turn = "<" not in prefill and _ASSISTANT.search(prompt[max(0, tag.start() - 30) : tag.start()])
    return tag[0] + prefill + response if in_turn or not prefill.strip() else response


class TagDecoder:
    """Decodes responses without special tokens, except the tags that verifiers need."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, patterns: Sequence[str] = ()) -> None:
        """Keep reasoning tags, pairs such as `<answer>` and `</answer>`, and any token in `patterns`."""
        self._tokenizer = tokenizer
        special = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        pattern_text = "\n".join(patterns).replace("\\", "")
        closings = [text for text in special if re.fullmatch(r"</\w{2,}>", text)]
        tags = {text for text in special if _TAG.fullmatch(text) or text in pattern_text}
        tags.update(closings, (text.replace("/", "") for text in closings))
        if "<|channel|>" in special:  # to other families, <|end|> is the end of the turn
            tags |= _CHANNEL_TOKENS
        tags -= {tokenizer.eos_token, tokenizer.pad_token}
        self._kept = {i for text, i in special.items() if text in tags}
        self._dropped = set(special.values()) - self._kept

    def decode(self, ids: Sequence[int]) -> str | None:
        """The decoded text, or None if `ids` has no such tag and ordinary decoding gives the same."""
        if self._kept.isdisjoint(ids):
            return None
        return str(self._tokenizer.decode([i for i in ids if i not in self._dropped]))
