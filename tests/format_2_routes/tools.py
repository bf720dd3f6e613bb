def double(n: int) -> int:
    """Double it.

    Args:
        n: A number.
    """
    return 2 * n


def variety(completions, **_):
    """It differs between most episodes, so that nearly all of them have an advantage."""
    return [sum(map(ord, str([m["content"] for m in own]))) % 11 / 10 + len(own) / 8 for own in completions]
