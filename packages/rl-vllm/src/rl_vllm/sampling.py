"""Make vLLM's log-probs the policy's, and each sample depend on its own seed alone.

vLLM gives log-probs either before the temperature or after top-k and top-p. So we mask and temper the logits
before its sampler, let that sample at temperature 1, and take its raw log-probs.

vLLM launches a kernel per seeded request at every token. So it gets no seeds, and we sample the whole batch
at once, from one uniform number per request.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from rl_core.builtin.sampling import sample_next_tokens
from rl_core.records import Request, Sampling
from rl_core.seeds import derive_seed
from rl_core.stop_strings import StopWatcher


def sampling_params(request: Request, drafts: bool) -> SamplingParams:
    """With `drafts`, vLLM's sampler is not used, and vLLM would refuse banned ids."""
    sampling = request.sampling
    return SamplingParams(
        temperature=sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p,
        logit_bias=None if drafts else dict.fromkeys(sampling.banned_ids, -torch.inf) or None,
        extra_args={"seed": derive_seed(request.seed), "min_p": sampling.min_p},
        max_tokens=request.max_new_tokens,
        stop_token_ids=sorted(sampling.stop_ids),
        ignore_eos=True,  # the request names every stop id
        logprobs=0,  # the sampled token's alone
        detokenize=False,
        # Otherwise vLLM builds several objects for each token of each request.
        flat_logprobs=True,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


class _WatchingDetokenizer(IncrementalDetokenizer):
    """It makes no text. vLLM ends a request in the step in which `update` reports a stop string."""

    def __init__(self, watcher: StopWatcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher = watcher

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        end = self._watcher.find(new_token_ids)
        super().update(new_token_ids[:end], stop_terminated)
        return "stop string" if end else None


def watch_stop_strings(llm: Any, own_id: str, watcher: StopWatcher) -> None:
    """vLLM's own stop strings would miss one that began before a pause, which is in the prompt by then."""
    llm.output_processor.request_states[own_id].detokenizer = _WatchingDetokenizer(watcher)


def adapt_sampler(runner: Any, vocab_size: int) -> None:
    runner.sampler.register_forward_pre_hook(partial(_temper, vocab_size), with_kwargs=True)
    drawing = runner.sampler.topk_topp_sampler
    truncate = getattr(drawing, "apply_top_k_top_p", apply_top_k_top_p)  # vllm-ascend has its own kernel

    def draw(logits: Tensor, generators: Any, top_k: Any, top_p: Any) -> tuple[Tensor, None]:
        """[requests, vocabulary] -> [requests]. Nothing here waits for the device."""
        own = [runner.requests[own_id].sampling_params.extra_args for own_id in runner.input_batch.req_ids]
        seeds = np.array([settings["seed"] for settings in own], np.uint64)
        lengths = runner.optimistic_seq_lens_cpu[: len(seeds)].numpy()  # with the tokens still in flight
        numbers = on_device(uniforms(seeds, lengths.astype(np.uint64)), logits.device)
        logits = truncate(logits, top_k, top_p)
        # vLLM would apply min-p first, and top-p to what that leaves.
        if any(min_p := [settings["min_p"] for settings in own]):
            least = logits.amax(1) + on_device(np.array(min_p, np.float32), logits.device).log()
            logits = logits.masked_fill_(logits < least[:, None], -torch.inf)
        return sample_next_tokens(logits, Sampling(), numbers)[0], None

    drawing.forward = draw


def on_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Upload without waiting for the device."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def uniforms(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.float32]:
    """The number in [0, 1) at the given position of each seed's SplitMix64 stream.

    It has no state, so chunked prefill, preemption and discarded steps change no token, and all ranks of a
    replica draw the same numbers.
    """
    bits = seeds + positions * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def _temper(vocab_size: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    logits, metadata = kwargs["logits"].float(), kwargs["sampling_metadata"]
    logits[:, vocab_size:] = -torch.inf
    if metadata.temperature is not None:  # else every request is greedy
        sampled = metadata.temperature > 0
        logits = logits.div_(metadata.temperature.where(sampled, 1.0)[:, None])
        metadata = replace(metadata, temperature=sampled.float())
    return args, {**kwargs, "logits": logits, "sampling_metadata": metadata}
