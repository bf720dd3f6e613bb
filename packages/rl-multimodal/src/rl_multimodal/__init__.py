"""Images, video and audio for DockRL. These names are needed only to add a model family."""

from rl_multimodal.family import Family as Family
from rl_multimodal.family import Prefixes as Prefixes
from rl_multimodal.family import Processed as Processed
from rl_multimodal.medium import Medium as Medium
