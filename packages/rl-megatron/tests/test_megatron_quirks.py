"""What published models have and fresh ones lack: a pad id, and a stored head beside a tied config."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model, tiny_tokenizer
from rl_core.testing.models import store_tied_head
from rl_core.testing.oracle import assemble, copied
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss, random_batch
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_checkpoint
from rl_megatron import MegatronTrainerConfig


@pytest.mark.parametrize("differs", [False, True], ids=["a copy", "another head"])
def test_a_stored_tied_head_is_trained_as_transformers_loads_it(tmp_path, differs):
    spec = tiny_model(tmp_path, "qwen3", tie_word_embeddings=True)
    store_tied_head(tmp_path, differs=differs)
    oracle = Oracle(spec)
    oracle.model = AutoModelForCausalLM.from_pretrained(tmp_path)  # from the folder alone
    assert ("lm_head.weight" in oracle.weights()) == differs
    check_trainer(MegatronTrainerConfig(pipeline_parallel=2, **TEST_SETTINGS), spec, 2, oracle=oracle)


def test_a_checkpoint_that_had_such_a_head_tied_gives_the_model_that_it_trained(tmp_path):
    spec, batch = tiny_model(tmp_path / "base", tie_word_embeddings=True), random_batch()

    def train():
        trainer = MegatronTrainerConfig().build(spec, Device())
        trainer.step(batch, ProbeLoss(), lr=0.05)
        trainer.save(tmp_path / "saved")
        return copied(trainer.weights())

    def resume():
        trainer = MegatronTrainerConfig(pipeline_parallel=2).build(spec, Device())
        trainer.load(tmp_path / "saved")
        return copied(trainer.weights())

    trained = assemble(run_ranks(1, train))
    trained["lm_head.weight"] = trained["model.embed_tokens.weight"]
    store_tied_head(spec.folder, differs=True)
    torch.testing.assert_close(assemble(run_ranks(2, resume)), trained, rtol=0, atol=0)
    (out := tmp_path / "out").mkdir()
    stored_weights = CheckpointWeights(spec, MegatronTrainerConfig.open_checkpoint(tmp_path / "saved"))
    export_checkpoint(out, stored_weights, spec, tiny_tokenizer())
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(out).state_dict(), trained, rtol=0, atol=0
    )


def test_a_negative_pad_id_counts_from_the_end(tmp_path):
    spec = tiny_model(tmp_path, pad_token_id=int(random_batch()[Column.PROMPT][0][0]) - 101)
    check_trainer(MegatronTrainerConfig(**TEST_SETTINGS), spec)


def test_a_classifier_that_pads_with_its_end_token_is_read_before_it(tmp_path):
    spec = tiny_model(tmp_path, head="score", pad_token_id=2)
    responses = [[7, 8], [7, 8, 2], [7, 2, 9, 2, 2], [2]]
    columns = {
        Column.PROMPT: Ragged.from_lists([[5, 6]] * 4, torch.int64),
        Column.RESPONSE: Ragged.from_lists(responses, torch.int64),
    }

    def score():
        trainer = MegatronTrainerConfig(context_parallel=2).build(spec, Device(), head="score", frozen=True)
        return trainer.forward(Batch(range(4), [0] * 4, columns))[Column.SCORE].values.tolist()

    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    expected = [plain(torch.tensor([[5, 6, *response]])).logits.item() for response in responses]
    assert run_ranks(2, score) == [pytest.approx(expected, abs=1e-5)] * 2
