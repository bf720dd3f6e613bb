"""Expected values from plain transformers, one sequence at a time, and checks of backends against them."""

import copy
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from rl_core.config import Head
from rl_core.interfaces import Rollout
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Completion, Ragged, Region, Request, Sampling, Shard
from rl_core.seeds import derive_seed
from rl_core.taps import PROMPT, RESPONSE


class Oracle:
    def __init__(self, spec: ModelSpec, head: Head = "lm") -> None:
        auto: Any = AutoModelForCausalLM if head == "lm" else AutoModelForSequenceClassification
        self.model = auto.from_pretrained(
            spec.folder, config=spec.hf_config(), dtype=torch.float32, attn_implementation="eager"
        ).eval()
        self._head, self._vocab_size = head, spec.vocab_size

    def next_logprobs(
        self, prompt: Sequence[int], response: Sequence[int], temperature: float = 1.0
    ) -> Tensor:
        """[response, real vocabulary]: the distribution from which each response token was drawn."""
        logits = self.model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits
        return torch.log_softmax(logits[0, len(prompt) - 1 : -1, : self._vocab_size] / temperature, 1)

    def outputs(self, batch: Batch, temperature: float = 1.0) -> dict[str, Ragged]:
        """The differentiable outputs that a trainer's head should give."""
        samples = [self._sample(batch.take([index]), temperature) for index in range(len(batch))]
        return {name: Ragged.from_rows(sample[name] for sample in samples) for name in samples[0]}

    def weights(self) -> dict[str, Tensor]:
        return _as_stored(self.model)

    def gradients(self) -> dict[str, Tensor]:
        """Gradients by checkpoint name. Buffers are left out."""
        holder = copy.deepcopy(self.model)
        for target, source in zip(holder.parameters(), self.model.parameters(), strict=True):
            target.data = torch.zeros_like(source) if source.grad is None else source.grad
        for buffer in holder.buffers():
            buffer.data = torch.full_like(buffer, torch.nan, dtype=torch.float32)
        return {name: tensor for name, tensor in _as_stored(holder).items() if not tensor.isnan().all()}

    def _sample(self, sample: Batch, temperature: float) -> dict[str, Tensor]:
        prompt, response = sample[Column.PROMPT][0], sample[Column.RESPONSE][0]
        embeds = self.model.get_input_embeddings()(torch.cat([prompt, response])).clone()
        if Column.EMBEDS in sample:
            embeds[sample[Column.EMBED_SLOTS][0]] = sample[Column.EMBEDS][0]
        inputs = {"inputs_embeds": embeds[None], "use_cache": False}
        if Column.POSITIONS in sample:
            given = sample[Column.POSITIONS][0][:, 0]
            inputs["position_ids"] = torch.cat([given, given.max() + 1 + torch.arange(len(response))])[None]
            inputs["attention_mask"] = torch.ones(1, len(embeds))  # or a gap starts a new sequence
        predictors = slice(len(prompt) - 1, -1)
        if self._head != "lm":
            scores = self.model.score(self.model.base_model(**inputs)[0])[0, :, 0]
            if self._head == "value":
                return {Column.VALUES: scores[predictors]}
            pad, tokens = (
                getattr(self.model.config, "pad_token_id", None),
                [*prompt.tolist(), *response.tolist()],
            )
            last = max((index for index, token in enumerate(tokens) if token != pad), default=0)
            return {Column.SCORE: scores[last, None]}
        logits = self.model(**inputs).logits[0, predictors, : self._vocab_size]
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        return {Column.LOGPROBS: distribution.log_prob(response), Column.ENTROPY: distribution.entropy()}


def _as_stored(model: Any) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def cut(tensors: Mapping[str, Tensor], regions: Iterable[Region]) -> list[Shard]:
    """Slice these regions out of whole tensors."""
    return [Shard(region, tensors[region.name][_box(region)].to(region.dtype)) for region in regions]


def copied(shards: Iterable[Shard]) -> list[Shard]:
    """Host copies of the shards, safe to return from a rank."""
    return [Shard(shard.region, shard.tensor.detach().to("cpu", copy=True)) for shard in shards]


def assemble(ranks: Iterable[Iterable[Shard]]) -> dict[str, Tensor]:
    """Whole float32 tensors from all ranks' shards, which must cover them and agree where they overlap."""
    whole: dict[str, Tensor] = {}
    for shard in (shard for shards in ranks for shard in shards):
        region, values = shard.region, shard.tensor.float()
        target = whole.setdefault(region.name, torch.full(region.shape, torch.nan))[_box(region)]
        assert values.shape == region.size, f"{region} came with a tensor of {values.shape}"
        assert torch.allclose(target.where(~target.isnan(), values), values, atol=1e-7), (
            f"{region} differs by rank"
        )
        target.copy_(values)
    assert not (holed := [name for name, tensor in whole.items() if tensor.isnan().any()]), (
        f"not covered: {holed}"
    )
    return whole


def assert_agree(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> None:
    """Assert that each tensor's relative error is within `tolerance`."""
    for name, error in relative_errors(actual, expected).items():
        assert error <= tolerance, f"{name} is off by {error:.1e} of its norm"


def relative_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Each tensor's error relative to its norm.

    Some gradients, such as a key bias's, are zero up to rounding, so norms are floored at a thousandth of the
    largest.
    """
    assert actual.keys() == expected.keys(), f"names differ: {sorted(actual.keys() ^ expected.keys())}"
    floor = 1e-3 * max(float(tensor.norm()) for tensor in expected.values())
    assert floor > 0, "the expected values are all zero, so agreement would prove nothing"
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, f"{name} is {actual[name].shape}, not {tensor.shape}"
    return {
        name: float((actual[name] - tensor).norm()) / max(float(tensor.norm()), floor)
        for name, tensor in expected.items()
    }


def _box(region: Region) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(region.offset, region.size, strict=True))


PROMPTS = [(1, 2, 5), tuple(range(10, 90, 2)) * 4, (7,), (30, 0, 31, 2, 32, 33)]  # one spans cache blocks


def some_requests(sampling: Sampling, seed: int = 0) -> list[Request]:
    """Three samples for each of four prompts, with budgets that differ."""
    return [Request(i, PROMPTS[i // 3], 3 + 5 * i % 11, derive_seed(seed, i), sampling) for i in range(12)]


def load_weights(engine: Rollout, weights: Mapping[str, Tensor], version: int = 0) -> None:
    engine.load(([shard] for shard in cut(weights, engine.wanted())), version)


def generate(engine: Rollout, requests: Sequence[Request]) -> list[Completion]:
    """The completions, in the requests' order."""
    engine.add(requests)
    done = []
    while engine.pending:
        done += engine.step()
    assert sorted(completion.id for completion in done) == sorted(request.id for request in requests)
    by_id = {completion.id: completion for completion in done}
    return [by_id[request.id] for request in requests]


@torch.no_grad()
def check_logprobs(oracle: Oracle, requests: Sequence[Request], completions: Sequence[Completion]) -> None:
    """Assert that sampling log-probs are the oracle's: tempered, over the real vocabulary, untruncated."""
    for request, completion in zip(requests, completions, strict=True):
        table = oracle.next_logprobs(request.prompt, completion.tokens, request.sampling.temperature or 1)
        expected = table[range(len(table)), list(completion.tokens)]
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)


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
