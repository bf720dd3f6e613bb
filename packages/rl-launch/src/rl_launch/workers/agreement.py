"""The probe at start-up: the engine samples a few tokens, and the trainer must give them the same log-probs.

It has a short sample and one of the run's greatest length, since attention windows and scaled rotary
positions make two models differ at only one of these.
"""

from collections.abc import Sequence
from dataclasses import astuple
from itertools import cycle, islice
from pydoc_data.topics import topics

import torch

from rl_core import InputError
from rl_core.config import RolloutConfig
from rl_core.model import position_limit
from rl_core.records import Batch, Column, Ragged, Request, Sampling
from rl_core.seeds import derive_seed
from rl_core.stats import Stat, Stats, merge
from rl_launch.config import Role
from rl_launch.results import gap_limit
from rl_launch.stages.stage import StageContext
from rl_launch.workers.jobs import ProbeSample

_SAMPLES, _NEW_TOKENS, _SHORT_PROMPT = 4, 16, 16


def sample_probe(context: StageContext) -> set[ProbeSample]:
    """Each replica samples its own. The run's temperature and truncation could hide a gap, or widen it."""
    engine, spec, config = context.rollouts[Role.ROLLOUT], context.models[Role.ACTOR].spec, context.config
    new = min(_NEW_TOKENS, config.rollout.max_new_tokens)
    wished = config.data.max_prompt_tokens + config.rollout.max_new_tokens
    longest = min(wished, position_limit(spec.text_config().get_text_config()) or wished) - new
    text, sampling = _text(context, longest), Sampling(banned_ids=spec.media.placeholder_ids)
    lengths = [min(_SHORT_PROMPT, longest), longest] * _SAMPLES
    engine.add(
        [
            Request(i, text[:length], new, derive_seed("probe", engine.topology.data_rank, i), sampling)
            for i, length in enumerate(lengths)
        ]
    )
    samples: set[ProbeSample] = set()
    while engine.pending:
        samples |= {ProbeSample(lengths[c.id], c.tokens, c.logprobs) for c in engine.step()}
    return samples


def probe_gaps(context: StageContext, samples: Sequence[ProbeSample]) -> Stats:
    """The mean gap of this replica's share, named by the samples' length."""
    trainer = context.trainers[Role.ACTOR]
    own = sorted(samples, key=astuple)[trainer.topology.data_rank :: trainer.topology.data_size]
    text = _text(context, max(sample.prompt_tokens for sample in samples))
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_lists([text[: sample.prompt_tokens] for sample in own], torch.int64),
        Column.RESPONSE: Ragged.from_lists([sample.tokens for sample in own], torch.int64),
    }
    groups = [sample.prompt_tokens for sample in own]
    outputs = trainer.forward(Batch(list(range(len(own))), groups, columns, frozenset({Column.PROMPT})))
    stats = []
    for sample, logprobs in zip(own, outputs[Column.LOGPROBS], strict=True):
        gaps = (logprobs - torch.tensor(sample.logprobs)).abs()
        stats.append({str(sample.prompt_tokens + len(gaps)): Stat("mean", gaps.sum().item(), len(gaps))})
    return merge(stats)


def check_gaps(gaps: Stats, rollout: RolloutConfig, half_precision: bool) -> None:
    limit = gap_limit(half_precision, rollout.quantization)
    advice = (
        "They may read the model's config.json differently: use rollout.backend: transformers for this model"
    )
    if rollout.quantization:
        advice = f"The model may not bear {rollout.quantization}: try it without rollout.quantization"
    for length in sorted(gaps, key=int):
        if not (gap := gaps[length].value) <= limit:
            raise InputError(
                f"rollout.backend: {rollout.backend} runs another model than the trainer. On samples of "
                f"{length} tokens their log-probs differ by {gap:.3g} on average, where rounding explains "
                f"up to {limit}. {advice}"
            )


def _text(context: StageContext, tokens: int) -> tuple[int, ...]:
    """Python's language reference, since a model hardly looks at the context of random tokens."""
    tokenizer = context.models[Role.ACTOR].tokenizer
    prose = " ".join(" ".join(topics.values()).split())[: 8 * tokens]
    ids = tokenizer.encode(prose, add_special_tokens=False, verbose=False)
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    return (*start, *islice(cycle(ids), tokens - len(start)))
