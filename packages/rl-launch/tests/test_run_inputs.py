"""A run notices a changed model, and holds on to its Hub commit and its date."""

import datetime
import hashlib
import json
import os
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_core import InputError
from rl_core import model as models
from rl_launch import load_config
from rl_launch.preflight import open_inputs
from rl_launch.run import fingerprints
from rl_launch.run.export import export
from rl_launch.testing import TinyProject, assert_same_run
from rl_launch.tools.eval.config import load_evaluated

FIRST, SECOND = "a" * 40, "b" * 40


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_a_base_model_that_changed_in_one_bit_is_refused(tmp_path):
    project = TinyProject(tmp_path, intermediate_size=2**13)
    run = project.train(tmp_path / "run", "run.steps=1")
    weights = run.base / "model.safetensors"
    assert weights.stat().st_size > 2**21 + 16  # so that this byte lies between the first two sampled MiB
    flip(weights, 2**20 + 4)
    with pytest.raises(InputError, match="the files of model was"):
        project.train(run.folder, "run.steps=2")
    with pytest.raises(InputError, match="has changed since"):
        export(run.folder, tmp_path / "out")


def test_a_large_file_is_read_once_and_a_hub_blob_never(project, tmp_path, monkeypatch):
    read = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(
        hashlib, "file_digest", lambda f, n, do=hashlib.file_digest: read.append(f) or do(f, n)
    )
    folder, config = (
        shutil.copytree(project.folder / "model", tmp_path / "model"),
        project.config(tmp_path).model,
    )
    weights = folder / "model.safetensors"

    def fingerprint():
        return fingerprints.whole_model_fingerprint(folder, config)

    first = fingerprint()
    assert (fingerprint(), len(read)) == (first, 1)

    (blob := tmp_path / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest()).parent.mkdir()
    weights.symlink_to(weights.rename(blob))
    assert (fingerprint(), len(read)) == (first, 1)

    flip(weights, -1)  # through the link
    os.utime(blob, ns=(0, weights.lstat().st_mtime_ns + 1))
    assert fingerprint() != first


@pytest.fixture
def branches(project, tmp_path, monkeypatch):
    """Of a Hub model with two commits, as the Hub's client caches them."""
    snapshots, heads = tmp_path / "hub/snapshots", {"main": FIRST, "v2": SECOND}
    for commit in heads.values():
        shutil.copytree(project.folder / "model", snapshots / commit)
    newer = snapshots / SECOND / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(newer).items()}, newer, {"format": "pt"})
    monkeypatch.setattr(models, "_downloaded", models._downloaded.__wrapped__)  # as in a new process
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda name, revision="main", **_: str(snapshots / heads.get(revision, revision)),
    )
    return heads


def test_a_run_keeps_its_commit_when_the_hub_moves_on(branches, project, train, tmp_path):
    hub = ("model.path=owner/tiny", "algorithm.kl_coef=0.1", "reference.trainer.micro_batch_tokens=99")
    folder = train(*hub, "run.steps=1", at="run").folder
    stored = load_config(folder / "config.yaml")
    assert stored.model.revision == stored.reference.model.revision == FIRST

    branches["main"] = SECOND
    resumed, local = train(*hub, at="run"), train(*hub[1:])
    assert_same_run(type(resumed)(folder, local.base), local, tolerance=0)
    assert open_inputs(project.config(tmp_path / "new", *hub)).config.model.revision == SECOND
    with pytest.raises(InputError, match="the content of model was"):
        train(*hub, "model.revision=v2", "run.steps=4", at="run")

    for name, overrides in (("pinned", []), ("moved", [f"model.path={local.base}"])):
        export(folder, tmp_path / name, overrides=overrides)
        found, expected = (load_file(f / "model.safetensors") for f in (tmp_path / name, folder / "model"))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_template_writes_the_day_on_which_the_run_began(project, train, tmp_path, monkeypatch):
    def today_is(day):
        class Date(datetime.date):
            today = staticmethod(lambda: datetime.date(2031, 5, day))

        monkeypatch.setattr("rl_launch.run.pins.date", Date)

    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d') }}|{{ messages[0].content }}")
    settings = (
        f"data.chat_template_file={tmp_path / 'dated.jinja'}",
        f"data.eval={project.folder / 'test.jsonl'}",
    )
    today_is(17)
    train(*settings, "run.steps=1", at="run")
    today_is(18)
    run = train(*settings, "run.steps=2", at="run")
    assert {sample["prompt"][:3] for sample in run.samples() + run.samples("evaluations")} == {"17|"}
    for config in (load_evaluated(run.folder, []), project.config(run.folder, *settings)):
        assert open_inputs(config).sets[1][0].text.startswith("17|")
    assert open_inputs(project.config(tmp_path / "new", *settings)).data.train[0].text.startswith("18|")
    with pytest.raises(InputError, match=r"data\.template_date was 2031-05-17, and is now 2031-05-18"):
        train(*settings, "data.template_date=2031-05-18", at="run")


def test_a_resume_accepts_an_encoding(train):
    folder = train("run.steps=1", at="run").folder
    assert train("data.encoding=cp1252", "run.steps=2", at="run").series("step") == [1, 2]
    changes = json.loads((folder / "run.json").read_text())["changes"]
    assert {"step": 1, "key": "data.encoding", "was": None, "now": "cp1252"} in changes
