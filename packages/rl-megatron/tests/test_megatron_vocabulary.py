"""Log-probs and entropy over a vocabulary that is split among ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

from rl_core import logprobs
from rl_core.logprobs import Vocabulary, token_logprobs
from rl_core.testing import run_ranks


def own_part(weight: Tensor, size: int) -> tuple[Tensor, Vocabulary]:
    rows = weight.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
    return rows, Vocabulary(size, len(rows) * dist.get_rank(), dist.group.WORLD)


def test_padding_rows_enter_no_softmax() -> None:
    def run() -> tuple[Tensor, Tensor | None]:
        weight, vocabulary = own_part(torch.zeros(16, 4), 10)
        with torch.no_grad():
            return token_logprobs(torch.ones(2, 4), weight, torch.tensor([0, 9]), vocabulary, entropy=True)

    for found, entropy in run_ranks(2, run):
        torch.testing.assert_close(found, torch.full((2,), -math.log(10)))
        torch.testing.assert_close(entropy, torch.full((2,), math.log(10)))


@pytest.mark.parametrize("size", [1700, 700], ids=["some padding", "a rank of padding alone"])
def test_values_and_gradients_are_plain_softmaxs(monkeypatch: pytest.MonkeyPatch, size: int) -> None:
    random = torch.Generator().manual_seed(0)
    tokens = 512
    monkeypatch.setitem(logprobs._BLOCK_LOGITS, "cpu", 256 * tokens)  # a rank's rows are three blocks
    hidden = torch.randn(tokens, 8, generator=random).requires_grad_()
    weight = torch.randn(1800, 8, generator=random).requires_grad_()
    targets, factors = (
        torch.randint(size, (tokens,), generator=random),
        torch.randn(2, tokens, generator=random),
    )

    def run() -> list[Tensor]:
        rows, vocabulary = own_part(weight.detach(), size)
        outputs = torch.stack(
            token_logprobs(hidden, rows, targets, vocabulary, temperature=0.7, entropy=True)
        )
        return [outputs.detach(), *torch.autograd.grad(outputs, (hidden, rows), factors)]

    outputs, d_hidden, d_rows = zip(*run_ranks(3, run), strict=True)
    plain = torch.distributions.Categorical(logits=(hidden.double() @ weight.double()[:size].T) / 0.7)
    expected = torch.stack([plain.log_prob(targets), plain.entropy()]).float()
    gradients = torch.autograd.grad(expected, (hidden, weight), factors)
    pairs = [
        *((found, expected) for found in outputs),
        *zip((sum(d_hidden), torch.cat(d_rows)), gradients, strict=True),
    ]
    for actual, wanted in pairs:
        assert (actual - wanted).norm() <= 1e-5 * wanted.norm()
