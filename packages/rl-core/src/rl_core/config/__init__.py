"""The base of all configs, and the settings that every backend shares. Nothing here imports torch."""

from rl_core.config.backends import RolloutConfig as RolloutConfig
from rl_core.config.backends import TrainerConfig as TrainerConfig
from rl_core.config.model import ADAPTER_CONFIG as ADAPTER_CONFIG
from rl_core.config.model import ALL_LINEAR as ALL_LINEAR
from rl_core.config.model import CANNOT_TRAIN_FOUR_BITS as CANNOT_TRAIN_FOUR_BITS
from rl_core.config.model import LORA_LR_FACTOR as LORA_LR_FACTOR
from rl_core.config.model import MEDIA_KEYS as MEDIA_KEYS
from rl_core.config.model import MEGATRON_KEYS as MEGATRON_KEYS
from rl_core.config.model import NO_DROPOUT as NO_DROPOUT
from rl_core.config.model import EncoderConfig as EncoderConfig
from rl_core.config.model import Head as Head
from rl_core.config.model import LoraConfig as LoraConfig
from rl_core.config.model import ModelConfig as ModelConfig
from rl_core.config.model import is_four_bit as is_four_bit
from rl_core.config.model import is_mxfp4 as is_mxfp4
from rl_core.config.model import refuse_peft_options as refuse_peft_options
from rl_core.config.paths import IN_MEMORY as IN_MEMORY
from rl_core.config.paths import MEGATRON_TRACKER as MEGATRON_TRACKER
from rl_core.config.paths import data_path as data_path
from rl_core.config.paths import is_megatron_checkpoint as is_megatron_checkpoint
from rl_core.config.paths import model_folder as model_folder
from rl_core.config.section import PATH as PATH
from rl_core.config.section import Section as Section
