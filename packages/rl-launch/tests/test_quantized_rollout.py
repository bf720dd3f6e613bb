"""What `rollout.quantization` changes in a run, whichever engine rounds the weights."""

import logging
from contextlib import nullcontext

import pytest

from rl_core import InputError
from rl_core.builtin.config import TransformersRolloutConfig
from rl_core.stats import Stat
from rl_launch.algorithms.presets import PRESETS
from rl_launch.config import Role
from rl_launch.preflight.models import with_correction
from rl_launch.results import FRESH_GAP
from rl_launch.run.identity import identity
from rl_launch.run.progress import showing_progress
from rl_launch.stages.stage import Job
from rl_launch.workers.agreement import check_gaps

INT8 = "rollout.quantization=int8"


@pytest.fixture(autouse=True)
def an_engine_that_takes_int8(monkeypatch):
    monkeypatch.setattr(TransformersRolloutConfig, "quantizations", ("int8",))


def test_a_backend_refuses_a_format_that_it_lacks(project, tmp_path, monkeypatch):
    with pytest.raises(
        InputError, match=r"quantization: the backend transformers takes int8 or null, not 'fp8'"
    ):
        project.config(tmp_path, "rollout.quantization=fp8")
    monkeypatch.setattr(TransformersRolloutConfig, "quantizations", ())
    with pytest.raises(InputError, match="takes null, not 'int8'"):
        project.config(tmp_path, INT8)


@pytest.mark.parametrize("name", sorted({*PRESETS, "distill"} - {"dpo"}))
def test_every_policy_gradient_gets_truncated_importance_weights(project, tmp_path, name):
    def correction(*overrides):
        teacher = [f"teacher.model.path={project.folder / 'model'}"] * (name == "distill")
        config = with_correction(
            project.config(tmp_path, f"algorithm.name={name}", *teacher, *overrides), None
        )
        algorithm = config.algorithm.build(config)
        loss = algorithm.loss(Role.ACTOR, Job("update", [0], 1, 0, algorithm.state))
        return getattr(loss, "policy", loss).correction

    assert (correction(), correction(INT8)) == ("none", "truncate")


@pytest.mark.parametrize(
    ("override", "kept", "warns"),
    [("correction=mask", "mask", False), ("correction=none", "none", True), ("name=dpo", "auto", True)],
)
def test_a_run_without_a_correction_is_warned(project, tmp_path, caplog, override, kept, warns):
    config = with_correction(project.config(tmp_path, INT8, f"algorithm.{override}"), None)
    assert config.algorithm.correction == kept
    assert ("no off-policy correction" in caplog.text) == warns


@pytest.mark.parametrize(
    ("overrides", "gap", "alarms"), [([], 0.1, True), ([INT8], 0.1, False), ([INT8], 0.7, True)]
)
def test_the_gap_of_rounded_weights_is_no_alarm_but_that_of_stale_ones_is(
    project, tmp_path, caplog, overrides, gap, alarms
):
    config = project.config(tmp_path, *overrides)
    with caplog.at_level(logging.WARNING), showing_progress(config, 0, half_precision=False) as progress:
        progress.show({"step": 1, FRESH_GAP: gap})
    assert (FRESH_GAP in caplog.text) == alarms
    advice = "without rollout.quantization" if overrides else "config.json"
    with pytest.raises(InputError, match=advice) if alarms else nullcontext():
        check_gaps({"32": Stat("mean", gap)}, config.rollout, half_precision=False)


def test_it_must_match_on_resume_and_is_absent_from_the_identity_of_other_runs(project, tmp_path):
    assert identity(project.config(tmp_path, INT8), {})["rollout.quantization"] == "int8"
    assert "rollout.quantization" not in identity(project.config(tmp_path), {})
