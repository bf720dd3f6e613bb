"""The timeline, traces and throughput."""

import gzip
import json
import shutil
import tracemalloc
from collections import Counter, defaultdict

import pytest

from rl_core import InputError
from rl_launch import timeline
from rl_launch.testing import assert_same_run
from rl_launch.timeline import JobCounter, recording_driver, span
from rl_launch.tools.compare import compare

PPO = ("algorithm={name: ppo, kl_coef: 0.1}", "critic.warmup_steps=1", "run.steps=2")


def lanes_of(folder):
    """Each lane's spans, once the file is seen to keep the rules of the Trace Event Format."""
    events = json.loads((folder / "profile/timeline.json").read_text())
    names = {e["pid"]: e["args"]["name"] for e in events if (e["ph"], e["name"]) == ("M", "process_name")}
    lanes = defaultdict(list)
    for event in sorted((e for e in events if e["ph"] != "M"), key=lambda e: (e["ts"], -e["dur"])):
        assert event["ph"] == "X"
        assert all(type(event[key]) is int and event[key] >= 0 for key in ("pid", "tid", "ts", "dur"))
        event["end"], lane = event["ts"] + event["dur"], lanes[names[event["pid"]]]
        assert not any(event["ts"] < other["end"] < event["end"] for other in lane), "spans must nest"
        lane.append(event)
    assert len(set(names.values())) == len(names)
    return lanes


def names_in(spans, step):
    return {one["name"] for one in spans if one["args"].get("step") == step}


def test_the_timeline_of_two_workers_shows_every_stage_on_its_ranks(train, project):
    recorded = (*PPO, "run.save_rollouts=true", "probe={last_step: 2, layers: all, gradients: full}")
    watched = "profile={timeline: true, trace: {first_step: 2, stages: [update, sync], ranks: [1]}}"
    run = train(*recorded, watched, "cluster.workers=2", f"data.eval={project.folder / 'test.jsonl'}")
    lanes = lanes_of(run.folder)
    assert set(lanes) == {"driver", "actor rank 0", "actor rank 1", "scorer 0"}

    on_both = {"generate", "reference", "values", "old_logprobs", "critic_update", "sync"}
    on_both |= {"enter_generate", "enter_forward", "enter_train"}
    last = {"update", "save", "enter_store", "export"}
    for rank, own in enumerate([{"advantages"}, set()]):
        spans = lanes[f"actor rank {rank}"]
        assert names_in(spans, 0) == {"sync", "enter_generate", "generate"}
        assert names_in(spans, 1) == on_both | own | {"gap_check"}
        assert names_in(spans, 2) == on_both | own | last
    assert [names_in(lanes["driver"], step) for step in range(3)] == [
        {"evaluate"},
        {"step"},
        {"step", "evaluate", "save", "export"},
    ]
    assert {one["name"] for one in lanes["scorer 0"]} == {"score"}
    engines = {
        "generate",
        "reference",
        "values",
        "old_logprobs",
        "gap_check",
        "critic_update",
        "update",
        "score",
    }
    for one in (one for spans in lanes.values() for one in spans):
        assert (0 < one["args"].get("engine_us", 0) <= one["dur"]) == (one["name"] in engines), one

    step = [one for one in lanes["driver"] if one["name"] == "step"][1]
    for lane, name in [("scorer 0", "score"), ("actor rank 0", "update"), ("actor rank 1", "update")]:
        assert any(step["ts"] < s["ts"] and s["end"] < step["end"] for s in lanes[lane] if s["name"] == name)
    traces = {str(path.relative_to(run.folder / "profile")) for path in run.folder.glob("profile/step-*/*/*")}
    assert traces == {f"step-000002/{job}-1/actor-rank-1.json.gz" for job in ("update", "sync")}

    # Two workers take long to start, so what else they recorded is checked here too.
    alone = train(*recorded, f"run.replay={run.folder}")
    assert_same_run(alone, run)
    comparison = compare(alone.folder, run.folder)
    assert (comparison.divergences, comparison.unmatched) == ([], [])


def test_the_timeline_goes_on_after_a_kill_and_a_resume(train):
    folder = train("profile.timeline=true", "run.save_every=2", at="run").folder
    shutil.rmtree(folder / "checkpoints/step-3")
    for path in (folder / "profile/timeline.json", *folder.glob("profile/timeline-parts/driver*")):
        path.write_bytes(path.read_bytes()[:-9])
    train("profile.timeline=true", "run.steps=4", at="run")
    lanes = lanes_of(folder)
    for lane, name in [("driver", "step"), ("actor rank 0", "update")]:
        assert [one["args"]["step"] for one in lanes[lane] if one["name"] == name] == [1, 2, 3, 3, 4]
        assert "load" in names_in(lanes[lane], 2)


def test_the_timeline_of_a_failed_run_ends_with_the_failure(train, tmp_path):
    (tmp_path / "loss.py").write_text("def loss(logprobs, old, advantages): raise KeyError")
    failing = f"algorithm.loss={{path: {tmp_path / 'loss.py'}, function: loss}}"
    with pytest.raises(KeyError):
        train("profile.timeline=true", failing, at="run")
    last = lanes_of(tmp_path / "run")["actor rank 0"][-1]
    assert (last["name"], last["args"]) == ("update", {"step": 1, "failed": True})


def test_a_span_adds_up_the_engine_calls_within_it(project, tmp_path, monkeypatch):
    now = [0]

    def wait(microseconds):
        now[0] += microseconds

    monkeypatch.setattr(timeline, "_microseconds", lambda: now[0])
    with recording_driver(project.config(tmp_path, "profile.timeline=true"), JobCounter()):
        for calls in ([20, 300], [], [4000]):
            with span("step"):
                for microseconds in calls:
                    wait(1)
                    with timeline.in_engine():
                        wait(microseconds)
                wait(1)
    spans = lanes_of(tmp_path)["driver"]
    assert [(one["dur"], one["args"].get("engine_us")) for one in spans] == [
        (323, 320),
        (1, None),
        (4002, 4000),
    ]


def test_the_timeline_holds_nothing_in_memory(project, tmp_path):
    def held_after(spans):
        for _ in range(spans):
            with span("step"):
                pass
        return tracemalloc.get_traced_memory()[0]

    with recording_driver(project.config(tmp_path, "profile.timeline=true"), JobCounter()):
        tracemalloc.start()
        try:
            before, after = held_after(100), held_after(1000)
        finally:
            tracemalloc.stop()
    assert after - before < 20_000  # a span's line alone has 90 bytes
    assert len(lanes_of(tmp_path)["driver"]) == 1100


def test_a_trace_has_named_ranges_and_operators_and_changes_nothing(train):
    plain = train()
    traced = train("profile.trace={first_step: 2, last_step: 3, stages: [update], shapes: true}")
    assert_same_run(traced, plain, tolerance=0)
    assert not {"profile", "probe", "rollouts"} & {path.name for path in plain.folder.iterdir()}
    paths = sorted(traced.folder.glob("profile/*/*/*"))
    assert [path.parent.parent.name for path in paths] == ["step-000002", "step-000003"]
    events = json.loads(gzip.decompress(paths[0].read_bytes()))["traceEvents"]
    ranges = {event["name"]: event for event in events if event.get("cat") == "user_annotation"}
    assert {"enter_train", "update"} <= ranges.keys()
    products = [event for event in events if event["name"] == "aten::mm"]
    assert products[0]["args"]["Input Dims"]
    assert all(0 <= event["ts"] - ranges["update"]["ts"] <= ranges["update"]["dur"] for event in products)


def test_throughput_counts_a_prompt_once_and_only_the_samples_that_run(train, reward):
    odd_ones_tie = reward(
        "def score(response, answer): return 0 if int(answer) % 2 else hash(response) / 1e19"
    )
    run = train(odd_ones_tie, "run.steps=1", "data.shuffle=false", "profile.peak_tflops=0.5")
    (metrics,) = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())

    # The tiny model, in multiply-adds: 2 layers of width 32 with keys of 16 and an MLP of 64; 101 logits.
    per_token, per_key, per_logit = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64), 2 * 2 * 32, 101 * 32
    counts, prompted = Counter(), set()
    for sample in run.samples():
        prompt = len(sample["prompt"].replace("<s>", "_"))  # a token for each character
        positions = range(prompt if sample["group"] in prompted else 0, prompt + sample["tokens"] - 1)
        prompted.add(sample["group"])
        flops = 2 * (sum(per_token + per_key * (p + 1) for p in positions) + per_logit * sample["tokens"])
        counts.update(generate=flops, generate_tokens=sample["tokens"], step_tokens=sample["tokens"])
        if int(sample["answer"]) % 2 == 0:
            counts.update(update=3 * flops, update_tokens=len(positions))
    counts["step"] = counts["generate"] + counts["update"]
    for name in ("generate", "update", "step"):
        seconds, tflops = metrics[f"time/{name}"], counts[name] / 1e12
        assert metrics[f"perf/{name}/tokens_per_second"] == pytest.approx(counts[f"{name}_tokens"] / seconds)
        assert metrics[f"perf/{name}/tflops_per_device"] == pytest.approx(tflops / seconds, abs=0, rel=1e-6)
        assert metrics[f"perf/{name}/mfu"] == pytest.approx(tflops / seconds / 0.5, abs=0, rel=1e-6)

    unknown = train("run.steps=1")
    assert unknown.series("perf/update/tflops_per_device")
    assert unknown.series("perf/update/mfu") == unknown.series("perf/step/mfu") == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "profile.trace.stages=[values]",
            "'values' is none of this run's: generate, advantages, update, sync",
        ),
        ("profile.trace.ranks=[1]", "there is no rank 1"),
        ("profile.trace.first_step=4", "run.steps is 3"),
        ("profile.trace={first_step: 2, last_step: 1}", "before first_step"),
        ("profile.trace.npu_level=1", "only on an NPU"),
        ("probe.stages=[sync]", "probe.stages"),
        ("probe.layers=[2]", "there is no layer 2"),
    ],
)
def test_what_cannot_be_recorded_is_refused(override, message, train):
    with pytest.raises(InputError, match=message):
        train(override)
