"""Patches of vLLM 0.23 to 0.30 for every device. Those for a CPU alone are in `cpu`."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedModel
from vllm.compilation import decorators
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config_or_none
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.model_executor.models import config as model_configs
from vllm.model_executor.models import registry
from vllm.utils import gc_utils
from vllm.v1.engine import core


def keep_in_process() -> None:
    """Start no subprocess, and open no socket but those of the process groups."""
    # vLLM inspects a model class in a new interpreter, for up to 20 s, so that its own process may still
    # fork afterwards. Ours never forks.
    registry._run_in_subprocess = lambda fn: fn()
    # Each tensor-parallel group gets a message queue, which finds its own address by probing a public one.
    # With a scheduler on each rank the queue is unused, and groups without one use torch's broadcast.
    MessageQueue.create_from_process_group = staticmethod(lambda *_, **__: None)  # type: ignore[method-assign,assignment]


def disable_gc_freeze() -> None:
    """Stop vLLM from freezing the heap at start-up, which would keep the trainer's objects alive too."""
    for module in (core, gc_utils):  # an accelerator's worker imports it later from gc_utils
        vars(module)["freeze_gc_heap"] = lambda: None


def disable_pipeline_queue() -> None:
    """Stop vLLM from queueing a step per pipeline stage. Under an external launcher they cannot overlap."""
    usual = vars(VllmConfig)["max_concurrent_batches"].fget
    VllmConfig.max_concurrent_batches = property(  # type: ignore[method-assign,assignment]
        lambda config: 1 if config.parallel_config.pipeline_parallel_size > 1 else usual(config)
    )


def keep_head_tied() -> None:
    """0.30 unties a tied head if the model's files hold one. The trainer has no such tensor to send."""
    ModelConfig.maybe_untie_word_embeddings = lambda _: None  # type: ignore[method-assign,assignment]


def allow_position_axes() -> None:
    """Let the language models of Qwen3.5 and Qwen3-VL take positions of three axes, [3, tokens].

    vLLM expects them only within its multimodal classes.
    """
    for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):  # their own entry removes the axes
        model_configs.MODELS_CONFIG_MAP[name] = model_configs.Qwen3_5ForConditionalGenerationConfig
    rewrite = decorators._support_torch_compile

    def rewrite_with_axes(cls: Any, varying: dict[str, Any], *settings: Any, **named: Any) -> Any:
        if cls.__name__ == "Qwen3MoeModel":  # or it is compiled for any number of axes, and one of tokens
            varying = {**varying, "positions": -1}
        return rewrite(cls, varying, *settings, **named)

    vars(decorators)["_support_torch_compile"] = rewrite_with_axes


def allow_any_world_for_gpt_oss() -> None:
    """vLLM asserts that the world's size divides the experts' width, but our world holds all the replicas."""
    from vllm.model_executor.models import gpt_oss

    vars(gpt_oss)["dist"] = SimpleNamespace(is_initialized=lambda: False)


@contextmanager
def keeping_transformers_configs() -> Iterator[None]:
    """Undo it when vLLM registers its own config class for a family of transformers, such as Qwen3.5.

    transformers would return that class from then on, and could build no model from it.
    """
    registered = CONFIG_MAPPING._extra_content
    before = dict(registered)
    try:
        yield
    finally:
        for model_type in registered.keys() & CONFIG_MAPPING._mapping.keys():
            del registered[model_type]
        registered.update(before)


def protect_transformers_classes() -> None:
    """Keep vLLM's changes to transformers' classes away from the trainer's model.

    vLLM runs some families, such as OLMo 2, on transformers' own class, which it patches for compilation. A
    trainer's model of that class would fail at its next call.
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
