"""Telling a model's reasoning from the reply that follows it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HEADER_END = r"(?:[^<]|<\|constrain\|>)*+(?:<\|message\|>)?"
# The opening and the closing tag with which each family marks its reasoning.
_FAMILIES = (
    (r"<(?:\w+[:_])?think>", r"</(?:\w+[:_])?think>"),  # most; Seed-OSS writes <seed:think>
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),  # Kimi-VL
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command A
    (r"<\|channel>(?:thought\b)?", r"<channel\|>"),  # Gemma 4
    (  # gpt-oss, where all is reasoning but the final channel
        rf"<\|channel\|>(?!final){_HEADER_END}",
        rf"(?:<\|end\|>\s*)?(?:<\|start\|>assistant)?<\|channel\|>final{_HEADER_END}",
    ),
)
# What prompts and fine-tunes ask for. It is reasoning too, but no way to write `<think>`.
_ASKED_FOR = (
    (r"<(?:thinking|thought|reasoning)>", r"</(?:thinking|thought|reasoning)>"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
)
_CHANNEL_TOKENS = frozenset({"<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"})
_MESSAGE_END = re.compile(r"<\|(?:end|return)\|>\s*$")
_ASSISTANT = re.compile(r"assistant\W*$", re.IGNORECASE)


def _tags(pairs: Sequence[tuple[str, str]]) -> re.Pattern[str]:
    openings, closings = zip(*pairs, strict=True)
    return re.compile(f"(?P<opening>{'|'.join(openings)})|{'|'.join(closings)}")


_THINK_TAG, _TAG = _tags(_FAMILIES), _tags((*_FAMILIES, *_ASKED_FOR))


def reply_of(response: str) -> str:
    """The response without its reasoning. It is empty if the first reasoning never ends."""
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
    """With `<think>` and `</think>` in place of the family's own tags."""
    return _THINK_TAG.sub(
        lambda tag: "<think>" if tag["opening"] else "</think>", _MESSAGE_END.sub("", response)
    )


def with_opening(prompt: str, response: str) -> str:
    """The response from the start of its reasoning, which many templates put at the end of the prompt."""
    *_, tag = None, *_TAG.finditer(prompt)
    again = _TAG.match(response.lstrip())
    if tag is None or not tag["opening"] or (again and again["opening"]):
        return response
    begun = prompt[tag.end() :]
    # Text after the tag is the start of the model's turn only in that turn. Elsewhere it is an instruction.
    in_turn = "<" not in begun and _ASSISTANT.search(prompt[max(0, tag.start() - 30) : tag.start()])
    return tag[0] + begun + response if in_turn or not begun.strip() else response


class TagDecoder:
    """Decodes responses without special tokens, but for the tags that a verifier has to see."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, patterns: Sequence[str] = ()) -> None:
        """Those are reasoning tags, pairs such as `<answer>` and `</answer>`, and any in `patterns`."""
        self._tokenizer = tokenizer
        special = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        spelt = "\n".join(patterns).replace("\\", "")
        closings = [text for text in special if re.fullmatch(r"</\w{2,}>", text)]
        tags = {text for text in special if _TAG.fullmatch(text) or text in spelt}
        tags.update(closings, (text.replace("/", "") for text in closings))
        if "<|channel|>" in special:  # to other families, <|end|> is the end of the turn
            tags |= _CHANNEL_TOKENS
        tags -= {tokenizer.eos_token, tokenizer.pad_token}
        self._kept = {i for text, i in special.items() if text in tags}
        self._dropped = set(special.values()) - self._kept

    def decode(self, ids: Sequence[int]) -> str | None:
        """None if it holds no such tag, and so reads as it does without special tokens."""
        if self._kept.isdisjoint(ids):
            return None
        return str(self._tokenizer.decode([i for i in ids if i not in self._dropped]))
