"""`rollout.draft_tokens` in whole runs."""

import pytest

from rl_core import InputError
from rl_core.builtin.config import TransformersRolloutConfig
from rl_launch.callbacks import LoopCallback
from rl_launch.testing import assert_identical_runs, assert_same_run

PREDICTABLE = (
    "rollout={temperature: 0.3, max_new_tokens: 24, stop_ids: [4, 5, 6], max_splits: 2}",
    "run={prompts_per_step: 2, save_every: 1}",
    "algorithm.samples_per_prompt=2",
)
DRAFTS = (*PREDICTABLE, "rollout.draft_tokens=6")


class Crash(LoopCallback):
    def on_step_end(self, run, result):
        if run.step == 2:
            raise OSError("power cut")


def test_a_run_with_drafts_equals_one_without_and_resumes_bit_for_bit(train):
    whole = train(*DRAFTS, at="whole")
    drafted, accepted = (sum(whole.series(f"perf/{key}_tokens")) for key in ("drafted", "accepted"))
    assert 0 < accepted < drafted
    plain = train(*PREDICTABLE, at="plain")
    assert not plain.series("perf/drafted_tokens")
    assert_same_run(whole, plain)
    for name, first in (("resumed", DRAFTS), ("switched", PREDICTABLE)):
        with pytest.raises(OSError, match="power cut"):
            train(*first, at=name, callbacks=[Crash()])
    assert_identical_runs(train(*DRAFTS, at="resumed"), whole)
    assert_same_run(train(*DRAFTS, at="switched"), whole)


def test_it_is_refused_for_a_backend_without_drafts(train, monkeypatch):
    monkeypatch.setattr(TransformersRolloutConfig, "takes_drafts", False)
    with pytest.raises(InputError, match=r"rollout\.draft_tokens: the backend transformers has no spec"):
        train(*DRAFTS)
