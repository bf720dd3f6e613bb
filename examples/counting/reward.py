def digit(response: str, answer: str) -> float:
    """The digit alone, with or without a full stop."""
    return float(response.strip().removesuffix(".") == answer)
