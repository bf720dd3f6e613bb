"""1 for reaching the target, and 0.1 for another use of the numbers. The text is never run as code."""

import re

from rl_core.rewards import math_reward

ANSWER = re.compile(r"<answer>([(\s]*\d{1,9}[)\s]*(?:[-+*/][(\s]*\d{1,9}[)\s]*)*)</answer>")


def score(text, nums, target):
    found = ANSWER.search(text)
    if not found or sorted(map(int, re.findall(r"\d+", found[1]))) != sorted(nums):
        return 0.0
    return max(0.1, math_reward(rf"\boxed{{{found[1]}}}", str(target)))


def countdown(completions, nums, target):
    return list(map(score, completions, nums, target))
