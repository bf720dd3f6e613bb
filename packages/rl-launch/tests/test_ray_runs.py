"""Runs on a Ray cluster of two nodes, against the same runs on the inline worker."""

import json
import time

import pytest
import ray

import rl_launch
from rl_core import InputError, RunError
from rl_core.testing import tiny_model
from rl_core.testing.judge_server import MODEL, JudgeServer, lowercase_share
from rl_launch.cluster.code_bundle import UserCodeBundle
from rl_launch.testing import FinishedRun, assert_identical_runs, assert_same_run
from rl_launch.tools.eval.config import load_evaluated
from rl_launch.tools.eval.evaluation import evaluate

JOIN = "cluster.address=auto"
# Three workers share 4 groups, and then the 2 samples of the last mini-batch.
UNEVEN = ("algorithm={samples_per_prompt: 2, kl_coef: 0.1, prompts_per_update: 4}", "run.prompts_per_step=5")


@pytest.fixture(scope="module", autouse=True)
def cluster_of_four_cpus(two_ray_nodes):
    with two_ray_nodes(cpus=2):
        yield


@pytest.fixture
def own_loss(tmp_path):
    """REINFORCE, after these lines have run in the worker."""

    def save(*lines):
        body = "".join(f"    {line}\n" for line in (*lines, "return -advantages * logprobs"))
        (tmp_path / "loss.py").write_text(f"import os, time\ndef loss(logprobs, old, advantages):\n{body}")
        return f"algorithm.loss={{path: {tmp_path / 'loss.py'}, function: loss}}"

    return save


def test_three_workers_on_two_nodes_that_lack_the_reward_files(train, reward, tmp_path, monkeypatch):
    (tmp_path / "letters.py").write_text("def count(text): return sum(map(str.islower, text))")
    scoring = reward(f"""
        import os, letters
        def score(response, answer):
            print(os.getenv("FLAVOUR"), file=open({str(tmp_path / "seen")!r}, "w"))
            return letters.count(response)
    """)
    others = {
        "own_units/__init__.py": "",
        "own_units/sizes.py": "HALF = 0.5",
        "more/letters.py": "from own_units.sizes import HALF\ndef count(text): return HALF * len(text)",
        "more/upper.py": "from . import letters\ndef length(response): return letters.count(response)",
    }
    for name, text in others.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    scoring = scoring.replace("}]", f"}}, {{path: {tmp_path / 'more/upper.py'}, function: length}}]")
    expected = train(scoring, *UNEVEN)
    assert all(sample["rewards"]["length"] == len(sample["response"]) / 2 for sample in expected.samples())

    def taken_away(config, of=UserCodeBundle.of):
        shipment = of(config)
        for file in tmp_path.rglob("*.py"):
            file.unlink()
        return shipment

    monkeypatch.setattr(UserCodeBundle, "of", taken_away)
    assert_same_run(train(scoring, *UNEVEN, JOIN, "cluster.workers=3", "cluster.env.FLAVOUR=7"), expected)
    assert (tmp_path / "seen").read_text().split() == ["7"]


def test_separate_rollout_and_reference_resume_an_inline_run_and_outlive_a_scorer(project, reward, tmp_path):
    fuse = tmp_path / "fuse"
    fatal_once = reward(f"""
        import os, signal
        def score(response, answer):
            try:
                os.remove({str(fuse)!r})
                os.kill(os.getppid(), signal.SIGKILL)  # the Ray actor that holds the claim
            except FileNotFoundError:
                pass
            return sum(map(str.islower, response))
    """)
    letter = "e"

    def train(*overrides, at):
        """From Python, with a closure beside the reward file."""
        config = project.config(tmp_path / at, *overrides)
        folder = rl_launch.train(config, rewards=[*config.rewards, lambda response: response.count(letter)])
        return FinishedRun(folder, project.folder / "model")

    settings = (fatal_once, *UNEVEN, "run.steps=4")
    expected = train(*settings, at="inline")
    assert any(sample["rewards"]["lambda"] for sample in expected.samples())
    train(*settings, "run.steps=1", at="run")
    fuse.touch()
    apart = "cluster.placement={rollout: {workers: 2}, reference: {workers: 1}}"
    assert_same_run(train(*settings, JOIN, apart, "cluster.claim_prompts.reference=2", at="run"), expected)
    assert not fuse.exists()


def test_ppo_with_partial_rollout_a_critic_that_shares_devices_and_a_separate_reward_model(train, tmp_path):
    judge = tiny_model(tmp_path / "judge", head="score", seed=1).folder
    settings = ("algorithm.name=ppo", "rollout.max_splits=2", f"reward_model.model.path={judge}")
    placed = "cluster={workers: 2, placement: {critic: {share: 0.3}, reward_model: {workers: 1}}}"
    assert_same_run(run := train(*settings, JOIN, placed), inline := train(*settings))

    def evaluated(run, *overrides):
        config = load_evaluated(run.folder, [f"data.eval={run.base.with_name('test.jsonl')}", *overrides])
        evaluate(config, samples=3, responses=(path := tmp_path / f"{run.folder.name}.jsonl"))
        samples = list(map(json.loads, path.read_text().splitlines()))
        return [sample["response"] for sample in samples], [sample["reward"] for sample in samples]

    # Two engines, each beside a part of the reward model, read the checkpoint that two ranks wrote.
    found = evaluated(run, "cluster.placement=null", "cluster.placement={}")
    responses, rewards = evaluated(inline)
    assert found == (responses, pytest.approx(rewards, abs=1e-4)) and len(responses) == 20


@pytest.mark.parametrize("workers", ["placement.rollout.workers", "workers"], ids=["apart", "together"])
def test_an_asynchronous_run_on_two_replicas_replays_bit_for_bit(workers, train):
    settings = (JOIN, f"cluster.{workers}=2", "cluster.threads=1", "algorithm.kl_coef=0.1", "run.steps=5")
    settings += ("rollout={asynchronous: true, max_staleness: 2, max_new_tokens: 100, stop_ids: [4]}",)
    run = train(*settings)
    assert sorted({sample["group"] for sample in run.samples() if "dropped" not in sample}) == list(range(20))
    assert max(run.series("rollout/staleness_max")) <= 2 and max(run.series("rollout/logprob_gap")) < 1e-4
    events = run.samples("schedule")
    first, *later = (event for event in events if event["event"] == "generate")
    assert first["replicas"] == {"0": [0, 2, 4, 6, 8, 10], "1": [1, 3, 5, 7, 9, 11]}
    places = {(g, n) for own in (first, *later) for n, groups in own["replicas"].items() for g in groups}
    assert len(places) == 20  # no group has moved
    # Only engines on their own workers go on through the update.
    order = [event["event"] for event in events if event["step"] == 1]
    assert (order.index("train") < order.index("pause")) == (workers != "workers")

    replay = train(*settings, f"run.schedule={run.folder}")
    assert_identical_runs(replay, run)
    assert replay.samples("schedule") == events


def test_the_next_batch_is_generated_while_this_one_trains(train, reward, own_loss, tmp_path):
    """The first update cannot end until the second step's prompts have been scored."""
    second_step = str(tmp_path / "scored-4")
    marking = reward(f"""
        def score(response, answer):
            open({str(tmp_path)!r} + "/scored-" + answer, "w").close()
            return len(response)
    """)
    waiting = own_loss(f"while not os.path.exists({second_step!r}): time.sleep(0.01)")
    settings = (marking, waiting, "rollout.max_staleness=1", "data.shuffle=false", "run.steps=4")
    run = train(*settings, JOIN, "cluster={timeout_seconds: 60, placement: {rollout: {workers: 1}}}")
    assert_same_run(run, train(*settings, "rollout.run_ahead=true"))
    assert {(s["step"], s["version"]) for s in run.samples()} == {(1, 0), (2, 0), (3, 1), (4, 2)}
    assert run.series("rollout/staleness_max") == [0, 1, 1, 1]
    assert run.series("prompts/drawn") == [8, 12, 16, 16]
    gaps = run.series("rollout/logprob_gap")
    assert len(gaps) == 4
    assert max(gaps) < 1e-5 < min(run.series("rollout/stale_logprob_gap"))
    assert len(run.series("actor/truncated_weight_share")) == 4


@pytest.mark.parametrize(
    ("fault", "cluster", "message"),
    [
        (
            "raise KeyError('the cause')",
            "{workers: 2}",
            "actor rank 1 failed in update: KeyError: 'the cause'",
        ),
        ("os._exit(9)", "{workers: 2, max_restarts: 0}", "actor rank 1 died during update"),
        (
            "time.sleep(999)",
            "{timeout_seconds: 15, max_restarts: 0, placement: {rollout: {workers: 1}}}",
            r"actor rank 0 did not finish update within .*\(15\)",
        ),
    ],
    ids=["raises", "exits", "hangs"],
)
def test_a_worker_that_fails_with_rows_in_hand_ends_the_run_with_the_cause(
    fault, cluster, message, train, own_loss, tmp_path
):
    on_the_last_rank = f"if int(os.environ['RANK']) + 1 == int(os.environ['WORLD_SIZE']): {fault}"
    with pytest.raises(RunError, match=message):
        train(own_loss(on_the_last_rank), JOIN, f"cluster={cluster}", at="run")
    assert not (tmp_path / "run/restarts.jsonl").exists()
    assert json.loads((tmp_path / "run/run.json").read_text())["format"] == 2
    while ray.available_resources().get("CPU") != 4:  # its workers are gone, or the test times out
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("{workers: 4, placement: {rollout: {workers: 1}}}", r"need 5 CPU, but the cluster has \d of 4 CPU"),
        ("{device: cuda}", r"need 1 CPU and 1 GPU, .* and 0 of 0 GPU"),
        ("{device: npu, workers: 2}", r"need 2 CPU and 2 NPU, .* and 0 of 0 NPU"),
    ],
)
def test_a_request_that_the_cluster_cannot_meet_states_needed_and_available(cluster, message, train):
    with pytest.raises(InputError, match=message):
        train(JOIN, f"cluster={cluster}")


@pytest.mark.parametrize(
    "where", ["rollout.run_ahead=true", "cluster={address: auto, placement: {rollout: {workers: 1}}}"]
)
def test_samples_that_wait_in_a_checkpoint_do_not_hold_a_key(where, train, reward, monkeypatch):
    monkeypatch.setenv("JUDGE", "sk-first-4f9a1c77")
    source = reward("def score(response, answer, key): raise ValueError(f'401: {key} is wrong')")
    settings = ("rewards.0.kwargs.key=${oc.env:JUDGE}", "scoring.max_failure_share=1", "run.save_every=1")
    run = train(source, *settings, "rollout.max_staleness=1", "run.steps=2", where)
    dock = b"".join(path.read_bytes() for path in (run.folder / "checkpoints/step-1/dock").iterdir())
    assert b"is wrong" in dock and b"sk-first" not in dock


def test_a_judges_key_reaches_scorers_on_nodes_that_started_without_it(train, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-late-4f9a1c77")
    with JudgeServer(key="sk-late-4f9a1c77") as server:
        judge = f"name: judge, url: '{server.url}', model: {MODEL}, rubric: Small, api_key_env: JUDGE_KEY"
        samples = train(JOIN, f"rewards=[{{{judge}}}]", "run.steps=1").samples()
    assert [s["reward"] for s in samples] == [lowercase_share(s["response"]) for s in samples] != []
