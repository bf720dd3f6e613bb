"""`rl-launch convert-config`: converts the configs of verl and MindSpeed-RL. It needs no torch or backend.

`verl/` and `mindspeed/` each hold what is particular to that framework, and `shell/` reads launch scripts.
The other modules serve both frameworks.
"""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from rl_core import InputError
from rl_launch.config.loading import read_text
from rl_launch.tools.convert.mindspeed import convert_mindspeed
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl import convert_verl
from rl_launch.tools.convert.verl.source import read_config, read_script

_YAML_START = re.compile(r"""---|%YAML|[{\s]*["']?[\w.-]+["']?\s*:(\s|$|["'{\[])""")


def convert(
    path: Path, arguments: Sequence[str] = (), env: Sequence[str] = (), *, npu: bool = False
) -> ConvertedConfig:
    """`arguments`, and the `NAME=VALUE` entries of `env`, are what a verl script would be started with.

    With `npu`, NPU-only options are written as settings. Otherwise they are only listed.
    """
    text, variables, target = read_text(path), dict(map(_variable, env)), ConvertedConfig(npu)
    if not _is_yaml(path, text):
        convert_verl(read_script(path, text, arguments, variables, npu=npu), target)
    elif source := read_config(path, arguments, variables):
        convert_verl(source, target)
    elif arguments or variables:
        raise InputError(f"{path} is no file of verl's, and only those take further arguments or --env")
    else:
        convert_mindspeed(path, target)
    target.validate()
    return target


def _variable(entry: str) -> tuple[str, str]:
    name, has_value, value = entry.partition("=")
    if not (has_value and name.isidentifier()):
        raise InputError("--env takes NAME=VALUE, such as --env NNODES=2")
    return name, value


def _is_yaml(path: Path, text: str) -> bool:
    """Whether it begins with a YAML key, and not with a shell command."""
    lines = (line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#"))
    start = "\n".join(islice(lines, 2))
    if not start or start.startswith("```"):
        raise InputError(
            f"{path} {'begins with a Markdown fence; remove it' if start else 'has no settings'}"
        )
    return bool(_YAML_START.match(start))
