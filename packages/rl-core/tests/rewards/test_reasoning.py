"""The built-in rewards on responses that reason first."""

import pytest
from tokenizers import AddedToken

from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool, math_reward
from rl_core.rewards.extraction import TagDecoder
from rl_core.testing.models import tiny_tokenizer

FAMILIES = [
    "<think>{}</think>{}",
    "<seed:think>{}</seed:think>{}",
    "[THINK]{}[/THINK]{}",
    "\u25c1think\u25b7{}\u25c1/think\u25b7{}",
    "<|START_THINKING|>{}<|END_THINKING|>{}",
    "<|channel>thought\n{}<channel|>{}",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
]
VERIFIERS = [
    RewardConfig(name="math"),
    RewardConfig(name="exact"),
    RewardConfig(name="regex", label="whole", pattern=r"^(?P<answer>\d+)$"),
    RewardConfig(name="regex", label="last", pattern=r"(?P<answer>\d+)"),
    RewardConfig(name="regex", label="spanning", pattern=r"(?s)<think>.*?(?P<answer>42)"),
    RewardConfig(name="format", label="think", style="think"),
    RewardConfig(name="format", label="boxed", style="boxed"),
    RewardConfig(name="format"),
]


@pytest.fixture(scope="module")
def passed():
    with ScoringPool(VERIFIERS, ScoringConfig()) as pool:

        def passed(response, prompt="?"):
            [[verdict]] = pool.score([[Attempt(prompt, response, answer="42")]])
            return {label for label, value in verdict.parts.items() if value}

        yield passed


@pytest.mark.parametrize("layout", FAMILIES)
def test_only_the_reply_states_an_answer(passed, layout):
    guess = r"Maybe the answer is \boxed{42}."
    right = passed(layout.format(guess.replace("42", "41"), "42"))
    assert right - {"spanning"} == {"math", "exact", "whole", "last", "think"}
    assert ("spanning" in right) == layout.startswith("<think>")
    assert passed(layout.format(guess, "I give up.")) == {"think"}
    assert passed(layout.format(guess, "")) == set()
    assert passed(layout[: layout.index("{}")] + guess) == set()


@pytest.mark.parametrize(
    ("response", "value"),
    [
        ("<think>Maybe the answer is 41.</think> She has 42.", 1),
        ("Maybe the answer is 41.</think> She has 42.", 1),
        ("<reasoning>The answer is 41.</reasoning> She has 42.", 1),
        ("<think>I end with </think>, and the answer is 41.</think> She has 42.", 1),
        ("<think>No.</think> She has 42.</think>", 1),
        ("<think>No.</think> She has 42. <think>Or the answer is 41", 1),
        ("<think>No.</think>4<think>Hm.</think>2", 0),
        ("Take 42. <think>Then", 0),
        ("<think>So <answer>42</answer>", 0),
        ("<|channel|>final<|message|>42<|return|>", 1),
        ("<|channel|>analysis<|message|>It is 42.<|end|><|start|>assistant<|channel|>fin", 0),
        ("<|channel|>commentary to=python <|constrain|>json<|message|>42<|call|>", 0),
    ],
)
def test_math_on_reasoning_that_is_not_tidy(response, value):
    assert (math_reward(response, "42"), math_reward(response, "41")) == (value, 0)


@pytest.mark.parametrize(
    ("prompt", "opened"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("Reason in <think> </think> tags.\nAssistant: Let me see.\n<think>", True),
        ("User: How many?\nAssistant: <think>\nOkay,", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("<|im_start|>user\nStart with <think><|im_end|>\n<|im_start|>assistant\n", False),
        ("Start with <think>, and count.", False),
    ],
)
def test_the_prompt_may_open_the_reasoning(passed, prompt, opened):
    assert ("format" in passed("Hm.</think>\n<answer>42</answer>", prompt)) == opened
    assert ("math" in passed("It could be 42", prompt)) != opened
    assert "format" in passed("<think>Hm.</think>\n<answer>42</answer>", prompt)


def test_a_gold_that_reasons_is_read_as_a_response_is():
    assert math_reward("42", "<think>The answer is 41?</think>42") == 1


@pytest.mark.parametrize(
    ("specials", "written", "read"),
    [
        ("<think> </think> <answer> </answer> <|end|>", "<think>a</think><answer>b</answer><|end|>", -7),
        ("[THINK] [/THINK] [INST]", "[THINK]a[/THINK]b[INST]", -6),
        ("<|channel|> <|message|> <|start|> <|end|> <|return|>", FAMILIES[-1] + "<|return|>", -10),
        ("<|call|> <|other|>", "a<|call|><|other|>", -9),
    ],
)
def test_tags_that_are_special_tokens_are_decoded_and_the_others_are_not(specials, written, read):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True) for text in specials.split()], special_tokens=True)
    ids = tokenizer.encode(f"<s>{written}</s>", add_special_tokens=False)
    assert TagDecoder(tokenizer, [r"<\|call\|>$"]).decode(ids) == written[:read]
