"""From a trainer in one layout to vLLM in another: the same policy, for no more bytes than a rank lacks."""

import importlib
import pickle
import runpy
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from rl_core.builtin.config import TransformersTrainerConfig as Fsdp
from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.mxfp4 import tiny_mxfp4_model
from rl_core.testing.oracle import assemble, copied, cut
from rl_core.testing.rollout_contract import check_logprobs, generate, some_requests
from rl_core.testing.training import ProbeLoss, random_batch, replica_share
from rl_core.weights import Transfer
from rl_megatron import MegatronTrainerConfig as Megatron
from rl_megatron.devices import prepare
from rl_multimodal.testing import MediaCase
from rl_vllm import VllmRolloutConfig
from rl_vllm.process import prepare_process

TEMPERATURE, TOLERANCE = 0.7, 1e-4
REQUESTS = some_requests(Sampling(TEMPERATURE))
BUCKET = 2**14  # the largest matrix
# Deep, so that three buckets are far less than a rank's share.
SIZES = {"num_hidden_layers": 4, "intermediate_size": 128}
MODELS = {
    "llama": {"family": "llama"},
    "tied": {"family": "qwen2", "tie_word_embeddings": True},
    "one kv head": {"family": "qwen3", "num_key_value_heads": 1},
    "moe": {"family": "qwen3_moe", "moe_intermediate_size": 64},
    "deepseek": {"family": "deepseek_v3"},
}
TP, PP, EP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"expert_parallel": 2}
COLOCATED = {
    "TP2 to TP1": ("tied", 2, Megatron(**TP), {}),
    "PP2 to TP2": ("one kv head", 2, Megatron(**PP), TP),
    "TP2 to PP2": ("tied", 2, Megatron(**TP), PP),
    "TP2 x PP2 to two replicas of TP2": ("llama", 4, Megatron(**TP, **PP), TP),
    "virtual PP2 x CP2 to TP4": (
        "llama",
        4,
        Megatron(**PP, virtual_stages=2, context_parallel=2),
        {"tensor_parallel": 4},
    ),
    "EP2 to experts split by TP2": ("moe", 2, Megatron(**EP), TP),
    "EP2 x PP2 to EP4": ("deepseek", 4, Megatron(**EP, **PP), {**TP, "expert_parallel": 4}),
    "FSDP to TP2": ("llama", 2, Fsdp(), TP),
    "FSDP to EP2": ("moe", 2, Fsdp(), EP),
}


@pytest.fixture(scope="module", autouse=True)
def _imported():
    """Once, before any rank is forked."""
    prepare("cpu")
    prepare_process("cpu")
    models = [
        f"vllm.model_executor.models.{name}" for name in ("qwen3", "qwen3_moe", "qwen3_5", "deepseek_v2")
    ]
    for module in ("rl_megatron.trainer", "rl_core.builtin.trainer", "rl_vllm.rollout", *models):
        importlib.import_module(module)


def model_in(folder, name):
    return tiny_model(folder / "model", **SIZES, **MODELS[name])


def build_engine(spec, layout):
    return VllmRolloutConfig(max_new_tokens=16, **layout).build(spec, Device(), max_prompt_tokens=160)


class CountingGroup:
    """Counts bytes where they arrive, so that the figure is not the transfer's own."""

    def __init__(self, group):
        self._group, self.received = group, 0

    def __getattr__(self, name):
        return getattr(self._group, name)

    def alltoall_base(self, incoming, *rest):
        self.received += incoming.nbytes
        return self._group.alltoall_base(incoming, *rest)


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made in here have had at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self._sizes[StorageWeakRef(result.untyped_storage())] = result.nbytes
            self.peak = max(self.peak, sum(size for ref, size in self._sizes.items() if not ref.expired()))
        return result


class Worker:
    """A rank with a trainer, an engine or both. Completions reach the trainers through a store."""

    def __init__(self, trainer, engine, group, folder):
        self.trainer, self.engine, self._group = trainer, engine, CountingGroup(group)
        self._store, self._version = dist.FileStore(str(folder / "completions")), 0
        self._held = [shard.region for shard in trainer.weights()] if trainer else []
        self._wanted = engine.wanted() if engine else []
        self._transfer = Transfer(
            self._held, self._wanted, torch.device("cpu"), bucket_bytes=BUCKET, group=self._group
        )

    def train(self):
        self._version += 1
        if self.trainer:
            batch = replica_share(random_batch(seed=self._version), self.trainer.topology)
            assert self.trainer.step(batch, ProbeLoss(), lr=0.03).applied

    def sync(self):
        """Returns the peak of staging memory."""
        shards, self._group.received = self.trainer.weights() if self.trainer else [], 0
        if self.engine:
            self.engine.sleep()
        with PeakMemory() as memory:
            if self.engine:
                self.engine.load(self._transfer.run(shards), self._version)
            else:
                assert not list(self._transfer.run(shards))
        assert self._group.received == self._transfer.bytes_received == self._lacking_bytes()
        return memory.peak

    def completions(self):
        if self.engine:
            topology = self.engine.topology
            for done in generate(self.engine, REQUESTS[topology.data_rank :: topology.data_size]):
                if dist.get_rank() == topology.model_ranks[-1]:
                    self._store.set(f"{self._version}/{done.id}", pickle.dumps(done))
        return [pickle.loads(self._store.get(f"{self._version}/{request.id}")) for request in REQUESTS]

    def gap(self):
        """The largest difference between a sampling log-prob and the trainer's."""
        completions = self.completions()
        if not self.trainer:
            return None
        columns = {
            Column.PROMPT: Ragged.from_rows(torch.tensor(request.prompt) for request in REQUESTS),
            Column.RESPONSE: Ragged.from_rows(torch.tensor(done.tokens) for done in completions),
        }
        ids = range(len(REQUESTS))
        found = self.trainer.forward(Batch(ids, ids, columns), temperature=TEMPERATURE)[Column.LOGPROBS]
        sampled = torch.tensor([logprob for done in completions for logprob in done.logprobs])
        return float((found.values - sampled).abs().max())

    def rounds(self):
        """Three large updates with sleep between them, and a fourth that the engine is not given."""
        gaps, peaks = [], []
        for _ in range(3):
            self.train()
            peaks.append(self.sync())
            gaps.append(self.gap())
        self.train()
        return {"gaps": gaps, "stale": self.gap(), "peak": max(peaks), "received": self._group.received}

    def _lacking_bytes(self):
        """By marking elements, which has nothing in common with the planner's arithmetic."""
        marks = {region.name: torch.zeros(region.shape) for region in self._held + self._wanted}
        for regions, mark in ((self._wanted, 1), (self._held, 0)):
            for shard in cut(marks, regions):
                shard.tensor.fill_(mark)
        return 4 * int(sum(mark.sum() for mark in marks.values()))


def check(results, spec):
    model_bytes = sum(tensor.nbytes for tensor in Oracle(spec).model.parameters())
    trainers = [result for result in results if result["stale"] is not None]
    assert max(gap for result in trainers for gap in result["gaps"]) < TOLERANCE
    assert min(result["stale"] for result in trainers) > 1000 * TOLERANCE
    assert 0 < max(result["peak"] for result in results) <= 3 * BUCKET < model_bytes / 5
    assert max(result["received"] for result in results) < 0.55 * model_bytes


@pytest.mark.parametrize(("model", "ranks", "trainer", "layout"), COLOCATED.values(), ids=COLOCATED)
def test_colocated_engine_follows_the_trainer(tmp_path, model, ranks, trainer, layout):
    spec = model_in(tmp_path, model)

    def rank():
        return Worker(
            trainer.build(spec, Device()), build_engine(spec, layout), dist.group.WORLD, tmp_path
        ).rounds()

    check(run_ranks(ranks, rank, timeout=250), spec)


class TextCase:
    """A text model with the interface of `MediaCase`. The oracle reads gpt-oss from a dequantised copy."""

    batch = staticmethod(random_batch)

    def __init__(self, folder, family):
        self.spec, self.plain = (
            tiny_mxfp4_model(folder) if family == "gpt_oss" else [tiny_model(folder, family)] * 2
        )

    def requests(self):
        return REQUESTS[1::2]

    def oracle(self):
        return Oracle(self.plain)

    def check_completions(self, completions, oracle):
        check_logprobs(oracle, self.requests(), completions)


@pytest.mark.parametrize(
    ("case_type", "family", "trained", "served"),
    [
        (TextCase, "mistral", PP, TP),
        (TextCase, "gpt_oss", EP, TP),
        (TextCase, "glm4_moe", TP, EP),
        (MediaCase, "gemma3", PP, TP),
        (MediaCase, "qwen3_5", TP, {}),
        (MediaCase, "qwen3_5_moe", EP, TP),
        (MediaCase, "qwen3_vl", PP, TP),
        (MediaCase, "qwen3_vl_moe", TP, EP),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_each_family_is_plain_transformers_after_either_trainer_s_update(
    tmp_path, case_type, family, trained, served
):
    case = case_type(tmp_path, family)

    def rank():
        engine, found = build_engine(case.spec, served), []
        for version, config in enumerate([Megatron(**trained), Fsdp()]):
            trainer = config.build(case.spec, Device())
            batch = replica_share(case.batch(), trainer.topology)
            assert trainer.step(batch, ProbeLoss(), lr=0.03 * (1 + version)).applied
            transfer = Transfer([s.region for s in trainer.weights()], engine.wanted(), torch.device("cpu"))
            engine.sleep()
            engine.load(transfer.run(trainer.weights()), version)
            found.append((generate(engine, case.requests()), copied(trainer.weights())))
        return found

    results = run_ranks(2, rank, timeout=250)
    path = getattr(case, "plain", case.spec).folder / "model.safetensors"
    before = {name: tensor.clone() for name, tensor in load_file(path).items()}
    oracle = case.oracle()
    for ranks in zip(*results, strict=True):
        with pytest.raises(AssertionError, match="not close"):
            case.check_completions(ranks[1][0], oracle)
        path.unlink()  # the earlier oracle may have mapped it
        save_file(before | assemble(shards for _, shards in ranks), path, {"format": "pt"})
        case.check_completions(ranks[1][0], oracle := case.oracle())


def test_separate_rollout_workers_follow_the_trainer(tmp_path):
    """Each side is a world of its own, and a third group spans them."""
    spec = model_in(tmp_path, "llama")

    def rank():
        place, store = dist.get_rank(), dist.FileStore(str(tmp_path / "groups"))
        both = Device().process_group(dist.PrefixStore("both", store), place, 4, timedelta(seconds=250))
        dist.destroy_process_group()
        side = dist.PrefixStore(str(place // 2), store)
        dist.init_process_group("gloo", store=side, rank=place % 2, world_size=2)
        if place < 2:
            return Worker(Megatron(**PP).build(spec, Device()), None, both, tmp_path).rounds()
        return Worker(None, build_engine(spec, TP), both, tmp_path).rounds()

    results = run_ranks(4, rank, timeout=250)
    check(results, spec)
    # By hand: half of each matrix, whole norms, and rows 0-63 or 64-100 of the embedding and the head.
    layers = 4 * ((2 * 32 * 32 + 2 * 16 * 32 + 3 * 128 * 32) // 2 + 2 * 32) + 32
    shares = [4 * (layers + 2 * rows * 32) for rows in (64, 37)]
    assert [result["received"] for result in results] == [0, 0, *shares]


def test_a_resumed_run_generates_with_the_trained_weights(tmp_path):
    spec = model_in(tmp_path, "llama")

    def start(name):
        (tmp_path / name).mkdir()
        trainer = Megatron().build(spec, Device())
        return Worker(trainer, build_engine(spec, {}), dist.group.WORLD, tmp_path / name)

    def rank():
        first = start("first")
        for _ in range(3):
            first.train()
            first.sync()
        before = first.completions()
        first.trainer.save(tmp_path / "checkpoint")
        resumed = start("resumed")
        resumed.trainer.load(tmp_path / "checkpoint")
        resumed.sync()
        return resumed.gap(), before, resumed.completions()

    ((gap, before, after),) = run_ranks(1, rank)
    assert gap < TOLERANCE and [done.tokens for done in after] == [done.tokens for done in before]
    with pytest.raises(AssertionError, match="not close"):
        check_logprobs(Oracle(spec), REQUESTS, after)


def test_the_benchmarks_layouts_are_the_real_ones(tmp_path):
    spec = tiny_model(tmp_path, "deepseek_v3", vocab_size=128, num_hidden_layers=3)  # no padded rows
    trainer, layout = Megatron(**TP, **PP, **EP), {**TP, "expert_parallel": 4}
    model = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "resharding_plan.py"))["Model"](
        spec
    )

    def rank():
        held = [shard.region for shard in trainer.build(spec, Device(), frozen=True).weights()]
        return set(held), set(build_engine(spec, layout).wanted())

    for place, (held, wanted) in enumerate(run_ranks(4, rank, timeout=250)):
        assert held == set(model.held(trainer, place, 4))
        assert wanted == set(model.wanted(VllmRolloutConfig(**layout), place))
