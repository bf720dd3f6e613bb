from itertools import product

from rl_core.seeds import derive_seed


def test_seeds_never_change_since_saved_runs_depend_on_them():
    # printf 0/shuffle/3 | b2sum -l 64
    digest = bytes.fromhex("0305f6ed425f2b54")
    assert derive_seed(0, "shuffle", 3) == int.from_bytes(digest, "little") // 2


def test_other_parts_give_other_seeds_that_fit_an_int64():
    seeds = {derive_seed(*parts) for parts in product(range(24), repeat=3)}
    assert len(seeds) == 24**3
    assert min(seeds) >= 0 and max(seeds) < 2**63
