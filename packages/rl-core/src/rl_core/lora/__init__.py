"""LoRA in Hugging Face coordinates: each adapted matrix of a checkpoint has two factors, named after it.

Trainers, engines, checkpoints and the export all use these names, so an adapter moves as any weights do.
"""

from rl_core.lora.adapter import Adapter as Adapter
from rl_core.lora.adapter import Target as Target
from rl_core.lora.selection import adapter_of as adapter_of
