"""Advantages, reward shaping, KL and losses, as pure functions of tensors."""

from rl_core.algorithms.advantages import at_last_token as at_last_token
from rl_core.algorithms.advantages import best_and_worst as best_and_worst
from rl_core.algorithms.advantages import gae as gae
from rl_core.algorithms.advantages import group_advantages as group_advantages
from rl_core.algorithms.advantages import leave_one_out as leave_one_out
from rl_core.algorithms.advantages import overlong_penalty as overlong_penalty
from rl_core.algorithms.advantages import whiten as whiten
from rl_core.algorithms.losses import REF_LOGPROB_SUM as REF_LOGPROB_SUM
from rl_core.algorithms.losses import CrossEntropyLoss as CrossEntropyLoss
from rl_core.algorithms.losses import OfflinePreferenceLoss as OfflinePreferenceLoss
from rl_core.algorithms.losses import PolicyLoss as PolicyLoss
from rl_core.algorithms.losses import PreferenceLoss as PreferenceLoss
from rl_core.algorithms.losses import ValueLoss as ValueLoss
from rl_core.algorithms.losses import adapt_kl_coef as adapt_kl_coef
from rl_core.algorithms.losses import kl_estimate as kl_estimate
from rl_core.algorithms.losses import logprob_sums as logprob_sums
from rl_core.algorithms.rejection import Rejection as Rejection
from rl_core.algorithms.rejection import rejection_stats as rejection_stats
