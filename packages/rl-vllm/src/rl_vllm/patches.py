"""Patches of vLLM 0.23 to 0.30 for every device. Those for a CPU alone are in `cpu`."""

from typing import Any

from transformers import PreTrainedModel
from vllm.compilation import decorators
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config_or_none
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.model_executor.models import registry
from vllm.utils import gc_utils
from vllm.v1.engine import core


def keep_in_process() -> None:
    """Start no subprocess, and open no socket but those of the process groups."""
    # vLLM inspects a model class in a new interpreter, for up to 20 s, so that its own process may still
    # fork afterwards. Ours never forks.
    registry._run_in_subprocess = lambda fn: fn()
    # Each tensor-parallel group gets a message queue, which finds its address by way of a public one. With
    # one scheduler on each rank nothing is sent over it, and groups without one use torch's broadcast.
    MessageQueue.create_from_process_group = staticmethod(lambda *_, **__: None)  # type: ignore[method-assign,assignment]


def leave_collector_alone() -> None:
    """On starting, vLLM exempts all that exists from garbage collection: the trainer's objects too."""
    for module in (core, gc_utils):  # an accelerator's worker imports it from the second, later
        vars(module)["freeze_gc_heap"] = lambda: None


def finish_pipeline_steps() -> None:
    """vLLM queues a step for each pipeline stage, though under an external launcher they cannot overlap."""
    usual = vars(VllmConfig)["max_concurrent_batches"].fget
    VllmConfig.max_concurrent_batches = property(  # type: ignore[method-assign,assignment]
        lambda config: 1 if config.parallel_config.pipeline_parallel_size > 1 else usual(config)
    )


def keep_head_tied() -> None:
    """0.30 unties a tied head if the model's files hold one. The trainer has no such tensor to send."""
    ModelConfig.maybe_untie_word_embeddings = lambda _: None  # type: ignore[method-assign,assignment]


def spare_transformers_models() -> None:
    """vLLM runs some families, such as OLMo 2, on transformers' own class, which it rewrites to compile it.

    A trainer's model is of that class too, and would fail at its next call.
    """
    rewrite = decorators._support_torch_compile

    def rewrite_for_vllm_alone(cls: Any, *settings: Any, **named: Any) -> Any:
        if not issubclass(cls, PreTrainedModel) or issubclass(cls, TorchCompileWithNoGuardsWrapper):
            return rewrite(cls, *settings, **named)
        plain_init, plain_call = cls.__init__, cls.__call__
        rewritten: Any = rewrite(cls, *settings, **named)
        vllm_init, vllm_call = rewritten.__init__, rewritten.__call__

        def init(model: Any, *args: Any, **kwargs: Any) -> None:
            (vllm_init if get_current_vllm_config_or_none() else plain_init)(model, *args, **kwargs)

        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            return (vllm_call if "do_not_compile" in vars(model) else plain_call)(model, *args, **kwargs)

        rewritten.__init__, rewritten.__call__ = init, call
        return rewritten

    vars(decorators)["_support_torch_compile"] = rewrite_for_vllm_alone
