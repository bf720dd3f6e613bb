"""A tiny gpt-oss whose experts are stored in MXFP4, as the published ones are."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rl_core.model import ModelSpec
from rl_core.testing.models import tiny_model, use_old_spelling

_QUANTIZATION = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def tiny_mxfp4_model(folder: Path, **fields: Any) -> tuple[ModelSpec, ModelSpec]:
    """Save it to `folder/mxfp4`, and to `folder/plain` as transformers dequantises it. Returns the two.

    `fields` change its config. The hidden and intermediate sizes must be multiples of 32.
    """
    plain = tiny_model(folder / "plain", "gpt_oss", **fields)
    use_old_spelling(plain.folder)
    packed = Path(shutil.copytree(plain.folder, folder / "mxfp4"))
    stored = load_file(packed / "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    expanded, random = dict(stored), torch.Generator().manual_seed(0)
    for name in [name for name, tensor in stored.items() if tensor.ndim == 3]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, generator=random, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expanded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    save_file(expanded, plain.folder / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    del config["torch_dtype"]
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": _QUANTIZATION}))
    return replace(plain, folder=packed), plain
