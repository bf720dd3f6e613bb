"""The stop-string matcher against a search of the whole decoded text, for both usual kinds of tokenizer."""

import random
from functools import cache

import pytest
from pydantic import ValidationError
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rl_core.builtin.config import TransformersRolloutConfig
from rl_core.records import Request
from rl_core.stop_strings import StopMatcher

WORDS = [
    "</answer>",
    "</answer>.\n",
    "<answer>",
    " the",
    " end",
    "\n",
    "\n\n",
    " ",
    "答",
    "案",
    "🙂",
    "é",
    "<eot>",
]
STOPS = ["</answer>", "wer", "\n\n", " end", "the ", " ", "答案", "🙂🙂", "🙂\n", "é<", "<eot>", "eot> the"]


@cache
def tokenizer_of(kind):
    """Neither has a token for a character beyond ASCII, so those are split over byte tokens."""
    if kind == "byte-level":  # as Qwen's and Llama 3's
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(["<answer> the end</answer>.\n\n"], trainer)
    else:  # as Llama 2's and Mistral's
        merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "e"), ("<", "/"), (">", "."), ("e", "r")]
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁</>.answerthd", *map("".join, merges)]
        backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    backend.add_special_tokens(["<eot>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def watcher_for(matcher, stop, prompt=(0,), earlier=()):
    return matcher.watch(
        Request(0, (*prompt, *earlier), 99, 0, stop=tuple(stop), resumed_tokens=len(earlier))
    )


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_it_finds_the_token_that_a_search_of_the_whole_text_finds_wherever_the_pause_is(kind):
    tokenizer, rng, met = tokenizer_of(kind), random.Random(0), set()
    matcher = StopMatcher(lambda: tokenizer)
    texts = ["".join(rng.choices(WORDS, k=14)) for _ in range(40)] + ["é🙂é答🙂é🙂🙂\né答案<eot>the end"]
    for text in texts:
        ids = tokenizer.encode(text)
        prefixes = [tokenizer.decode(ids[:length]) for length in range(len(ids) + 1)]
        for stop in [*([each] for each in STOPS), rng.sample(STOPS, 3)]:
            end = next((n for n, prefix in enumerate(prefixes) if any(s in prefix for s in stop)), None)
            met.update(stop if end and len(stop) == 1 else ())
            for pause in range(max(0, end - 6), end) if end else (0, len(ids) // 2):
                found = watcher_for(matcher, stop, earlier=ids[:pause]).find(ids[pause:])
                assert found == (end and end - pause), (text, stop, pause)
    assert met == set(STOPS)


def test_the_prompt_does_not_count():
    tokenizer = tokenizer_of("byte-level")
    matcher, prompt = StopMatcher(lambda: tokenizer), tokenizer.encode("</answer> the end</ans")
    assert watcher_for(matcher, ["</answer>"], prompt).find(tokenizer.encode("wer>")) is None
    assert watcher_for(matcher, ["</answer>"], earlier=tokenizer.encode("</ans")).find(
        tokenizer.encode("wer>")
    )


def test_only_a_token_that_could_end_a_stop_string_is_decoded_and_never_the_whole_response():
    tokenizer, lengths = tokenizer_of("byte-level"), []

    class Counting(StopMatcher):
        def decode(self, ids):
            lengths.append(len(ids))
            return super().decode(ids)

    ids = tokenizer.encode((" the end" * 100 + "<answer>") * 5)
    assert watcher_for(Counting(lambda: tokenizer), ["</answer>"]).find(ids) is None
    assert len(lengths) == len(set(ids)) + 5 and max(lengths) < 20


def test_without_stop_strings_no_tokenizer_is_loaded():
    assert watcher_for(StopMatcher(lambda: pytest.fail("loaded")), []) is None


def test_a_lone_string_is_one_stop_string():
    assert TransformersRolloutConfig(stop="</answer>").stop == ["</answer>"]


@pytest.mark.parametrize(("stop", "words"), [([""], "at least 1"), (None, "in quotes"), ([2], "stop_ids")])
def test_what_is_no_text_is_refused(stop, words):
    with pytest.raises(ValidationError, match=words):
        TransformersRolloutConfig(stop=stop)
