"""Images, video and audio for DockRL. Users import nothing from here; the author of a family needs these."""

from rl_multimodal.family import Family, Prefixes, Processed
from rl_multimodal.medium import Medium

__all__ = ["Family", "Medium", "Prefixes", "Processed"]
