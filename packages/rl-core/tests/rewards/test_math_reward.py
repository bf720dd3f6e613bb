from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core.rewards import math_reward

FILLER = " Let me check that with 7 apples and 12 pears, on day 3." * 8

RIGHT = [
    # Ways to write a number.
    ("#### 18.", "18"),
    ("#### 18.00", "18"),
    ("#### $18", "18"),
    ("####18", "18"),
    ("#### 1000", "1,000"),
    ("#### 1,234,567", "1234567"),
    ("#### -$5", "-5"),
    ("#### 007", "7"),
    ("#### 1e3", "1000"),
    ("#### 1 000", "1000"),
    ("#### 1234", "1.234E+03"),
    ("#### 12", "12.0"),
    ("#### 12", "\uff11\uff12"),
    ("#### -7", "\u22127"),
    ("#### 36/2", "18"),
    ("Answer: \u22123", "-3"),
    ("Answer: 0.5", r"\frac{1}{2}"),
    ("Answer: .5", "1/2"),
    ("Answer: 0.333333", "1/3"),
    ("Answer: 50%", "50"),
    ("Answer: 0.5", r"50\%"),
    ("Answer: 18km", "18"),
    ("Answer: 18 m", "18"),
    (r"\boxed{10{,}000}", "10000"),
    (r"\boxed{\$1,\!000}", "1000"),
    (r"\boxed{18 \text{ dollars}}", "18"),
    (r"\boxed{18 \text{ cm}^2}", "18"),
    (r"\boxed{90^\circ}", "90"),
    (r"\boxed{-\dfrac{3}{4}}", "-0.75"),
    # Ways to state it.
    (r"\boxed{18} and again \boxed{18}", "18"),
    (r"\boxed{18}\boxed{18}", "18"),
    ("**Answer:** 34", "34"),
    ("**Answer**: **34**\nChecked in 2 ways.", "34"),
    ("The answer is *34*.", "34"),
    ("The answer is -3.", "-3"),
    ("The answer is 18!", "18"),
    ("The answer is:\n\n18\n\nThat took 3 steps.", "18"),
    ("The answer is $18$, as 3 checks show.", "18"),
    ("The answer is 18 dollars for 3 days.", "18"),
    ("The answer is 18 a day.", "18"),
    ("The answer is 18 (from 3 boxes).", "18"),
    ("The answer is 18 - that is for 3 days.", "18"),
    ("The answer is $18, not $20.", "18"),
    ("The answer is 47 - 38 = 9.", "9"),
    ("The answer is 47 minus 38, which is 9.", "9"),
    ("The answer is x = 5.", "5"),
    ("The answer is about 18. I tried 3 ways.", "18"),
    ("Answer: The sum of 5 and 34 is 39.", "39"),
    ("Answer: First, 3 * 4 = 12.\nAdding 6 gives 18.", "18"),
    ("The final answer is\n\\[\n18\n\\]\nafter 3 steps.", "18"),
    ("<think>2 + 2</think><answer> 4 </answer> 5", "4"),
    # The last statement wins.
    (r"\boxed{17}. No, wait. Answer: 18", "18"),
    ("#### 17\nThe answer is 18.", "18"),
    (r"The answer is 17. Or rather \boxed{18}", "18"),
    ("The answer is 18." + FILLER, "18"),
    ("#### 18\n" + FILLER, "18"),
    (r"\boxed{18}" + FILLER * 10, "18"),
    (r"\boxed{18}. So the answer is correct.", "18"),
    (r"\boxed{18}, which goes in \boxed{}", "18"),
    (r"\boxed{18}. Or is it \boxed{1", "18"),
    ("#### Step 1: add\n9 + 9 = 18", "18"),
    ("#### 1. Add them\n9 + 9 = 18", "18"),
    # Otherwise the last number.
    ("47 - 38 = 9", "9"),
    ("38-47=-9", "-9"),
    ("5 + 34 = 39\n\nSo the sum is 39.", "39"),
    ("5 + 34 = 39. So the answer is", "39"),
    ("5 + 34 = 39\n\nThis means that the", "39"),
    ("It was $5 and is now $1,250.50.", "1250.5"),
    (r"We get \(47 - 38 = 9\).", "9"),
    (r"We get $\frac{1}{2}$.", "0.5"),
    ("The area is 18 cm^2.", "18"),
    ("It holds 18 m^3.", "18"),
    ("1/3", "1/3"),
    # Formulas and words.
    (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}"),
    (r"The answer is $(x+1)^2$.", "x^2 + 2x + 1"),
    (r"So we get $2\sqrt{2}$.", r"\sqrt{8}"),
    (r"\sqrt{8}", r"$2\sqrt{2}$"),
    (r"Answer: 2\pi", r"\pi + \pi"),
    (r"\boxed{1.414214}", r"\sqrt{2}"),
    ("Answer: 2^10", "1024"),
    ("Answer: 2**10", "1024"),
    ("Answer: 1/2^99", r"2^{-99}"),
    ("Answer: (1, 2)", r"\left(1,2\right)"),
    ("The answer is $1$ and $2$.", "2, 1"),
    (r"\boxed{\{1, 2\}}", r"\{2, 1\}"),
    (r"\boxed{1 + 2i}", "2i + 1"),
    (r"\boxed{\infty}", r"+\infty"),
    (r"\boxed{\sqrt{2}\sqrt{3} - \sqrt{6}}", "0"),
    ("The answer is (B).", "B"),
    ("The answer is Evelyn.", r"\text{Evelyn}"),
    # A worked solution as the gold.
    ("18", "She sells 16 - 7 = <<16-7=9>>9 eggs.\n#### 18"),
    ("0.5", r"Half of 1 is $\boxed{\frac{1}{2}}$, by rule 3."),
]

WRONG = [
    ("#### 18/5", "18"),
    ("#### 1,8", "18"),
    ("#### 1,8", "8"),
    ("#### 180", "18"),
    ("#### -18", "18"),
    ("#### 18.5", "18"),
    ("#### 18.0000001", "18"),
    ("#### 18/0", "18"),
    ("#### 0.333", "1/3"),
    ("#### 0.0000001", "0"),
    ("#### 0.5%", "50%"),
    ("#### 12345678901234567891", "12345678901234567890"),
    ("1/2^99", "1/2^98"),
    ("Answer: 1/2^99", "1/2^98"),
    (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
    (r"\boxed{x = \frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
    (r"\boxed{(1, \frac{1}{2^{99}})}", r"(1, \frac{1}{2^{98}})"),
    (r"\boxed{0.0}", r"\frac{1}{2^{98}}"),
    (r"\boxed{18}. No, wait. Answer: 17", "18"),
    ("The answer is 17." + FILLER + " 18", "18"),
    ("The answer is not 18.", "18"),
    ("The answer is 18 or 19.", "18"),
    ("The answer is 18 or 19.", "19"),
    (r"\boxed{x = 17, y = 18}", "18"),
    (r"\boxed{x <= 18}", "18"),
    (r"\boxed{18\pi}", "18"),
    ("Answer: 18x", "18"),
    ("Answer: 18 x^2", "18"),
    (r"So we get $\sqrt{2}$.", "2"),
    (r"So we get \sqrt{2}.", "2"),
    ("That makes 2^10", "10"),
    ("What is 47-38", "-38"),
    ("What is 5 + 34?", "39"),
    ("What is $5 + 34$?", "39"),
    (r"\boxed{(2, 1)}", "(1, 2)"),
    (r"\boxed{silent}", "listen"),
    ("I do not know.", "0"),
    ("", "18"),
    ("", ""),
]


@pytest.mark.parametrize(("response", "answer"), RIGHT, ids=lambda text: text[:40])
def test_right_answers_score_one(response, answer):
    assert math_reward(response, answer) == 1.0


@pytest.mark.parametrize(("response", "answer"), WRONG, ids=lambda text: text[:40])
def test_wrong_answers_score_zero(response, answer):
    assert math_reward(response, answer) == 0.0


def test_it_works_off_the_main_thread():
    responses = ["1/3", r"\boxed{3^{-1}}", r"\boxed{3^{-2}}"] * 4
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(math_reward, responses, ["1/3"] * 12)) == [1.0, 1.0, 0.0] * 4


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(-(10**30), 10**30),
    st.sampled_from(["{}", "#### {:,}", "\\boxed{{{}}}", "The answer is {:,}.", "1 + 2 = {}", "**{}.0**"]),
)
def test_an_integer_matches_itself_and_not_its_neighbour(number, template):
    assert math_reward(template.format(number), str(number)) == 1.0
    assert math_reward(template.format(number), str(number + 1)) == 0.0


@pytest.mark.parametrize("piece", ["9", " ", "\\boxed{", "\\(", "#### ", "answer is ", "a", "{", "$ "])
def test_a_response_that_repeats_itself_is_simply_wrong(piece):
    assert math_reward(piece * 5000, "18") == 0.0
