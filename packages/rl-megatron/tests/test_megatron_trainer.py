"""What the launcher relies on, beyond the contract."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForSequenceClassification, Qwen2VLTextConfig, Qwen2VLTextModel

from rl_core.algorithms import PolicyLoss
from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.config import TrainerConfig
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.interfaces import Topology
from rl_core.records import Column, Ragged, Shard
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.trainer_contract import TEST_SETTINGS
from rl_core.testing.training import ProbeLoss, random_batch, replica_share
from rl_megatron import MegatronTrainerConfig


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 5e-2)], ids=str)
def test_a_policy_update_is_the_builtin_trainers(
    tmp_path: Path, dtype: torch.dtype, tolerance: float
) -> None:
    spec, batch = replace(tiny_model(tmp_path, tie_word_embeddings=True), dtype=dtype), random_batch()

    def update(config: TrainerConfig) -> tuple[Any, ...]:
        trainer = config.build(spec, Device())
        return trainer.step(batch, PolicyLoss(entropy_coef=0.1), lr=0.05), copied(trainer.gradients())

    ((expected, gradients),) = run_ranks(1, lambda: update(TransformersTrainerConfig(**TEST_SETTINGS)))
    config = MegatronTrainerConfig(tensor_parallel=2, pipeline_parallel=2, **TEST_SETTINGS)
    updates, shards = zip(*run_ranks(4, lambda: update(config)), strict=True)
    assert_agree(assemble(shards), assemble([gradients]), tolerance)
    for found in updates:
        assert found.grad_norm == pytest.approx(expected.grad_norm, rel=tolerance)
        assert found.stats["entropy"].count == expected.stats["entropy"].count
        assert found.stats["entropy"].value == pytest.approx(expected.stats["entropy"].value, rel=tolerance)


def test_a_classifiers_score_is_the_log_odds_of_its_last_label(tmp_path: Path) -> None:
    spec, batch = tiny_model(tmp_path), random_batch()
    torch.manual_seed(0)
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3).eval()
    torch.nn.init.normal_(plain.score.weight, std=0.2)
    plain.save_pretrained(tmp_path)

    def run(config: TrainerConfig) -> tuple[Any, ...]:
        trainer = config.build(spec, Device(), head="score")
        scores = trainer.forward(batch)[Column.SCORE].values
        trainer.step(batch, ProbeLoss(), lr=0.05)
        return scores, copied(trainer.gradients())

    rows = map(torch.cat, zip(batch[Column.PROMPT], batch[Column.RESPONSE], strict=True))
    expected = torch.cat([plain(row[None]).logits for row in rows]).softmax(1)[:, -1].logit().detach()
    ((_, gradients),) = run_ranks(1, lambda: run(TransformersTrainerConfig(**TEST_SETTINGS)))
    config = MegatronTrainerConfig(tensor_parallel=2, context_parallel=2, **TEST_SETTINGS)
    scores, shards = zip(*run_ranks(4, lambda: run(config)), strict=True)
    for found in scores:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert_agree(assemble(shards), assemble([gradients]), 2e-5)


def test_one_process_needs_no_world_and_holds_several_models(tmp_path: Path) -> None:
    spec, batch = tiny_model(tmp_path), random_batch()

    def run() -> Tensor:
        os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"  # gloo would fail, were it not sent to loopback
        state = torch.get_rng_state()
        for _ in range(2):  # a world that has ended is set up again
            dist.destroy_process_group()
            config = MegatronTrainerConfig()
            actor, reference = config.build(spec, Device()), config.build(spec, Device(), frozen=True)
            critic = config.build(spec, Device(), head="value")
            before = actor.forward(batch)[Column.LOGPROBS].values
            assert actor.step(batch, ProbeLoss(), lr=0.1).applied
            assert critic.step(batch, ProbeLoss(), lr=0.1).grad_norm > 0
            assert torch.equal(reference.forward(batch)[Column.LOGPROBS].values, before)
        assert actor.topology == Topology()
        assert os.environ["GLOO_SOCKET_IFNAME"] == "nowhere0"
        assert torch.equal(torch.get_rng_state(), state)
        return before

    expected = Oracle(spec).outputs(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(run_ranks(1, run)[0], expected, rtol=1e-5, atol=1e-5)


def test_a_dense_critic_shares_its_workers_with_split_experts(tmp_path: Path) -> None:
    sparse, dense = tiny_model(tmp_path / "actor", "qwen3_moe"), tiny_model(tmp_path / "critic", head="value")
    batch, loss = random_batch(), ProbeLoss()

    def run() -> list[list[Shard]]:
        trainers = [
            MegatronTrainerConfig(expert_parallel=2, max_grad_norm=None).build(sparse, Device()),
            MegatronTrainerConfig(max_grad_norm=None).build(dense, Device(), head="value"),
        ]
        for trainer in trainers:
            trainer.step(replica_share(batch, trainer.topology), loss, lr=0.05)
        return [copied(trainer.gradients()) for trainer in trainers]

    found = map(assemble, zip(*run_ranks(2, run), strict=True))
    for gradients, oracle in zip(found, [Oracle(sparse), Oracle(dense, "value")], strict=True):
        (loss(batch.with_columns(oracle.outputs(batch)))[0] / loss.weight(batch)).backward()
        assert_agree(gradients, oracle.gradients(), 2e-5)


@pytest.mark.parametrize(
    ("order", "replicas"), [("tp-cp-ep-dp-pp", [(0, 2), (1, 3)]), ("tp-cp-ep-pp-dp", [(0, 1), (2, 3)])]
)
def test_replicas_follow_the_rank_order_and_may_be_empty(
    tmp_path: Path, order: str, replicas: list[tuple[int, int]]
) -> None:
    spec = tiny_model(tmp_path)

    def run() -> Topology:
        trainer = MegatronTrainerConfig(pipeline_parallel=2, rank_order=order).build(spec, Device())
        nothing = random_batch().take([])
        outputs = trainer.forward(nothing, entropy=True)
        assert {name: len(column) for name, column in outputs.items()} == {"logprobs": 0, "entropy": 0}
        update = trainer.step(nothing, ProbeLoss(), lr=0.1)
        assert (update.loss, update.grad_norm, update.applied) == (0, 0, True)
        with pytest.raises(
            InputError, match=r"trainer\.tensor_parallel is 2, but this process already holds"
        ):
            MegatronTrainerConfig(tensor_parallel=2).build(spec, Device())
        return trainer.topology

    for rank, topology in enumerate(run_ranks(4, run)):
        assert topology.data_size == 2 and rank in topology.model_ranks
        assert topology.model_ranks == replicas[topology.data_rank]


def test_three_axis_positions_match_qwen2_vl(tmp_path: Path) -> None:
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [1, 2, 1]}
    spec, batch = tiny_model(tmp_path, "qwen2", rope_parameters=rope), random_batch(embed_dim=32)
    random = torch.Generator().manual_seed(0)
    places = batch.members()
    cells = {
        g: torch.randint(9, (len(batch[Column.PROMPT][places[g][0]]), 3), generator=random) for g in places
    }
    batch = batch.with_columns({Column.POSITIONS: Ragged.from_rows(cells[group] for group in batch.groups)})

    plain = Oracle(spec).model
    tower = Qwen2VLTextModel(Qwen2VLTextConfig(**spec.hf_config().to_dict())).eval()
    tower.load_state_dict(plain.model.state_dict())

    def expected(place: int) -> Tensor:
        prompt, response, given = (
            batch[c][place] for c in (Column.PROMPT, Column.RESPONSE, Column.POSITIONS)
        )
        embeds = tower.embed_tokens(torch.cat([prompt, response]))
        embeds[batch[Column.EMBED_SLOTS][place]] = batch[Column.EMBEDS][place]
        positions = torch.cat([given, given.max() + 1 + torch.arange(len(response))[:, None].expand(-1, 3)])
        hidden = tower(inputs_embeds=embeds[None], position_ids=positions.T[:, None], use_cache=False)[0]
        logits = plain.lm_head(hidden)[0, len(prompt) - 1 : -1, : spec.vocab_size]
        return logits.log_softmax(1).gather(1, response[:, None]).squeeze(1)

    def run() -> Tensor:
        config = MegatronTrainerConfig(tensor_parallel=2, context_parallel=2)
        return config.build(spec, Device(), frozen=True).forward(batch)[Column.LOGPROBS].values

    wanted = torch.cat([expected(place) for place in range(len(batch))])
    for found in run_ranks(4, run):
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)

    one_axis = tiny_model(tmp_path / "text")
    with pytest.raises(AssertionError, match="position ids have 3 axes; the model has 1"):
        run_ranks(1, lambda: MegatronTrainerConfig().build(one_axis, Device()).forward(batch))
