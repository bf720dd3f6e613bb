"""The Triton kernels, against formulas in float64. Without a GPU they run in Triton's interpreter."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn.functional import silu

from rl_core import gpu
from rl_core.attention import Options
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.builtin.sampling import sample_next_tokens
from rl_core.logprobs import Vocabulary, token_logprobs
from rl_core.records import Request, Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import check_logprobs, generate, load_weights
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss, random_batch, side_by_side, train_twice

ENVIRONMENT = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-5}  # of the result's norm
DTYPES = list(TOLERANCES) if torch.cuda.is_available() else [torch.float32]  # the interpreter has no bfloat16

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, for log(0)


@pytest.fixture(autouse=True)
def _with_kernels(device, monkeypatch):
    if device.kind == "npu" or not find_spec("triton"):
        pytest.skip("Triton runs on Linux, for a GPU or a CPU")
    if device.kind == "cpu":
        monkeypatch.setattr(gpu, "has_kernels", lambda _: True)
        monkeypatch.setattr("rl_core.gpu.cached_attention._processors", lambda _: 16)
    assert gpu.has_kernels(device.torch)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


def random(dtype, *shapes):
    """float64 tensors, of values that `dtype` holds exactly."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).double() for shape in shapes]


def assert_near(found, expected, dtype):
    for number, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape
        error = float((ours.detach().cpu().double() - exact.detach()).norm() / exact.detach().norm())
        assert error < TOLERANCES[dtype], f"result {number} is off by {error:.1e}"


def compare_with_gradients(kernel, formula, tensors, device, dtype):
    def run(function, inputs):
        output = function(*(tensor.requires_grad_() for tensor in inputs))
        (upstream,) = random(dtype, output.shape)
        return output, *torch.autograd.grad(output, inputs, upstream.to(output))

    found = run(kernel, [tensor.to(device.torch, dtype) for tensor in tensors])
    assert_near(found, run(formula, tensors), dtype)


def test_swiglu(device, dtype):
    from rl_core.gpu.layers import swiglu

    compare_with_gradients(
        lambda both: swiglu(*both.chunk(2, 1)),
        lambda both: silu(both[:, :1100]) * both[:, 1100:],
        [4 * random(dtype, (3, 2200))[0]],
        device,
        dtype,
    )


@pytest.mark.parametrize(("dim", "normed"), [(128, True), (80, True), (64, False)])
def test_the_rotation(device, dtype, dim, normed):
    from rl_core.gpu.layers import rotated

    states, angles, weight = random(dtype, (13, 3, dim), (13, dim // 2), (dim,))
    cos, sin = (table.repeat(1, 2).to(dtype) for table in (angles.cos(), angles.sin()))

    def formula(states, weight=None):
        if normed:
            states = states * (states.square().mean(2, keepdim=True) + 0.5).rsqrt() * weight
        first, second = states.chunk(2, 2)
        return states * cos[:, None] + torch.cat([-second, first], 2) * sin[:, None]

    def kernel(states, weight=None):
        return rotated(states, cos.to(device.torch), sin.to(device.torch), weight, 0.5)

    compare_with_gradients(kernel, formula, [states, weight][: 1 + normed], device, dtype)


@pytest.mark.parametrize(("soft_cap", "temperature", "entropy"), [(None, 1, False), (2, 0.7, True)])
def test_logprobs_and_entropy_over_several_blocks(device, dtype, monkeypatch, soft_cap, temperature, entropy):
    monkeypatch.setattr("rl_core.logprobs.block_logits", lambda _: 5 * 2560)
    hidden, weight, bias = random(dtype, (5, 16), (3000, 16), (3000,))
    targets = torch.tensor([0, 2047, 2559, 2560, 2989])

    def formula(hidden, weight, bias):
        logits = (hidden @ weight.T + bias)[:, :2990]
        table = ((soft_cap * (logits / soft_cap).tanh() if soft_cap else logits) / temperature).log_softmax(1)
        return torch.cat([table[range(5), targets], -(table.exp() * table).sum(1)][: 1 + entropy])

    def kernel(hidden, weight, bias):
        settings = {"bias": bias, "soft_cap": soft_cap, "temperature": temperature, "entropy": entropy}
        found = token_logprobs(hidden, weight, targets.to(device.torch), Vocabulary(2990), **settings)
        return torch.cat(found[: 1 + entropy])

    compare_with_gradients(kernel, formula, [hidden, weight / 4, bias], device, dtype)


def test_a_draw_is_the_token_whose_interval_holds_its_number(device, dtype):
    logits = 3 * random(dtype, (2, 7000))[0].to(dtype)[:, :6500]
    logits[:, :3] = logits[:, 2048:4096] = logits[:, -3:] = -torch.inf
    table, rows = (logits.double() / 0.8).log_softmax(1), torch.tensor([1, 0, 1])
    tokens = table.topk(8).indices[rows]
    middles = (table.exp().cumsum(1) - table.exp() / 2)[rows[:, None], tokens]
    numbers = torch.cat([middles.float(), torch.tensor([[0.0, 1.0]] * 3)], 1)
    given = logits.to(device.torch), Sampling(0.8), numbers.to(device.torch), rows.to(device.torch)
    drawn, logprobs = (result.cpu() for result in sample_next_tokens(*given))
    assert torch.equal(drawn[:, :8], tokens)
    assert logprobs.isfinite().all()
    torch.testing.assert_close(logprobs.double(), table[rows[:, None], drawn], rtol=0, atol=1e-5)


def test_a_number_at_a_border_draws_no_negligible_token(device):
    likely = torch.tensor([100, 2100, 4200])
    logits = torch.zeros(1, 6000).index_copy_(1, likely, torch.tensor([[60.3, 61.1, 59.7]]))
    borders = logits[0, likely].double().softmax(0).cumsum(0)
    numbers = (borders[:, None] + 4e-7 * torch.arange(-6, 7)).clamp(max=1).float().view(1, -1)
    drawn, _ = sample_next_tokens(logits.to(device.torch), Sampling(), numbers.to(device.torch))
    assert drawn.unique().tolist() == likely.tolist()


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_broken_logit_shows_in_the_logprob(device, broken):
    logits = torch.zeros(1, 3000, device=device.torch)
    logits[0, 2500] = broken
    token, logprob = sample_next_tokens(logits, Sampling(), torch.tensor([0.1], device=device.torch))
    assert 0 <= token < 3000 and not logprob.isfinite()


@pytest.mark.parametrize("rows", [3, 70])
def test_the_product_with_eight_bits(device, dtype, rows):
    from rl_core.gpu.eight_bits import product

    inputs, weight, scales = random(dtype, (rows, 300), (50, 300), (50,))
    weight = (40 * weight).clamp(-127, 127).to(torch.int8)
    found = product(inputs.to(device.torch, dtype), weight.to(device.torch), scales.to(device.torch).float())
    assert_near([found], [inputs @ weight.double().T * scales], dtype)


@pytest.mark.parametrize(
    ("heads", "dims", "window", "softcap", "sinks", "drafts"),
    [
        ((4, 2), (128, 128), None, None, False, False),
        ((2, 2), (192, 128), 140, None, True, False),
        ((7, 1), (64, 64), 300, 2.0, False, True),
        ((2, 1), (256, 256), 3, None, True, True),
    ],
)
def test_attention_to_the_cache(device, dtype, heads, dims, window, softcap, sinks, drafts):
    from rl_core.builtin.kv_cache import query_table
    from rl_core.gpu.cached_attention import Readers, Step, attend

    prompt_lengths, written, prompt_of = [280, 1], [270, 0, 33], [0, 1, 0]
    # The last row has a chain of five guesses, and a second choice for the first of them.
    guesses = [[34, 35, 36, 37, 38][:depth] for depth in range(1, 6)] + [[39]] if drafts else []
    rows, paths = [0, 1, 2] + [2] * len(guesses), [[], [], [], *guesses]
    places = [(path or [written[row]])[-1] for row, path in zip(rows, paths, strict=True)]
    shapes = [
        (len(rows), count, 1, dim) for count, dim in zip((*heads, heads[1]), (dims[0], *dims), strict=True)
    ]
    shapes += [(4, heads[1], 300, dim) for dim in dims * 2]
    query, key, value, *stored, sink = random(dtype, *shapes, (heads[0],))

    def integers(*lists):
        return [torch.tensor(values, device=device.torch) for values in lists]

    distances = [written[row] + len(path) + 1 for row, path in zip(rows, paths, strict=True)]
    to_prompts = query_table([prompt_of[row] for row in rows], 2, 9)[::-1]
    step = Step(
        Readers(*integers(prompt_lengths, *to_prompts, distances)),
        Readers(*integers([n + 1 for n in written], *query_table(rows, 3, 7)[::-1], list(map(len, paths)))),
        *integers(rows, places),
        integers([path + [0] * (5 - len(path)) for path in paths])[0] if drafts else None,
    )
    *given, own_sink = (tensor.to(device.torch, dtype) for tensor in (query, key, value, *stored, sink))
    options = Options(None, window, softcap, own_sink if sinks else None)
    found = attend(tuple(given[:3]), given[3:5], given[5:], step, options)

    stored[2][rows, :, places], stored[3][rows, :, places] = key[:, :, 0], value[:, :, 0]
    assert all(torch.equal(ours.cpu().double(), kept) for ours, kept in zip(given[3:], stored, strict=True))
    expected = []
    for own, row, path in zip(query, rows, paths, strict=True):
        prompt, seen = prompt_of[row], [*range(written[row] + 1), *path]
        keys, values = (
            torch.cat([first[prompt, :, : prompt_lengths[prompt]], second[row][:, seen]], 1)[
                :, -(window or 1000) :
            ].repeat_interleave(heads[0] // heads[1], 0)
            for first, second in zip(stored[:2], stored[2:], strict=True)
        )
        scores = own @ keys.mT / dims[0] ** 0.5
        odds = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
        expected.append(odds @ values / (odds.sum(2, keepdim=True) + sinks * sink.exp()[:, None, None]))
    assert_near([found], [torch.stack(expected).transpose(1, 2)], dtype)


WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


@pytest.mark.parametrize(("family", "fields"), [("qwen3", WINDOW), ("mistral", {"sliding_window": 4})])
def test_the_trainer_on_the_kernels_agrees_with_transformers(tmp_path, device, family, fields):
    spec, config = tiny_model(tmp_path, family, **fields), TransformersTrainerConfig(**TEST_SETTINGS)
    batch, loss = random_batch((2,)), ProbeLoss(needs_entropy=True)
    seen = [train_twice(config.build(spec, device), batch, loss)]
    for what, found, exact in side_by_side(seen, config, Oracle(spec), batch, loss):
        ours, theirs = (torch.cat([side[name].flatten() for name in exact]) for side in (found, exact))
        assert (ours - theirs).norm() < 1e-4 * theirs.norm(), what


@pytest.mark.parametrize(("family", "fields"), [("qwen2", {}), ("qwen3", WINDOW), ("qwen3_moe", {})])
def test_the_sampler_on_the_kernels_agrees_with_transformers(tmp_path, device, family, fields):
    spec = tiny_model(tmp_path, family, **fields)
    engine, oracle = TransformersRolloutConfig(decoding="static").build(spec, device), Oracle(spec)
    load_weights(engine, oracle.weights())
    requests = [Request(i, (5, 6, 7, 8, 9)[i // 2 :], 3 + i, i, Sampling(0.7)) for i in range(3)]
    check_logprobs(oracle, requests, generate(engine, requests))


@pytest.mark.parametrize(
    ("capability", "shared_bytes"),
    [pytest.param(86, 99 * 1024, marks=pytest.mark.thorough), (90, 227 * 1024)],
)
def test_the_kernels_compile_and_fit_a_gpus_shared_memory(tmp_path, capability, shared_bytes):
    """It needs no GPU, and covers what the interpreter does not: Triton's compiler, and bfloat16."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    found = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    assert len(found) == 12 and max(found.values()) <= shared_bytes, found


def test_a_gpu_without_a_compiler_says_so_and_goes_on(monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("Failed to find C compiler.\nPlease specify")

    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch, "ones", refuse)
    monkeypatch.setattr(gpu, "_obstacle", gpu._obstacle.__wrapped__)
    assert not gpu.has_kernels(torch.device("cuda"))
    assert "without DockRL's Triton kernels" in caplog.text and "Failed to find C compiler.)" in caplog.text
    monkeypatch.setenv("DOCKRL_GPU_KERNELS", "0")
    assert not gpu.has_kernels(torch.device("cuda")) and "DOCKRL_GPU_KERNELS is 0" in caplog.text
