"""Derived seeds, which are independent of the worker and the batch that use them."""

import hashlib
import random
import sys
from collections.abc import Callable


def derive_seed(*parts: int | str) -> int:
    """A 63-bit hash of the parts, the same on every machine."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def seed_globally(*parts: int | str) -> None:
    """Seed Python's global generator, and numpy's and torch's if this process has imported them."""
    random.seed(derive_seed(*parts))
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(derive_seed(*parts, "numpy") % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(derive_seed(*parts, "torch"))


def save_global_generators() -> Callable[[], None]:
    """Return a function that puts the generators of `seed_globally` back in their present state."""
    states = [(random.setstate, random.getstate())]
    # Another thread may be halfway through importing one of them.
    if hasattr(numpy := sys.modules.get("numpy.random"), "get_state") and numpy:
        states.append((numpy.set_state, numpy.get_state()))
    if hasattr(torch := sys.modules.get("torch"), "set_rng_state") and torch:
        states.append((torch.set_rng_state, torch.get_rng_state()))

    def restore() -> None:
        for set_state, state in states:
            set_state(state)

    return restore
