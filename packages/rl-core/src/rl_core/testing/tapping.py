"""Checking a trainer's taps against plain transformers, one sample at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from rl_core.config import Head
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column
from rl_core.taps import PROMPT, RESPONSE

Tapped = tuple[Tensor, Mapping[tuple[int, str], Tensor]]


@torch.no_grad()
def assert_taps(spec: ModelSpec, head: Head, batch: Batch, tapped: Sequence[Tapped]) -> None:
    """Assert that `tapped`, from all ranks, is exactly every token's state before and after each layer."""
    model: Any = AutoModel.from_pretrained(spec.folder)
    model.norm = torch.nn.Identity()
    expected: dict[tuple[Any, ...], Tensor] = {}
    for index, row in enumerate(batch.ids):
        prompt, response = batch[Column.PROMPT][index], batch[Column.RESPONSE][index]
        fed = response if head == "score" else response[:-1]
        keys = [(PROMPT, batch.groups[index], n) for n in range(len(prompt))]
        keys += [(RESPONSE, row, n) for n in range(len(fed))]
        hidden = model(torch.cat([prompt, fed])[None], output_hidden_states=True).hidden_states
        for layer in range(len(hidden) - 1):
            for side, states in (("input", hidden[layer][0]), ("output", hidden[layer + 1][0])):
                expected |= {(layer, side, *key): state for key, state in zip(keys, states, strict=True)}
    found = [
        ((layer, side, *key), state)
        for token_keys, by_layer in tapped
        for (layer, side), values in by_layer.items()
        for key, state in zip(token_keys.tolist(), values, strict=True)
    ]
    if odd := {key for key, _ in found} ^ expected.keys():
        raise AssertionError(f"{len(odd)} states are missing or unexpected, such as {min(odd)}")
    wanted = torch.stack([expected[key] for key, _ in found])
    torch.testing.assert_close(torch.stack([state for _, state in found]), wanted, rtol=1e-4, atol=1e-4)
