"""The task of the episodes benchmark: ask for a price in three towns, and name the lowest.

The model chooses the towns, so a group's episodes part in their first call and get different results.
"""

import asyncio
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

TOWNS = (
    *("Bath", "Berlin", "Boston", "Bristol", "Cairo", "Chicago", "Delhi", "Denver", "Dublin", "Geneva"),
    *("Lima", "Lisbon", "London", "Madrid", "Milan", "Oslo", "Oxford", "Paris", "Rome", "Sydney"),
)
GOODS = (
    *("bag", "bicycle", "blanket", "book", "chair", "clock", "coat", "desk"),
    *("drum", "hat", "kettle", "kite", "lamp", "mirror", "radio", "tent"),
)
CALLS, CALL_SECONDS = 3, 0.05


async def price(item: str, town: str) -> str:
    """Look up a price.

    Args:
        item: What to buy.
        town: Where to buy it.
    """
    await asyncio.sleep(CALL_SECONDS)
    return _offer(item, town)


def names_the_lowest(messages: Sequence[Mapping[str, Any]]) -> float:
    """1 if the last message's first number is the lowest price that the tool gave."""
    offers = (re.search(r"(\d+) euros", m["content"]) for m in messages if m["role"] == "tool")
    prices = [int(offer[1]) for offer in offers if offer]
    named = re.search(r"\d+", messages[-1].get("content") or "")
    return float(bool(prices and named and int(named[0]) == min(prices)))


def breaks_ties(messages: Sequence[Mapping[str, Any]]) -> float:
    """The same reward plus a little noise, so that every episode has an advantage."""
    return names_the_lowest(messages) + 0.01 * random.Random(str(messages)).random()


def question(item: str) -> str:
    return f"I need a {item}. Look up its price in three towns, and tell me the lowest."


def demonstration(number: int) -> list[dict[str, Any]]:
    """A right episode, with towns chosen at random."""
    item, towns = GOODS[number % len(GOODS)], random.Random(number).sample(TOWNS, CALLS)
    messages: list[dict[str, Any]] = [{"role": "user", "content": question(item)}]
    for town in towns:
        call = {"type": "function", "function": {"name": "price", "arguments": {"item": item, "town": town}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "price", "content": _offer(item, town)})
    euros, town = min((_euros(item, town), town) for town in towns)
    return [*messages, {"role": "assistant", "content": f"The lowest price is {euros} euros, in {town}."}]


def _euros(item: str, town: str) -> int:
    return random.Random(f"{item} {town}").randrange(10, 100)


def _offer(item: str, town: str) -> str:
    return f"{_euros(item, town)} euros"
