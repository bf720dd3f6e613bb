"""`overlap_param_gather` and `tp_comm_overlap` change no result."""

from dataclasses import replace

import pytest
import torch
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Bucket
from pydantic import ValidationError

from rl_core import InputError
from rl_core.device import Device
from rl_core.interfaces import Memory
from rl_core.records import Column
from rl_core.testing import check_trainer, run_ranks, tiny_model
from rl_core.testing.lora import with_lora
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import LR, TEST_SETTINGS, ProbeLoss, random_batch, replica_share
from rl_megatron import MegatronTrainerConfig, devices, overlap, trainer
from rl_megatron.modules.inputs import Packer

BUCKETS = {**TEST_SETTINGS, "megatron": {"bucket_size": 1000}}
GATHERING = {**BUCKETS, "overlap_param_gather": True}


def step(own, seed=0, loss=None):
    return own.step(replica_share(random_batch(seed=seed), own.topology), loss or ProbeLoss(), lr=LR)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (
            {"tie_word_embeddings": True, "num_hidden_layers": 3},
            {"pipeline_parallel": 2, "virtual_stages": 2, "stage_layers": (1, 1, 1, 0), "recompute": "full"},
        ),
        ({"family": "deepseek_v3"}, {"expert_parallel": 2}),
    ],
    ids=["dp x pp x virtual", "dp x ep"],
)
def test_the_gradient_is_plain_transformers(tmp_path, model, layout):
    check_trainer(MegatronTrainerConfig(**GATHERING, **layout), tiny_model(tmp_path, **model), 4)


def test_a_planted_early_read_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap.ParameterGather, "_before_forward", lambda *arguments: None)
    with pytest.raises(AssertionError, match="is off by"):
        check_trainer(MegatronTrainerConfig(**GATHERING), tiny_model(tmp_path), 2)


@pytest.mark.parametrize("kind", ["bfloat16", "lora", pytest.param("value", marks=pytest.mark.thorough)])
def test_every_reader_sees_the_gathered_parameters_bit_for_bit(tmp_path, kind):
    spec = tiny_model(tmp_path / "model")
    spec = replace(spec, dtype=torch.bfloat16) if kind == "bfloat16" else spec
    spec = with_lora(spec, rank=8) if kind == "lora" else spec
    head, column = ("value", Column.VALUES) if kind == "value" else ("lm", Column.LOGPROBS)

    def history(settings, folder):
        own = MegatronTrainerConfig(**settings).build(spec, Device(), head=head)
        seen, weights = {}, []

        def read(name):
            seen[name] = own.forward(random_batch())[column].values

        step(own, 0)
        read("after a step")
        step(own, 1)
        weights.append(copied(own.weights()))
        step(own, 2)
        own.offload(set(Memory))
        own.onload({Memory.PARAMETERS})
        weights.append(copied(own.weights()))
        own.onload(set(Memory))
        step(own, 3)
        own.save(folder)
        assert not step(own, 4, ProbeLoss(scale=torch.inf)).applied
        read("after a skipped step")
        step(own, 5)
        if kind == "lora":
            with own.at_start():
                read("at the start")
            read("back from the start")
            step(own, 6)
        own.load(folder)
        read("after loading")
        return seen, [*weights, copied(own.weights())]

    def rank():
        (seen, weights), (expected, wanted) = (
            history(GATHERING, tmp_path / "a"),
            history(BUCKETS, tmp_path / "b"),
        )
        assert_agree(seen, expected, 0)
        assert seen["after loading"].equal(seen["after a skipped step"])
        for found, plain in zip(weights, wanted, strict=True):
            assert_agree(assemble([found]), assemble([plain]), 0)

    run_ranks(2, rank)


def test_later_buckets_are_gathered_while_earlier_layers_run(tmp_path):
    spec = tiny_model(tmp_path, num_hidden_layers=3, tie_word_embeddings=True)

    def rank():
        own, events, start = (
            MegatronTrainerConfig(**GATHERING).build(spec, Device()),
            [],
            Bucket.start_param_sync,
        )
        buckets = own._optimizer._wrapped[0].bucket_groups
        Bucket.start_param_sync = lambda self, **options: (events.append("start"), start(self, **options))
        step(own)
        assert not events
        for layer in own.layers().values():
            layer.register_forward_hook(
                lambda *_: events.append(sum(bool(b.param_gather_handle) for b in buckets))
            )
        own.forward(random_batch((1,)))
        own.weights()
        return events, len(buckets)

    for events, buckets in run_ranks(2, rank):
        assert events.count("start") == buckets > 6
        assert [in_flight for in_flight in events if in_flight != "start"][:2] == [1, 1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"overlap_param_gather": True, "distributed_optimizer": False}, "only with distributed_optimizer"),
        ({"overlap_param_gather": True, "overlap_grad_reduce": False}, "and overlap_grad_reduce"),
        ({"tp_comm_overlap": True}, "only with tensor_parallel"),
    ],
)
def test_an_overlap_without_what_it_needs_is_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        MegatronTrainerConfig(**settings)


def test_tp_comm_overlap_is_refused_with_the_cause(tmp_path, monkeypatch):
    spec, config = tiny_model(tmp_path), MegatronTrainerConfig(tensor_parallel=2, tp_comm_overlap=True)
    with pytest.raises(InputError, match=r"give it as trainer\.tp_comm_overlap"):
        MegatronTrainerConfig(megatron={"tp_comm_overlap": True}).check(spec, 1, "cpu")
    for device, installed, words in [
        ("cpu", None, "the device is cpu"),
        ("npu", None, "the device is npu"),
        ("cuda", None, "Transformer Engine is not installed"),
        ("cuda", "1.13.0", "version 1.13.0 is installed"),
        ("cuda", "2.9.0", "model.dtype is float32"),
    ]:
        monkeypatch.setattr(devices, "find_spec", lambda name, found=installed: found)
        monkeypatch.setattr(devices, "version", lambda name, found=installed: found)
        with pytest.raises(InputError, match=words):
            config.check(spec, 2, device)


class WithoutTransformerEngine(MegatronTrainerConfig):
    """The padding runs on any device, although only Transformer Engine has a use for it."""

    def _check_overlap(self, device, model):
        pass


@pytest.mark.parametrize(
    ("tokens", "layout"), [pytest.param(70, {"context_parallel": 2}, marks=pytest.mark.thorough), (15, {})]
)
def test_padding_to_the_buffers_size_changes_no_gradient(tmp_path, monkeypatch, tokens, layout):
    settings = {**TEST_SETTINGS, "micro_batch_tokens": tokens, "tensor_parallel": 2, **layout}
    config, pack = WithoutTransformerEngine(**settings, tp_comm_overlap=True), Packer._pack

    def recorded(self, samples):
        packed = pack(self, samples)
        if torch.is_grad_enabled():
            (tmp_path / f"length-{len(packed.tokens)}").touch()
        return packed

    monkeypatch.setattr(Packer, "_pack", recorded)
    monkeypatch.setattr(trainer, "overlap_tensor_parallel", lambda *arguments: None)
    check_trainer(config, tiny_model(tmp_path / "model", "deepseek_v3"), 4 if layout else 2)
    lengths = {int(path.name.removeprefix("length-")) for path in tmp_path.glob("length-*")}
    assert lengths == {72} if layout else min(lengths) == 16 < max(lengths)


def test_a_layer_uses_the_buffers_only_in_a_call_that_fits_them():
    column, row, plain = layers = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
    vars(column).update(ub_overlap_ag_fprop=True, ub_overlap_rs_fprop=False)
    vars(row).update(ub_overlap_ag_fprop=False, ub_overlap_rs_fprop=True, ub_overlap_ag_dgrad=True)
    overlap._use_buffers_where_they_fit([layers], 16, ranks=2)
    for tokens in (16, 8, 32, 16):
        column(torch.zeros(tokens // 2)), row(torch.zeros(tokens)), plain(torch.zeros(tokens))
        assert (
            column.ub_overlap_ag_fprop == row.ub_overlap_rs_fprop == row.ub_overlap_ag_dgrad == (tokens == 16)
        )
        assert not (column.ub_overlap_rs_fprop or row.ub_overlap_ag_fprop)
