"""Expected values are worked out from what MindSpeed-RL's trainers do with each key."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from typer.testing import CliRunner

from rl_launch.cli import app
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.mindspeed import keys

FIXTURES = Path(__file__).parent / "mindspeed"
DAPO = "megatron_training.stage=ray_dapo"
PPO = [
    "megatron_training.stage=ray_ppo",
    "rl_config.adv_estimator=gae",
    "rl_config.critic_resource.num_npus=16",
    "critic_config={tensor_model_parallel_size: 4, pipeline_model_parallel_size: 2, lr: 9e-6}",
    "critic_config={lr_decay_style: constant, micro_batch_size: 3, load: /checkpoints/toy-tp4}",
]
FILTER = [
    DAPO,
    "rl_config={filter_groups_enable: true, filter_groups_train_batch_size: 6}",
    "rl_config.filter_groups_metric=math_17k_acc",
]
DPO = "megatron_training={stage: dpo, seq_length: 70, micro_batch_size: 2, load: /checkpoints/sft}"
LORA = "megatron_training.lora_target_modules=[linear_qkv, linear_proj, linear_fc1, linear_fc2]"
REFERENCE = "rl_config.integrated_mode_config.ref_model_load_path=/checkpoints/sft"
VISION = ["defaults=[]", "model=toy.json", "rl_config.is_multimodal=true"]


@dataclass
class Converted:
    status: int
    text: str
    messages: str

    def __getitem__(self, key):
        assert self.status == 0, self.messages
        found = OmegaConf.select(OmegaConf.create(self.text), key, default="absent")
        return OmegaConf.to_container(found) if OmegaConf.is_config(found) else found

    def under(self, heading):
        return self.text.partition(f"\n# {heading}:\n")[2].partition("\n\n")[0]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "configs")


def run(file, *options):
    result = CliRunner().invoke(app, ["convert-config", str(file), *options], catch_exceptions=False)
    return Converted(result.exit_code, result.stdout, result.stderr)


@pytest.fixture
def convert(folder):
    def changed(*changes, options=()):
        source = OmegaConf.load(folder / "grpo.yaml")
        source.merge_with_dotlist(list(changes))
        OmegaConf.save(source, folder / "changed.yaml")
        return run(folder / "changed.yaml", *options)

    return changed


# fmt: off
MEANINGS = {
    "batch units": ([], {
        "run.prompts_per_step": 24, "algorithm.prompts_per_update": 12, "algorithm.samples_per_prompt": 5,
        "trainer.micro_batch_tokens": 900, "trainer.forward_batch_tokens": 900, "run.steps": 50,
        "cluster.workers": 16, "trainer.lr": 3e-6, "reference": "absent",
    }),
    "their defaults": (["actor_config.lr_decay_style=null", "rl_config.mini_batch_size=null"], {
        "algorithm.kl_coef": 0.01, "algorithm.kl_estimator": "k3", "algorithm.prompts_per_update": 1,
        "trainer.weight_decay": 0.01, "trainer.decay": "linear", "trainer.decay_steps": 50, "run.seed": 1234,
        "rollout.temperature": 0.2, "rollout.top_k": 50, "rollout.tensor_parallel": 8, "run.save_every": 0,
        "rollout.mode": "eager", "cluster.offload.optimizer": False,
    }),
    "values that switch off": (["generate_config.sampling_config.top_k=-1", "actor_config.clip_grad=0"], {
        "rollout.top_k": None, "trainer.max_grad_norm": None,
    }),
    "trackers": (["rl_config={use_tensorboard: on, use_wandb: on, wandb_project: p, wandb_exp_name: e}"], {
        "tracking": {"trackers": ["tensorboard", "wandb"], "project": "p", "name": "e"},
    }),
    "a local tracker": (["rl_config={use_swanlab: true, swanlab_mode: local, wandb_project: p}"], {
        "tracking": {"trackers": ["swanlab"], "offline": True},
    }),
    "a disabled tracker": (["rl_config={use_swanlab: true, swanlab_mode: disabled}"], {"tracking": "absent"}),
    "forward micro-batches": (
        ["rl_config={actor_forward_micro_batch_size: 4, ref_forward_micro_batch_size: 7}"],
        {"trainer.forward_batch_tokens": 1200, "reference": {"trainer": {"forward_batch_tokens": 2100}}},
    ),
    "token budgets": (
        ["rl_config={use_dynamic_bsz: true, update_max_packing_token_size: 700, max_packing_token_size: 9}"],
        {"trainer.micro_batch_tokens": 700, "trainer.forward_batch_tokens": 4096},
    ),
    "dispatch sizes": (["rl_config={reward_dispatch_size: 10, ref_dispatch_size: 11, kl_dispatch_size: 5}"], {
        "cluster.claim_prompts": {"score": 2, "reference": 3},
    }),
    "a mean over several samples' tokens": ([], {"algorithm.average": "token"}),
    "a mean over one sample's tokens": (["actor_config.micro_batch_size=1"], {
        "algorithm.average": "sequence",
    }),
    "dapo without its parts": ([DAPO, "rl_config={init_kl_coef: 0.3, clip_ratio_high: 0.4}"], {
        "algorithm.name": "dapo", "algorithm.kl_coef": 0, "algorithm.clip_high": 0.2,
        "algorithm.filter": None, "algorithm.overlong": None, "run.prompts_per_step": 24,
    }),
    "dapo's clips": ([DAPO, "rl_config={clip_higher_enable: true, clip_ratio_high: 0.4}"], {
        "algorithm.clip_low": 0.1, "algorithm.clip_high": 0.4,
    }),
    "filtered groups": ([*FILTER, "rl_config.filter_groups_max_batches=7"], {
        "run.prompts_per_step": 6, "algorithm.prompts_per_update": "absent",
        "algorithm.filter": {"prompts_per_round": 24, "max_rounds": 7, "metric": "math_17k_acc"},
    }),
    "a schedule that advances by trained samples": (
        [*FILTER, "rl_config.epochs=2", "actor_config={lr_decay_style: cosine, lr_warmup_fraction: 0.1}"],
        {"trainer.decay": "cosine", "trainer.decay_steps": 100, "trainer.warmup_steps": 10},
    ),
    "a reward of -1 or 1 beside the overlong penalty": (
        ["rl_config={overlong_buffer_enable: true, overlong_buffer: 40, overlong_buffer_penalty_factor: 0.1}",
         "rl_config={verifier_function: [acc_for_dapo, format, mine], verifier_weight: [0.4, 0.3, 0.2]}"],
        {"algorithm.overlong": {"buffer_tokens": 40, "penalty": 0.1}, "rewards": [
            {"name": "math", "weight": 0.8, "label": "acc_for_dapo"},
            {"name": "format", "weight": 0.3, "label": "format"},
            {"path": "rewards.py", "function": "mine", "weight": 0.2},
        ]},
    ),
    "partial rollout": (["rl_config={partial_rollout_max_split: 3, require_max_age_all_finished: false}"], {
        "rollout.max_splits": 3, "rollout.wait_for_oldest": False,
    }),
    "ppo": ([*PPO, "rl_config={init_kl_coef: 0.3, lam: 0.9}"], {
        "algorithm.name": "ppo", "algorithm.kl_coef": 0, "algorithm.gae_lambda": 0.9,
        "critic": {"value_clip": 0.5, "trainer": {"lr": 9e-6}}, "cluster.placement": "absent",
    }),
    "ppo's kl": ([*PPO, "rl_config={use_kl_in_reward: true, kl_penalty: kl, kl_ctrl_type: adaptive}"], {
        "algorithm.kl_coef": 0.01, "algorithm.kl_estimator": "k1", "algorithm.kl_target": 100,
        "algorithm.kl_horizon_samples": 1000,
    }),
    "a critic that must not inherit": (
        [*PPO, "actor_config={num_layer_list: '6,4', recompute_granularity: full, recompute_method: block}",
         "actor_config.lr_warmup_fraction=0.1", "critic_config.pipeline_model_parallel_size=1"],
        {"cluster.placement": {"critic": {"share": 0.3}}, "critic.trainer": {
            "lr": 9e-6, "pipeline_parallel": 1, "stage_layers": None, "recompute": "none", "megatron": {},
            "warmup_steps": 0,
        }},
    ),
    "separate workers": (
        ["rl_config={use_integrated_worker: false, reference_resource: {num_npus: 2}}",
         "rl_config.reward_resource.num_npus=4", "ref_config.tensor_model_parallel_size=2",
         "reward_config.load=/judge"],
        {"cluster.placement": {"reference": {"workers": 2}, "reward_model": {"workers": 4}},
         "reference.trainer.tensor_parallel": 2, "reference.trainer.pipeline_parallel": 1,
         "reward_model.model.path": "/judge"},
    ),
    "no-op layers": (["actor_config={num_layers: 12, noop_layers: '0,1'}"], {"trainer.stage_layers": [4, 6]}),
    "one no-op layer in a list": (["actor_config={num_layers: 11, noop_layers: 7, num_layer_list: '7,4'}"], {
        "trainer.stage_layers": [7, 3],
    }),
    "no-op layers in virtual stages": (
        ["actor_config={num_layers: 12, noop_layers: '3,11', num_layers_per_virtual_pipeline_stage: 3}"],
        {"trainer.virtual_stages": 2, "trainer.stage_layers": [3, 2, 3, 2]},
    ),
    "split experts": (["actor_config.expert_model_parallel_size=2"], {
        "trainer.expert_parallel": 2, "trainer.expert_tensor_parallel": 4,
    }),
    "whole experts": (
        ["actor_config={expert_model_parallel_size: 2, moe_tp_extend_ep: true}",
         "generate_config={enable_expert_parallel: true, infer_expert_parallel_size: 2}"],
        {"trainer.expert_parallel": 8, "trainer.expert_tensor_parallel": 1, "rollout.expert_parallel": 16},
    ),
    "a trace, whose last step is exclusive there": (
        ["profiler_config.integrated={profile: true, profile_step_start: 3, profile_step_end: 5}",
         "profiler_config.integrated.stage=[actor_update, critic_update]"],
        {"profile.trace.first_step": 3, "profile.trace.last_step": 4, "profile.trace.stages": ["update"],
         "profile.trace.ranks": None},
    ),
    "a dump, whose steps count from 0 there": (["msprobe_config={msprobe: true, step_end: 1}"], {
        "probe": {"first_step": 1, "last_step": 2},
    }),
    "lora on a shared backbone": (
        [LORA, "megatron_training={lora_r: 128, lora_alpha: 64, lora_fusion: true, lora_ckpt_filter: true}",
         "rl_config={share_backbone: true, ref_forward_micro_batch_size: 7}", REFERENCE],
        {"model.lora": {"rank": 128, "alpha": 64, "targets": "all-linear"}, "trainer.lr": 3e-6,
         "reference": "absent"},
    ),
    "lora beside another reference": ([LORA, REFERENCE], {"reference.model": {"path": "/checkpoints/sft"}}),
    "the actor's checkpoint": ([], {"model": {
        "path": "/checkpoints/toy-tp4", "megatron_hf_config": "/models/toy", "dtype": "bfloat16",
    }}),
    "no checkpoint": (["actor_config.load=null", REFERENCE], {
        "model.path": "/models/toy", "model.megatron_hf_config": "absent",
        "reference.model": {"path": "/checkpoints/sft", "megatron_hf_config": "/models/toy"},
    }),
    "each role's checkpoint": (
        [*PPO, "rl_config={use_integrated_worker: false, use_kl_in_reward: true}",
         "rl_config={reference_resource: {num_npus: 2}, reward_resource: {num_npus: 2}}",
         "actor_config={num_experts: 8, moe_tp_extend_ep: true}", "ref_config={load: /sft, num_experts: 8}",
         "critic_config.load=/orm", "reward_config={load: /judge, tokenizer_name_or_path: /models/judge}"],
        {"model.megatron_tp_extend_ep": True, "critic.model": {"path": "/orm"},
         "reference.model": {"path": "/sft", "megatron_tp_extend_ep": False},
         "reward_model.model": {"path": "/judge", "megatron_hf_config": "/models/judge"}},
    ),
    "overlaps, which a critic does not inherit": (
        [*PPO, "actor_config={use_distributed_optimizer: true, overlap_grad_reduce: true}",
         "actor_config={overlap_param_gather: true, tp_comm_overlap: true}"],
        {"trainer.overlap_param_gather": True, "trainer.tp_comm_overlap": True,
         "critic.trainer.overlap_param_gather": False, "critic.trainer.tp_comm_overlap": False},
    ),
    "overlaps that lack what they need": (
        ["actor_config={overlap_grad_reduce: false, tensor_model_parallel_size: 1}",
         "actor_config={overlap_param_gather: true, tp_comm_overlap: true}"],
        {"trainer.overlap_param_gather": "absent", "trainer.tp_comm_overlap": "absent"},
    ),
    "lora on some layers": (["actor_config.lora_target_modules=[linear_qkv, linear_fc2]"], {
        "model.lora": {"rank": 8, "alpha": 16, "targets": ["q_proj", "k_proj", "v_proj", "down_proj"]},
    }),
    "lora on latent attention": ([LORA, "actor_config={q_lora_rank: 24, kv_lora_rank: 16}"], {
        "model.lora.rank": 8, "model.lora.targets": [
            "q_a_proj", "kv_a_proj_with_mqa", "o_proj", "gate_proj", "up_proj", "down_proj",
        ],
    }),
    "a rank without lora": (["actor_config.lora_r=4"], {"model.lora": "absent"}),
    "lora for actor and critic": ([*PPO, LORA, "critic_config.lora_r=4"], {
        "model.lora.rank": 8, "critic.model.lora": {"rank": 4, "alpha": 16, "targets": "all-linear"},
    }),
    "lora for the actor alone": ([*PPO, "actor_config={lora_target_modules: [linear_proj], lr: 9e-6}"], {
        "model.lora.targets": ["o_proj"], "critic.model": "absent", "critic.trainer.lr": 9e-6,
    }),
    "offline dpo, which reads no role's section": (
        [DPO, "megatron_training={ref_model: /checkpoints/sft/, lr_warmup_fraction: 0.1}",
         "rl_config.epochs=5"],
        {"algorithm": {"name": "offline_dpo", "beta": 0.1, "loss": "sigmoid"}, "run.prompts_per_step": 24,
         "data.max_tokens": 70, "trainer.micro_batch_tokens": 280, "trainer.lr": 7e-4, "cluster.workers": 1,
         "trainer.warmup_steps": 5, "reference": "absent", "rollout": "absent", "rewards": "absent"},
    ),
    "ipo against another reference, on the fewest workers": (
        [DPO, LORA, "megatron_training={dpo_loss_type: ipo, ref_model: /checkpoints/base}",
         "megatron_training={tensor_model_parallel_size: 2, pipeline_model_parallel_size: 5}",
         "megatron_training={context_parallel_size: 2, expert_model_parallel_size: 3}"],
        {"algorithm.loss": "ipo", "reference.model.path": "/checkpoints/base", "model.lora.rank": 8,
         "cluster.workers": 60},
    ),
    "context": (["actor_config.context-parallel-size=2"], {
        "trainer.context_parallel": 2, "trainer.context_split": "ulysses",
    }),
}
# fmt: on


def leaves(tree, prefix=""):
    for key, value in tree.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [f"{prefix}{key}"]


@pytest.mark.parametrize(("changes", "expected"), MEANINGS.values(), ids=MEANINGS)
def test_keys_keep_their_meaning_and_each_is_accounted_for(convert, folder, changes, expected):
    converted = convert(*changes)
    assert {key: converted[key] for key in expected} == expected
    source = OmegaConf.to_container(OmegaConf.load(folder / "changed.yaml"))
    source["model"] = OmegaConf.to_container(OmegaConf.load(folder / "model/toy.yaml"))
    named = set(re.findall(r"[\w.-]+", " ".join(re.findall("#.*", converted.text))))
    assert set(leaves(source)) - named == {"defaults"}
    assert "unknown" not in converted.messages
    assert "model.overrides" not in converted.messages


def test_every_key_in_the_tables_has_a_place(convert):
    tables = {"actor_config": keys.MEGATRON, "rl_config": keys.RL, "generate_config": keys.GENERATE}
    tables |= {"profiler_config.integrated": keys.PROFILER, "msprobe_config": keys.MSPROBE}
    given = set(leaves(OmegaConf.to_container(OmegaConf.load(FIXTURES / "grpo.yaml"))))
    names = {f"{section}.{name}" for section, table in tables.items() for name in table}
    required = {"stage", "tokenizer_name_or_path", "data_path", "train_iters", "global_batch_size", "model"}
    names -= given | {f"actor_config.{name}" for name in required}
    converted = convert(*(f"{name}=null" for name in names))
    assert converted.status == 0
    assert names <= set(re.findall(r"[\w.]+", converted.text))
    assert not converted.under(Heading.UNKNOWN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("megatron_training.ai_framework=mindspore", "MindSpore is not supported"),
        ("actor_config={num_experts: 8, moe_aux_loss_coeff: 0.01}", "MoE auxiliary loss is not supported"),
        ("actor_config.hidden_dropout=0.1", "dropout"),
        ("actor_config.optimizer=sgd", "AdamW"),
        ("actor_config.lr_decay_style=WSD", "stays constant"),
        ("actor_config.num_layers=4", "model.overrides"),
        ("megatron_training.split='90,10,0'", "data.eval"),
        ("megatron_training.seq_length=50", "dropped"),
        ("generate_config.max_model_len=250", "cut responses"),
    ],
)
def test_what_changes_the_run_is_said_in_the_file_and_on_standard_error(convert, change, words):
    converted = convert(change)
    assert words in converted.messages
    assert words in " ".join(converted.under(Heading.CHANGES).replace("#", "").split())


TURNS = [
    "rl_config={multi_turn_enable: true, tool_config_path: ./configs/tools.yaml, max_tool_calls: 2}",
    "rl_config={max_parallel_calls: 1, max_total_response_length: 900, max_tool_response_length: 256}",
    "rl_config={tool_response_truncate_side: left, tool_parser_format: hermes}",
]


def test_multi_turn_keys_become_an_agent(convert, folder):
    (folder / "tools.yaml").write_text(
        "tools: [{class_name: mindspeed_rl.tools.retool.ReTool, config: {default_timeout: 40}}]"
    )
    converted = convert(*TURNS)
    python = {"name": "python", "timeout_seconds": 40, "sandbox": {"timeout_seconds": 40, "memory_mib": 1024}}
    expected = {"tools": [python], "max_turns": 3, "max_result_characters": 256, "tool_format": "hermes"}
    assert (converted["agent"], converted["rollout.max_new_tokens"]) == (expected, 900)
    for words in ("ReTool becomes the built-in tool python", "all calls of a turn", "loses its middle"):
        assert words in converted.messages
    assert convert("rl_config.multi_turn_enable=false")["agent"] == "absent"


def test_a_tool_file_of_ones_own_is_kept_and_a_missing_one_is_named(convert, folder):
    assert "./configs/tools.yaml could not be read" in convert(*TURNS).messages
    (folder / "tools.yaml").write_text("tools: [{class_name: mine.Search}]")
    assert convert(*TURNS)["agent.tools"] == [{"path": str(folder / "tools.yaml")}]


def test_a_fused_layer_is_said_to_get_an_adapter_for_each_part(convert):
    assert "each of q_proj, k_proj, v_proj has its own" in convert(LORA).messages
    assert "LoRA" not in convert("actor_config.lora_target_modules=[linear_proj]").messages


def test_harmless_values_raise_no_alarm_but_paths_do(convert):
    converted = convert(
        "actor_config={optimizer: adam, num_experts: 8, moe_aux_loss_coeff: 0, seq_aux: false}"
    )
    assert not converted.under(Heading.CHANGES)
    assert re.search("repoint model.path: .*/checkpoints/toy-tp4", converted.messages)
    assert "repoint data.train" in converted.messages


def test_unknown_keys_are_listed_and_cannot_leave_their_comment(folder):
    with (folder / "grpo.yaml").open("a") as file:
        file.write('  speed: "1\\nrun: {steps: 7}"\n"x\\nscoring\\u2028": {y: "\\e[2J"}\nref_config:\n')
    converted = run(folder / "grpo.yaml")
    assert converted.under(Heading.UNKNOWN).count("#     ") == 2
    assert "generate_config.speed: unknown key" in converted.messages
    assert (converted["run.steps"], converted["scoring"]) == (50, "absent")
    assert "\x1b" not in converted.text + converted.messages


@pytest.mark.parametrize("path", ["1e3", "no", "a: b # c", "模型", "a\\${b}", "C:\\m", "a,b"])
def test_text_comes_back_as_it_was(folder, path):
    source = folder / "grpo.yaml"
    source.write_text(source.read_text().replace("/models/toy", f"'{path}'"), encoding="utf-8")
    assert run(source)["model.megatron_hf_config"] == path.replace("\\$", "$")


def test_options_for_npus_are_written_only_on_request(convert):
    portable, pinned = convert(), convert(options=["--npu"])
    assert (portable["trainer.ascend"], portable["cluster.device"]) == ("absent", "absent")
    assert "use_fused_swiglu" in portable.under(Heading.NPU)
    assert "--npu" in portable.messages
    assert (pinned["trainer.ascend"], pinned["cluster.device"]) == ({"fused_swiglu": True}, "npu")
    assert pinned["cluster.env"] == {"HCCL_BUFFSIZE": "256"}


def test_defaults_are_composed_in_order_and_then_interpolated(folder, monkeypatch):
    monkeypatch.setenv("TOY_DATA", "/elsewhere")
    (folder / "rl_config").mkdir()
    (folder / "rl_config/late.yaml").write_text("epochs: 3\n")
    (folder / "child.yaml").write_text(
        "defaults: [grpo, _self_, rl_config: late, optional site: none, override hydra/job_logging: none]\n"
        "hydra: {run: {dir: '${now:%H}'}}\n"
        "megatron_training: {train_iters: '${model.toy.hidden_size}', data_path: '${oc.env:TOY_DATA}/d'}\n"
        "actor_config: {save: '${hydra:runtime.cwd}/out'}\n"
        "rl_config: {epochs: 2}\n"
    )
    converted = run(folder / "child.yaml")
    assert [converted[key] for key in ("run.steps", "algorithm.epochs", "trainer.lr")] == [64, 3, 3e-6]
    assert converted["data.train"] == "/elsewhere/d"
    assert "actor_config.save: ${hydra:runtime.cwd}/out" in converted.text


def test_a_file_converts_without_its_model_file(convert, folder):
    shutil.rmtree(folder / "model")
    converted = convert("actor_config={noop_layers: '0', hidden_size: '${model.toy.hidden_size}'}")
    assert "toy.yaml is missing" in converted.messages
    assert converted["trainer.stage_layers"] == "absent"
    assert "noop_layers" in converted.under(Heading.LACKING)
    assert convert("actor_config={noop_layers: '0', num_layers: 12}")["trainer.stage_layers"] == [5, 6]
    assert "model file is missing" in convert("rl_config.epochs=${model.toy.num_layers}").messages


def test_a_vision_language_file_follows_its_description(convert, folder):
    assert convert(*VISION)["model.freeze"] == ["tower", "projector"]
    description = {
        "image_encoder": {"vision_encoder": {}, "vision_projector": {}},
        "text_decoder": {"pipeline_num_layers": [3, 7]},
    }
    (folder / "toy.json").write_text(json.dumps(description))
    apart = "rl_config={reuse_image_embeds: true, colocate_actor_and_vit: true}"
    converted = convert(*VISION, apart, "vit_config.micro_batch_size=6")
    assert (converted["model.freeze"], converted["trainer.stage_layers"]) == (["tower"], [3, 7])
    assert converted["model.description"] == str(folder / "toy.json")
    assert converted["data.media"] == {"min_pixels": 262144, "max_pixels": 4194304, "max_images": 1}
    assert (converted["cluster.placement.encoder.share"], converted["encoder.batch_media"]) == (0.3, 6)
    answer, layout = converted["rewards"]
    assert (answer["weight"], layout["weight"]) == (0.9, 0.1)
    assert re.search(layout["pattern"], "<think>a\nb</think> \\boxed{4}.")
    assert not re.search(layout["pattern"], "\\boxed{4}")
    (folder / "toy.json").write_text("{")
    assert "toy.json as JSON" in convert(*VISION).messages


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("megatron_training.stage=sft", "'sft' cannot be converted"),
        ("megatron_training.stage=dpo", "seq_length is required"),
        ("megatron_training={stage: dpo, seq_length: 70, dpo_loss_type: hinge}", "'sigmoid' or 'ipo'"),
        ("megatron_training.global_batch_size=null", "global_batch_size is required"),
        ("rl_config.epochs=many", "rl_config.epochs: should be a valid integer"),
        ("rl_config.epochs=true", "rl_config.epochs: should be a number"),
        ("rl_config.epochs=${nowhere}", "rl_config.epochs"),
        ("rl_config.epochs=${oc.env:NO_SUCH_VARIABLE}", "rl_config.epochs: cannot resolve"),
        ("actor_config.lr=.nan", "actor_config.lr"),
        ("rl_config.n_samples_per_prompt=1", "samples_per_prompt is 1"),
        ("rl_config.clip_ratio=3", "rl_config.clip_ratio"),
        ("rl_config.adv_estimator=gae", "needs a critic"),
        ("rl_config.verifier_weight=[1,2]", "2 weight(s) for 1"),
        ("actor_config.num_layer_list='4,4'", "num_layer_list"),
        ("actor_config.noop_layers='10'", "0 to 9"),
        ("actor_config.lora_target_modules=[q_proj]", "'q_proj' is none of linear_qkv"),
        ("defaults=[changed]", "include each other"),
        ("defaults=[base]", "base.yaml, which is missing"),
        ("defaults=[3]", "an entry of defaults"),
    ],
)
def test_bad_input_is_refused_with_its_key_and_no_output(convert, change, words):
    converted = convert(change)
    assert (converted.status, converted.text) == (2, "")
    assert words in converted.messages


def test_other_files_and_endless_interpolation_are_refused(folder):
    assert "no MindSpeed-RL training config" in run(folder / "model/toy.yaml").messages
    lines = [f"k{n}: '{f'${{k{n - 1}}}' * 9}'" for n in range(1, 12)]
    (folder / "large.yaml").write_text("\n".join(["defaults: [grpo]", "k0: x", *lines]))
    assert "expands to more than" in run(folder / "large.yaml").messages


def test_converting_imports_no_torch_and_no_backend():
    program = (
        "import sys; from pathlib import Path; from rl_launch.tools.convert import convert\n"
        "convert(Path(sys.argv[1])).text('')\n"
        "print({'torch', 'transformers', 'ray', 'rl_megatron', 'rl_vllm'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, FIXTURES / "grpo.yaml"]).strip() == b"set()"
    )
