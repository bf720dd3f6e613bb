"""Tiny random models with their processors' files, made without a download."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from rl_core.language_part import TEXT_CONFIGS
from rl_core.testing import tiny_tokenizer
from rl_core.testing.models import slow_down_decay

_TEXT = {
    "vocab_size": 111,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_QWEN_VL = {
    "text_config": {
        **_TEXT,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]},
    },
    "vision_start_token_id": 100,
    "vision_end_token_id": 101,
    "image_token_id": 102,
    "video_token_id": 103,
}
_QWEN_VISION = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32}
_INTERLEAVED = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN3_VISION = {
    **_QWEN_VISION,
    "hidden_size": 16,
    "intermediate_size": 24,
    "out_hidden_size": 32,
    "num_position_embeddings": 9,
}
_QWEN3_VL_TEXT = {
    **_TEXT,
    "num_hidden_layers": 3,
    "head_dim": 16,
    "rope_parameters": {**_INTERLEAVED, "mrope_section": [4, 2, 2]},
}
_DEEPSTACK = {**_QWEN3_VISION, "depth": 3, "deepstack_visual_indexes": [0, 1]}
_QWEN3_5_TEXT = {
    **_TEXT,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": {**_INTERLEAVED, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_FIELDS: dict[str, dict[str, Any]] = {
    "qwen3_vl": {**_QWEN_VL, "text_config": _QWEN3_VL_TEXT, "vision_config": _DEEPSTACK},
    "qwen3_vl_moe": {**_QWEN_VL, "text_config": _QWEN3_VL_TEXT | _EXPERTS, "vision_config": _DEEPSTACK},
    "qwen3_5": {**_QWEN_VL, "text_config": _QWEN3_5_TEXT, "vision_config": _QWEN3_VISION},
    "qwen3_5_moe": {
        **_QWEN_VL,
        "text_config": {**_QWEN3_5_TEXT, **_EXPERTS, "shared_expert_intermediate_size": 24},
        "vision_config": _QWEN3_VISION,
    },
    "gemma3": {
        "text_config": {
            **_TEXT,
            "head_dim": 16,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 6,  # shorter than the prompts and, as published, longer than an image
            "query_pre_attn_scalar": 12,
            "pad_token_id": 0,
        },
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 4,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 4,
        "boi_token_index": 100,
        "eoi_token_index": 101,
        "image_token_index": 102,
    },
    "qwen2_vl": {**_QWEN_VL, "vision_config": {**_QWEN_VISION, "embed_dim": 16}},
    "qwen2_5_vl": {
        **_QWEN_VL,
        "vision_config": {
            **_QWEN_VISION,
            "hidden_size": 16,
            "intermediate_size": 24,
            "out_hidden_size": 32,
            "window_size": 16,  # smaller than the pictures, so that the tower reorders their tokens
            "fullatt_block_indexes": [1],
            "tokens_per_second": 5,
        },
    },
    "idefics3": {
        "text_config": {**_TEXT, "model_type": "llama"},
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 4,
        },
        "image_token_id": 100,
        "pad_token_id": 0,
        "scale_factor": 2,
    },
    "qwen2_audio": {
        "text_config": {**_TEXT, "model_type": "qwen2"},
        "audio_config": {
            "num_mel_bins": 8,
            "d_model": 16,
            "encoder_layers": 2,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 24,
            "max_source_positions": 50,
        },
        "audio_token_index": 101,
    },
}
_QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "min_pixels": 64,
    "max_pixels": 4096,
}
_QWEN3 = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_QWEN3_VIDEO = {
    "video_processor_type": "Qwen3VLVideoProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 64, "longest_edge": 4096},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "do_sample_frames": False,
}
_QWEN3_PIXELS = {
    **{key: _QWEN3_VIDEO[key] for key in ("patch_size", "size", "image_mean", "image_std")},
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen3VLProcessor",
}
_PREPROCESSORS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(_QWEN3, _QWEN3_PIXELS),
    "gemma3": {
        "image_processor_type": "Gemma3ImageProcessor",
        "processor_class": "Gemma3Processor",
        "size": {"height": 16, "width": 16},
    },
    "qwen2_vl": {**_QWEN_PIXELS, "processor_class": "Qwen2VLProcessor"},
    "qwen2_5_vl": {**_QWEN_PIXELS, "processor_class": "Qwen2_5_VLProcessor"},
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
    },
    "qwen2_audio": {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "Qwen2AudioProcessor",
        "feature_size": 8,
        "chunk_length": 1,
    },
}
_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_TOKENS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", *_QWEN3), _VISION_TOKENS),
    "gemma3": list(_GEMMA_TOKENS.values()),
    "idefics3": [
        "<image>",
        "<fake_token_around_image>",
        "<end_of_utterance>",
        "<global-img>",
        *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)),
    ],
    "qwen2_audio": ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"],
}
_MARKERS = {
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", *_QWEN3), "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    ),
    "gemma3": "<start_of_image>",
    "idefics3": "<image>",
    "qwen2_audio": "<|audio_bos|><|AUDIO|><|audio_eos|>",
}
_GEMMA_NAMES = [
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
    (r"^model\.", ""),
]
_PARTS = "([{'type': 'text', 'text': m.content}] if m.content is string else m.content)"
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}{% endfor %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def tiny_media_model(folder: Path, family: str = "qwen2_5_vl", *, seed: int = 0, **fields: Any) -> Path:
    """Save a float32 model of this `model_type`, with tokenizer and processor. `fields` change its config."""
    config = transformers.AutoConfig.for_model(
        family, **json.loads(json.dumps({**_FIELDS[family], **fields}))
    )
    whole = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = whole(config)
        # Fresh norms and biases would hide mistakes. The narrow tower needs larger weights to matter at all:
        # otherwise an update moves some of them by only a few steps of float32.
        for name, parameter in model.named_parameters():
            language = any(word in name for word in ("language_model", "text_model", "lm_head"))
            parameter.add_((0.1 if language else 0.2) * torch.randn_like(parameter))
        slow_down_decay(model)
    model.save_pretrained(folder)
    if weights := published_weights(model):
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(_TOKENS[family]), special_tokens=True)
    # A token into which the processor's text around a medium merges with the prompt's, as in real tokenizers.
    tokenizer.add_tokens([" \n\n"] if family == "gemma3" else ["d<"] if family in _QWEN3 else [])
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", _MARKERS[family])
    if family in TEXT_CONFIGS:  # their published templates take plain text too
        tokenizer.chat_template = tokenizer.chat_template.replace("in m.content", f"in {_PARTS}")
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSORS[family]))
    if family == "idefics3":
        (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    elif family == "gemma3":
        (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
        settings = json.loads((path := folder / "tokenizer_config.json").read_text())
        path.write_text(json.dumps({**settings, **_GEMMA_TOKENS, "extra_special_tokens": _GEMMA_TOKENS}))
    elif family in _QWEN3:
        (folder / "video_preprocessor_config.json").write_text(json.dumps(_QWEN3_VIDEO))
    return folder


def published_weights(model: Any, *, gradients: bool = False) -> dict[str, Tensor] | None:
    """A whole model's weights as its makers store them, or None if that is how transformers saves them."""
    family = model.config.model_type
    if family not in TEXT_CONFIGS:
        return None
    found = {}
    for name, parameter in model.named_parameters():  # a tied head is left out
        stored = name
        for pattern, replacement in _GEMMA_NAMES if family == "gemma3" else ():
            stored = re.sub(pattern, replacement, stored)
        values = parameter.detach()
        if gradients:
            values = torch.zeros_like(values) if parameter.grad is None else parameter.grad
        values = values.mT if family == "qwen3_vl_moe" and ".experts." in name else values
        found[stored] = values.clone(memory_format=torch.contiguous_format)
    return found
