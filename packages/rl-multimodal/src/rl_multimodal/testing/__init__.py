"""Tiny random multimodal models, rows for them, and what plain transformers makes of both."""

from rl_multimodal.testing.case import MediaCase
from rl_multimodal.testing.models import tiny_media_model

__all__ = ["MediaCase", "tiny_media_model"]
