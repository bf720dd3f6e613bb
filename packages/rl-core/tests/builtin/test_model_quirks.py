"""What published models have and fresh ones lack, against plain transformers on one sequence at a time."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rl_core import InputError
from rl_core.builtin.config import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.records import Batch, Column, Ragged, Request, Sampling
from rl_core.sizing.estimates import count_parameters
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model, tiny_tokenizer
from rl_core.testing.models import store_tied_head
from rl_core.testing.oracle import assemble, assert_agree, copied, generate, load_weights
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss, random_batch
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_checkpoint

SWITCH = 12
_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 3.0, 6.0, 9.0]}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": SWITCH,
    **_FACTORS,
}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
SCALED = {
    "phi3": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": SWITCH}),
    "longrope": ("llama", {"rope_parameters": _LONGROPE}),
    "dynamic": ("llama", {"rope_parameters": _DYNAMIC, "max_position_embeddings": SWITCH}),
}


def scaled(folder, kind):
    family, fields = SCALED[kind]
    return tiny_model(folder, family, **fields)


class FreshOracle(Oracle):
    """Dynamic RoPE remembers the longest sequence that it has met."""

    def _sample(self, sample, temperature):
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(self.model.config)
        return super()._sample(sample, temperature)


@pytest.mark.parametrize(
    ("kind", "ranks", "recompute"), [("phi3", 1, "none"), ("longrope", 2, "none"), ("dynamic", 1, "full")]
)
def test_length_dependent_rope_trains_each_sample_as_if_alone(tmp_path, kind, ranks, recompute):
    spec, batch = scaled(tmp_path, kind), random_batch((4, 1, 3, 2, 3))
    lengths = {len(p) + len(r) for p, r in zip(batch[Column.PROMPT], batch[Column.RESPONSE], strict=True)}
    assert min(lengths) < SWITCH < max(lengths) and {SWITCH, SWITCH + 1} & lengths
    config = TransformersTrainerConfig(**TEST_SETTINGS | {"micro_batch_tokens": 200, "recompute": recompute})
    check_trainer(config, spec, ranks, batch=batch, oracle=FreshOracle(spec))


def sampler(spec):
    engine = TransformersRolloutConfig().build(spec, Device())
    load_weights(engine, Oracle(spec).weights())
    return engine


def test_dynamic_rope_does_not_remember_an_earlier_request(tmp_path):
    spec = scaled(tmp_path, "dynamic")
    long, later = (Request(n, tuple(range(5, 5 + n)), 3, n, Sampling()) for n in (40, SWITCH))
    assert generate(sampler(spec), [long, later])[1] == generate(sampler(spec), [later])[0]


@pytest.mark.parametrize("kind", ["phi3", "longrope"])
def test_longrope_samples_each_token_as_a_pass_over_its_prefix_would(tmp_path, kind, caplog):
    warn_once.cache_clear()
    spec, prompt = scaled(tmp_path, kind), tuple(range(5, 13))
    model = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    for done in generate(sampler(spec), [Request(n, prompt, n, n, Sampling()) for n in (2, 5, 9)]):
        assert len(done.tokens) == done.id
        for at, token in enumerate(done.tokens):
            logits = model(torch.tensor([prompt + done.tokens[:at]])).logits[0, -1, :100]
            assert done.logprobs[at] == pytest.approx(float(logits.log_softmax(0)[token]), abs=1e-4)
    assert f"grew past {SWITCH} tokens" in caplog.text


@pytest.mark.parametrize("differs", [False, True], ids=["a copy", "another head"])
def test_a_stored_tied_head_is_trained_sampled_and_exported_as_transformers_loads_it(tmp_path, differs):
    spec = tiny_model(tmp_path / "base", "qwen3", tie_word_embeddings=True, pad_token_id=0)
    store_tied_head(spec.folder, differs=differs)
    plain = AutoModelForCausalLM.from_pretrained(spec.folder)
    assert (plain.lm_head.weight is not plain.model.embed_tokens.weight) == differs
    assert spec.text_config().tie_word_embeddings != differs
    assert count_parameters(spec) == plain.num_parameters()

    trainer, batch = TransformersTrainerConfig().build(spec, Device()), random_batch()
    assert assemble([trainer.weights()]).keys() == dict(plain.named_parameters()).keys()
    trainer.step(batch, ProbeLoss(), lr=0.05)
    trainer.save(tmp_path / "saved")
    stored_weights = CheckpointWeights(spec, TransformersTrainerConfig.open_checkpoint(tmp_path / "saved"))
    (out := tmp_path / "out").mkdir()
    export_checkpoint(out, stored_weights, spec, tiny_tokenizer())
    exported = AutoModelForCausalLM.from_pretrained(out).requires_grad_(False)
    assert exported.config.tie_word_embeddings != differs  # or transformers 4 and vLLM would drop the head

    engine = TransformersRolloutConfig().build(spec, Device())
    engine.load(stored_weights.buckets(engine.wanted(), torch.device("cpu"), 2**20), 0)
    (done,) = generate(engine, [Request(0, (5, 6), 1, 0, Sampling())])
    expected = exported(torch.tensor([[5, 6]])).logits[0, -1, :100].log_softmax(0)[done.tokens[0]]
    assert done.logprobs[0] == pytest.approx(float(expected), abs=1e-4)


def test_an_override_that_cannot_tie_the_head_is_refused(tmp_path):
    spec = replace(tiny_model(tmp_path), overrides={"tie_word_embeddings": True})
    with pytest.raises(InputError, match=r"tie_word_embeddings takes no effect.*lm_head\.weight"):
        TransformersTrainerConfig().build(spec, Device())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_classifier_that_pads_with_its_end_token_is_read_before_it(tmp_path, family):
    spec = tiny_model(tmp_path, family, head="score", pad_token_id=2)
    prompts, responses = [[5, 6]] * 4 + [[2]], [[7, 8], [7, 8, 2], [7, 2, 9, 2, 2], [2], [2]]
    columns = {
        Column.PROMPT: Ragged.from_lists(prompts, torch.int64),
        Column.RESPONSE: Ragged.from_lists(responses, torch.int64),
    }
    trainer = TransformersTrainerConfig().build(spec, Device(), head="score", frozen=True)
    scores = trainer.forward(Batch(range(5), [0, 0, 0, 0, 1], columns))[Column.SCORE].values
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    expected = [plain(torch.tensor([p + r])).logits.item() for p, r in zip(prompts, responses, strict=True)]
    assert scores.tolist() == pytest.approx(expected, abs=1e-5)


WITHOUT_CLASSIFIER = {
    "granite": {
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "logits_scaling": 4.0,
        "pad_token_id": 0,
    },
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "mamba": {},
}


@pytest.mark.parametrize(("family", "ranks"), [("granite", 1), ("granite", 2), ("olmoe", 1), ("mamba", 1)])
def test_a_family_without_a_classifier_has_a_critic(tmp_path, family, ranks):
    spec = tiny_model(tmp_path / "base", family, **WITHOUT_CLASSIFIER[family])
    config, batch = TransformersTrainerConfig(**TEST_SETTINGS), random_batch((2, 2))
    plain = AutoModelForCausalLM.from_pretrained(spec.folder).base_model
    assert count_parameters(spec, "value") == plain.num_parameters() + 32

    def train():
        critic = config.build(spec, Device(), head="value")
        first = critic.forward(batch)[Column.VALUES].values
        for _ in range(2):  # the head starts at zero, so the body has no gradient at first
            critic.step(batch, ProbeLoss(), lr=0.05)
        critic.save(tmp_path / "saved")
        return first, copied(critic.weights()), critic.forward(batch)[Column.VALUES].values

    first, weights, values = zip(*run_ranks(ranks, train), strict=True)
    assert not first[0].any()
    trained = assemble(weights)
    assert not any("lm_head" in name for name in trained)
    resumed = config.build(spec, Device(), head="value")
    resumed.load(tmp_path / "saved")
    assert_agree(assemble([resumed.weights()]), trained, 0)

    before = load_file(spec.folder / "model.safetensors")
    assert all(not torch.equal(tensor, before[name]) for name, tensor in trained.items() if "norm.w" in name)
    save_file(trained, spec.folder / "model.safetensors", {"format": "pt"})
    body = AutoModelForCausalLM.from_pretrained(spec.folder).base_model.requires_grad_(False)
    expected = [
        body(torch.cat([prompt, response])[None])[0][0, len(prompt) - 1 : -1] @ trained["score.weight"][0]
        for prompt, response in zip(batch[Column.PROMPT], batch[Column.RESPONSE], strict=True)
    ]
    from_folder = config.build(spec, Device(), head="value").forward(batch)[Column.VALUES].values
    for found in (values[0], from_folder):
        assert_agree({"values": found}, {"values": torch.cat(expected)}, 1e-5)
