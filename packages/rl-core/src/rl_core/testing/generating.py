"""Driving a `Rollout`, and holding its log-probs against the oracle's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rl_core.interfaces import Rollout
from rl_core.records import Completion, Request, Sampling
from rl_core.seeds import derive_seed
from rl_core.testing.oracle import Oracle, cut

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
