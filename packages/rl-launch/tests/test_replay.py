"""Whole runs against a replay of their samples with plain transformers, AdamW and the papers' formulas."""

import copy
import json
from collections import defaultdict
from functools import partial
from statistics import fmean, stdev

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

TEMPERATURE, KL_COEF, STEPS = 0.7, 0.3, 3
TWO_UPDATES = ("algorithm.prompts_per_update=2", f"algorithm.kl_coef={KL_COEF}")
AVERAGES = {
    "token": lambda losses: torch.cat(losses).mean(),
    "sequence": lambda losses: sum(sample.mean() for sample in losses) / len(losses),
    "sum": lambda losses: sum(sample.sum() for sample in losses) / len(losses),
    "budget": lambda losses: sum(sample.sum() for sample in losses) / len(losses) / 8,
}


@pytest.fixture
def recorded(train, reward, tmp_path):
    """Run, and give its groups by step as (prompt ids, response ids, reward). Text alone loses token ids."""
    log = tmp_path / "ids.jsonl"
    override = reward(f"""
        import json
        def score(completion_ids, answer, **_):
            with open({str(log)!r}, "a") as log:
                print(json.dumps([answer[0], completion_ids]), file=log)
            return [sum(ids) % 5 / 4 for ids in completion_ids]
    """)

    def run(*overrides):
        finished = train(override, *overrides)
        tokenizer = AutoTokenizer.from_pretrained(finished.base)
        responses = dict(map(json.loads, log.read_text().splitlines()))
        steps = defaultdict(lambda: defaultdict(list))
        for sample in finished.samples():
            ids = responses[sample["answer"]][sample["sample"]]
            prompt = tokenizer.encode(sample["prompt"], add_special_tokens=False)
            steps[sample["step"]][sample["group"]].append((prompt, ids, sum(ids) % 5 / 4))
        return finished, [list(groups.values()) for groups in steps.values()]

    return run


def logprobs(model, sample):
    prompt, response, _ = sample
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1, :100]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(response)), response]


class Learner:
    def __init__(self, *modules):
        self.parameters = [parameter for module in modules for parameter in module.parameters()]
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-2, eps=1e-3, weight_decay=0)
        self.norms = []

    def step(self, token_losses, average="token"):
        self.optimizer.zero_grad()
        AVERAGES[average](token_losses).backward()
        self.norms.append(float(torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)))
        self.optimizer.step()

    @property
    def norms_by_step(self):
        return pytest.approx([fmean(self.norms[i : i + 2]) for i in range(0, 2 * STEPS, 2)], rel=1e-4)


def clipped(new, old, advantages, low=0.8, high=1.2):
    ratio = (new - old).exp()
    return -torch.min(ratio * advantages, ratio.clamp(low, high) * advantages)


def gspo(new, old, advantage):
    return clipped(new.mean(), old.mean(), advantage, 1 - 3e-4, 1 + 4e-4)[None]


def cispo(new, old, advantage):
    return -(new - old).exp().detach().clamp(max=1.2) * advantage * new


def centred(reward, rewards):
    return reward - fmean(rewards)


def standardised(reward, rewards):
    return centred(reward, rewards) / (stdev(rewards) + 1e-6)


def left_out(reward, rewards):
    return reward - (sum(rewards) - reward) / (len(rewards) - 1)


def halves(items):
    return items[: len(items) // 2], items[len(items) // 2 :]


def assert_weights(run, policy, reference):
    before, found = reference.state_dict(), run.weight_changes()
    for name, after in policy.state_dict().items():
        change = after - before[name]
        assert (found[name] - change).norm() < 1e-3 * change.norm(), name


@pytest.mark.parametrize(
    ("name", "estimate", "surrogate", "average"),
    [
        ("grpo", standardised, clipped, "token"),
        ("dapo, filter: null, overlong: null", standardised, partial(clipped, high=1.28), "token"),
        ("dr_grpo", centred, clipped, "budget"),
        ("gspo", standardised, gspo, "sequence"),
        ("cispo, clip_high: 0.2", standardised, cispo, "token"),
        ("rloo", left_out, clipped, "sum"),
    ],
)
def test_a_group_method_with_kl_and_two_updates_a_step(name, estimate, surrogate, average, recorded):
    run, steps = recorded(f"algorithm={{name: {name}}}", *TWO_UPDATES)
    policy, reference = (AutoModelForCausalLM.from_pretrained(run.base) for _ in range(2))
    actor = Learner(policy)
    in_reward, in_loss = (KL_COEF, 0) if name == "rloo" else (0, KL_COEF)
    for groups in steps:
        rows = []
        for group in groups:
            olds, refs = ([logprobs(model, s).detach() for s in group] for model in (policy, reference))
            rewards = [
                s[2] - in_reward * float((o - r).sum()) for s, o, r in zip(group, olds, refs, strict=True)
            ]
            rows += zip(group, [estimate(reward, rewards) for reward in rewards], olds, refs, strict=True)
        for half in halves(rows):
            losses = []
            for sample, advantage, old, ref in half:
                new = logprobs(policy, sample)
                losses.append(
                    surrogate(new, old, advantage) + in_loss * ((ref - new).exp() - (ref - new) - 1)
                )
            actor.step(losses, average)

    assert max(run.series("actor/clipped_share")) > 0
    assert run.series("actor/grad_norm") == actor.norms_by_step
    assert_weights(run, policy, reference)


@pytest.mark.parametrize("correction", ["auto", "mask"])
def test_samples_of_older_weights_get_importance_weights(correction, recorded):
    run, steps = recorded(
        "rollout={max_staleness: 1, run_ahead: true}",
        f"algorithm={{correction: {correction}, max_weight: 1.5}}",
    )
    policy, base = (AutoModelForCausalLM.from_pretrained(run.base) for _ in range(2))
    actor, sampler = Learner(policy), base
    for groups in steps:
        losses = []
        for group in groups:
            for sample in group:
                new = logprobs(policy, sample)
                weight = (new - logprobs(sampler, sample)).exp().detach()
                weight = weight * (weight <= 1.5) if correction == "mask" else weight.clamp(max=1.5)
                losses.append(-weight * standardised(sample[2], [s[2] for s in group]) * new)
        sampler = copy.deepcopy(policy)
        actor.step(losses)

    assert min(run.series("actor/truncated_weight_share")[1:]) > 0
    assert run.series("actor/grad_norm") == pytest.approx(actor.norms, rel=1e-4)
    assert_weights(run, policy, base)


def test_older_samples_are_rejected_or_weighed_as_wholes(recorded):
    run, steps = recorded(
        "rollout={max_staleness: 1, run_ahead: true}",
        "algorithm={weight_level: sequence, max_weight: 1.2, reject: [{level: mean, max: 2}]}",
    )
    policy, base = (AutoModelForCausalLM.from_pretrained(run.base) for _ in range(2))
    actor, sampler, rejected = Learner(policy), base, []
    for groups in steps:
        losses = []
        for group in groups:
            for sample in group:
                new = logprobs(policy, sample)
                weight = (new - logprobs(sampler, sample)).exp().prod().item()
                if 0.5 <= weight ** (1 / len(new)) <= 2:
                    losses.append(-min(weight, 1.2) * standardised(sample[2], [s[2] for s in group]) * new)
        sampler = copy.deepcopy(policy)
        rejected.append(1 - len(losses) / 16)
        actor.step(losses)

    assert run.series("actor/rejected_sample_share") == rejected and max(rejected) > 0
    assert max(run.series("actor/truncated_weight_share")) > 0
    assert run.series("actor/grad_norm") == pytest.approx(actor.norms, rel=1e-4)
    assert_weights(run, policy, base)


@pytest.mark.parametrize("name", ["ppo", "reinforce_pp"])
def test_a_token_method_with_kl_in_the_reward(name, recorded):
    """REINFORCE++ is PPO with a lambda of 1 and a critic that stays at zero."""
    lam = 0.95 if name == "ppo" else 1
    run, steps = recorded(f"algorithm.name={name}", "algorithm.gamma=0.9", *TWO_UPDATES)
    policy, reference = (AutoModelForCausalLM.from_pretrained(run.base) for _ in range(2))
    body, head = AutoModel.from_pretrained(run.base), torch.nn.Linear(32, 1, bias=False)
    torch.nn.init.zeros_(head.weight)
    actor, critic = Learner(policy), Learner(body, head)

    def values(sample):
        prompt, response, _ = sample
        return head(body(torch.tensor([prompt + response])).last_hidden_state)[0, len(prompt) - 1 : -1, 0]

    for groups in steps:
        rows = []
        for sample in (sample for group in groups for sample in group):
            with torch.no_grad():
                old, value = logprobs(policy, sample), values(sample)
                rewards = -KL_COEF * (old - logprobs(reference, sample))
            rewards[-1] += sample[2]
            deltas = rewards + 0.9 * torch.cat([value[1:], torch.zeros(1)]) - value
            gae = [sum((0.9 * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(deltas))]
            rows.append((sample, old, value, torch.stack(gae)))
        every = torch.cat([gae for *_, gae in rows])
        for half in halves(rows):
            value_losses = []
            for sample, _, value, gae in half:
                new = values(sample)
                errors = [v - (gae + value) for v in (new, value + (new - value).clamp(-0.2, 0.2))]
                value_losses.append(torch.max(errors[0] ** 2, errors[1] ** 2) / 2)
            if name == "ppo":
                critic.step(value_losses)
            actor.step(
                [
                    clipped(logprobs(policy, s), old, (gae - every.mean()) / every.std())
                    for s, old, _, gae in half
                ]
            )

    assert run.series("critic/grad_norm") == (critic.norms_by_step if name == "ppo" else [])
    assert run.series("actor/grad_norm") == actor.norms_by_step
    assert_weights(run, policy, reference)
