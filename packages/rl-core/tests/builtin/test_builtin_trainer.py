import logging
from dataclasses import replace

import pytest
import torch

from rl_core import InputError, RunError, adamw
from rl_core.attention import Segment, Segments
from rl_core.batching import pack
from rl_core.builtin import TransformersTrainerConfig, trainer
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.interfaces import Memory
from rl_core.records import Column
from rl_core.testing import Oracle, TrainerContract, check_trainer, run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import QUICK_SETTINGS, ProbeLoss, random_batch, replica_share

CONFIG = TransformersTrainerConfig(**QUICK_SETTINGS)

SECOND_LAYER_WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
# model_type, config fields, whether it can share a prompt
ARCHITECTURES = [
    ("qwen2", SECOND_LAYER_WINDOWED, True),
    ("qwen3", SECOND_LAYER_WINDOWED, True),
    ("qwen3_moe", {}, True),
    ("deepseek_v3", {}, True),
    ("gpt2", {}, True),  # learned positions, and dropout in its config
    ("granite", {"logits_scaling": 4.0}, True),
    ("mistral", {}, True),
    ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.05, "final_logit_softcapping": 3.0}, True),
    ("gemma3_text", {}, True),
    ("gpt_oss", {}, True),
    ("glm4_moe", {}, True),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ("mamba", {"state_size": 4}, False),
    ("bloom", {}, False),
]


class TestOneProcess(TrainerContract):
    def config(self, **settings):
        return TransformersTrainerConfig(**settings)


class TestSharded(TestOneProcess):
    ranks = 3


@pytest.mark.parametrize(("family", "fields", "shares"), ARCHITECTURES, ids=[row[0] for row in ARCHITECTURES])
def test_any_causal_model_trains_and_says_once_if_unpacked(tmp_path, caplog, family, fields, shares):
    spec = tiny_model(tmp_path, family, **fields)
    check_trainer(CONFIG, spec)
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "rl_core"):
        CONFIG.build(spec, Device())
        CONFIG.build(spec, Device(), frozen=True)
    assert caplog.text.count("cannot share a prompt") == (0 if shares else 1)
    # Otherwise the log-probs are computed in blocks of the vocabulary.
    assert ("transforms its logits" in caplog.text) == (family == "granite")


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("gpt_oss", 3),
        ("bloom", 1),
        pytest.param("gpt_oss", 1, marks=pytest.mark.thorough),
        pytest.param("bloom", 3, marks=pytest.mark.thorough),
    ],
)
def test_recomputation_changes_no_gradient(tmp_path, family, ranks):
    config = CONFIG.model_copy(update={"recompute": "full"})
    check_trainer(config, tiny_model(tmp_path, family), ranks)


def test_recomputation_keeps_fewer_activations(tmp_path):
    spec, kept = tiny_model(tmp_path), {}
    for recompute in ("none", "full"):
        sizes = kept[recompute] = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=sizes: (s.append(t.numel()), t)[1], lambda t: t
        ):
            TransformersTrainerConfig(recompute=recompute).build(spec, Device()).step(
                random_batch(), ProbeLoss(), lr=0
            )
    assert sum(kept["full"]) < sum(kept["none"]) / 3


def wrong_positions(packed):
    return replace(packed, positions=torch.arange(len(packed.tokens))[:, None])


def wrong_mask(packed):
    return replace(packed, segments=Segments([Segment(0, len(packed.tokens))]))


@pytest.mark.parametrize("fault", [wrong_positions, wrong_mask])
def test_the_comparison_catches_a_planted_fault(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(trainer, "pack", lambda *args, **kwargs: fault(pack(*args, **kwargs)))
    with pytest.raises(AssertionError, match="off by"):
        check_trainer(CONFIG, tiny_model(tmp_path))


def reaching_along_the_pack(segment, window):
    """The window's keys are the tokens before the segment in the pack, whichever sample they belong to."""
    if window is None or not segment.prefix_length:
        return segment
    reach = min(window - 1, segment.prefix_length)
    return segment._replace(prefix=(range(segment.start - reach, segment.start),))


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_the_comparison_catches_a_window_that_leaks_between_samples(tmp_path, monkeypatch, family):
    def planting(*args, **kwargs):  # only now, or the trial at start-up would catch it and run unpacked
        monkeypatch.setattr(Segment, "within", reaching_along_the_pack)
        return pack(*args, **kwargs)

    monkeypatch.setattr(trainer, "pack", planting)
    with pytest.raises(AssertionError, match="off by"):
        check_trainer(CONFIG, tiny_model(tmp_path, family))


@pytest.mark.parametrize("ranks", [1, 2])
def test_bfloat16_keeps_updates_too_small_for_its_weights(tmp_path, ranks):
    spec = tiny_model(tmp_path, num_hidden_layers=1)

    def train(dtype):
        built = TransformersTrainerConfig().build(replace(spec, dtype=dtype), Device())
        before, mine = copied(built.weights()), replica_share(random_batch(), built.topology)
        assert {shard.tensor.dtype for shard in before} == {dtype}
        for _ in range(30):
            built.step(mine, ProbeLoss(), lr=5e-4)  # a norm weight near 1 has a spacing of 4e-3 or more
        return before, copied(built.weights())

    def change(dtype):
        before, after = map(assemble, zip(*run_ranks(ranks, lambda: train(dtype)), strict=True))
        return {"norm": after["model.norm.weight"] - before["model.norm.weight"]}

    assert_agree(change(torch.bfloat16), change(torch.float32), 0.3)


def test_a_checkpoint_loads_on_another_worker_count(tmp_path):
    spec = tiny_model(tmp_path / "model", "qwen3_moe")

    def train(resumed):
        built = CONFIG.build(spec, Device())
        mine = replica_share(random_batch(), built.topology)
        if resumed:
            built.load(tmp_path / "saved")
        else:
            built.step(mine, ProbeLoss(), lr=0.05)
            built.save(tmp_path / "saved")
        before = copied(built.weights())
        built.step(mine, ProbeLoss(), lr=0.05)
        return before, copied(built.weights())

    def change(ranks, resumed):
        before, after = map(assemble, zip(*run_ranks(ranks, lambda: train(resumed)), strict=True))
        return {name: after[name] - before[name] for name in after}

    expected = change(3, resumed=False)
    assert_agree(change(2, resumed=True), expected, 1e-4)
    assert_agree(change(1, resumed=True), expected, 1e-4)


def test_each_rank_holds_only_its_share(tmp_path):
    spec = tiny_model(tmp_path)
    held = run_ranks(2, lambda: sum(shard.tensor.numel() for shard in CONFIG.build(spec, Device()).weights()))
    whole = sum(tensor.numel() for tensor in Oracle(spec).weights().values())
    assert sum(held) == whole and max(held) < 0.51 * whole


def test_offloading_frees_storage_and_use_is_refused(tmp_path):
    built = CONFIG.build(tiny_model(tmp_path), Device())
    tensors = [shard.tensor for shard in (*built.weights(), *built.gradients())]
    built.offload(set(Memory))
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) == 0
    with pytest.raises(RunError, match="parameters must be onloaded"):
        built.forward(random_batch())


def test_gradients_that_were_dropped_are_not_given_out(tmp_path):
    built = CONFIG.build(tiny_model(tmp_path), Device())
    built.step(random_batch(), ProbeLoss(), lr=0.01)
    built.offload({Memory.GRADIENTS})
    built.onload({Memory.GRADIENTS})
    with pytest.raises(RunError, match="were dropped"):
        built.gradients()
    built.step(random_batch(), ProbeLoss(), lr=0.01)
    assert all(shard.tensor.isfinite().all() for shard in built.gradients())


@pytest.mark.parametrize(
    ("dtype", "ranks"),
    [pytest.param(torch.bfloat16, 1, marks=pytest.mark.thorough), (torch.float32, 1), (torch.bfloat16, 2)],
)
def test_an_optimiser_on_the_host_changes_no_bit_and_shares_checkpoints(tmp_path, monkeypatch, dtype, ranks):
    monkeypatch.setattr(adamw, "PIECE_ELEMENTS", 704)
    spec = replace(tiny_model(tmp_path / "model", "qwen3_moe"), dtype=dtype)

    def train(*on_host):
        for step, wanted in enumerate(on_host):
            trainer = CONFIG.model_copy(update={"optimizer_on_host": wanted}).build(spec, Device())
            if step:
                trainer.load(tmp_path / "saved")
            for seed in (2 * step, 2 * step + 1):
                trainer.step(replica_share(random_batch(seed=seed), trainer.topology), ProbeLoss(), lr=0.01)
            trainer.save(tmp_path / "saved")
        return copied(trainer.weights())

    mixed, plain = zip(
        *run_ranks(ranks, lambda: (train(True, False, True), train(*[False] * 3))), strict=True
    )
    assert_agree(assemble(mixed), assemble(plain), 0)


def test_an_empty_response_has_no_outputs(tmp_path):
    spec, batch = tiny_model(tmp_path), random_batch()
    responses = batch[Column.RESPONSE]
    cut = batch.with_columns({Column.RESPONSE: responses.from_rows([responses[0][:0], *responses.rows[1:]])})
    built = CONFIG.build(spec, Device())
    whole, found = (built.forward(samples)[Column.LOGPROBS] for samples in (batch, cut))
    assert found.lengths == (0, *whole.lengths[1:])
    torch.testing.assert_close(found.values, torch.cat(whole.rows[1:]))


def test_missing_weights_are_refused(tmp_path):
    spec = tiny_model(tmp_path)
    with pytest.raises(InputError, match=r"lacks the weights score\.weight"):
        CONFIG.build(spec, Device(), head="score")
    with pytest.raises(InputError, match=r"lacks the weights model\.layers\.2"):
        CONFIG.build(replace(spec, overrides={"num_hidden_layers": 3}), Device())
