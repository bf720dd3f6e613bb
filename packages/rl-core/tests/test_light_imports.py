import subprocess
import sys

PROGRAM = """
import sys

def loaded(*names):
    print([name for name in names if name in sys.modules])

import rl_core, rl_core.builtin, rl_core.config, rl_core.data, rl_core.rewards
from rl_core.registry import rollout_config, trainer_config
trainer_config("transformers")(), rollout_config("transformers")()
loaded("torch")

import rl_core.algorithms, rl_core.attention, rl_core.batching, rl_core.device, rl_core.dock
import rl_core.interfaces, rl_core.logprobs, rl_core.model, rl_core.offload, rl_core.weights
loaded("ray", "transformers", "megatron", "vllm", "pyarrow", "datasets", "math_verify", "sympy", "torch")
"""


def test_configs_need_no_torch_and_the_rest_needs_no_backend_or_extra():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert output.splitlines() == ["[]", "['torch']"]
