"""Tiny random models and a tokenizer for them, made without a download."""

import json
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from rl_core.config import Head, ModelConfig
from rl_core.device import Device
from rl_core.model import ModelSpec, load_model_spec

_CHARACTERS = [*map(chr, range(32, 127)), "\n"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_SIZES = {
    "vocab_size": 101,  # odd, and past the tokenizer's 100 ids, so that padding and masking both matter
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_SCRIPT_SIZE = 4.0
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_WINDOW = {"sliding_window": 4}  # shorter than the tests' samples
_ALTERNATING = ("sliding_attention", "full_attention")
_HYBRID = {
    "layer_types": ("linear_attention", "full_attention"),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "partial_rotary_factor": 0.5,
}
# A tuple of `layer_types` is repeated over the layers.
_FAMILIES: dict[str, dict[str, Any]] = {
    "mistral": _WINDOW,
    "gemma3_text": {**_WINDOW, "layer_types": _ALTERNATING, "query_pre_attn_scalar": 12, "pad_token_id": 0},
    "gpt_oss": {
        **_WINDOW,
        "layer_types": _ALTERNATING,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,  # which its YaRN implies
    },
    "glm4_moe": {
        **_EXPERTS,
        "n_routed_experts": 4,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 24},
    "qwen3_next": {**_HYBRID, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 24},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": {
        **_EXPERTS,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 8,
    },
}


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """One token per printable ASCII character, after pad 0, BOS 1, EOS 2 and unknown 3."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *_CHARACTERS]
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.FixedLength(length=1)
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=_TEMPLATE,
    )


def tiny_model(
    folder: Path, family: str = "llama", *, head: Head = "lm", seed: int = 0, **fields: Any
) -> ModelSpec:
    """Save a float32 model of this `model_type` with its tokenizer. `fields` change its config."""
    settings = {
        **_SIZES,
        **_FAMILIES.get(family, {}),
        **fields,
        **({} if head == "lm" else {"num_labels": 1}),
    }
    if isinstance(pattern := settings.get("layer_types"), tuple):
        settings["layer_types"] = list(islice(cycle(pattern), settings["num_hidden_layers"]))
    auto: Any = AutoModelForCausalLM if head == "lm" else AutoModelForSequenceClassification
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto.from_config(AutoConfig.for_model(family, **settings), dtype=torch.float32)
        # Fresh norms are all ones, biases all zeros and attention nearly uniform, which would hide mistakes.
        for tensor in {
            t.data_ptr(): t for t in model.state_dict().values() if t.is_floating_point()
        }.values():
            tensor.add_(0.1 * torch.randn_like(tensor))
        slow_down_decay(model)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return load_model_spec(ModelConfig(path=str(folder), dtype="float32"), Device())[0]


def slow_down_decay(model: torch.nn.Module) -> None:
    """A fresh gated delta net forgets its state within a token or two, which would hide a wrong state."""
    for name, log_rates in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            log_rates.detach().copy_(torch.linspace(-3, 0, len(log_rates)))


def script_model(
    folder: Path, tokenizer: PreTrainedTokenizerFast, scripts: Sequence[Sequence[Sequence[str]]]
) -> None:
    """Make the saved model write one of these turns after any context, with `tokenizer`, which is saved too.

    A script lists, for each of its tokens, the texts to choose among. No text may stand at two places. Each
    becomes a token, and the odds between them still depend on the whole context and on every weight. The
    model needs an untied head, with a row for each token.
    """
    tokenizer.add_tokens(
        sorted({text for script in scripts for texts in script for text in texts} - {*tokenizer.get_vocab()})
    )
    tokenizer.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    embeddings, head = (
        next(tensor for name, tensor in tensors.items() if name.endswith(f"{part}.weight"))
        for part in ("embed_tokens", "lm_head")
    )
    # The first dimensions of a token's embedding say what comes next. By default that is a script's start.
    states = 1 + sum(len(script) - 1 for script in scripts)
    embeddings[:, :states], head[:, :states] = 0, 0
    embeddings[:, 0], free = _SCRIPT_SIZE, iter(range(1, states))
    for script in scripts:
        state = 0
        for place, texts in enumerate(script, start=1):
            ids = tokenizer.convert_tokens_to_ids(list(texts))
            head[ids, state] = _SCRIPT_SIZE
            if place < len(script):
                embeddings[ids, 0], state = 0, next(free)
                embeddings[ids, state] = _SCRIPT_SIZE
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def store_tied_head(folder: Path, *, differs: bool = False) -> None:
    """Add `lm_head.weight` to a tied model's file: a copy, as Qwen3-0.6B has, or one that differs."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    head = tensors["model.embed_tokens.weight"].clone()
    if differs:
        head += 0.1 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    save_file({**tensors, "lm_head.weight": head}, folder / "model.safetensors", {"format": "pt"})


def use_old_spelling(folder: Path) -> None:
    """Rewrite `config.json` as transformers 4 wrote it, and as most published models have it."""
    fields = json.loads((folder / "config.json").read_text())
    rope = fields.pop("rope_parameters")
    fields |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    fields["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    fields |= {"torch_dtype": fields.pop("dtype"), "transformers_version": "4.51.0"}
    (folder / "config.json").write_text(json.dumps(fields, indent=2))
