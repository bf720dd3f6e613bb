"""`sft` and `offline_dpo` against TRL's trainers on one batch. Each side tokenises the same rows itself."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from rl_core.algorithms import REF_LOGPROB_SUM, logprob_sums
from rl_core.device import Device
from rl_core.records import Batch, Column, Ragged, Region, Shard
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.weights import ShardFiles
from rl_launch.config import Role
from rl_launch.preflight import read_inputs
from rl_launch.testing import FinishedRun, TinyProject
from rl_megatron.devices import prepare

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
# For a model with experts. DockRL adds no loss to balance them.
MOE_CASES = {
    f"{name}_moe": (*CASES[name][:2], CASES[name][2] | {"router_aux_loss_coef": 0.0})
    for name in ("conversations", "with_sft")
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    # TRL's softmax would include rows past the tokenizer's ids.
    shape = {"vocab_size": 100, "pad_token_id": 0, "tie_word_embeddings": True}
    project = TinyProject(folder, "qwen2", **shape).on_dataset("sft")
    tiny_model(folder / "reference", "qwen2", seed=1, **shape)
    tiny_model(folder / "moe", "qwen3_moe", **shape)
    (folder / "plain.jinja").write_text(
        MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    )
    cases = {
        name: {"rows": rows, "settings": own, "template": MARKED, "model": model_of(name)}
        for name, (rows, _, own) in (CASES | MOE_CASES).items()
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    subprocess.run([sys.executable, Path(__file__).with_name("trl_offline.py"), folder], check=True)
    return project


def model_of(case):
    return "moe" if case in MOE_CASES else "model"


def settings_for(project, case):
    rows, algorithm, _ = (CASES | MOE_CASES)[case]
    (data := project.folder / f"{case}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        f"data={{train: {data}, eval: {data}, chat_template_file: {project.folder / 'plain.jinja'}}}",
        f"model.path={project.folder / model_of(case)}",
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


def test_they_are_the_same_on_two_replicas_of_a_pipeline(project, tmp_path):
    trainer = "trainer={backend: megatron, pipeline_parallel: 2, micro_batch_tokens: 30}"
    command = [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={tmp_path}"]
    subprocess.run([*command, *settings_for(project, "with_sft"), "cluster.workers=4", trainer], check=True)
    run = FinishedRun(tmp_path, project.folder / "model")
    assert max(differences(run, project, "with_sft")) < TOLERANCE


def batch_of(groups):
    samples = [(number, response) for number, group in groups.items() for response in group.responses]
    columns = {
        Column.PROMPT: Ragged.from_lists([groups[number].prompt for number, _ in samples], torch.int64),
        Column.RESPONSE: Ragged.from_lists([response.ids for _, response in samples], torch.int64),
    }
    mask = Ragged.from_lists([response.loss_mask for _, response in samples], torch.bool)
    columns |= {Column.LOSS_MASK: mask, Column.OUTPUT_MASK: mask}
    return Batch(range(len(samples)), [number for number, _ in samples], columns, frozenset({Column.PROMPT}))


@pytest.mark.parametrize(
    ("trainer", "suffix"),
    [
        ("backend: transformers", ""),
        ("backend: megatron, tensor_parallel: 2", ""),
        ("backend: megatron, context_parallel: 2", ""),
        ("backend: megatron, expert_parallel: 2", "_moe"),
    ],
)
@pytest.mark.parametrize("case", ["conversations", "with_sft"])
def test_they_are_the_same_in_each_layout_of_two_ranks(project, tmp_path, case, trainer, suffix):
    """On forked ranks, which start much sooner than Ray's workers."""
    prepare("cpu")
    importlib.import_module("rl_megatron.trainer")  # once, before any rank is forked
    case += suffix
    inputs = read_inputs(project.config(tmp_path, *settings_for(project, case), f"trainer={{{trainer}}}"))
    config, groups = inputs.config, [group for row in inputs.data.train for group in row.groups]
    loss = config.algorithm.objective(fmean(sum(group.responses[0].loss_mask) for group in groups))

    def step():
        actor = config.trainer.build(inputs.models[Role.ACTOR].spec, Device())
        batch = batch_of(dict(list(enumerate(groups))[actor.topology.data_rank :: actor.topology.data_size]))
        if reference := inputs.models.get(Role.REFERENCE):
            outputs = Oracle(reference.spec).outputs(batch)
            sums = logprob_sums(batch.with_columns(outputs)).detach()
            batch = batch.with_columns({REF_LOGPROB_SUM: Ragged.from_scalars(sums)})
        return actor.step(batch, loss, lr=0).loss, copied(actor.gradients())

    losses, gradients = zip(*run_ranks(2, step), strict=True)
    expected = json.loads((project.folder / f"{case}.json").read_text())["loss"]
    assert losses == pytest.approx([expected] * 2, rel=TOLERANCE)
    assert_agree(assemble(gradients), load_file(project.folder / f"{case}.safetensors"), TOLERANCE)
