"""What every `Trainer` must do, as pytest tests."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pytest
import torch
from torch import Tensor

from rl_core.config import Head, TrainerConfig
from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.interfaces import Memory, Trainer
from rl_core.model import ModelSpec
from rl_core.records import Column, Ragged, Shard
from rl_core.testing.models import tiny_model
from rl_core.testing.oracle import Oracle, assemble, assert_agree, copied
from rl_core.testing.ranks import run_ranks
from rl_core.testing.training import (
    LR,
    QUICK_SETTINGS,
    TEST_SETTINGS,
    ProbeLoss,
    change,
    check_trainer,
    random_batch,
    replica_share,
)

_Result = TypeVar("_Result")


def _step(trainer: Trainer, seed: int = 0, loss: ProbeLoss | None = None) -> list[Shard]:
    trainer.step(replica_share(random_batch(seed=seed), trainer.topology), loss or ProbeLoss(), lr=LR)
    return copied(trainer.weights())


class TrainerContract:
    """Subclass it as `TestSomething` and define `config`. Each test runs on `ranks` processes."""

    ranks = 1

    def config(self, **settings: Any) -> TrainerConfig:
        """Your backend's config with these common settings."""
        raise TypeError(f"{type(self).__name__} must define config()")

    @pytest.fixture
    def spec(self, tmp_path: Path) -> ModelSpec:
        return tiny_model(tmp_path / "model")

    def _run(self, spec: ModelSpec, use: Callable[[Trainer], _Result], frozen: bool = False) -> list[_Result]:
        config = self.config(**QUICK_SETTINGS)
        return run_ranks(self.ranks, lambda: use(config.build(spec, Device(), frozen=frozen)))

    @pytest.mark.parametrize("head", ["lm", "value", "score"])
    def test_each_head_trains_as_in_plain_transformers(self, tmp_path: Path, head: Head) -> None:
        check_trainer(self.config(**TEST_SETTINGS), tiny_model(tmp_path, head=head), self.ranks, head=head)

    @pytest.mark.parametrize("tokens", [1, 4096])
    def test_the_token_budget_changes_no_gradient(self, tmp_path: Path, tokens: int) -> None:
        config = self.config(**{**TEST_SETTINGS, "micro_batch_tokens": tokens})
        check_trainer(config, tiny_model(tmp_path, tie_word_embeddings=True), self.ranks)

    def test_given_embeddings_and_positions_are_used(self, spec: ModelSpec) -> None:
        batch = random_batch(embed_dim=spec.hf_config().hidden_size)
        check_trainer(self.config(**TEST_SETTINGS), spec, self.ranks, batch=batch)

    def test_a_missing_value_head_starts_at_zero(self, spec: ModelSpec) -> None:
        def values() -> Tensor:
            trainer = self.config().build(spec, Device(), head="value")
            return trainer.forward(random_batch())[Column.VALUES].values

        for found in run_ranks(self.ranks, values):
            assert torch.equal(found, torch.zeros(sum(random_batch()[Column.RESPONSE].lengths)))

    def test_a_frozen_model_gives_outputs_and_takes_no_step(self, spec: ModelSpec) -> None:
        def use(trainer: Trainer) -> Tensor:
            with pytest.raises(RunError, match="frozen"):
                _step(trainer)
            trainer.offload(set(Memory))
            trainer.onload(set(Memory))
            return trainer.forward(random_batch())[Column.LOGPROBS].values

        expected = Oracle(spec).outputs(random_batch())[Column.LOGPROBS].values
        for found in self._run(spec, use, frozen=True):
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)

    def test_a_non_finite_gradient_on_one_replica_is_skipped_by_all(self, spec: ModelSpec) -> None:
        def use(trainer: Trainer) -> list[Shard]:
            loss = ProbeLoss(scale=torch.inf if trainer.topology.data_rank == 0 else 1.0)
            assert not trainer.step(replica_share(random_batch(), trainer.topology), loss, lr=LR).applied
            return _step(trainer)

        assert_agree(assemble(self._run(spec, use)), assemble(self._run(spec, _step)), 0)

    def test_the_optimiser_steps_when_no_sample_is_run(self, spec: ModelSpec) -> None:
        def use(trainer: Trainer, skipping: bool) -> list[Shard]:
            _step(trainer)
            batch = replica_share(random_batch(), trainer.topology)
            zeros = Ragged.from_rows(torch.zeros_like(row) for row in batch[Column.ADVANTAGES])
            batch = batch.with_columns({Column.ADVANTAGES: zeros}) if skipping else batch
            update = trainer.step(batch, ProbeLoss(scale=0.0), lr=LR)
            assert (update.applied, update.grad_norm) == (True, 0)
            return copied(trainer.weights())

        before = assemble(self._run(spec, _step))
        skipped = assemble(self._run(spec, lambda trainer: use(trainer, True)))
        run = assemble(self._run(spec, lambda trainer: use(trainer, False)))
        assert_agree(change(before, skipped), change(before, run), 0)

    def test_a_loaded_trainer_continues_bit_for_bit(self, spec: ModelSpec, tmp_path: Path) -> None:
        def unbroken(trainer: Trainer) -> list[Shard]:
            _step(trainer, 0)
            _step(trainer, 1)
            trainer.save(tmp_path / "saved")
            return _step(trainer, 2)

        def resumed(trainer: Trainer) -> list[Shard]:
            trainer.load(tmp_path / "saved")
            return _step(trainer, 2)

        expected = assemble(self._run(spec, unbroken))
        assert_agree(assemble(self._run(spec, resumed)), expected, 0)

    def test_offloading_changes_no_bit(self, spec: ModelSpec, tmp_path: Path) -> None:
        def use(trainer: Trainer, offloading: bool) -> list[Shard]:
            for seed, parts in enumerate([set(Memory), *({part} for part in Memory)]):
                if offloading:
                    for move in (trainer.offload, trainer.offload, trainer.onload, trainer.onload):
                        move(parts)
                weights = _step(trainer, seed)
                if offloading and seed == 0:
                    trainer.save(tmp_path / "saved")  # saving must not pin the storage down
            return weights

        moved = assemble(self._run(spec, lambda trainer: use(trainer, True)))
        assert_agree(moved, assemble(self._run(spec, lambda trainer: use(trainer, False))), 0)
