"""Sampling such that vLLM's log-probs are the policy's.

vLLM gives log-probs either before the temperature or after top-k and top-p. So we mask and temper the logits
on their way into its sampler, let that sample at temperature 1, and take its raw log-probs.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.sampling_params import RequestOutputKind, SamplingParams

from rl_core.records import Request


def sampling_params(request: Request) -> SamplingParams:
    sampling = request.sampling
    return SamplingParams(
        temperature=sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        logit_bias=dict.fromkeys(sampling.banned_ids, -torch.inf) or None,
        seed=request.seed,
        max_tokens=request.max_new_tokens,
        stop_token_ids=sorted(sampling.stop_ids),
        ignore_eos=True,  # the request names every stop id
        logprobs=0,  # the sampled token's alone
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,  # vLLM returns nothing for a request that is aborted
    )


def temper_logits(sampler: nn.Module, vocab_size: int) -> None:
    sampler.register_forward_pre_hook(partial(_temper, vocab_size), with_kwargs=True)


def _temper(vocab_size: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    logits, metadata = kwargs["logits"].float(), kwargs["sampling_metadata"]
    logits[:, vocab_size:] = -torch.inf
    if metadata.temperature is not None:  # else every request is greedy
        sampled = metadata.temperature > 0
        logits = logits.div_(metadata.temperature.where(sampled, 1.0)[:, None])
        metadata = replace(metadata, temperature=sampled.float())
    return args, {**kwargs, "logits": logits, "sampling_metadata": metadata}
