"""Splitting work evenly."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[int], parts: int) -> list[list[int]]:
    """Partition item indices into `parts` sorted lists of nearly equal cost. Some may be empty."""
    assigned: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, 0, part) for part in range(parts)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, count, part = loads[0]
        assigned[part].append(index)
        heapq.heapreplace(loads, (load + costs[index], count + 1, part))
    return [sorted(indices) for indices in assigned]
