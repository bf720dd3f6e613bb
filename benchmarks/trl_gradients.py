"""Compare each preset's gradient with that of TRL's `GRPOTrainer`, on one fixed off-policy batch.

    python benchmarks/trl_gradients.py [--trl-python PATH]

The model is tiny and float32. Each side gets the same tokens, raw rewards, and old and current weights, and
works out its own advantages, log-probs and loss. A difference is |ours - TRL's| / |TRL's| over all weights.

  as is      the preset, unchanged
  same eps   with 1e-4 added to a group's deviation, as TRL does, rather than 1e-6. It must be under 1e-5
  no clip    with our clip turned off, to show that the batch would reveal a wrong one
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rl_core.algorithms import PolicyLoss, group_advantages, overlong_penalty
from rl_core.device import Device
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Ragged
from rl_core.testing import tiny_model
from rl_core.testing.oracle import assemble
from rl_launch.algorithms.policy_gradient import PolicyGradient
from rl_launch.algorithms.presets import PolicyGradientConfig
from rl_launch.config import Config, Role
from rl_launch.stages.stage import Job, StageContext

GROUPS, GROUP_SIZE, MAX_TOKENS, TEMPERATURE = 4, 4, 20, 0.7
VOCABULARY = 100  # the tokenizer's: TRL would take its softmax over padding rows too
TOLERANCE = 1e-5


class Case(NamedTuple):
    ours: dict[str, Any]  # the `algorithm` section
    theirs: dict[str, Any]  # for `GRPOConfig`
    same_definition: bool = True


CASES = {
    "GRPO": Case({"name": "grpo"}, {}),
    "GRPO, mean per sample": Case({"name": "grpo", "average": "sequence"}, {"loss_type": "grpo"}),
    "GRPO, KL 0.1": Case({"name": "grpo", "kl_coef": 0.1}, {"beta": 0.1, "use_bias_correction_kl": False}),
    "GRPO, TRL's default KL": Case({"name": "grpo", "kl_coef": 0.1}, {"beta": 0.1}, same_definition=False),
    "DAPO": Case({"name": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28, "soft_punish_cache": 4}),
    "Dr. GRPO": Case({"name": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "GSPO": Case(
        {"name": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    # Here TRL's `epsilon_high` is the bound itself, and ours is what the bound exceeds 1 by.
    "CISPO": Case({"name": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
}


def make_models(folder: Path) -> tuple[ModelSpec, ModelSpec]:
    """The old weights, which are also the reference, and current ones far enough away for every clip."""
    old, new = (tiny_model(folder / name, vocab_size=VOCABULARY) for name in ("old", "new"))
    torch.manual_seed(1)
    weights = load_file(folder / "old" / "model.safetensors")
    moved = {name: weight + 0.1 * torch.randn_like(weight) for name, weight in weights.items()}
    save_file(moved, folder / "new" / "model.safetensors", {"format": "pt"})
    return old, new


def make_batch() -> Batch:
    """Responses of 1 to 20 tokens. One group's rewards are all equal."""
    torch.manual_seed(0)
    groups = [group for group in range(GROUPS) for _ in range(GROUP_SIZE)]
    prompts = Ragged.from_rows(torch.randint(4, VOCABULARY, (3 + 2 * group,)) for group in range(GROUPS))
    lengths = [(1, 20, 7, 18, 3, 12, 17)[place % 7] for place in range(len(groups))]
    responses = Ragged(torch.randint(4, VOCABULARY, (sum(lengths),)), lengths)
    rewards = torch.rand(len(groups)).double().masked_fill(torch.tensor(groups) == 2, 1)
    columns: dict[str, Ragged] = {
        Column.PROMPT: prompts.take(groups),
        Column.RESPONSE: responses,
        Column.LOSS_MASK: responses.like(torch.ones(sum(lengths), dtype=torch.bool)),
        Column.REWARD: Ragged.from_scalars(rewards),
    }
    return Batch(range(len(groups)), groups, columns, frozenset([Column.PROMPT]))


def run_trl(python: str, folder: Path, batch: Batch) -> None:
    task = {
        "prompts": batch[Column.PROMPT].to_lists(),
        "responses": batch[Column.RESPONSE].to_lists(),
        "rewards": batch[Column.REWARD].values.tolist(),
        "group_size": GROUP_SIZE,
        "max_tokens": MAX_TOKENS,
        "temperature": TEMPERATURE,
        "cases": {name: case.theirs for name, case in CASES.items()},
    }
    (folder / "task.json").write_text(json.dumps(task))
    peer = Path(__file__).parent / "peers" / "trl_gradient.py"
    run = subprocess.run([python, peer, folder], capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(f"TRL's side failed under {python}:\n{run.stderr}")


def with_advantages(config: Config, batch: Batch) -> Batch:
    rewards = batch[Column.REWARD].values.clone()
    if config.algorithm.overlong:
        for place, tokens in enumerate(batch[Column.RESPONSE].lengths):
            rewards[place] += overlong_penalty(tokens, MAX_TOKENS, config.overlong_tokens)
    batch = batch.with_columns({Column.REWARD: Ragged.from_scalars(rewards)})
    (output,) = algorithm_of(config).advantages(
        StageContext(config, {}, {}, {}), batch, Job("advantages", ())
    )
    return batch.with_columns(output.batch.columns)


def algorithm_of(config: Config) -> PolicyGradient:
    assert isinstance(config.algorithm, PolicyGradientConfig)
    return PolicyGradient(config.algorithm, config)


def with_trls_epsilon(batch: Batch) -> Batch:
    mask = batch[Column.LOSS_MASK]
    advantages = group_advantages(batch[Column.REWARD].values, batch.groups, eps=1e-4)
    return batch.with_columns({Column.ADVANTAGES: mask.like(mask.spread(advantages))})


def compare(
    case: Case, old: ModelSpec, new: ModelSpec, batch: Batch, theirs: dict[str, Tensor]
) -> tuple[float, float, float, float]:
    """The share of clipped tokens, and the three differences."""
    config = Config.model_validate(
        {
            "model": {"path": str(new.folder)},
            "data": {"train": "unused.jsonl"},
            "rewards": [{"name": "math"}],
            "algorithm": {**case.ours, "samples_per_prompt": GROUP_SIZE},
            "rollout": {"max_new_tokens": MAX_TOKENS},
            "trainer": {"micro_batch_tokens": 64, "max_grad_norm": None},
        }
    )
    before = config.trainer.build(old, Device()).forward(batch, temperature=TEMPERATURE)[Column.LOGPROBS]
    batch = batch.with_columns({Column.OLD_LOGPROBS: before, Column.REF_LOGPROBS: before})
    batch = with_advantages(config, batch)
    algorithm = algorithm_of(config)
    matched = with_trls_epsilon(batch) if algorithm.settings.advantage == "group" else batch
    trainer = config.trainer.build(new, Device())
    loss = algorithm.loss(Role.ACTOR, Job("update", (), algorithm_state=algorithm.state))
    assert isinstance(loss, PolicyLoss)

    def step(samples: Batch, loss: PolicyLoss) -> tuple[float, float]:
        update = trainer.step(samples, loss, lr=0, temperature=TEMPERATURE)
        ours = assemble([trainer.gradients()])
        a, b = (torch.cat([side[name].flatten() for name in ours.keys() | theirs]) for side in (ours, theirs))
        return update.stats["clipped_share"].value, float((a - b).norm() / b.norm())

    unclipped = replace(loss, clip_low=1, clip_high=1e9)
    return *step(batch, loss), step(matched, loss)[1], step(matched, unclipped)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trl-python", default=sys.executable, help="a Python that has TRL 1.20")
    python, wrong = parser.parse_args().trl_python, []
    with tempfile.TemporaryDirectory() as temporary:
        folder, batch = Path(temporary), make_batch()
        old, new = make_models(folder)
        run_trl(python, folder, batch)
        print(f"{'':<24}{'clipped':>10}{'as is':>10}{'same eps':>10}{'no clip':>10}")
        for name, case in CASES.items():
            theirs = load_file(folder / f"{name}.safetensors")
            clipped, as_is, matched, unclipped = compare(case, old, new, batch, theirs)
            note = "" if case.same_definition else "  TRL multiplies each token's KL by its ratio"
            print(f"{name:<24}{clipped:>10.0%}{as_is:>10.1e}{matched:>10.1e}{unclipped:>10.1e}{note}")
            if not ((matched < TOLERANCE) == case.same_definition and unclipped > 1000 * TOLERANCE):
                wrong.append(name)
    if wrong:
        raise SystemExit(f"not as expected: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
