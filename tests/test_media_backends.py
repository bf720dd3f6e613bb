"""Multimodal models on Megatron and vLLM, against the whole model in plain transformers."""

import importlib
import json
from dataclasses import replace

import pytest
import torch
import transformers

from rl_core.builtin import TransformersRolloutConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import load_model_spec
from rl_core.records import Attachment, Batch, Column
from rl_core.testing import check_trainer, run_ranks
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.oracle import assemble, assert_agree, copied, generate, load_weights
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss, replica_share, side_by_side, train_twice
from rl_core.testing.turns import SHORT_TURNS, play_episodes
from rl_core.weights import Transfer, export_model
from rl_megatron import MegatronTrainerConfig
from rl_multimodal.testing import MediaCase
from rl_vllm import VllmRolloutConfig
from rl_vllm.process import prepare_process

TP, PP, CP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"context_parallel": 2}
EP = {"expert_parallel": 2}
MODES = {"reuse": {}, "no reuse": {"reuse_embeddings": False}, "trained tower": {"freeze": []}}


@pytest.fixture(scope="module", autouse=True)
def _imported():
    """Once, before any rank is forked."""
    from rl_megatron.devices import prepare

    prepare("cpu")
    prepare_process("cpu")
    for module in ("rl_megatron.trainer", "rl_vllm.rollout", "vllm.model_executor.models.qwen2"):
        importlib.import_module(module)


def megatron(**settings):
    return MegatronTrainerConfig(**{**TEST_SETTINGS, "micro_batch_tokens": 96, **settings})


def vllm(case, **settings):
    return VllmRolloutConfig(max_new_tokens=8, **settings).build(case.spec, Device(), max_prompt_tokens=128)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", [TP, PP, CP], ids=str)
def test_megatron_trains_qwen_as_plain_transformers_does(tmp_path, layout, mode):
    MediaCase(tmp_path, **MODES[mode]).check_trainer(megatron(**layout), 2)


@pytest.mark.parametrize(
    ("family", "layout", "model"),
    [
        ("qwen2_vl", {**TP, "recompute": "full"}, {"freeze": []}),
        ("idefics3", PP, {}),
        ("qwen3_vl", {**TP, "recompute": "full"}, {"freeze": []}),
        ("qwen3_vl", {**PP, "recompute": "full"}, {"freeze": ["tower", "projector"]}),
        ("qwen3_vl", CP, {}),
        *((family, layout, {}) for family in ("qwen3_vl_moe", "qwen3_5_moe") for layout in (TP | EP, PP)),
        ("qwen3_5", TP, {"freeze": []}),
        ("qwen3_5", PP, {}),
        ("gemma3", TP, {"freeze": []}),
        ("gemma3", PP, {}),
        ("gemma3", CP, {}),
        ("qwen2_5_vl", TP, {"freeze": ["tower", "language"]}),
        ("qwen2_audio", TP, {"freeze": []}),
        ("qwen2_5_vl", {**CP, "context_split": "ulysses"}, {"freeze": ["tower", "projector"]}),
        ("qwen2_5_vl", PP, {"freeze": ["tower", "language"], "fields": {"tie_word_embeddings": True}}),
    ],
    ids=str,
)
def test_megatron_trains_each_family_and_any_parts(tmp_path, family, layout, model):
    MediaCase(tmp_path, family, **model).check_trainer(megatron(**layout), 2)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, EP) for family in ("qwen3_vl_moe", "qwen3_5_moe")),
        ("gemma3", TP),
        pytest.param("qwen3_vl", TP, marks=pytest.mark.thorough),
        pytest.param("idefics3", TP, marks=pytest.mark.thorough),
        pytest.param("qwen2_audio", PP, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_an_adapter_on_megatron_trains_as_in_peft_and_exports_the_whole_model(tmp_path, family, layout):
    case = MediaCase(tmp_path, family, lora={}, freeze=["tower"])
    spec, batch, out = (
        with_trained_adapter(tmp_path / "adapter", case.spec),
        case.batch(),
        tmp_path / "export",
    )
    loss = ProbeLoss(needs_entropy=True)

    def run():
        trainer = megatron(**layout).build(spec, Device())
        seen = train_twice(trainer, batch, loss)
        export_model(out, trainer.weights(), spec, case.tokenizer, torch.device("cpu"))
        return seen, trainer.forward(batch)[Column.LOGPROBS].values

    seen, (trained, _) = zip(*run_ranks(2, run), strict=True)
    oracle = PeftOracle(spec, plain=case.oracle())
    for _, actual, expected in side_by_side(seen, megatron(), oracle, batch, loss):
        assert_agree(actual, expected, 1e-4)
    whole = getattr(transformers, spec.hf_config().architectures[0])
    assert not any(whole.from_pretrained(out, output_loading_info=True)[1].values())
    case.spec = replace(spec, folder=out)
    torch.testing.assert_close(
        case.oracle().outputs(batch)[Column.LOGPROBS].values, trained, rtol=0, atol=1e-4
    )


def test_the_first_stage_must_hold_the_layers_that_take_image_features(tmp_path):
    case = MediaCase(tmp_path, "qwen3_vl")
    with pytest.raises(InputError, match=r"(?s)first stage must hold the 2 layers.*stage_layers"):
        megatron(**PP, stage_layers=[1, 2]).check(case.spec, 2, "cpu")


def test_megatron_trains_the_language_part_alone(tmp_path):
    case = MediaCase(tmp_path, "qwen3_vl_moe", freeze=["tower", "projector"])
    spec, oracle = (
        load_model_spec(ModelConfig(path=case.config.path, dtype="float32"), Device())[0],
        case.oracle(),
    )
    oracle._absent = {"tower", "projector"}
    batch = case.batch([0])
    text = {
        name: column
        for name, column in batch.columns.items()
        if name not in (Column.EMBEDS, Column.EMBED_SLOTS, Column.POSITIONS)
    }
    check_trainer(megatron(**PP), spec, 2, batch=Batch(batch.ids, batch.groups, text), oracle=oracle)


def test_a_megatron_replica_with_only_text_joins_the_other(tmp_path):
    """Every third sample goes to the second of two replicas."""
    case = MediaCase(tmp_path, freeze=[])
    batch = case.batch()
    text = [place for place, group in enumerate(batch.groups) if group == 0]
    media = [place for place, group in enumerate(batch.groups) if group != 0]
    order = [place for i in range(3) for place in (*media[2 * i : 2 * i + 2], text[i])]
    case.check_trainer(megatron(), 2, batch=batch.take(order))


def test_a_megatron_critic_sees_the_media(tmp_path):
    case = MediaCase(tmp_path)
    case.add_score_head()
    case.check_trainer(megatron(**PP), 2, head="value")


def test_a_trained_tower_resumes_in_another_layout(tmp_path):
    """Two replicas split the optimiser's state in the middle of tensors, the convolution's too."""
    case = MediaCase(tmp_path, freeze=[])

    def run(settings, first):
        trainer = megatron(**settings).build(case.spec, Device())
        batch = replica_share(case.batch(), trainer.topology)
        if first:
            trainer.step(batch, ProbeLoss(), lr=0.05)
            trainer.save(tmp_path / "saved")
        else:
            trainer.load(tmp_path / "saved")
        trainer.step(batch, ProbeLoss(), lr=0.05)
        return copied(trainer.weights())

    before = case.oracle().weights()
    unbroken, resumed = (assemble(run_ranks(2, lambda a=a: run(*a))) for a in [({}, True), (TP, False)])
    assert_agree(*({name: run[name] - before[name] for name in before} for run in (resumed, unbroken)), 2e-5)


@pytest.mark.parametrize(
    ("family", "model", "changed"),
    [
        ("qwen2_5_vl", {}, "merger"),
        ("qwen2_vl", {"freeze": []}, "blocks"),
        ("idefics3", {}, "connector"),
        ("qwen2_audio", {}, "multi_modal_projector"),
    ],
)
def test_vllm_follows_a_change_of_the_media_weights_alone(tmp_path, family, model, changed):
    case = MediaCase(tmp_path, family, **model)
    run_ranks(1, lambda: case.check_follows(vllm(case, engine_args={"block_size": 32}), changed))


@pytest.mark.parametrize("ahead", [False, True])
def test_vllm_takes_the_published_form_of_config_and_preempts_without_harm(tmp_path, ahead):
    """That form is flat, with tied embeddings. The cache is too small for all the requests at once."""
    case = MediaCase(tmp_path, fields={"tie_word_embeddings": True})
    stored = json.loads((path := case.spec.folder / "config.json").read_text())
    text = stored.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps({**text, **stored, "rope_theta": rope["rope_theta"], "rope_scaling": scaling}))

    def check():
        passed = {"block_size": 32, "num_gpu_blocks_override": 6, "async_scheduling": ahead}
        settings = {"max_new_tokens": 32, "engine_args": passed}
        engine, oracle = (
            VllmRolloutConfig(**settings).build(case.spec, Device(), max_prompt_tokens=64),
            case.oracle(),
        )
        load_weights(engine, oracle.weights())
        scheduler, preempted = engine._engine.llm.engine_core.engine_core.scheduler, []
        preempt = scheduler._preempt_request
        scheduler._preempt_request = lambda request, *rest, **more: (
            preempted.append(request),
            preempt(request, *rest, **more),
        )
        case.check_completions(generate(engine, case.requests(tokens=30)), oracle)
        assert any(request.prompt_embeds is not None for request in preempted)

    run_ranks(1, check)


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        (VllmRolloutConfig, "qwen2_5_vl"),
        *((TransformersRolloutConfig, family) for family in ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3")),
    ],
)
def test_later_turns_keep_their_media_and_positions(tmp_path, backend, family):
    case = MediaCase(tmp_path, family)

    @torch.no_grad()
    def check():
        engine = backend(max_new_tokens=40).build(case.spec, Device(), max_prompt_tokens=128)
        load_weights(engine, (oracle := case.oracle()).weights())
        firsts = [request for request in case.requests() if request.id % 10 == 0]
        requests, completions = play_episodes(
            engine,
            [request.prompt for request in firsts],
            samples=1,
            budget=40,
            sampling=replace(firsts[0].sampling, stop_ids=SHORT_TURNS.stop_ids),
            attachments=[request.attachment for request in firsts],
        )
        assert len(requests) > 2 * len(firsts) and engine.abort() == []
        for request, completion in zip(requests, completions, strict=True):
            row, found = request.id // 3, torch.tensor(completion.logprobs)
            response = torch.tensor([*request.prompt[len(firsts[row].prompt) :], *completion.tokens])
            expected = oracle.row_outputs(row, response, request.sampling.temperature)[Column.LOGPROBS]
            torch.testing.assert_close(found, expected[-len(found) :], rtol=0, atol=1e-4)

    run_ranks(1, check)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_vllm_drafts_after_images(tmp_path, family):
    case = MediaCase(tmp_path, family)

    def check():
        config = VllmRolloutConfig(max_new_tokens=32, draft_tokens=3)
        engine, oracle = config.build(case.spec, Device(), max_prompt_tokens=128), case.oracle()
        case.check_bans_placeholders(engine)
        load_weights(engine, oracle.weights())
        requests = case.requests(tokens=30)
        engine.add([replace(request, id=1000 + request.id) for request in requests])  # twins, to draft from
        engine.step(), engine.step(), engine.step(), engine.step()
        engine.add(requests)
        done = {completion.id: completion for _ in range(40) for completion in engine.step()}
        assert all(done[request.id].accepted for request in requests)
        case.check_completions([done[request.id] for request in requests], oracle)

    run_ranks(1, check)


def test_vllm_samples_no_placeholder_and_caches_no_wrong_positions(tmp_path):
    case = MediaCase(tmp_path)

    def check():
        engine = vllm(case, max_batch_tokens=16, max_sequences=4, engine_args={"block_size": 32})
        case.check_bans_placeholders(engine)
        load_weights(engine, case.oracle().weights())
        request = next(request for request in case.requests() if request.id == 30)
        assert len(request.prompt) > 32
        own = request.attachment
        slower = replace(
            request, attachment=Attachment(own.cell, own.slots, own.positions * torch.tensor([2, 1, 1]))
        )
        alone = generate(engine, [slower])
        load_weights(engine, case.oracle().weights())
        assert generate(engine, [request])[0].logprobs != alone[0].logprobs
        assert generate(engine, [slower])[0].logprobs == pytest.approx(alone[0].logprobs, abs=1e-5)

    run_ranks(1, check)


@pytest.mark.parametrize(("trained", "served"), [(PP, TP), (TP, PP)], ids=str)
def test_vllm_agrees_after_an_update_of_the_projector_on_megatron(tmp_path, trained, served):
    case = MediaCase(tmp_path)

    def check():
        trainer, engine, oracle = (
            megatron(**trained).build(case.spec, Device()),
            vllm(case, **served),
            case.oracle(),
        )
        transfer = Transfer([s.region for s in trainer.weights()], engine.wanted(), torch.device("cpu"))
        engine.load(transfer.run(trainer.weights()), 0)
        case.check_rollout(engine, oracle)
        trainer.step(case.batch(), ProbeLoss(), lr=0.5)
        engine.load(transfer.run(trainer.weights()), 1)
        return generate(engine, case.requests()), copied(trainer.weights())

    results = run_ranks(2, check)
    weights, oracle = assemble(shards for _, shards in results), case.oracle()
    for name, parameter in oracle.model.named_parameters():
        stored = name.replace("model.visual", "visual").replace(".language_model", "")
        assert ("merger" in name or "visual" not in name) == (stored in weights)
        if stored in weights:
            assert not torch.equal(parameter, weights[stored])
            parameter.data = weights[stored]
    for completions, _ in results:
        case.check_completions(completions, oracle)
