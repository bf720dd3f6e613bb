import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from rl_core import logprobs
from rl_core.logprobs import Vocabulary, token_logprobs

ROWS, REAL = 800, 700


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Three blocks of 256 rows, the last cut short by the vocabulary's end. The first is kept."""
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 64 * 300)
    monkeypatch.setitem(logprobs._BLOCK_LOGITS, "cpu", 1)


def inputs(scale=1.0, dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    targets = torch.tensor([0, 255, 256, 511, 512, REAL - 1, 3, 3] * 8)
    hidden, weight, bias = (
        torch.randn(shape, generator=random) for shape in ((len(targets), 8), (ROWS, 8), (ROWS,))
    )
    weight[REAL:] *= 100  # these rows would dominate
    return [tensor.to(dtype).requires_grad_() for tensor in (hidden * scale, weight, bias)], targets


def plainly(hidden, weight, bias, targets, temperature):
    logits = (hidden.double() @ weight.double().T + (0 if bias is None else bias.double()))[:, :REAL]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(targets), distribution.entropy()


def counting():
    def added_product(total, left, right, **_):
        return 2 * left.numel() * right[1]

    return FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: added_product})


def with_gradients(outputs, leaves):
    ramp = torch.linspace(-1, 2, len(outputs[0]))
    value = sum((output * ramp**power).sum() for power, output in enumerate(outputs, 1))
    return [*outputs, *torch.autograd.grad(value, leaves)]


@pytest.mark.parametrize(
    ("scale", "dtype", "tolerance"),
    [(1, torch.float32, 1e-5), (50, torch.float32, 1e-4), (0.2, torch.bfloat16, 2e-2)],
)
@pytest.mark.parametrize(("temperature", "entropy", "biased"), [(1, False, False), (0.5, True, True)])
def test_values_and_gradients_are_plain_softmaxs(scale, dtype, tolerance, temperature, entropy, biased):
    leaves, targets = inputs(scale, dtype)
    hidden, weight, bias = leaves if biased else (*leaves[:2], None)
    outputs = token_logprobs(
        hidden, weight, targets, Vocabulary(REAL), bias=bias, temperature=temperature, entropy=entropy
    )
    assert outputs[0].dtype == torch.float32
    assert (outputs[1] is not None) == entropy
    found = with_gradients(outputs[: 1 + entropy], leaves[: 2 + biased])
    plain = plainly(hidden, weight, bias, targets, temperature)
    for ours, theirs in zip(found, with_gradients(plain[: 1 + entropy], leaves[: 2 + biased]), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_soft_cap_applies_before_the_temperature(frozen):
    (hidden, weight, _), targets = inputs()
    leaves = [hidden] if frozen else [hidden, weight]
    weight.requires_grad_(not frozen)
    outputs = token_logprobs(
        hidden, weight, targets, Vocabulary(REAL), soft_cap=2.0, temperature=0.5, entropy=not frozen
    )
    logits = 2 * (hidden.double() @ weight.double().T / 2).tanh()[:, :REAL]
    distribution = torch.distributions.Categorical(logits=logits / 0.5)
    plain = distribution.log_prob(targets), distribution.entropy()
    found, expected = (with_gradients(values[: len(leaves)], leaves) for values in (outputs, plain))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize(("kept", "again"), [(0, REAL), (300, REAL - 256), (REAL, 0)])
def test_only_the_logits_past_the_limit_are_computed_again(monkeypatch, kept, again):
    (hidden, weight, _), targets = inputs()
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", len(targets) * kept)
    value = token_logprobs(hidden, weight, targets, Vocabulary(REAL))[0].sum()
    found = []
    for rows in (again, REAL):  # the first pass has used up what was kept
        with counting() as counter:
            found.append(torch.autograd.grad(value, [hidden, weight], retain_graph=True))
        assert counter.get_total_flops() == 2 * hidden.numel() * (2 * REAL + rows)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_the_weights_gradient_is_added_to_a_given_total(dtype, tolerance):
    (hidden, weight, _), targets = inputs(0.2, dtype)
    total = torch.ones(weight.shape)
    token_logprobs(hidden, weight, targets, Vocabulary(REAL), weight_gradient=total)[0].sum().backward()
    (expected,) = torch.autograd.grad(plainly(hidden, weight, None, targets, 1)[0].sum(), weight)
    assert weight.grad is None
    assert (total - 1 - expected).norm() <= tolerance * expected.norm()


def test_padding_rows_enter_no_softmax():
    found, _ = token_logprobs(torch.zeros(1, 4), torch.ones(16, 4), torch.tensor([3]), Vocabulary(10))
    assert found.item() == pytest.approx(-2.303, abs=1e-3)


def test_no_tokens_give_no_values_and_a_zero_gradient():
    (hidden, weight, _), targets = inputs()
    found, entropy = token_logprobs(hidden[:0], weight, targets[:0], Vocabulary(REAL), entropy=True)
    (found.sum() + entropy.sum()).backward()
    assert (found.shape, entropy.shape, weight.grad.any()) == ((0,), (0,), False)


def test_tokens_by_vocabulary_never_exists_at_once():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    (hidden, weight, _), targets = inputs()
    with Watch():
        with_gradients(
            token_logprobs(hidden, weight, targets, Vocabulary(REAL), entropy=True), [hidden, weight]
        )
    assert max(sizes) == len(targets) * 256


@pytest.mark.parametrize(
    ("scale", "dtype", "tolerance"),
    [(1, torch.float32, 1e-5), (50, torch.float32, 1e-4), (0.2, torch.bfloat16, 2e-2)],
)
def test_a_frozen_head_gives_the_same_gradient_in_two_products_and_not_four(scale, dtype, tolerance):
    (hidden, weight, bias), targets = inputs(scale, dtype)
    with FlopCounterMode(display=False) as counter:
        found, _ = token_logprobs(
            hidden, weight.detach(), targets, Vocabulary(REAL), bias=bias.detach(), temperature=0.5
        )
        ours = with_gradients([found], [hidden])[1]
    theirs = with_gradients(plainly(hidden, weight, bias, targets, 0.5)[:1], [hidden])[1]
    assert (ours - theirs).norm() <= tolerance * theirs.norm()
    assert counter.get_total_flops() == 2 * 2 * hidden.numel() * REAL


def test_a_frozen_head_keeps_the_small_gradient_of_a_nearly_certain_token_in_bfloat16():
    hidden, weight = (
        torch.tensor([[8.0, 0.0]]).bfloat16().requires_grad_(),
        torch.tensor([[1.0, 1.0], [0.0, 3.0]]),
    )
    found, _ = token_logprobs(hidden, weight.bfloat16(), torch.tensor([0]), Vocabulary(2))
    expected = torch.sigmoid(torch.tensor(-8.0)) * (weight[0] - weight[1])
    torch.testing.assert_close(torch.autograd.grad(found, hidden)[0][0].float(), expected, rtol=0.02, atol=0)
