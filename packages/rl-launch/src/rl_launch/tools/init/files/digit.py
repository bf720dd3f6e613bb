"""The reward: it is called for each response, and the model learns to make it larger.

`rl-launch check config.yaml` tries it on the gold answers.
"""


def digit(response: str, answer: str) -> float:
    """1 for the right digit alone, with or without a full stop. `answer` is the row's gold answer."""
    return float(response.strip().removesuffix(".") == answer)
