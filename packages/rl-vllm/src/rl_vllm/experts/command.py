"""`rl-vllm-balance`: compute a `rollout.expert_map` that evens out recorded expert loads.

The copies of an expert share its tokens equally.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rl_core.errors import InputError
from rl_vllm.experts.maps import ExpertMap, Loads, Placement, read_loads


def balance(loads: Loads, devices: int, redundant: int) -> ExpertMap:
    """`redundant` is the number of extra slots in each layer, over all devices."""
    experts = loads.shape[1]
    if devices < 2 or not 0 <= redundant <= experts * (devices - 1) or (experts + redundant) % devices:
        raise InputError(
            f"{experts} experts and {redundant} redundant ones do not fill {devices} devices evenly, "
            "with two or more devices and at most one copy of an expert on each"
        )
    return ExpertMap(tuple(_place(layer, _copies(layer, devices, redundant), devices) for layer in loads))


def peak_ratio(loads: Loads, expert_map: ExpertMap) -> float:
    """The busiest device's tokens over the mean, summed over layers: a layer waits for its slowest device."""
    peaks = 0.0
    for layer, placement in zip(loads, map(np.array, expert_map.layers), strict=True):
        peaks += (layer / np.bincount(placement.ravel()))[placement].sum(1).max()
    return float(peaks * len(expert_map.layers[0]) / loads.sum())


def _copies(loads: Loads, devices: int, redundant: int) -> NDArray[np.int64]:
    """Each extra slot goes to the expert whose copies are busiest."""
    copies = np.ones_like(loads)
    for _ in range(redundant):
        copies[np.where(copies < devices, loads / copies, -1).argmax()] += 1
    return copies


def _place(loads: Loads, copies: NDArray[np.int64], devices: int) -> Placement:
    shares = loads / copies
    # Round-robin puts an expert's copies on different devices, and gives all devices equally many.
    heaviest_first = np.argsort(-shares, kind="stable")
    placement = np.repeat(heaviest_first, copies[heaviest_first]).reshape(-1, devices).T.copy()
    while _relieve_busiest(placement, shares):
        pass
    return tuple(tuple(sorted(held)) for held in placement.tolist())


def _relieve_busiest(placement: NDArray[np.int64], shares: NDArray[np.float64]) -> bool:
    """Make the swap with another device that lowers the busiest one's load most, if any does."""
    held = shares[placement]
    totals = held.sum(1)
    busiest = totals.argmax()
    # All as [slot of the busiest, other device, its slot].
    moved = held[busiest][:, None, None] - held
    peaks = np.maximum(totals[busiest] - moved, totals[:, None] + moved)
    same = placement[busiest][:, None, None] == placement
    peaks[same.any(2, keepdims=True) | same.any(0, keepdims=True)] = np.inf  # it would get a second copy
    own, device, slot = np.unravel_index(peaks.argmin(), peaks.shape)
    if peaks[own, device, slot] >= totals[busiest] * (1 - 1e-9):
        return False
    placement[busiest, own], placement[device, slot] = placement[device, slot], placement[busiest, own]
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("rl-vllm-balance", description="Place experts by their recorded loads.")
    parser.add_argument("loads", type=Path, help="the folder that rollout.record_expert_loads named")
    parser.add_argument(
        "--expert-parallel", type=int, required=True, help="the devices that share the experts"
    )
    parser.add_argument("--redundant", type=int, default=0, help="extra slots per layer, over all devices")
    parser.add_argument("--to", type=Path, required=True, help="the .json file to write")
    options = parser.parse_args(arguments)
    try:
        print(_make_map(options.loads, options.expert_parallel, options.redundant, options.to))
    except (InputError, OSError) as error:
        parser.error(str(error))


def _make_map(folder: Path, devices: int, redundant: int, path: Path) -> str:
    if path.suffix != ".json":
        raise InputError(f"--to: {path} must end in .json")
    loads = read_loads(folder)
    if not loads.any():
        raise InputError(f"{folder} has counted no token yet")
    expert_map = balance(loads, devices, redundant)
    expert_map.write(path)
    summary = f"Wrote {path}. The busiest device gets {peak_ratio(loads, expert_map):.2f} times the mean load"
    if loads.shape[1] % devices:
        return f"{summary}."
    in_order = tuple(map(tuple, np.arange(loads.shape[1]).reshape(devices, -1).tolist()))
    return f"{summary}, and {peak_ratio(loads, ExpertMap((in_order,) * len(loads))):.2f} without the map."
