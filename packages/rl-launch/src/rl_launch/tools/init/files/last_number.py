"""The reward: it is called for each response, and the model learns to make it larger.

A function written for verl or TRL works here too. `rl-launch check config.yaml` tries it on the gold answers.
"""

import re


def correct(response: str, answer: str) -> dict[str, float]:
    """`answer` is the row's gold answer. Return a number, or a dict whose other keys are only logged."""
    numbers = re.findall(r"(?<!\d)-?\d+(?:\.\d+)?", response)
    right = bool(numbers) and float(numbers[-1]) == float(answer)
    return {"score": float(right), "has_number": float(bool(numbers))}
