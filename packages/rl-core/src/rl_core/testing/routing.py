"""Expected values for routing replay, from plain transformers, one sequence at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rl_core.config import TrainerConfig
from rl_core.device import Device
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Completion, Ragged, Request
from rl_core.routing import expert_shape
from rl_core.stats import Stat, merge
from rl_core.testing.oracle import Oracle, assert_agree
from rl_core.testing.ranks import run_ranks
from rl_core.testing.training import TOLERANCES, ProbeLoss, random_batch, side_by_side, train_twice


def _choosing(experts: int, choose: Callable[[Tensor, int], Tensor]) -> AbstractContextManager[Any]:
    """Replace the top-k over the experts in transformers' routers, whose own code then weights the choice."""

    def topk(scores: Tensor, k: int, *args: Any, **options: Any) -> Any:
        if scores.shape[1:] != (experts,):
            return scores.topk(k, *args, **options)
        return scores.gather(1, chosen := choose(scores, k)), chosen

    return mock.patch.object(torch, "topk", topk)


def other_routers(experts: int) -> AbstractContextManager[Any]:
    """A planted difference: inside it, transformers' routers lean to the odd experts."""
    return _choosing(experts, lambda scores, k: (scores + 0.1 * (torch.arange(experts) % 2)).topk(k).indices)


def _blocks(oracle: Oracle) -> list[Any]:
    return [module for module in oracle.model.modules() if hasattr(module, "experts")]


@torch.no_grad()
def own_routes(oracle: Oracle, tokens: Sequence[int]) -> Tensor:
    """The experts that the model's routers choose for all of these tokens but the last, sorted."""
    chosen: list[Tensor] = []
    with ExitStack() as hooks:
        for block in _blocks(oracle):
            hooks.enter_context(block.experts.register_forward_pre_hook(lambda _, x: chosen.append(x[1])))
        oracle.model(input_ids=torch.tensor([tokens[:-1]]), use_cache=False)
    return torch.stack(chosen, 1).sort(2).values


def check_routes(oracle: Oracle, requests: Sequence[Request], completions: Sequence[Completion]) -> None:
    for request, completion in zip(requests, completions, strict=True):
        assert completion.routes is not None, f"request {request.id} came back without routes"
        expected = own_routes(oracle, request.prompt + completion.tokens)
        assert completion.routes.tolist() == expected.tolist(), f"request {request.id} has other routes"


def as_batch(requests: Sequence[Request], completions: Sequence[Completion]) -> Batch:
    """Samples with their routes and sampling log-probs. Those with one prompt are a group."""
    prompts = [request.prompt for request in requests]
    responses = Ragged.from_lists([completion.tokens for completion in completions], torch.int64)
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_lists(prompts, torch.int64),
        Column.RESPONSE: responses,
        Column.SAMPLING_LOGPROBS: Ragged.from_lists([c.logprobs for c in completions], torch.float32),
        Column.ADVANTAGES: responses.like(responses.spread(torch.linspace(-1, 2, len(requests)))),
        Column.ROUTES: Ragged.from_rows(c.routes for c in completions if c.routes is not None),
    }
    return Batch(range(len(requests)), list(map(prompts.index, prompts)), columns, frozenset({Column.PROMPT}))


def with_random_routes(batch: Batch, config: Any) -> Batch:
    """Routes that no router would choose, for the model with this text config.

    Most samples route a common beginning alike. Every third departs from that at some token, in its prompt or
    its response, and every seventh has no routes.
    """
    shape = expert_shape(config)
    assert shape is not None
    random, rows = torch.Generator().manual_seed(0), []

    def drawn(tokens: int) -> Tensor:
        scores = torch.rand(tokens, len(shape.layers), shape.experts, generator=random)
        return scores.topk(shape.per_token).indices.sort(2).values.to(shape.dtype)

    usual = drawn(max(batch[Column.PROMPT].lengths) + max(batch[Column.RESPONSE].lengths))
    for index, lengths in enumerate(
        zip(batch[Column.PROMPT].lengths, batch[Column.RESPONSE].lengths, strict=True)
    ):
        rows.append(routes := usual[: 0 if index % 7 == 4 else sum(lengths) - 1].clone())
        if index % 3 == 0:
            routes[index // 2 :: 4] = drawn(len(routes[index // 2 :: 4]))
    return batch.with_columns({Column.ROUTES: Ragged.from_rows(rows)})


class ReplayOracle(Oracle):
    """An oracle that follows each sample's ROUTES. It wraps another, which may have an adapter."""

    def __init__(self, plain: Oracle) -> None:
        self._plain, self.model = plain, plain.model
        self._rerouted: dict[int, Tensor] = {}

    def outputs(self, batch: Batch, temperature: float = 1.0) -> dict[str, Ragged]:
        samples = []
        for sample in (batch.take([index]) for index in range(len(batch))):
            with self._following(sample):
                samples.append(self._plain.outputs(sample, temperature))
        return {name: Ragged.from_rows(sample[name][0] for sample in samples) for name in samples[0]}

    def weights(self) -> dict[str, Tensor]:
        return self._plain.weights()

    def gradients(self) -> dict[str, Tensor]:
        return self._plain.gradients()

    def rerouted(self, ids: Sequence[int]) -> Stat:
        """The share of these samples' tokens that its routers wanted elsewhere, when it first ran them."""
        flags = torch.cat([self._rerouted[sample] for sample in ids if sample in self._rerouted])
        return Stat("mean", int(flags.sum()), len(flags))

    @contextmanager
    def _following(self, sample: Batch) -> Iterator[None]:
        shape, routes = expert_shape(self.model.config.get_text_config()), sample[Column.ROUTES][0]
        if shape is None or not len(routes):
            yield
            return
        layers, differs = iter(routes.long().unbind(1)), torch.zeros(len(routes), dtype=torch.bool)

        def choose(scores: Tensor, k: int) -> Tensor:
            given, own = next(layers), scores.topk(k).indices
            differs.logical_or_((own[:-1].sort(1).values != given).any(1))
            return torch.cat([given, own[-1:]])  # the oracle also runs the last token

        with _choosing(shape.experts, choose):
            yield
        self._rerouted.setdefault(sample.ids[0], differs[sample[Column.PROMPT].lengths[0] - 1 :])


def check_replay(
    config: TrainerConfig,
    spec: ModelSpec,
    ranks: int = 1,
    *,
    batch: Batch | None = None,
    plain: Oracle | None = None,
) -> Tensor:
    """As `check_trainer`, on a batch with routes, and with the metric. Returns the trainer's log-probs."""
    samples = batch or with_random_routes(random_batch(), spec.text_config())
    oracle, loss = ReplayOracle(plain or Oracle(spec)), ProbeLoss(needs_entropy=True)
    results = run_ranks(ranks, lambda: train_twice(config.build(spec, Device()), samples, loss))
    for what, actual, expected in side_by_side(results, config, oracle, samples, loss):
        assert_agree(actual, expected, TOLERANCES[what])
    by_replica = {tuple(seen["ids"]): seen["update"].stats for seen in results}
    assert all(seen["update"].stats == by_replica[tuple(seen["ids"])] for seen in results)
    found = merge(by_replica.values())["rerouted_share"]
    wanted = oracle.rerouted([samples.ids[index] for (index,) in loss.bundles(samples)])
    assert found == wanted, f"the metric is {found}, not {wanted}"
    logprobs = {
        sample: values
        for seen in results
        for sample, values in zip(seen["ids"], seen["outputs"][Column.LOGPROBS], strict=True)
    }
    return torch.cat([logprobs[sample] for sample in samples.ids])
