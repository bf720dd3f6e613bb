"""The generated reference, and the JSON Schema against the loader."""

import json
import runpy
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from rl_core import InputError
from rl_launch import load_config
from rl_launch.config.json_schema import definitions, installed_plugins, schema_text

ROOT = Path(__file__).parent.parent
LEAST = "{model: {path: org/model}, data: {train: train.jsonl}, rewards: [{name: math}]}"
EXAMPLES = [
    *sorted(ROOT.glob("examples/**/*.yaml")),
    *sorted(ROOT.glob("tests/format_1/**/config.yaml")),
]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(schema_text(installed_plugins()))
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The least config with these sections: as an editor sees it, and in a file for the loader."""
    monkeypatch.setenv("BACKEND", "megatron")

    def read(sections):
        raw = yaml.safe_load(LEAST) | yaml.safe_load(f"{{{sections}}}")
        raw = {key: value for key, value in raw.items() if value != "absent"}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(raw))
        return raw, tmp_path / "config.yaml"

    return read


def test_the_page_and_the_schema_are_as_the_config_classes_say():
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]()
    stale = [path.name for path, text in generated.items() if path.read_text("utf-8") != text]
    assert len(generated) == 2
    assert not stale, "stale; run: hatch run full:python docs/generate.py"


def test_every_key_has_a_description_and_a_row():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    sections, _ = definitions(installed_plugins())
    fields = [item for section in sections.values() for item in section.get("properties", {}).items()]
    assert len(fields) > 150
    assert [key for key, field in fields if not field.get("description")] == []
    assert [key for key, _ in fields if f"\n| `{key}` | " not in page] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: "/".join(path.parts[-2:]))
def test_an_example_validates_and_so_does_all_that_a_run_would_save_of_it(example, validator):
    validator.validate(yaml.safe_load(example.read_text()))
    validator.validate(load_config(example).model_dump(mode="json"))


@pytest.mark.parametrize(
    "sections",
    [
        "trainer: {lr: 1e-6, eps: 1E-8, betas: [9e-1, 0.99]}, run: {steps: '5', seed: -1}",
        "trainer: {backend: megatron, tensor_parallel: 2, ascend: {fused_rotary: true}, megatron: {a: 1}}",
        "rollout: {backend: vllm, tensor_parallel: 2, engine_args: {block_size: 64}, top_k: null}",
        "rollout: {cache_tokens: 100}, trainer: {recompute: full}",
        "run: {steps: 5, save_every: '${run.steps}', dir: 'runs/${run.steps}'}",
        "data: {train: [a.csv, b.csv], shuffle: 'no'}, algorithm: {whiten: 1, shuffle: '${data.shuffle}'}",
        "algorithm: {name: '${oc.env:NO_SUCH_NAME,ppo}'}, critic: {trainer: '${trainer}'}, trainer: {lr: 1}",
        "trainer: {backend: '${oc.env:BACKEND}', tensor_parallel: 2}",
        "trainer: {backend: megatron}, algorithm: {name: ppo}, critic: {trainer: {tensor_parallel: 2}}",
        "algorithm: {name: dpo}, reference: {model: {dtype: float32}, trainer: {backend: megatron}}",
        "rewards: absent, reward_model: {model: {path: org/judge}}",
        "rewards: absent, algorithm: {name: offline_dpo, beta: 0.2}, run: {epochs: 1.5}",
        "rewards: null, reward_model: {model: {path: org/judge}}",
        "algorithm: null, trainer: null, run: null, critic: null, provenance: {versions: {}}",
        "algorithm: {filter: {}, overlong: null, loss: {path: a.py, function: f, kwargs: {a: [1]}}}",
        "cluster: {env: {OMP_NUM_THREADS: 4}, placement: {rollout: {workers: 1}}}",
    ],
)
def test_the_schema_accepts_what_the_loader_accepts(sections, read, validator):
    raw, file = read(sections)
    load_config(file)
    validator.validate(raw)


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        ("trainor: {}", "trainor"),
        ("trainer: {lrr: 1}", "lrr"),
        ("trainer: {tensor_parallel: 2}", "tensor_parallel"),
        ("trainer: {backend: megatron, ascend: {fused: true}}", "fused"),
        ("trainer: {backend: megatrn}", "megatrn"),
        ("trainer: {backend: '${oc.env:BACKEND}', lrr: 1}", "lrr"),
        ("rollout: {backend: vllm, cache_tokens: 1}", "cache_tokens"),
        ("algorithm: {name: ppo}, critic: {trainer: {tensor_parallel: 2}}", "tensor_parallel"),
        ("trainer: {backend: megatron}, algorithm: {name: ppo}, critic: {trainer: {lrr: 2}}", "lrr"),
        ("algorithm: {filter: {max_round: 1}}", "max_round"),
        ("rewards: [{name: math, wieght: 1}]", "wieght"),
        ("rewards: [{name: maths}]", "maths"),
        ("cluster: {placement: {rolout: {workers: 1}}}", "rolout"),
        ("trainer: {lr: fast}", "fast"),
        ("data: {train: a.csv, shuffle: maybe}", "maybe"),
        ("run: {steps: 0}", "minimum"),
        ("run: 5", "5"),
        ("model: {dtype: auto}", "path"),
        ("rewards: absent", "rewards"),
    ],
)
def test_the_schema_flags_what_the_loader_refuses(sections, named, read, validator):
    raw, file = read(sections)
    with pytest.raises(InputError):
        load_config(file)
    assert any(named in error.message for error in validator.iter_errors(raw))
