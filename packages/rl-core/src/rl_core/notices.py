"""Telling the user, once in each process, that a slower path is taken and why."""

import logging
from functools import cache


@cache
def say_once(message: str) -> None:
    logging.getLogger("rl_core").warning(message)
