"""FP8 checkpoints, against each stored value times its own scale."""

import json
import random
from itertools import product

import pytest
import torch
from safetensors.torch import save_file

from rl_core.errors import InputError
from rl_core.records import Region, Shard
from rl_core.weights import ShardFiles

FP8 = {"quant_method": "fp8"}
BLOCKS = {**FP8, "weight_block_size": [4, 3]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
COMPRESSED_BLOCKS = {**COMPRESSED, "config_groups": {"all": {"weights": {"block_structure": [4, 3]}}}}
WEIGHT = torch.ones(9, 7).to(torch.float8_e4m3fn)


def checkpoint(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return ShardFiles(folder)


@pytest.mark.parametrize(
    ("quantization", "name", "suffix", "scale_shape", "scale_of"),
    [
        (BLOCKS, "matrix", "_scale_inv", (3, 3), lambda row, column: (row // 4, column // 3)),
        (COMPRESSED_BLOCKS, "matrix", "_scale", (3, 3), lambda row, column: (row // 4, column // 3)),
        (BLOCKS, "stack", "_scale_inv", (3, 2, 2), lambda expert, r, c: (expert, r // 4, c // 3)),
        (COMPRESSED, "matrix", "_scale", (9, 1), lambda row, column: (row, 0)),
        ({"quant_method": "fbgemm_fp8"}, "matrix", "_scale", (9,), lambda row, column: row),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "matrix", "_scale", (), lambda row, column: ()),
    ],
    ids=["blocks", "compressed blocks", "stacked experts", "channels", "flat channels", "one scale"],
)
def test_any_slice_is_dequantised(layouts, tmp_path, quantization, name, suffix, scale_shape, scale_of):
    shape, generator = layouts.shapes[name], torch.Generator().manual_seed(0)
    stored = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
    scale = torch.rand(scale_shape, generator=generator) + 0.5
    files = checkpoint(tmp_path, {"quantization_config": quantization}, {name: stored, name + suffix: scale})
    expected = torch.empty(shape)
    for index in product(*map(range, shape)):
        expected[index] = stored[index].float() * scale[scale_of(*index)]

    rng = random.Random(0)
    for dtype in (torch.float32, torch.bfloat16):
        whole = Region.whole(name, shape, dtype)
        for region in [whole, *(part for _ in range(5) for part in layouts.cut(rng, whole, 4))]:
            got = torch.empty(region.size, dtype=dtype)
            files.read_into(Shard(region, got))
            torch.testing.assert_close(got, expected[layouts.index(region)].to(dtype), rtol=0, atol=0)


def test_scales_are_not_listed_and_other_weights_are_left_as_they_are(tmp_path):
    tensors = {
        "up.weight": WEIGHT,
        "up.weight_scale_inv": torch.full((3, 3), 0.5),
        "up.input_scale": torch.ones(()),
        "norm.weight": torch.full((2,), 3.0),
    }
    files = checkpoint(tmp_path, {"text_config": {"quantization_config": BLOCKS}}, tensors)
    assert files.shapes == {"up.weight": (9, 7), "norm.weight": (2,)}
    norm = Shard(Region.whole("norm.weight", (2,), torch.float32), torch.empty(2))
    files.read_into(norm)
    assert norm.tensor.tolist() == [3, 3]
    # An export copies a multimodal model's untrained parts this way.
    found = {shard.region.name: shard.tensor.unique().tolist() for shard in files.shards()}
    assert found == {"up.weight": [0.5], "norm.weight": [3]}


@pytest.mark.parametrize(
    ("quantization", "scales", "message"),
    [
        (FP8, {}, "w is stored in FP8, but its scale is missing"),
        (BLOCKS, {"w_scale_inv": torch.ones(2, 3)}, r"scale of shape \(2, 3\)"),
        (FP8, {"w_scale_inv": torch.ones(3, 3)}, "block size is None"),
        (BLOCKS, {"w_scale_inv": torch.ones(3, 3, dtype=torch.uint8)}, "torch.uint8 scale"),
        ({"quant_method": "awq"}, {}, r"config\.json: awq quantisation is not supported"),
        ({**COMPRESSED, "format": "pack-quantized"}, {}, r"\(pack-quantized\) quantisation"),
    ],
)
def test_what_cannot_be_dequantised_is_refused(tmp_path, quantization, scales, message):
    with pytest.raises(InputError, match=message):
        files = checkpoint(tmp_path, {"quantization_config": quantization}, {"w": WEIGHT, **scales})
        files.read_into(Shard(Region.whole("w", (9, 7), torch.float32), torch.empty(9, 7)))


def test_scales_that_are_themselves_powers_of_two_in_eight_bits(tmp_path):
    tensors = {"w": WEIGHT, "w_scale_inv": torch.full((3, 3), 0.25).to(torch.float8_e8m0fnu)}
    shard = Shard(Region.whole("w", (9, 7), torch.float32), torch.empty(9, 7))
    checkpoint(tmp_path, {"quantization_config": BLOCKS}, tensors).read_into(shard)
    assert shard.tensor.eq(0.25).all()
