"""Tiny random multimodal models, test rows, and reference outputs from plain transformers."""

from rl_multimodal.testing.case import MediaCase as MediaCase
from rl_multimodal.testing.models import tiny_media_model as tiny_media_model
