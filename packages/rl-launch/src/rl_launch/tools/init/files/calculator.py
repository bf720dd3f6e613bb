"""The agent's tools. The model is shown each function's name, type hints and docstring.

What a tool returns, or the error that it raises, goes back to the model. List a new one under agent.tools.
"""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(expression: str) -> str:
    """Do one sum.

    Args:
        expression: Such as 12 * 34.
    """
    if not (found := re.fullmatch(r"\s*(\d{1,7})\s*([-+*/])\s*(\d{1,7})\s*", expression)):
        raise ValueError("write two whole numbers with +, -, * or / between them")
    return f"{OPERATIONS[found[2]](int(found[1]), int(found[3])):.14g}"
