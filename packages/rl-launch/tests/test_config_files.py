"""A config gives the clean file's settings however it was saved, and one over a limit is refused."""

import os

import pytest
import yaml

from rl_core import InputError
from rl_launch import load_config

pytestmark = pytest.mark.timeout(60)  # without its limit, each of the expanding files would take days

LEAST = "model: {path: org/model}\ndata:\n  train: train.jsonl\nrewards: [{name: math}]\n"
CLEAN = LEAST.replace("data:", "data:\n  suffix: Café, 2 €") + "trainer:\n  lr: 0.000001\n"
SAVED = {
    "mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "blank lines": "\n \n" + CLEAN.replace("\n", " \n\n"),
    "tabs after colons": CLEAN.replace(": ", ":\t"),
    "document marks": f"---\n{CLEAN}...\n",
    "1e-6": CLEAN.replace("0.000001", "1e-6"),
    "1E-6": CLEAN.replace("0.000001", "1E-6"),
    "1E-06": CLEAN.replace("0.000001", "1E-06"),
}


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "demo.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "demo.yaml", overrides)

    return load


def free(*lines):
    """A config with these lines where any key is allowed."""
    return LEAST.replace("model: {path: org/model}", "") + "\n    ".join(
        ["model:\n  path: org/model\n  overrides:", *lines]
    )


def levels(first, later, count):
    return free(f"k0: {first}", *(f"k{n}: {later(n, f'k{n - 1}')}" for n in range(1, count)))


@pytest.mark.parametrize("how", SAVED)
def test_a_config_as_people_save_it(how, load):
    config = load(SAVED[how])
    assert (config.data.suffix, config.trainer.lr) == ("Café, 2 €", 1e-6)
    assert config == load(CLEAN)


def test_a_config_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as file:
        file.write(CLEAN.encode("utf-16"))
    with os.fdopen(reading, "rb"):
        assert load_config(f"/dev/fd/{reading}").data.suffix == "Café, 2 €"


def test_aliases_and_interpolations_of_an_ordinary_size_work(load, monkeypatch):
    monkeypatch.setenv("OWN_NAME", "mine")
    text = free(
        "base: &base {a: 1, b: [2, 3]}",
        "merged: {<<: *base, a: 4}",
        "linked: ${.base}",
        "through: ${model.overrides.linked.b[1]}",
        "name: ${oc.env:OWN_NAME}-${oc.env:NO_SUCH_NAME,${.merged.a}}-${rewards.0.name}",
        r"latex: '\boxed{} \${x}$'",
        f"many: {list(range(5000))}",
    )
    assert load(text).model.overrides == {
        "base": {"a": 1, "b": [2, 3]},
        "merged": {"a": 4, "b": [2, 3]},
        "linked": {"a": 1, "b": [2, 3]},
        "through": 3,
        "name": "mine-4-math",
        "latex": r"\boxed{} ${x}$",
        "many": list(range(5000)),
    }


VALUES, CHARACTERS = "expands to more than 10,000 keys and values", "expands to more than 4,194,304 char"
LONG = "x" * 500_000
REFUSED = {
    "aliases": (levels("&k0 x", lambda n, k: f"&k{n} [{f'*{k},' * 9}]", 20), f"line 13: {VALUES}"),
    "a long text aliased": (free(f"a: &a {LONG}", f"b: [{'*a,' * 9000}]"), f"line 9: {CHARACTERS}"),
    "texts interpolated": (levels("x", lambda n, k: f"${{.{k}}}" * 9, 20), f"overrides.k5: {VALUES}"),
    "lists interpolated": (levels("x", lambda n, k: [f"${{..{k}}}"] * 9, 20), f"overrides.k4: {VALUES}"),
    "a long text interpolated": (free(f"a: {LONG}", "b: " + "${.a}" * 5000), f"overrides.b: {CHARACTERS}"),
    "a chain": (levels("x", lambda n, k: f"${{.{k}}}", 2000), "nested more than 32 levels"),
    "nesting": (free("a: " + "[" * 40 + "]" * 40), "line 8: nested more than 32 levels"),
    "nesting by aliases": (levels("&k0 x", lambda n, k: f"&k{n} [*{k}]", 99), "nested more than 32 levels"),
    "an alias within itself": (free("a: &a [*a]"), "line 8: .*recursive"),
    "an interpolation of itself": (free("a: ['${model}']"), "model.overrides.a.0: refers to itself"),
    "another resolver": (free("a: ${oc.select:run}"), r"overrides.a: an interpolation is \${KEY} or"),
    "a formula": (free("a: Solve for ${x}$"), r"overrides.a: there is no key x; write \\\${"),
    "too large": ("#" * 2**20 + LEAST, "too large for a config"),
    "a key twice": (free("a: 1", "'a': 2"), "line 9: found duplicate key a"),
    "a number twice as a key": (free("a: {0: x, 0: y}"), "line 8: found duplicate key 0"),
    "octal": (LEAST + "run: {steps: 010}", "line 5: YAML would read this number in base 8"),
    "base 60": (LEAST + "scoring: {timeout_seconds: 1:30}", "line 5: .* in base 8 or 60"),
    "a backspace": (CLEAN.replace("Café, 2 €", r'"Use \boxed{}"'), "line 3: .*use single quotes"),
    "curly quotes": (free("a: \u201cBe brief\u201d"), "line 8: curly quotes would be part of the text"),
    "the mark of an answer": (free("a: Ça, end with #### and it"), "line 8: #### would begin a comment"),
    "a date": (LEAST.replace("data:", "data:\n  template_date: 04/03/2026"), "a date as YYYY-MM-DD"),
    "a false space": (LEAST.replace("train: ", "train:\xa0"), "line 3: a non-breaking space"),
    "endless digits": (LEAST + "run: {seed: " + "9" * 5000 + "}", "demo.yaml: .*digits"),
    "another code page": (free("a: 请回答问题").encode("gbk"), "demo.yaml, line 8: not UTF-8"),
    "polish": (free("a: Oblicz sumę").encode("cp1250"), "demo.yaml, line 8: not UTF-8; save it as UTF-8"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_config_is_refused_with_the_place_and_the_cause(fault, load):
    content, message = REFUSED[fault]
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run={steps: 1, steps: 2}", "run: .*duplicate key steps"),
        ("model.overrides.a=" + "[" * 40 + "]" * 40, "nested more than 32"),
        ("model.overrides" + ".a" * 40 + "=1", "nested more than 32"),
        ("model.overrides" + ".a" * 1200 + "=1", "too many parts|nested more than 32"),
        ("model.overrides.a=${model}", "refers to itself"),
    ],
    ids=["twice", "deep value", "deep key", "endless key", "itself"],
)
def test_overrides_have_the_same_limits(override, message, load):
    with pytest.raises(InputError, match=message):
        load(LEAST, override)


@pytest.mark.parametrize(
    "key",
    [
        "run.prompts_per_step",
        "algorithm.samples_per_prompt",
        "algorithm.filter.prompts_per_round",
        "algorithm.epochs",
        "rollout.max_new_tokens",
        "rollout.max_splits",
        "scoring.processes",
        "cluster.workers",
        "cluster.placement.rollout.workers",
        "cluster.threads",
    ],
)
def test_a_size_of_a_billion_is_refused(key, load):
    with pytest.raises(InputError, match=rf"{key} (is |\()1,000,000,000"):
        load(LEAST, f"{key}=1000000000")


def test_the_limit_on_a_step_is_on_its_samples(load):
    load(LEAST, "run.prompts_per_step=16384", "algorithm.samples_per_prompt=64")
    with pytest.raises(InputError, match="1,048,640 samples at once, and the limit is 1,048,576"):
        load(LEAST, "run.prompts_per_step=16385", "algorithm.samples_per_prompt=64")


@pytest.mark.parametrize("suffix", ["\u201cBe brief\u201d", "Réponse:\xa0un nombre"])
def test_a_runs_own_config_loads_whatever_text_it_holds(suffix, load):
    stored = load(CLEAN.replace("Café, 2 €", f"'{suffix}'")).model_dump(mode="json") | {"provenance": {}}
    assert load(yaml.safe_dump(stored, allow_unicode=True)).data.suffix == suffix  # which leaves it unquoted
