"""Expected values are worked out from what verl's trainers do with each key."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest
from omegaconf import OmegaConf
from pyarrow import parquet
from typer.testing import CliRunner

from rl_launch import launch, load_config
from rl_launch.cli import app
from rl_launch.testing import FinishedRun, TinyProject
from rl_launch.tools.convert.keys import Heading

FIXTURES = Path(__file__).parent / "verl"
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
BUILT_IN_REWARD = "custom_reward_function.path=null"


@dataclass
class Converted:
    status: int
    text: str
    messages: str

    def __getitem__(self, key):
        assert self.status == 0, self.messages
        found = OmegaConf.select(OmegaConf.create(self.text), key, default="absent")
        return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found

    def pick(self, expected):
        return {key: self[key] for key in expected}

    def under(self, heading):
        return self.text.partition(f"\n# {heading}:\n")[2].partition("\n\n")[0]

    @property
    def trial_overrides(self):
        return re.findall(r"\S+=\S+", self.text.partition("overrides:")[2].partition("#\n")[0])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "project")


@pytest.fixture
def convert(folder):
    def run(name, *arguments):
        result = CliRunner().invoke(
            app, ["convert-config", str(folder / name), *arguments], catch_exceptions=False
        )
        return Converted(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def edited(folder, convert):
    def run(before, *arguments, after=""):
        """grpo.sh with lines before its command, and further overrides at its end."""
        text = (
            (folder / "grpo.sh")
            .read_text()
            .replace("python3", f"{before}\npython3")
            .replace('"$@"', f'{after} "$@"')
        )
        (folder / "edited.sh").write_text(text)
        return convert("edited.sh", *arguments)

    return run


SCRIPTS = {
    "grpo.sh": {
        "model": {"path": "Qwen/Qwen2.5-1.5B-Instruct"},
        "data.train": "~/data/sums/train.jsonl",
        "rewards": [{"path": "reward.py", "function": "compute_score"}],
        "algorithm": {
            "name": "grpo",
            "samples_per_prompt": 6,
            "prompts_per_update": 16,
            "epochs": 1,
            "average": "token",
            "entropy_coef": 0,
            "clip_low": 0.2,
            "clip_high": 0.2,
            "dual_clip": 3,
            "kl_coef": 0.001,
            "kl_in": "loss",
            "kl_estimator": "k3",
        },
        "trainer.lr": 2e-6,
        "trainer.weight_decay": 0.01,
        "trainer.recompute": "full",
        "trainer.micro_batch_tokens": 4 * (200 + 300),
        "rollout.tensor_parallel": 2,
        "cluster": {"workers": 4},
        "run": {
            "prompts_per_step": 64,
            "epochs": 3,
            "save_every": 20,
            "eval_every": 5,
            "keep_checkpoints": 10**6,
        },
        "tracking": "absent",
    },
    "dapo.sh": {
        "data.train": ["~/work/dapo/a.parquet", "~/work/dapo/b.parquet"],
        "rewards": [{"name": "math", "weight": 2}],
        "algorithm.name": "dapo",
        "algorithm.clip_high": 0.27,
        "algorithm.dual_clip": 10,
        "algorithm.kl_coef": 0,
        "algorithm.filter": {"max_rounds": 7, "prompts_per_round": 144, "metric": "reward"},
        "algorithm.overlong": {"buffer_tokens": 1024, "penalty": 0.5},
        "rollout.max_new_tokens": 6144,
        "trainer.micro_batch_tokens": 16384,
        "trainer.warmup_steps": 9,
        "cluster": {"workers": 16, "address": "auto"},
        "run": {"prompts_per_step": 48, "steps": 150, "save_every": 0},
        "tracking": {"trackers": ["wandb"], "project": "long sums"},
    },
    "ppo_megatron.sh": {
        "rewards": [{"name": "math"}],
        "algorithm.name": "ppo",
        "algorithm.samples_per_prompt": 1,
        "algorithm.gae_lambda": 1,
        "algorithm.prompts_per_update": 256,
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_in": "reward",
        "algorithm.kl_estimator": "k1",
        "trainer.backend": "megatron",
        "trainer.tensor_parallel": 2,
        "trainer.expert_parallel": "absent",
        "trainer.micro_batch_tokens": 2 * 3000,  # two context-parallel ranks
        "trainer.warmup_steps": 20,
        "trainer.min_lr": 1e-7,
        "critic.model": {"path": "/models/value"},
        "critic.trainer": {
            "lr": 1e-5,
            "decay": "none",
            "min_lr": 0,
            "warmup_steps": 0,
            "recompute": "none",
            "micro_batch_tokens": 2 * 32768,
        },
        "critic.value_clip": 0.5,
        "critic.warmup_steps": 4,  # verl's actor learns in step 5
        "run.prompts_per_step": 1024,
    },
    "sft.sh": {
        "model.lora": {"rank": 8, "alpha": 16, "targets": "all-linear"},
        "data.prompt_key": "extra_info.question",
        "data.completion_key": "extra_info.answer",
        "algorithm": {"name": "sft"},
        "trainer.lr": 1e-5,
        "trainer.betas": [0.9, 0.95],
        "trainer.decay": "cosine",
        "trainer.micro_batch_tokens": 2 * 1024,
        "run.epochs": 4,
        "rollout": "absent",
    },
    "multi_turn.sh": {
        "data.train": "/data/train.parquet",
        "algorithm.samples_per_prompt": 4,
        "agent.tools.0.name": "python",
        "agent.tools.0.sandbox.timeout_seconds": 12,
        "agent.max_turns": 4,  # one after each of three results
        "agent.max_result_characters": 256,
        "rollout.backend": "vllm",
        "rollout.max_new_tokens": 900,
        "trainer.micro_batch_tokens": 512,  # it refers to a default of verl's
        "tracking": {"trackers": ["wandb"], "project": "verl_examples"},
    },
    "config/agent.yaml": {"algorithm.samples_per_prompt": 2, "rollout.max_new_tokens": 900, "run.epochs": 30},
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_file_keeps_its_meaning_with_verls_defaults(convert, name):
    converted = convert(name)
    assert converted.pick(SCRIPTS[name]) == SCRIPTS[name]
    assert not converted.under(Heading.UNKNOWN)


@pytest.mark.parametrize("name", ["grpo.sh", "dapo.sh"])
def test_every_key_of_a_script_is_named_in_the_result(convert, folder, name):
    text, given = (
        convert(name).text,
        re.findall(r"^ +\+*([a-z_.]+)=", (folder / name).read_text(), re.MULTILINE),
    )
    assert len(given) > 15
    assert [key for key in given if key not in text] == []


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-mean", {"algorithm.average": "sequence"}),
        (
            f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm algorithm.norm_adv_by_std_in_grpo=False",
            {"algorithm.average": "budget", "algorithm.advantage": "group_mean"},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.clip_ratio_low=3e-4",
            {
                "algorithm.name": "gspo",
                "algorithm.clip_low": 3e-4,
                "algorithm.clip_high": 0.2,
                "algorithm.dual_clip": "absent",
            },
        ),
        (f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10", {"algorithm.clip_low": 1}),
        (
            "algorithm.adv_estimator=rloo",
            {"algorithm.name": "rloo", "algorithm.average": "token", "algorithm.kl_in": "loss"},
        ),
        ("algorithm.adv_estimator=reinforce_plus_plus_baseline", {"algorithm.advantage": "group_mean"}),
        (f"{ROLLOUT}.n=1", {"algorithm.advantage": "return", "algorithm.whiten": "absent"}),
        (
            f"{ACTOR}.clip_ratio=0.3 {ACTOR}.clip_ratio_low=null",
            {"algorithm.clip_low": 0.3, "algorithm.clip_high": 0.2},
        ),
        (f"{ACTOR}.kl_loss_type=k3+", {"algorithm.kl_estimator": "mse"}),
        (f"{ACTOR}.use_kl_loss=False {ACTOR}.kl_loss_coef=0.1", {"algorithm.kl_coef": 0}),
        (
            f"{ACTOR}.use_kl_loss=False"
            f" algorithm={{use_kl_in_reward:true,kl_ctrl:{{type:adaptive,horizon:99}}}}",
            {"algorithm.kl_in": "reward", "algorithm.kl_target": 0.1, "algorithm.kl_horizon_samples": 99},
        ),
        (f"{ACTOR}.ppo_mini_batch_size=64", {"algorithm.prompts_per_update": "absent"}),
        (
            f"~{ACTOR}.ppo_micro_batch_size_per_gpu {ACTOR}.ppo_micro_batch_size=12",
            {"trainer.micro_batch_tokens": 3 * 500},
        ),
        (
            f"{ACTOR}.optim.warmup_style=cosine {ACTOR}.optim.min_lr_ratio=0.1 {ACTOR}.grad_clip=0.5",
            {"trainer.decay": "cosine", "trainer.min_lr": 2e-7, "trainer.max_grad_norm": 0.5},
        ),
        (
            f"{MODEL}.lora_rank=4 {MODEL}.target_modules=[q_proj,v_proj]",
            {"model.lora": {"rank": 4, "alpha": 16, "targets": ["q_proj", "v_proj"]}, "trainer.lr": 2e-6},
        ),
        (f"{MODEL}.lora_adapter_path=/a", {"model.lora": {"path": "/a"}, "reference.model": {"lora": None}}),
        (f"model_engine=megatron {MODEL}.lora_rank=4", {"model.lora": "absent"}),
        (
            f"model_engine=megatron {MODEL}.lora.rank=4",
            {"model.lora": {"rank": 4, "alpha": 32, "targets": "all-linear"}},
        ),
        (
            f"{ACTOR}.strategy=megatron"
            f" {ACTOR}.megatron={{tensor_model_parallel_size:2,expert_model_parallel_size:2}}",
            {"trainer.expert_parallel": 2, "trainer.expert_tensor_parallel": 2, "reference": "absent"},
        ),
        (f"{MODEL}.path=Qwen/Qwen2.5-VL-3B", {"model.freeze": []}),
        (
            f"data.image_key=images {MODEL}.lora_rank=4 {MODEL}.exclude_modules=.*visual.*",
            {"model.freeze": ["tower", "projector"]},
        ),
        (f"+{ROLLOUT}.quantization=fp8", {"rollout.quantization": "fp8"}),
        (
            f"+{ROLLOUT}.engine_kwargs.vllm.speculative_config.num_speculative_tokens=3",
            {"rollout.draft_tokens": 3},
        ),
        (
            "trainer.logger=mlflow trainer.log_val_generations=5",
            {"tracking.trackers": ["mlflow"], "tracking.samples": 5},
        ),
        ("+custom_reward_function.reward_kwargs={a:null,b:''}", {"rewards.0.kwargs": {"a": None, "b": ""}}),
        (
            f"+{MODEL}.override_config={{model_config:{{rope_theta:5}},resid_pdrop:0.}}",
            {"model.overrides": {"rope_theta": 5}},
        ),
        ("trainer.n_gpus_per_node=1", {"rollout.tensor_parallel": 1}),
        (
            f"{ACTOR}.fsdp_config={{param_offload:false,optimizer_offload:false}} {ROLLOUT}.top_k=20",
            {"cluster.offload": {"parameters": True, "optimizer": False}, "rollout.top_k": 20},
        ),
        (
            "trainer.max_actor_ckpt_to_keep=3 trainer.test_freq=-1",
            {"run.keep_checkpoints": 3, "run.eval_every": 0},
        ),
        (
            "trainer.logger=[tensorboard,clearml] trainer.project_name=p",
            {"tracking": {"trackers": ["tensorboard"]}},
        ),
        (
            "algorithm.rollout_correction={rollout_is:token,rollout_is_threshold:0.5_5.0,"
            "rollout_rs:'token_k1,seq_max_k2',rollout_rs_threshold:'0.5_4,2.5'}",
            {
                "algorithm.correction": "mask",
                "algorithm.min_weight": 0.5,
                "algorithm.reject": [
                    {"level": "token", "measure": "weight", "min": 0.25, "max": 2},
                    {"level": "worst", "measure": "mse", "max": 2.5},
                ],
            },
        ),
        (
            "algorithm.filter_groups={enable:true,metric:acc} +custom_reward_function.reward_kwargs.a.b=1",
            {
                "algorithm.filter.metric": "compute_score/acc",
                "algorithm.overlong": None,
                "rewards.0.kwargs": {"a": {"b": 1}},
            },
        ),
        (
            "+reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:9,penalty_factor:1}",
            {"algorithm.overlong": "absent"},
        ),
        (
            "+reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:9,penalty_factor:1}"
            " reward.reward_manager.name=dapo",
            {"algorithm.overlong": {"buffer_tokens": 9, "penalty": 1}},
        ),
        (
            f"{BUILT_IN_REWARD} reward_model.enable=True reward_model.model.path=/rm",
            {"reward_model.model.path": "/rm", "rewards": "absent"},
        ),
        (
            "trainer.v1.trainer_mode=colocate_async trainer.v1.sampler.max_off_policy_threshold=2",
            {"rollout.asynchronous": True, "rollout.max_staleness": 2},
        ),
        (
            "distillation={enabled:true,teacher_models:{teacher_model:{model_path:/t}},"
            "distillation_loss:{use_task_rewards:false}}",
            {"algorithm.name": "distill", "teacher.model.path": "/t", "rewards": []},
        ),
    ],
)
def test_an_override_keeps_its_meaning(convert, overrides, expected):
    converted = convert("grpo.sh", *overrides.split())
    assert converted.pick(expected) == expected
    assert not converted.under(Heading.UNKNOWN)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("one_step_off_policy.main_ppo", {"rollout.max_staleness": 1, "run.prompts_per_step": 64}),
        (
            "fully_async_policy.fully_async_main",
            {"rollout.asynchronous": True, "run.prompts_per_step": 4 * 16, "run.steps": 10},
        ),
    ],
)
def test_verls_asynchronous_trainers_get_an_engine_of_their_own(convert, folder, entry, expected):
    (folder / "a.sh").write_text(
        (folder / "grpo.sh").read_text().replace("trainer.main_ppo", f"experimental.{entry}")
    )
    converted = convert("a.sh", "rollout.n_gpus_per_node=2", "rollout.total_rollout_steps=650")
    assert converted.pick(expected) == expected
    assert converted["cluster.placement"] == {"rollout": {"workers": 2}}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (f"{ACTOR}.clip_ratio=0.3", "verl reads clip_ratio_low"),
        ("algorithm.use_kl_in_reward=True", "keeps the one in the loss"),
        ("data.truncation=left", "and not cut"),
        (f"{ROLLOUT}.val_kwargs.n=8", "one greedy response"),
        (f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1", "there is no warm-up"),
        ("data.custom_cls.path=rows.py", "no dataset class is run"),
    ],
)
def test_what_changes_the_run_is_a_warning(convert, override, words):
    converted = convert("grpo.sh", override)
    assert words in converted.messages
    assert override.partition("=")[0] in converted.under(Heading.CHANGES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "model: {partial_pretrain: m}",
            {"trainer.lr": 1e-5, "trainer.decay": "cosine", "data.completion_key": "answer"},
        ),
        (
            "model: {path: m}\noptim: {lr: 2e-5}",
            {"trainer.decay": "none", "trainer.micro_batch_tokens": 8192, "data.prompt_key": "absent"},
        ),
    ],
)
def test_each_of_verls_sft_trainers_has_its_own_defaults(convert, folder, text, expected):
    (folder / "sft.yaml").write_text(f"{text}\ndata: {{train_files: /rows.parquet}}")
    assert convert("sft.yaml").pick(expected) == expected


def test_a_misspelt_key_is_unknown_in_every_section(convert):
    wrong = [
        f"{ACTOR}.optim.lrr",
        f"{ACTOR}.use_kl_los",
        f"{ACTOR}.fsdp_config.param_ofload",
        f"{ACTOR}.megatron.override_transformer_config.recompute_granularty",
        f"{ROLLOUT}.multi_turn.enabled",
        f"{MODEL}.lora.rnk",
        "actor_rollout.actor.optim.lr",
        "critic.optim.learning_rate",
        "reward_model.rollout.nam",
        "trainer.total_epoch",
        "data.n",
    ]
    converted = convert("grpo.sh", *(f"{key}=1" for key in wrong), "trainer.nodes=null")
    assert re.findall(r"(\S+): unknown key", converted.messages) == [*wrong, "trainer.nodes"]
    assert "did you mean trainer.total_epochs?" in converted.under(Heading.UNKNOWN)


def test_rewards_and_warm_up_follow_the_data_where_it_can_be_read(convert, folder):
    sources = ["openai/gsm8k"] * 600 + ["taco"] * 100
    parquet.write_table(pa.table({"data_source": sources}), folder / "a.parquet")
    parquet.write_table(pa.table({"data_source": ["aime24"]}), folder / "b.parquet")
    files = ["data.train_files=a.parquet", "data.val_files=b.parquet", BUILT_IN_REWARD]
    converted = convert("grpo.sh", *files, f"{ACTOR}.optim.lr_warmup_steps_ratio=0.2")
    assert [(r["name"], r.get("weight", 1), r["sources"]) for r in converted["rewards"]] == [
        ("math", 2, ["aime24"]),
        ("code", 1, ["taco"]),
        ("math", 1, ["openai/gsm8k"]),
    ]
    assert converted["trainer.warmup_steps"] == 6  # of 3 epochs with 10 whole batches
    assert "could not be read" not in converted.messages
    assert (
        "taken to be geo3k"
        in convert("grpo.sh", BUILT_IN_REWARD, "data.train_files=geo3k/a.parquet").messages
    )


def test_arguments_and_variables_reach_the_script_but_the_environment_does_not(convert, monkeypatch):
    assert convert("sft.sh", "4", "out", "optim.lr=3e-4").pick(["cluster.workers", "trainer.lr"]) == {
        "cluster.workers": 4,
        "trainer.lr": 3e-4,
    }
    assert "nproc_per_node depends on the script's argument $1" in convert("sft.sh").messages
    assert convert("dapo.sh", "trainer.nnodes=3")["cluster.workers"] == 24  # it has no "$@"
    assert convert("ppo_megatron.sh", "--env", "EXPERTS=2")["trainer.expert_parallel"] == 2
    on_npu = convert("ppo_megatron.sh", "--npu")
    assert (on_npu["trainer.tensor_parallel"], on_npu["cluster.device"]) == (4, "npu")
    monkeypatch.setenv("MODEL", "other/model")
    converted = convert("grpo.sh")
    assert converted["model.path"] == "Qwen/Qwen2.5-1.5B-Instruct"
    assert "your environment has MODEL" in converted.messages


def test_what_a_script_leaves_open_is_named(edited, monkeypatch):
    monkeypatch.setenv("STORE", "/later")
    converted = edited("DATA=$STORE/sums; MODEL=$(find_model)")
    assert converted["data.train"] == "/later/sums/train.jsonl"
    assert OmegaConf.is_missing(OmegaConf.create(converted.text).model, "path")
    assert "does not set STORE" in converted.messages
    assert "the output of `find_model` on line 9" in converted.messages
    assert "not what line 10 starts" in edited("python3 -m verl.trainer.main_ppo").messages
    assert "env.sh, whose variables are not known" in edited("source env.sh").messages
    cut = edited("", after="\\\n # a comment \\\n trainer.nnodes=2")
    assert (cut["cluster.workers"], "from trainer.nnodes on never reach verl" in cut.messages) == (4, True)
    assert "strategy: it depends on the variable HOW" in edited("", after=f"{ACTOR}.strategy=$HOW").messages
    no_model = edited("", f"{MODEL}.path=null", "algorithm.adv_estimator=gae", "critic.model.path=/value")
    assert "repoint model.path: fill it in" in no_model.messages
    branch = "[ -f big ] && batch=128"
    assert (
        "data.train_batch_size: it depends on batch, which the branch on line 9 sets"
        in edited(branch).messages
    )
    assert edited(branch, "--env", "batch=32")["run.prompts_per_step"] == 32


def test_text_stays_text(edited, folder):
    text = "a: b # c\n${nothing} \\${data.seed} 'q' \\boxed{} \u2603 1e3"
    quoted = json.dumps(text, ensure_ascii=False).replace("\\n", "\n").replace("\\\\", "\\")
    converted = edited(
        "",
        f"+custom_reward_function.reward_kwargs.hints=[{quoted}, '010']",
        f"trainer.default_local_dir={quoted}",
        f"{ROLLOUT}.name=hf",
    )
    (folder / "ours.yaml").write_text(converted.text)
    # In Hydra too, a backslash makes ${ text.
    assert load_config(folder / "ours.yaml").rewards[0].kwargs == {"hints": [text.replace("\\$", "$"), "010"]}


def test_secrets_are_not_copied(edited, convert):
    secrets = ["hunter2hunter2", "sk-abcdefghij1234567890", "p4ssw0rd99", "plainword", "t0k3nt0k3n"]
    converted = edited(
        f"export JUDGE_TOKEN={secrets[0]}; HF=$(curl -H 'Bearer {secrets[4]}' x)",
        after=f"""+custom_reward_function.reward_kwargs.header="Key $JUDGE_TOKEN" \\
        +custom_reward_function.reward_kwargs.other={secrets[1]} trainer.default_local_dir=$HF \\
        reward_model.sandbox_fusion.url=https://me:{secrets[2]}@host/run typo.api_key={secrets[3]} \\
        +ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY={secrets[3]}""",
    )
    assert converted.status == 0
    assert [secret for secret in secrets if secret in converted.text + converted.messages] == []
    assert "Key ${oc.env:JUDGE_TOKEN}" in converted.text
    exporting = convert("dapo.sh")
    assert "WANDB_API_KEY" in exporting.messages
    assert "0123456789abcdef" not in exporting.text + exporting.messages


@pytest.mark.parametrize("name", ["dapo.sh", "config/agent.yaml"])
def test_a_file_is_told_by_its_content_however_it_is_saved(convert, folder, name):
    expected, text = convert(name)[""], (folder / name).read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "saved.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert convert("saved.txt")[""] == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["algorithm.adv_estimator=remax"], "'remax' cannot be converted"),
        ([f"{ACTOR}.policy_loss.loss_mode=sapo"], "'sapo' cannot be converted"),
        (["data.train_batch_size=many"], "data.train_batch_size: should be a valid integer"),
        (["data.train_batch_size=0"], "data.train_batch_size"),
        ([f"{ACTOR}.optim.lr=1e-6,1e-5"], "optim.lr: should be a valid number"),
        (["data.seed=${data.seed}"], "refer to each other"),
        ([f"k{n}=" + f"${{k{n + 1}}}" * 9 for n in range(12)] + ["k12=x"], "too much text"),
        ([f"k{n}=1" for n in range(5001)], "more than 5,000 keys"),
        (["--", "--config-name=lost"], "lost.yaml, which was not found"),
        (["--env", "DATA"], "--env takes NAME=VALUE"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_no_output(convert, arguments, words):
    converted = convert("grpo.sh", *arguments)
    assert (converted.status, converted.text) == (2, "")
    assert words in converted.messages


def test_a_script_without_verl_or_with_unknown_overrides_is_refused(convert, edited, folder):
    for text, words in {
        '[ "$RANK" = 0 ] && python3 -m verl.trainer.main_ppo': "may depend on RANK",
        "# only a comment\n": "has no settings",
        "```bash\npython3 -m verl.trainer.main_ppo\n```": "Markdown fence",
    }.items():
        (folder / "other.sh").write_text(text)
        assert words in convert("other.sh").messages
    assert (
        "an override is unknown: it depends on the output of `cat`"
        in edited("", after="$(cat more)").messages
    )


def train(converted, folder, *overrides):
    (folder / "ours.yaml").write_text(converted.text)
    config = load_config(
        folder / "ours.yaml", [*converted.trial_overrides, f"run.dir={folder}/run", *overrides]
    )
    return FinishedRun(launch.train(config), folder / "model")


def test_a_converted_script_trains_with_the_overrides_that_it_suggests(convert, folder):
    TinyProject(folder)
    reward = "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
    (folder / "reward.py").write_text(reward + "    return sum(map(str.islower, solution_str)) / 10")
    suggested = re.search(r"after the file's name:\n#(.*)", convert("grpo.sh").text)[1].split()
    converted = convert("grpo.sh", "--env", "MODEL=./model", "--env", "DATA=.", *suggested)
    run = train(
        converted, folder, "trainer.lr=1e-2", "rollout.max_new_tokens=8", "algorithm.prompts_per_update=2"
    )
    assert len(run.samples()) == 2 * 4 * 6
    assert min(run.series("actor/grad_norm")) > 0
    assert run.series("actor/kl")[-1] > 0
    assert all(change.any() for change in run.weight_changes().values())


def test_a_converted_sft_script_trains_on_verls_columns(convert, folder):
    TinyProject(folder)
    rows = [{"extra_info": {"question": f"{n}?", "answer": "yes"}, "prompt": "unused"} for n in range(12)]
    parquet.write_table(pa.Table.from_pylist(rows), folder / "train.parquet")
    converted = convert("sft.sh", "1", "out", "optim.lr=1e-2")
    assert converted["trainer.warmup_steps"] == 1  # a tenth of 4 epochs with 3 batches
    run = train(converted, folder)
    first, second = run.series("actor/loss")
    assert second < first
    assert all("yes" in sample["response"] and "?" in sample["prompt"] for sample in run.samples())
