"""The built-in trainer and sampler and one-rank Megatron, against plain transformers in float32 on the CPU.

In bfloat16 a result may be off by a small multiple of what plain transformers in bfloat16 is off by.
"""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import EncoderConfig
from rl_core.interfaces import Memory
from rl_core.records import Column, Request, Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import generate, load_weights
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss, random_batch, side_by_side, train_twice
from rl_megatron import MegatronTrainerConfig
from rl_multimodal.testing import MediaCase
from rl_multimodal.testing.oracle import SHAPES

TRAINERS = {
    "built-in": TransformersTrainerConfig(**TEST_SETTINGS),
    "optimiser on the host": TransformersTrainerConfig(**TEST_SETTINGS, optimizer_on_host=True),
    "megatron": MegatronTrainerConfig(**TEST_SETTINGS),
}
MODELS = {
    "qwen2": {"tie_word_embeddings": True, "pad_token_id": 0},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts_per_tok": 4},  # all of them, so that rounding cannot change a token's route
}


def rounded(spec, dtype, change=lambda name, tensor: tensor):
    """Store weights that bfloat16 holds exactly, so that both sides start from the same."""
    path = spec.folder / "model.safetensors"
    weights = {name: change(name, t.clone()).bfloat16().float() for name, t in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    return replace(spec, dtype=getattr(torch, dtype))


def in_bfloat16(oracle):
    for parameter in oracle.model.parameters():
        parameter.data = parameter.data.bfloat16()
    oracle.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits.float())
    return oracle


def error(found, exact):
    assert found.keys() == exact.keys()
    ours, theirs = (torch.cat([side[name].flatten().double() for name in exact]) for side in (found, exact))
    return float((ours - theirs).norm() / theirs.norm())


def check_trainer(config, spec, device, make_oracle, batch):
    loss = ProbeLoss(needs_entropy=True)
    seen = [train_twice(config.build(spec, device), batch, loss)]
    compared = list(side_by_side(seen, config, make_oracle(), batch, loss))
    limits = [1e-4] * len(compared)
    if spec.dtype == torch.bfloat16:
        plain = side_by_side(seen, config, in_bfloat16(make_oracle()), batch, loss)
        pairs = zip(plain, compared, strict=True)
        limits = [max(3 * error(half, exact), 2**-6) for (_, _, half), (_, _, exact) in pairs]
    for (what, found, exact), limit in zip(compared, limits, strict=True):
        assert error(found, exact) <= limit < 0.5, what


def check_logprobs(found, logprobs_under, make_oracle, dtype):
    with torch.no_grad():
        exact = logprobs_under(make_oracle())
        if dtype == "float32":
            torch.testing.assert_close(found, exact, rtol=0, atol=2e-4)
        else:
            plain = logprobs_under(in_bfloat16(make_oracle()))
            assert (found - exact).abs().mean() < 2 * (plain - exact).abs().mean()
            assert (found - exact).abs().max() < 4 * (plain - exact).abs().max()


def check_samples(engine, oracle_of, dtype):
    """Groups of several sizes, whose responses end at many times, some in the middle of a burst."""
    sampling = Sampling(0.8, top_k=50, stop_ids=frozenset({4, 5}), banned_ids=frozenset({7}))
    prompts = [tuple(range(8 + int(i**0.5), 10 + 9 * int(i**0.5))) for i in range(30)]
    requests = [Request(i, prompts[i], 1 + 13 * i % 48, i, sampling) for i in range(30)]
    completions = generate(engine, requests)
    assert max(len(completion.tokens) for completion in completions) > 32
    assert not any(7 in c.tokens or {4, 5} & set(c.tokens[:-1]) for c in completions)

    def under(oracle):
        pairs = zip(requests, completions, strict=True)
        tables = [(oracle.next_logprobs(r.prompt, c.tokens, 0.8), c.tokens) for r, c in pairs]
        return torch.cat([table[range(len(table)), tokens] for table, tokens in tables])

    check_logprobs(torch.tensor([p for c in completions for p in c.logprobs]), under, oracle_of, dtype)


def started(spec, device, weights, **settings):
    engine = TransformersRolloutConfig(**settings).build(spec, device)
    load_weights(engine, weights)
    return engine


@pytest.mark.parametrize(
    ("trainer", "family"),
    [*((name, f) for name in ("built-in", "megatron") for f in MODELS), ("optimiser on the host", "qwen2")],
)
def test_a_trainer_agrees_with_transformers(tmp_path, device, dtype, trainer, family):
    spec = rounded(tiny_model(tmp_path, family, **MODELS[family]), dtype)
    check_trainer(TRAINERS[trainer], spec, device, lambda: Oracle(spec), random_batch())


@pytest.mark.parametrize(
    ("family", "fields"),
    [("gemma3_text", {"final_logit_softcapping": 3.0}), ("glm4_moe", {"num_experts_per_tok": 4})],
)
def test_megatrons_other_blocks_agree_with_transformers(tmp_path, device, dtype, family, fields):
    spec = rounded(tiny_model(tmp_path, family, **fields), dtype)
    check_trainer(TRAINERS["megatron"], spec, device, lambda: Oracle(spec), random_batch())


def test_the_comparison_catches_a_planted_position(tmp_path, device, dtype):
    spec = rounded(tiny_model(tmp_path, "qwen3", **MODELS["qwen3"]), dtype)
    wrong = replace(spec, overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}})
    with pytest.raises(AssertionError, match=r"outputs|gradients"):
        check_trainer(TRAINERS["built-in"], wrong, device, lambda: Oracle(spec), random_batch())


@pytest.mark.parametrize("decoding", ["dynamic", "static"])
@pytest.mark.parametrize("family", MODELS)
def test_the_sampler_agrees_with_transformers(tmp_path, device, dtype, family, decoding, caplog):
    spec = rounded(tiny_model(tmp_path, family, **MODELS[family]), dtype)
    engine = started(spec, device, Oracle(spec).weights(), decoding=decoding)
    check_samples(engine, lambda: Oracle(spec), dtype)
    assert ("lean step" in caplog.text) == (family == "qwen3_moe")


@pytest.mark.parametrize(("family", "cache_tokens"), [("qwen2", None), ("qwen3", 600), ("qwen3_moe", None)])
def test_the_default_sampler_follows_new_weights_through_sleep(
    tmp_path, device, dtype, family, cache_tokens, caplog, monkeypatch
):
    """On a GPU it replays graphs, which hold addresses that a sleep gives up. Experts may go uncaptured."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    first, second = (
        rounded(tiny_model(tmp_path / str(seed), family, seed=seed, **MODELS[family]), dtype)
        for seed in (0, 1)
    )
    engine = started(first, device, Oracle(first).weights(), cache_tokens=cache_tokens)
    check_samples(engine, lambda: Oracle(first), dtype)
    engine.sleep()
    load_weights(engine, Oracle(second).weights(), 1)
    check_samples(engine, lambda: Oracle(second), dtype)
    if "without CUDA graphs" in caplog.text:
        assert family == "qwen3_moe", caplog.text
    else:
        assert (len(replays) > 60) == (device.kind == "cuda")


@pytest.mark.parametrize("decoding", ["auto", "dynamic", "static"])
def test_large_key_biases_cost_the_sampler_no_accuracy(tmp_path, device, dtype, decoding):
    """Qwen2.5's are in the hundreds, where the rotation is slowest. They make scores large, and alike."""

    def with_large_biases(name, tensor):
        if "k_proj" in name:  # exact in bfloat16, so that only the scores can lose anything
            tensor.view(2, 2, 16, -1)[:, :, -4:] = 256 if "bias" in name else 0
        return tensor

    rope = {"rope_type": "default", "rope_theta": 1e12}
    spec = rounded(tiny_model(tmp_path, "qwen2", head_dim=32, rope_parameters=rope), dtype, with_large_biases)
    engine = started(spec, device, Oracle(spec).weights(), decoding=decoding)
    check_samples(engine, lambda: Oracle(spec), dtype)


@pytest.mark.parametrize("trainer", ["built-in", "megatron"])
def test_offloading_frees_a_trainers_memory_and_changes_no_weight(
    tmp_path, device, dtype, trainer, measure_memory
):
    spec = rounded(tiny_model(tmp_path, hidden_size=256, intermediate_size=512), dtype)
    count, built = Oracle(spec).model.num_parameters(), []

    def build_and_step():
        built.append(TRAINERS[trainer].build(spec, device))
        built[0].step(random_batch((2, 1)), ProbeLoss(), lr=0.01)

    measure_memory(build_and_step)  # on a CPU, only what was allocated under it is seen to go
    before = [shard.tensor.cpu().clone() for shard in built[0].weights()]
    for _ in range(2):  # the first time also makes the host's copies, which a CPU counts
        _, grown = measure_memory(lambda: built[0].offload(set(Memory)))
        measure_memory(lambda: built[0].onload(set(Memory)))
    assert -grown >= {"bfloat16": 18, "float32": 16}[dtype] * count
    assert all(map(torch.equal, before, (shard.tensor.cpu() for shard in built[0].weights())))


def test_the_sampler_keeps_no_cache_and_sleeps_without_its_weights(tmp_path, device, dtype, measure_memory):
    spec = rounded(tiny_model(tmp_path, hidden_size=256, intermediate_size=512), dtype)
    weights, requests = Oracle(spec).weights(), [Request(i, (5, 6, 7), 40, i) for i in range(16)]
    engine = started(spec, device, weights)
    generate(engine, requests)  # libraries take their workspaces
    engine.sleep()
    _, woken = measure_memory(lambda: load_weights(engine, weights))
    peak, kept = measure_memory(lambda: generate(engine, requests))
    _, slept = measure_memory(engine.sleep)
    assert peak > 16 * 40 * 2 * 32 * spec.dtype.itemsize > 10 * kept
    assert -slept == woken >= sum(tensor.numel() for tensor in weights.values()) * spec.dtype.itemsize


@pytest.fixture(autouse=True)
def _pictures_alone(monkeypatch):
    """A video would need FFmpeg, which runs on the host."""
    for family in ("qwen2_5_vl", "qwen3_vl"):
        monkeypatch.setitem(SHAPES, family, SHAPES["idefics3"])


def media_case(folder, family, device, dtype, **model):
    """The tower runs on the device, from weights that bfloat16 holds exactly."""
    case = MediaCase(folder, family, dtype=dtype, **model)
    rounded(case.spec, dtype)
    encoder = case.spec.media.encoder(EncoderConfig(), case.data.media, case.spec.dtype, device, stays=False)
    case.embeds = encoder.encode([prompt.cells[Column.MEDIA] for prompt in case.prompts])[0]
    return case


@pytest.mark.parametrize(
    ("family", "trainer", "freeze"),
    [
        ("qwen2_5_vl", "built-in", ["tower"]),
        ("qwen2_5_vl", "built-in", []),
        ("qwen2_5_vl", "megatron", ["tower"]),
        ("qwen3_vl", "megatron", ["tower"]),
        ("gemma3", "built-in", ["tower"]),
    ],
)
def test_a_vision_language_model_trains_as_in_transformers(tmp_path, device, dtype, family, trainer, freeze):
    case = media_case(tmp_path, family, device, dtype, freeze=freeze)
    config = TRAINERS[trainer].model_copy(update={"micro_batch_tokens": 96})
    check_trainer(config, case.spec, device, case.oracle, case.batch())


@pytest.mark.parametrize(
    ("family", "decoding"),
    [("qwen2_5_vl", "auto"), ("qwen2_5_vl", "static"), ("qwen3_vl", "static"), ("gemma3", "auto")],
)
def test_a_vision_language_model_samples_as_in_transformers(tmp_path, device, dtype, family, decoding):
    case = media_case(tmp_path, family, device, dtype)
    requests = case.requests(tokens=12)
    completions = generate(started(case.spec, device, case.oracle().weights(), decoding=decoding), requests)

    def under(oracle):
        found = []
        for request, completion in zip(requests, completions, strict=True):
            row = request.id // 10
            response = torch.tensor([*request.prompt[len(case.prompts[row].ids) :], *completion.tokens])
            found.append(oracle.row_outputs(row, response, 0.8)[Column.LOGPROBS][-len(completion.tokens) :])
        return torch.cat(found)

    check_logprobs(torch.tensor([p for c in completions for p in c.logprobs]), under, case.oracle, dtype)
