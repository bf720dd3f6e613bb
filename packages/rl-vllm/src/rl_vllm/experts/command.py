"""`rl-vllm-balance`: from recorded expert loads to a file for `rollout.expert_map`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rl_core.errors import InputError
from rl_vllm.experts.balance import balance, peak_ratio
from rl_vllm.experts.loads import read_loads
from rl_vllm.experts.maps import ExpertMap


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
