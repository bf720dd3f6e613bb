"""Tiny random models with their processors' files, made without a download."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from rl_core.testing import tiny_tokenizer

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
_FIELDS: dict[str, dict[str, Any]] = {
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
_PREPROCESSORS: dict[str, dict[str, Any]] = {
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
_TOKENS = {
    "qwen2_vl": _VISION_TOKENS,
    "qwen2_5_vl": _VISION_TOKENS,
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
    "qwen2_vl": "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>",
    "qwen2_5_vl": "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>",
    "idefics3": "<image>",
    "qwen2_audio": "<|audio_bos|><|AUDIO|><|audio_eos|>",
}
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
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(_TOKENS[family]), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", _MARKERS[family])
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSORS[family]))
    if family == "idefics3":
        (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    return folder
