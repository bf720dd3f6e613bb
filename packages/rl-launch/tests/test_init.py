"""`rl-launch init`. Accelerators are described to it, or put in place of what it would find."""

import json
import re
import runpy
import threading
from dataclasses import replace

import pytest
import yaml
from huggingface_hub import constants as hub
from typer.testing import CliRunner

from rl_core import InputError, registry
from rl_core.model import _downloaded
from rl_core.testing import tiny_model, tiny_tokenizer
from rl_launch import launch, load_config
from rl_launch.cli import app
from rl_launch.testing import FinishedRun, TinyProject
from rl_launch.tools.init import fitting, model, sample_data
from rl_launch.tools.plan.phases import GIB, Machine
from rl_launch.tools.plan.plan import make_plan

FILES = ["config.schema.json", "config.yaml", "reward.py", "test.jsonl", "train.jsonl"]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def init(folder, *options):
    """What it said, on one line."""
    result = command("init", folder, *options)
    assert result.exit_code == 0, result.stderr
    return " ".join(result.stdout.split())


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(autouse=True)
def offline_cpu(monkeypatch, tmp_path):
    """No Hub and an empty cache of it, whatever earlier tests have read."""
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    _downloaded.cache_clear()


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "rl-launch train 'my task/first/config.yaml'" in init("my task/first")
    return tmp_path / "my task/first"


def test_the_project_trains_with_only_its_model_swapped_for_a_tiny_one(written, project):
    assert sorted(path.name for path in written.iterdir()) == FILES
    shorter = ("run.steps=1", "data.max_eval_prompts=2", "cluster.device=cpu")
    result = command("train", written / "config.yaml", f"model.path={project.folder / 'model'}", *shorter)
    assert result.exit_code == 0, result.stderr
    run = FinishedRun(written / "runs/first", project.folder / "model")
    assert [set(sample["rewards"]) for sample in run.samples()] == [{"correct", "correct/has_number"}] * 64
    assert len(run.series("eval/reward")) == 2


def test_the_answers_are_right_and_held_out_and_the_reward_knows_them(written):
    correct = runpy.run_path(str(written / "reward.py"))["correct"]
    rows = [row for name in FILES[3:] for row in rows_of(written / name)]
    assert len({row["prompt"] for row in rows}) == len(rows) == 2100
    for row in rows:
        task = row["prompt"].removeprefix("What is ").removesuffix("?")
        assert correct(f"{task} = {eval(task)}.", row["answer"])["score"] == 1
    wrong = ("", "It is 17.", "It is -7.", "7.5", "7, or 8")
    assert [correct(response, "7")["score"] for response in wrong] == [0] * 5


def test_the_config_names_its_schema_and_its_commented_keys_are_real(written):
    text = (written / "config.yaml").read_text()
    assert text.startswith("# yaml-language-server: $schema=config.schema.json\n")
    assert (written / "config.schema.json").read_text() == command("schema").stdout
    (written / "config.yaml").write_text(re.sub(r"(?m)^  # ", "  ", text))
    config = load_config(written / "config.yaml")
    assert (config.algorithm.kl_coef, len(config.rewards), bool(config.data.system_prompt)) == (0.01, 2, True)
    assert config.model.lora.rank == 32


def test_the_sft_starter_trains_on_right_solutions(tmp_path, project):
    folder = tmp_path / "sft"
    init(folder, "--starter=sft", "--model", project.folder / "model")
    for row in rows_of(folder / "train.jsonl"):
        task, value = row["completion"].split(" = ")
        assert row["prompt"] == f"What is {task}?" and str(eval(task)) == value == row["answer"]
    result = command(
        "train", folder / "config.yaml", "run.steps=1", "data.max_eval_prompts=2", "rollout.max_new_tokens=4"
    )
    assert result.exit_code == 0, result.stderr
    assert FinishedRun(folder / "runs/first", project.folder / "model").series("actor/loss")[0] > 0


def test_the_agent_starter_warms_up_a_model_whose_template_has_no_tools(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tiny_model(tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(tmp_path / "model")
    folder = tmp_path / "agent"
    said = init(folder, "--starter=agent", "--model", tmp_path / "model")
    assert re.findall(r"rl-launch train \S+/(\S+)", said) == ["warm_up.yaml", "config.yaml"]
    # This tokenizer takes a token for each character.
    small = ("run.steps=1", "run.prompts_per_step=1")
    warm_up = command("train", folder / "warm_up.yaml", *small, "data.max_tokens=1024")
    assert warm_up.exit_code == 0, warm_up.stderr
    short = (
        "data.max_prompt_tokens=1024",
        "rollout.max_new_tokens=4",
        "data.eval=null",
        "data.max_eval_prompts=null",
    )
    result = command("train", folder / "config.yaml", *small, *short)
    assert result.exit_code == 0, result.stderr
    run = FinishedRun(folder / "runs/first", tmp_path / "model")
    assert (run.folder / "start/model").is_dir() and len(run.series("agent/turns_mean")) == 1
    assert '"name": "calculate"' in run.samples()[0]["prompt"]


def test_a_word_problem_has_its_answer_and_is_in_one_file_only():
    files = {
        name: list(map(json.loads, text.splitlines())) for name, text in sample_data.word_problems().items()
    }
    for row in files.pop("warm_up.jsonl"):
        _, call, result, _ = row["messages"]
        assert eval(call["tool_calls"][0]["function"]["arguments"]["expression"]) == int(result["content"])
    rows = [row for own in files.values() for row in own]
    assert len({row["prompt"] for row in rows}) == len(rows) == 780
    for row in rows:
        numbers = list(map(int, re.findall(r"\d+", row["prompt"])))
        results = {result for a in numbers for b in numbers for result in (a + b, a - b, a * b, a / b)}
        assert len(numbers) == 3 and int(row["answer"]) in results


def test_a_model_that_calls_tools_needs_no_warm_up_and_one_that_cannot_learn_to_is_refused(tmp_path, project):
    TinyProject(tmp_path / "able").with_agent()
    template = tmp_path / "able/model/chat_template.jinja"
    template.write_text("{% if enable_thinking %}{% endif %}" + template.read_text())
    said = init(tmp_path / "agent", "--starter=agent", "--model", template.parent)
    config = load_config(tmp_path / "agent/config.yaml")
    assert "needs no warm-up" in said and not (config.run.start_from or config.data.chat_template_file)
    assert config.data.chat_template_kwargs == {"enable_thinking": False}
    assert not [*(tmp_path / "agent").glob("warm_up*"), *(tmp_path / "agent").glob("*.jinja")]

    result = command("init", tmp_path / "refused", "--starter=agent", "--model", project.folder / "model")
    assert result.exit_code == 2 and "trained to call tools" in result.stderr
    assert not (tmp_path / "refused").exists()


@pytest.fixture(scope="module")
def eight_billion(tmp_path_factory):
    """8.05 billion parameters, in few layers so that it is quick to plan. Its name needs quotes in YAML."""
    folder = tmp_path_factory.mktemp("large") / "a: #1 ${x}"
    folder.mkdir()
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 8, "vocab_size": 73728}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    return folder


# In bfloat16 its weights take 15 GiB, and with float32 gradients, master weights and moments 135 GiB.
@pytest.mark.parametrize(
    ("workers", "gib", "lora", "quantization", "lr"),
    [(8, 80, False, None, 1e-6), (1, 80, True, None, 1e-5), (1, 12, True, "nf4", 1e-5)],
)
def test_less_memory_brings_lora_and_then_four_bits(
    eight_billion, tmp_path, workers, gib, lora, quantization, lr
):
    said = init(tmp_path, "--model", eight_billion, "--workers", workers, "--memory-gib", gib)
    config = load_config(tmp_path / "config.yaml")
    assert config.model.path == str(eight_billion) and "8.05 billion" in said
    assert (bool(config.model.lora), config.model.quantization, config.trainer.lr) == (lora, quantization, lr)
    assert (config.cluster.workers, config.run.prompts_per_step) == (workers, 8 * workers)
    plan = make_plan(config)
    assert plan.fits and f"about {plan.peak_bytes / GIB:.1f} GiB on each device" in said
    comments = " ".join(re.sub(r"(?m)^#", "", (tmp_path / "config.yaml").read_text()).split())
    assert said.partition("why: ")[2].partition(" Next:")[0] in comments


def test_a_micro_batch_is_the_largest_that_leaves_a_margin(eight_billion, tmp_path):
    assert "a larger one would leave too little" in init(
        tmp_path, "--model", eight_billion, "--memory-gib=24"
    )
    tokens = load_config(tmp_path / "config.yaml").trainer.micro_batch_tokens
    plans = [
        make_plan(load_config(tmp_path / "config.yaml", [f"trainer.micro_batch_tokens={size}"]))
        for size in (tokens, 2 * tokens)
    ]
    chosen, doubled = (next(p.device_bytes for p in plan.phases if p.phase == "train") for plan in plans)
    assert chosen <= 0.85 * 24 * GIB < doubled


def test_what_does_not_fit_is_said_and_an_npu_gets_no_four_bits(eight_billion, tmp_path):
    assert "DOES NOT FIT" in init(tmp_path, "--model", eight_billion, "--device=npu", "--memory-gib=12")
    config = load_config(tmp_path / "config.yaml")
    assert config.model.lora and not config.model.quantization and make_plan(config).fits is False


def test_the_devices_that_are_found_are_used_if_ray_is_there(eight_billion, tmp_path, monkeypatch):
    machine = Machine("cuda", 80 * GIB, 4, 1024 * GIB, half_precision=True)
    monkeypatch.setattr(fitting, "find_machine", lambda cluster: machine)
    assert "This machine has 4 cuda devices" in init(tmp_path / "all", "--model", eight_billion)
    config = load_config(tmp_path / "all/config.yaml")
    assert (config.cluster.workers, config.cluster.device, config.model.lora) == (4, "auto", None)
    assert "this machine has 4" in command("init", tmp_path / "more", "--workers=5").stderr

    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    machine = replace(machine, device_bytes=12 * GIB)

    def missing():
        raise InputError("model.quantization: Run: pip install bitsandbytes")

    monkeypatch.setattr(fitting, "require_bitsandbytes", missing)
    said = init(tmp_path / "one", "--model", eight_billion)
    assert "rl-launch[ray]" in said and "pip install bitsandbytes" in said
    assert load_config(tmp_path / "one/config.yaml").cluster.workers == 1


def test_without_the_hub_the_project_is_written_and_called_unfitted(tmp_path, monkeypatch):
    assert "NOT FITTED" in init(tmp_path / "refused", "--model=org/large", "--memory-gib=24", "--workers=2")
    config = yaml.safe_load((tmp_path / "refused/config.yaml").read_text())
    assert (config["model"], config["cluster"]["workers"]) == ({"path": "org/large"}, 2)

    monkeypatch.setattr(model, "HUB_SECONDS", 0.01)
    monkeypatch.setattr(model, "local_folder", lambda *_, **__: ended.wait())
    ended = threading.Event()
    try:
        assert "NOT FITTED" in init(tmp_path / "silent")
    finally:
        ended.set()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model=./absent"], "there is no folder ./absent"),
        (["--model=not a/hub/id"], "is no folder"),
        (["--device=cuda"], "add --memory-gib"),
        (["--memory-gib=nan"], "--memory-gib takes a size"),
        (["--starter=vision"], "pip install ./packages/rl-core ./packages/rl-multimodal"),
    ],
)
def test_what_cannot_work_is_refused_with_nothing_written(tmp_path, monkeypatch, options, message):
    installed = registry.entry_points
    monkeypatch.setattr(
        registry, "entry_points", lambda group: installed(group=group.replace("media", "none"))
    )
    result = command("init", tmp_path / "new", *options)
    assert (result.exit_code, message in result.stderr, (tmp_path / "new").exists()) == (2, True, False)


@pytest.mark.parametrize("name", FILES)
def test_one_file_in_the_way_stops_all_writing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("mine")
    result = command("init")
    assert (result.exit_code, f"already has {name}" in result.stderr) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_a_dangling_link_is_not_followed_and_a_file_is_no_folder(tmp_path):
    (tmp_path / "reward.py").symlink_to(tmp_path / "elsewhere")
    assert (command("init", tmp_path).exit_code, (tmp_path / "elsewhere").exists()) == (2, False)
    (tmp_path / "file").touch()
    result = command("init", tmp_path / "file")
    assert (result.exit_code, "not a folder" in result.stderr) == (2, True)
