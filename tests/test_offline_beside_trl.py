"""`sft` and `offline_dpo` against TRL's trainers on one batch. Each side tokenises the same rows itself."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rl_core.records import Region, Shard
from rl_core.testing import tiny_model
from rl_core.weights import ShardFiles
from rl_launch.testing import FinishedRun, TinyProject

TOLERANCE = 1e-5
# TRL needs the markers to find the assistant's tokens. Our template is this one without them.
MARKED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def turns(*texts, first=0):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts, first)]


TEXTS = [("2+2?", "It is 4.", "It is 22, or so."), ("2+3?", "5", "Six"), ("Name a colour.", "Dark red", "No")]
CHATS = [{"messages": turns(*texts, "Fine.")} for texts in TEXTS]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]
CHAT_PAIRS = [
    {"prompt": turns(p), "chosen": turns(c, first=1), "rejected": turns(r, first=1)} for p, c, r in TEXTS
]
# The rows, our algorithm, and TRL's settings.
CASES = {
    "conversations": (CHATS, "name: sft", {"assistant_only_loss": True}),
    "completions": ([{"prompt": p, "completion": c} for p, c, _ in TEXTS], "name: sft", {}),
    "text": ([{"text": " ".join(texts)} for texts in TEXTS], "name: sft", {}),
    "sigmoid": (CHAT_PAIRS, "name: offline_dpo", {}),
    "ipo": (PAIRS, "name: offline_dpo, loss: ipo, beta: 0.5", {"loss_type": ["ipo"], "beta": 0.5}),
    "with_sft": (
        PAIRS,
        "name: offline_dpo, sft_coef: 0.3",
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]},
    ),
    # TRL's sigmoid loss has no label smoothing. On one pair at a time, its `aot` is that loss with it.
    "smoothed": (
        PAIRS,
        "name: offline_dpo, label_smoothing: 0.2",
        {
            "loss_type": ["aot"],
            "label_smoothing": 0.2,
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": 3,
        },
    ),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    # TRL's softmax would include rows past the tokenizer's ids.
    shape = {"vocab_size": 100, "pad_token_id": 0, "tie_word_embeddings": True}
    project = TinyProject(folder, "qwen2", **shape).on_dataset("sft")
    tiny_model(folder / "reference", "qwen2", seed=1, **shape)
    (folder / "plain.jinja").write_text(
        MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    )
    cases = {
        name: {"rows": rows, "settings": own, "template": MARKED} for name, (rows, _, own) in CASES.items()
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    subprocess.run([sys.executable, Path(__file__).with_name("trl_offline.py"), folder], check=True)
    return project


def settings_for(project, case):
    rows, algorithm, _ = CASES[case]
    (data := project.folder / f"{case}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        f"data={{train: {data}, eval: {data}, chat_template_file: {project.folder / 'plain.jinja'}}}",
        f"algorithm={{{algorithm}}}",
        *[f"reference.model.path={project.folder / 'reference'}"] * ("dpo" in algorithm),
        "trainer.max_grad_norm=null",
        "probe={gradients: full}",
        "run={steps: 1, prompts_per_step: 3}",
    ]


def differences(run, project, case):
    """Relative: of the loss, the same rows' held-out loss, and the gradient of the worst tensor."""
    files, errors = ShardFiles(next(run.folder.glob("probe/*/update-*/gradients"))), []
    for name, expected in load_file(project.folder / f"{case}.safetensors").items():
        files.read_into(
            found := Shard(Region.whole(name, expected.shape, torch.float32), torch.empty_like(expected))
        )
        errors.append(float((found.tensor - expected).norm() / expected.norm()))
    loss = json.loads((project.folder / f"{case}.json").read_text())["loss"]
    found = [abs(run.series(key)[0] / loss - 1) for key in ("actor/loss", "eval/loss")] + [max(errors)]
    print(case, found)
    return found


@pytest.mark.parametrize("budget", [2048, 1])
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_gradient_are_trls(project, tmp_path, case, budget):
    run = project.train(tmp_path, *settings_for(project, case), f"trainer.micro_batch_tokens={budget}")
    assert max(differences(run, project, case)) < TOLERANCE
    theirs = json.loads((project.folder / f"{case}.json").read_text())
    for ours, name in (
        {"accuracy": "accuracies", "margin": "margins"}.items() if "chosen" in CASES[case][0][0] else ()
    ):
        assert run.series(f"actor/{ours}") == [pytest.approx(theirs[f"rewards/{name}"], abs=TOLERANCE)]


def test_the_comparison_sees_one_turn_that_is_not_trained(project, tmp_path):
    rows = json.loads(json.dumps(CHATS))
    rows[1]["messages"][1]["weight"] = 0
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    changed = f"data={{train: {tmp_path / 'rows.jsonl'}, eval: {tmp_path / 'rows.jsonl'}}}"
    run = project.train(tmp_path / "run", *settings_for(project, "conversations"), changed)
    assert min(differences(run, project, "conversations")) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("case", "trainer"),
    [
        ("with_sft", "backend: transformers"),
        ("conversations", "backend: megatron, context_parallel: 2"),
        ("with_sft", "backend: megatron, pipeline_parallel: 2, micro_batch_tokens: 30"),
    ],
)
def test_they_are_the_same_on_two_workers(project, tmp_path, case, trainer):
    layout = ["cluster.workers=2", f"trainer={{{trainer}}}", f"run.dir={tmp_path}"]
    command = [sys.executable, "-m", "rl_launch", "train", project.config_file]
    subprocess.run([*command, *settings_for(project, case), *layout], check=True)
    assert max(differences(FinishedRun(tmp_path, project.folder / "model"), project, case)) < TOLERANCE
