"""Master weights, offloading and checkpoints."""

import os
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from torch import Tensor

from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.errors import InputError, RunError
from rl_core.interfaces import Memory, Trainer
from rl_core.model import ModelSpec
from rl_core.records import Shard
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import QUICK_SETTINGS, ProbeLoss, change, random_batch, replica_share
from rl_core.weights import ShardFiles
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_megatron import MegatronTrainerConfig


def build(spec: ModelSpec, frozen: bool = False, **layout: Any) -> Trainer:
    return MegatronTrainerConfig(**QUICK_SETTINGS, **layout).build(spec, Device(), frozen=frozen)


def train(trainer: Trainer, *seeds: int) -> list[Shard]:
    for seed in seeds:
        trainer.step(replica_share(random_batch(seed=seed), trainer.topology), ProbeLoss(), lr=0.05)
    return copied(trainer.weights())


def held_by_megatron(trainer: Any) -> dict[Memory, list[Tensor]]:
    """Found from Megatron's own objects, not from the offloader's lists."""
    optimizer = trainer._optimizer._megatron
    wrapped = trainer._optimizer._wrapped
    parameters = [tensor for stage in wrapped for tensor in stage.parameters()]
    states = [state for part in optimizer.chained_optimizers for state in part.optimizer.state.values()]
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    return {
        Memory.PARAMETERS: parameters + [tensor for stage in wrapped for tensor in stage.module.buffers()],
        Memory.GRADIENTS: [parameter.main_grad for parameter in parameters],
        Memory.OPTIMIZER: [state[name] for state in states for name in ("exp_avg", "exp_avg_sq")]
        + (masters if parameters[0].dtype == torch.bfloat16 else []),
    }


@pytest.mark.parametrize("distributed", [True, False])
def test_bfloat16_weights_follow_float32_masters(tmp_path: Path, distributed: bool) -> None:
    """Each step is below the rounding of most weights, so only masters can add the steps up."""
    spec, lr = replace(tiny_model(tmp_path), dtype=torch.bfloat16), 2e-4

    def run() -> list[list[Shard]]:
        trainer = MegatronTrainerConfig(distributed_optimizer=distributed).build(spec, Device())
        seen = [copied(trainer.weights())]
        for _ in range(4):
            trainer.step(replica_share(random_batch(), trainer.topology), ProbeLoss(), lr=lr)
            seen.append(copied(trainer.gradients()))
        return [*seen, copied(trainer.weights())]

    before, *steps, after = map(assemble, zip(*run_ranks(2, run), strict=True))
    masters = assemble([ShardFiles(spec.folder).shards()])
    adam = torch.optim.Adam(masters.values(), lr)
    for gradients in steps:
        for name, master in masters.items():
            master.grad = gradients[name]
        adam.step()
    expected = {name: master.bfloat16() - before[name] for name, master in masters.items()}
    assert_agree({name: after[name] - before[name] for name in after}, expected, 1e-2)


def test_a_checkpoint_goes_from_the_built_in_trainer_to_a_layout_and_back(tmp_path: Path) -> None:
    spec, plain = tiny_model(tmp_path / "model", "qwen3_moe"), TransformersTrainerConfig(**QUICK_SETTINGS)

    def begin() -> list[list[Shard]]:
        trainer = plain.build(spec, Device())
        before = train(trainer, 0)
        trainer.save(tmp_path / "first")
        return [before, train(trainer, 1, 2)]

    def go_on() -> None:
        trainer: Any = build(spec, tensor_parallel=2, expert_parallel=2)
        trainer.load_tensors(ShardFiles(tmp_path / "first"))
        train(trainer, 1)
        trainer.save(tmp_path / "second")

    def end() -> list[Shard]:
        trainer: Any = plain.build(spec, Device())
        trainer.load_tensors(MegatronTrainerConfig.open_checkpoint(tmp_path / "second"))
        return train(trainer, 2)

    before, expected = map(assemble, zip(*run_ranks(1, begin), strict=True))
    run_ranks(2, go_on)
    assert_agree(change(before, assemble(run_ranks(2, end))), change(before, expected), 1e-4)


@pytest.mark.parametrize("backend", [TransformersTrainerConfig, MegatronTrainerConfig])
def test_masters_begin_with_the_bits_of_float32_files_that_bfloat16_lacks(
    tmp_path: Path, backend: Any
) -> None:
    spec = replace(tiny_model(tmp_path / "model"), dtype=torch.bfloat16)
    run_ranks(2, lambda: backend().build(spec, Device()).save(tmp_path / "saved"))
    saved = CheckpointWeights(spec, backend.open_checkpoint(tmp_path / "saved"))
    for shard in ShardFiles(spec.folder).shards():
        assert torch.equal(saved.read(shard.region, torch.device("cpu")).tensor, shard.tensor)


@pytest.mark.parametrize(
    ("distributed", "dtype"),
    [
        (True, torch.bfloat16),
        (False, torch.float32),
        pytest.param(True, torch.float32, marks=pytest.mark.thorough),
        pytest.param(False, torch.bfloat16, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_each_part_is_freed_alone_and_no_bit_changes(
    tmp_path: Path, dtype: torch.dtype, distributed: bool
) -> None:
    spec = replace(tiny_model(tmp_path, "deepseek_v3"), dtype=dtype)

    def run() -> None:
        moved, still = (build(spec, distributed_optimizer=distributed) for _ in range(2))
        held = held_by_megatron(moved)
        for seed, away in enumerate(Memory):
            moved.offload({away})
            for part, tensors in held.items():
                assert {tensor.untyped_storage().nbytes() == 0 for tensor in tensors} == {part == away}, part
            with pytest.raises(RunError, match=f"{away} must be onloaded"):
                train(moved, seed)
            moved.onload({away})
            for actual, expected in zip(train(moved, seed), train(still, seed), strict=True):
                assert torch.equal(actual.tensor, expected.tensor)

    run_ranks(2, run)


def test_weights_are_live_views_that_outlast_offloading(tmp_path: Path) -> None:
    spec = replace(tiny_model(tmp_path), dtype=torch.bfloat16)

    def run() -> None:
        trainer, frozen = build(spec), build(spec, frozen=True)
        views, before = trainer.weights(), copied(trainer.weights())
        after = train(trainer, 0)
        trainer.offload({Memory.GRADIENTS, Memory.OPTIMIZER})
        assert not all(torch.equal(old.tensor, new.tensor) for old, new in zip(before, after, strict=True))
        for view, again, new in zip(views, trainer.weights(), after, strict=True):
            assert view.region == again.region and torch.equal(view.tensor, new.tensor)

        tensors = [shard.tensor for shard in frozen.weights()]
        assert not any(hasattr(placed.tensor, "main_grad") for placed in frozen._tensors)
        frozen.offload(set(Memory))
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)

    run_ranks(2, run)


@pytest.mark.parametrize(
    ("model", "saved", "resumed"),
    [
        ({"tie_word_embeddings": True}, (2, {"tensor_parallel": 2}), (2, {"pipeline_parallel": 2})),
        ({}, (3, {}), (4, {"tensor_parallel": 2, "distributed_optimizer": False})),
        ({"family": "deepseek_v3"}, (2, {"expert_parallel": 2}), (2, {"expert_tensor_parallel": 2})),
    ],
    ids=["tp to pp", "sharded dp to tp x dp", "ep to expert tp"],
)
def test_a_run_resumes_in_another_layout(
    tmp_path: Path,
    model: dict[str, Any],
    saved: tuple[int, dict[str, Any]],
    resumed: tuple[int, dict[str, Any]],
) -> None:
    spec, folder = tiny_model(tmp_path / "model", **model), tmp_path / "saved"

    def unbroken() -> tuple[list[Shard], list[Shard]]:
        trainer = build(spec, **saved[1])
        middle = train(trainer, 0, 1)
        trainer.save(folder)
        return middle, train(trainer, 2, 3)

    def broken() -> tuple[list[Shard], list[Shard]]:
        trainer = build(spec, **resumed[1])
        trainer.load(folder)
        return train(trainer), train(trainer, 2, 3)

    middle, end = map(assemble, zip(*run_ranks(saved[0], unbroken), strict=True))
    loaded, resumed_end = map(assemble, zip(*run_ranks(resumed[0], broken), strict=True))
    assert_agree(loaded, middle, 0)
    stored_weights = CheckpointWeights(
        spec, MegatronTrainerConfig.open_checkpoint(folder)
    )  # as an export reads it
    read = {
        region.name: stored_weights.read(region, torch.device("cpu")).tensor
        for region in stored_weights.regions()
    }
    torch.testing.assert_close(read, middle, rtol=0, atol=0)
    assert_agree({n: resumed_end[n] - middle[n] for n in end}, {n: end[n] - middle[n] for n in end}, 1e-4)


def test_bfloat16_resumes_bit_for_bit_from_its_masters(tmp_path: Path) -> None:
    spec = replace(tiny_model(tmp_path / "model", tie_word_embeddings=True), dtype=torch.bfloat16)

    def run() -> None:
        unbroken, resumed = (build(spec, pipeline_parallel=2) for _ in range(2))
        for seed in range(2):  # the second save replaces the first
            train(unbroken, seed)
            unbroken.save(tmp_path / "saved")
        resumed.load(tmp_path / "saved")
        for actual, expected in zip(train(resumed, 2, 3), train(unbroken, 2, 3), strict=True):
            assert torch.equal(actual.tensor, expected.tensor)

    run_ranks(4, run)


def test_a_checkpoint_is_in_megatrons_format_and_leaves_no_process(tmp_path: Path) -> None:
    spec, folder = tiny_model(tmp_path / "model"), tmp_path / "saved"

    def run() -> None:
        trainer = build(spec)
        weights = assemble([train(trainer, 0)])
        trainer.save(folder)
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        stored = dist_checkpointing.load_plain_tensors(str(folder))
        assert_agree({name: stored[f"master/{name}"] for name in weights}, weights, 0)
        assert stored["step"].tolist() == [1]

    run_ranks(1, run)


class _Touch:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return Path.touch, (self.path,)


def test_a_bad_checkpoint_is_refused_and_runs_no_code(tmp_path: Path) -> None:
    spec, wider = tiny_model(tmp_path / "model"), tiny_model(tmp_path / "wider", intermediate_size=32)
    folder = tmp_path / "saved"

    def run() -> None:
        trainer = build(spec)
        with pytest.raises(InputError, match="missing or damaged"):
            trainer.load(folder)
        trainer.save(folder)
        with pytest.raises(InputError, match=r"another model's.*mlp"):
            build(wider).load(folder)
        os.truncate(next(folder.glob("*.distcp")), 1000)
        with pytest.raises(InputError, match="is damaged"):
            trainer.load(folder)
        (folder / ".metadata").write_bytes(pickle.dumps(_Touch(tmp_path / "touched")))
        with pytest.raises(InputError, match="no place in a checkpoint"):
            trainer.load(folder)

    run_ranks(1, run)
    assert not (tmp_path / "touched").exists()


def test_megatron_s_groups_wait_as_long_as_the_world(tmp_path: Path) -> None:
    spec = tiny_model(tmp_path)

    def run() -> float:
        build(spec, tensor_parallel=2)
        group = parallel_state.get_tensor_model_parallel_group()
        return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()

    assert run_ranks(2, run, timeout=90) == [90, 90]


def test_a_checkpoint_with_a_layer_that_would_go_unread_is_refused(tmp_path: Path) -> None:
    spec = tiny_model(tmp_path / "model")

    def run() -> None:
        build(spec).save(saved := tmp_path / "saved")
        shorter: Any = build(replace(spec, overrides={"num_hidden_layers": 1}))
        with pytest.raises(InputError, match="and this model trains"):
            shorter.load(saved)
        with pytest.raises(InputError, match="and this model trains"):
            shorter.load_tensors(MegatronTrainerConfig.open_checkpoint(saved))

    run_ranks(2, run)
