"""Whole runs on a tiny random model, to test a backend through the launcher. Needs the `test` extra."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from safetensors.torch import load_file
from torch import Tensor

from rl_core.testing import tiny_model, tiny_tokenizer
from rl_core.testing.models import script_model
from rl_launch import launch
from rl_launch.callbacks import LoopCallback
from rl_launch.config import Config, load_config

_REWARDS = '''
def lowercase(response, answer):
    """A quarter of the vocabulary earns this, so a few steps can raise it."""
    return sum(map(str.islower, response)) / 8
'''
_TOOLS = '''
def double(n: int) -> int:
    """Double it.

    Args:
        n: A number.
    """
    return 2 * n


def variety(completions, **_):
    """It differs between most episodes, so that nearly all of them have an advantage."""
    return [sum(map(ord, str([m["content"] for m in own]))) % 11 / 10 + len(own) / 8 for own in completions]
'''
_TOOL_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function | tojson }}{{ eos_token }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True)
class FinishedRun:
    folder: Path
    base: Path
    """The model that it started from."""

    def series(self, key: str) -> list[Any]:
        """A metric's values, at the steps that have it."""
        return [line[key] for line in _lines(self.folder / "metrics.jsonl") if key in line]

    def samples(self, kind: str = "samples") -> list[dict[str, Any]]:
        return [line for path in sorted((self.folder / kind).glob("*.jsonl")) for line in _lines(path)]

    def weight_changes(self) -> dict[str, Tensor]:
        """Under LoRA, only of the weights that changed, since the others are frozen."""
        before, after = _weights(self.base), _weights(self.folder / "model")
        changes = {name: after[name] - tensor for name, tensor in before.items()}
        adapted = (self.folder / "adapter").is_dir()
        return {name: change for name, change in changes.items() if not adapted or change.any()}


class TinyProject:
    """A folder with `model/`, `train.jsonl`, `test.jsonl`, `rewards.py` and `config.yaml`."""

    def __init__(self, folder: Path, family: str = "llama", **fields: Any) -> None:
        self.folder, self.config_file = folder, folder / "config.yaml"
        self._family, self._fields = family, fields
        tiny_model(folder / "model", family, **fields)
        for name, numbers in (("train", range(40)), ("test", range(40, 45))):
            rows = ({"prompt": f"{n}{'?' * (n % 7)}", "answer": str(n)} for n in numbers)
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "rewards.py").write_text(_REWARDS)
        settings = {
            "model": {"path": "./model", "dtype": "float32"},
            "data": {"train": "train.jsonl", "max_prompt_tokens": 32},
            "rewards": [{"path": "rewards.py", "function": "lowercase"}],
            "algorithm": {"samples_per_prompt": 4},
            # Several stop ids make lengths vary.
            "rollout": {"max_new_tokens": 8, "temperature": 0.7, "stop_ids": list(range(4, 14))},
            # With the usual eps, Adam turns rounding noise in a gradient near zero into a whole step.
            "trainer": {"lr": 1e-2, "eps": 1e-3},
            "cluster": {"device": "cpu", "timeout_seconds": 240},
            "run": {"steps": 3, "prompts_per_step": 4},
        }
        self.config_file.write_text(yaml.safe_dump(settings))

    def on_dataset(self, algorithm: str) -> Self:
        """Make it a project of `sft` or `offline_dpo`. Its rows are conversations of one or two turns."""
        for name, numbers in (("train", range(10)), ("test", range(40, 45))):
            rows = (_dataset_row(n, pair=algorithm == "offline_dpo") for n in numbers)
            (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = yaml.safe_load(self.config_file.read_text())
        del settings["rewards"], settings["rollout"]
        settings |= {"algorithm": {"name": algorithm}, "data": {"train": "train.jsonl", "max_tokens": 64}}
        self.config_file.write_text(yaml.safe_dump(settings))
        return self

    def with_agent(self, tokenizer: Any = None, scripts: Sequence[Sequence[Sequence[str]]] = ()) -> Self:
        """Make it a project whose model, in any turn, either calls the tool `double` or gives an answer.

        By default it does so in the Hermes format. `scripts` are as `script_model` takes them.
        """
        if tokenizer is None:
            tokenizer = tiny_tokenizer()
            tokenizer.chat_template = _TOOL_TEMPLATE
        call = ['<tool_call>{"name": "double", "arguments": {"n": '], "123", ["}}</tool_call>"], ["</s>"]
        scripts = scripts or [call, (["It is "], "XYZ", ["</s>"])]
        ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        sizes = {"vocab_size": len(tokenizer) + 17, "max_position_embeddings": 4096}
        tiny_model(self.folder / "model", self._family, head="lm", **self._fields | ids | sizes)
        script_model(self.folder / "model", tokenizer, scripts)
        (self.folder / "tools.py").write_text(_TOOLS)
        settings = yaml.safe_load(self.config_file.read_text())
        settings["data"]["max_prompt_tokens"] = 2048
        settings |= {
            "agent": {"tools": [{"path": "tools.py", "function": "double"}], "max_turns": 4},
            "rewards": [{"path": "tools.py", "function": "variety"}],
            "rollout": {"max_new_tokens": 512, "temperature": 0.7},
            "trainer": {"lr": 1e-3, "eps": 1e-3},
        }
        self.config_file.write_text(yaml.safe_dump(settings))
        return self

    def config(self, run_dir: Path, *overrides: str) -> Config:
        return load_config(self.config_file, [f"run.dir={run_dir}", *overrides])

    def train(self, run_dir: Path, *overrides: str, callbacks: Sequence[LoopCallback] = ()) -> FinishedRun:
        config = self.config(run_dir, *overrides)
        return FinishedRun(launch.train(config, callbacks=callbacks), Path(config.model.path))


def _dataset_row(n: int, pair: bool) -> dict[str, Any]:
    def said(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    prompt = said("user", f"{n}{'?' * (n % 7)}")
    prompt += (said("assistant", "what?") + said("user", f"say {n}")) * (n % 2)
    good, bad = said("assistant", f"it is {n}{'.' * (n % 3)}"), said("assistant", f"it {'NO' * (1 + n % 4)}")
    return {"prompt": prompt, "chosen": good, "rejected": bad} if pair else {"messages": prompt + good}


def assert_same_run(found: FinishedRun, expected: FinishedRun, tolerance: float = 1e-4) -> None:
    """The same samples and rewards; gradient norms and weight changes to a relative `tolerance`."""
    ours, theirs = found.samples(), expected.samples()
    if len(ours) != len(theirs) or not ours:
        raise AssertionError(f"{len(ours)} samples, and not {len(theirs)}")
    for one, other in zip(ours, theirs, strict=True):
        numbers = [
            {"reward": sample.pop("reward", 0) or 0, **sample.pop("rewards", {})} for sample in (one, other)
        ]
        if one != other:
            raise AssertionError(f"the sample {one} is not {other}")
        torch.testing.assert_close(numbers[0], numbers[1], rtol=tolerance, atol=tolerance / 10)
    for key, required in _compared_metrics(found).items():
        series = [{key: run.series(key)} for run in (found, expected)]
        if required and not series[0][key]:
            raise AssertionError(f"no step of {found.folder} has the metric {key}")
        torch.testing.assert_close(series[0], series[1], rtol=tolerance, atol=tolerance / 100)
    changes, expected_changes = found.weight_changes(), expected.weight_changes()
    if not changes or changes.keys() != expected_changes.keys():
        raise AssertionError(f"the weights {sorted(changes)} changed, and not {sorted(expected_changes)}")
    for name, change in expected_changes.items():
        if not change.any() or not (changes[name] - change).norm() <= tolerance * change.norm():
            off = float((changes[name] - change).norm())
            raise AssertionError(f"{name} changed by {float(change.norm()):.3g}, and is {off:.3g} off")


def assert_identical_runs(found: FinishedRun, expected: FinishedRun, *, checkpoint: bool = True) -> None:
    """Bit for bit: the model, the last `checkpoint`, samples, and all metrics but time and memory."""
    ours, theirs = _contents(found.folder, checkpoint), _contents(expected.folder, checkpoint)
    if different := sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)):
        raise AssertionError(f"{len(different)} things differ: {', '.join(different[:8])}")


def _compared_metrics(run: FinishedRun) -> dict[str, bool]:
    """Each with whether this run's algorithm must have logged it."""
    algorithm = yaml.safe_load((run.folder / "config.yaml").read_bytes())["algorithm"]
    return dict.fromkeys(("actor/grad_norm", "actor/lr", "prompts/drawn"), True) | {
        **dict.fromkeys(["actor/loss"] * (algorithm["name"] in ("sft", "offline_dpo")), True),
        "eval/loss": False,
        "critic/grad_norm": algorithm.get("advantage") == "gae",
        "actor/kl": algorithm.get("kl_coef", 0) > 0,
    }


def _contents(folder: Path, checkpoint: bool) -> dict[str, Any]:
    metrics = _lines(folder / "metrics.jsonl")
    contents: dict[str, Any] = {
        f"line {number} of {key}": value
        for number, line in enumerate(metrics, start=1)
        for key, value in line.items()
        if not key.startswith(("time/", "perf/", "memory/"))
    }
    for name in (
        "model",
        "samples",
        "evaluations",
        *[f"checkpoints/step-{metrics[-1]['step']}"] * checkpoint,
    ):
        for path in (folder / name).rglob("*"):
            relative = str(path.relative_to(folder))
            if path.suffix == ".safetensors":  # whose headers are in no fixed order
                for key, tensor in load_file(path).items():
                    contents[f"{relative}:{key}"] = tensor.flatten().view(torch.uint8).numpy().tobytes()
            elif path.suffix in (".distcp", ".jsonl") or path.name == "state.json":
                contents[relative] = path.read_bytes()
    return contents


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _weights(folder: Path) -> dict[str, Tensor]:
    if not (files := list(folder.glob("*.safetensors"))):
        raise AssertionError(f"{folder} holds no weights")
    return {name: tensor for path in files for name, tensor in load_file(path).items()}
