"""Writing shards in one layout, and reading slices of them or of a checkpoint in another."""

import json
import math
import re
import struct
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rl_core.errors import InputError
from rl_core.records import Region, Shard
from rl_core.testing import run_ranks, tiny_model
from rl_core.weights import ShardFiles, write_shards


def read(files, region):
    """Into a tensor that is not contiguous."""
    target = torch.full((*region.size, 2), 255, dtype=region.dtype)[..., 0]
    files.read_into(Shard(region, target))
    return target


def rows(first, count):
    return Shard(Region("w", (8, 4), (first, 0), (count, 4), torch.float32), torch.ones(count, 4))


@pytest.mark.parametrize("ranks", [1, 3])
def test_any_layout_reads_what_any_other_wrote(layouts, tmp_path, ranks):
    def write():
        for seed in range(20):
            regions = layouts.draw(seed, ranks)[0][dist.get_rank()]
            write_shards(tmp_path / str(seed), [layouts.shard(r) for r in regions], file_bytes=100)
            assert ShardFiles(tmp_path / str(seed)).shapes == layouts.shapes

    run_ranks(ranks, write)
    wholes = [Region.whole(name, shape, torch.float32) for name, shape in layouts.shapes.items()]
    for seed in range(20):
        files = ShardFiles(tmp_path / str(seed))
        for region in wholes + [region for regions in layouts.draw(-seed, 2)[1] for region in regions]:
            torch.testing.assert_close(read(files, region), layouts.values(region), rtol=0, atol=0)


def test_replicas_write_each_region_once_and_share_the_work(tmp_path):
    run_ranks(2, lambda: write_shards(tmp_path, [rows(first, 2) for first in range(0, 8, 2)]))
    files = sorted(tmp_path.glob("*.safetensors"))
    assert [sum(tensor.numel() for tensor in load_file(path).values()) for path in files] == [16, 16]


def test_views_of_one_parameter_are_written_and_replace_earlier_shards(tmp_path):
    write_shards(tmp_path, [rows(first, 1) for first in range(8)], file_bytes=1)
    fused = torch.nn.Parameter(torch.arange(6.0))
    halves = {"gate": fused[:3], "up": fused[3:]}
    shards = [Shard(Region.whole(name, (3,), torch.float32), half) for name, half in halves.items()]
    write_shards(tmp_path, shards)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    files = ShardFiles(tmp_path)
    assert files.shapes == {"gate": (3,), "up": (3,)}
    assert [read(files, shard.region).tolist() for shard in shards] == [[0, 1, 2], [3, 4, 5]]


def test_a_checkpoint_of_several_files_reads_as_transformers_loads_it(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path / "whole").folder)
    model.save_pretrained(tmp_path / "parts", max_shard_size="20KB")
    assert len(list(tmp_path.glob("parts/*.safetensors"))) > 1
    files = ShardFiles(tmp_path / "parts")
    got = {name: read(files, Region.whole(name, size, torch.float32)) for name, size in files.shapes.items()}
    torch.testing.assert_close(got, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the process's peak memory")
def test_only_the_slice_that_is_asked_for_is_read(tmp_path):
    shape = (2**18, 2**10)  # 1 GiB, all but its last row a hole in the file
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * math.prod(shape)]}
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 120) + json.dumps({"w": entry}).encode().ljust(120))
        file.seek(4 * (shape[0] - 1) * shape[1], 1)
        file.write(torch.arange(1024.0).numpy().tobytes())

    def peak_megabytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def work():  # in a process of its own, whose peak is where it started
        before = peak_megabytes()
        values = read(ShardFiles(tmp_path), Region("w", shape, (shape[0] - 2, 5), (2, 3), torch.float32))
        return values.tolist(), peak_megabytes() - before

    ((values, growth),) = run_ranks(1, work)
    assert values == [[0, 0, 0], [5, 6, 7]]
    assert growth < 100


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (Region.whole("v", (8, 4), torch.float32), "has no tensor v"),
        (Region.whole("w", (9, 4), torch.float32), r"w has shape \(8, 4\), not \(9, 4\)"),
        (rows(2, 6).region, "lacks 12 elements of w"),
    ],
)
def test_what_the_files_lack_is_refused(tmp_path, region, message):
    write_shards(tmp_path, [rows(0, 4), rows(2, 3)])
    with pytest.raises(InputError, match=message):
        read(ShardFiles(tmp_path), region)


@pytest.mark.parametrize("name", ["shards.json", "shards-00000-00000.safetensors"])
def test_a_file_that_is_cut_short_or_absent_is_named(tmp_path, name):
    write_shards(tmp_path, [rows(0, 8)])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        ShardFiles(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match=name):
        ShardFiles(tmp_path)


def test_an_index_that_names_a_tensor_which_its_file_lacks_is_refused(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "part.safetensors")
    index = {"weight_map": dict.fromkeys("ab", "part.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"part\.safetensors is missing or damaged"):
        ShardFiles(tmp_path)
