"""Users' callbacks: what they read and ask for, their states, their failures, and stopping early."""

import json
import math
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import EarlyStoppingCallback, TrainerCallback
from typer.testing import CliRunner

import rl_launch
from rl_core import InputError, RunError
from rl_launch import Callback, EarlyStopping, callbacks
from rl_launch.cli import app
from rl_launch.run.checkpoints import Checkpoints
from rl_launch.run.record import read_record
from rl_launch.run.user_callbacks import load_callbacks
from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs
from rl_launch.train import Run
from rl_launch.user_hooks import UserHooks
from rl_launch.workers.pool import ProcessLost

COUNTDOWN = """
import rl_launch


class Countdown(rl_launch.Callback):
    def __init__(self, steps):
        self.left = steps

    def on_step_end(self, run, metrics, samples):
        self.left -= 1
        run.log({"left": self.left})
        if not self.left:
            run.stop("it is <b>time</b>")

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Of `sft`, whose runs are quick since they start no scorer. The hooks know no algorithm."""
    return TinyProject(tmp_path_factory.mktemp("sft")).on_dataset("sft")


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("grpo"))


@pytest.fixture(scope="module")
def stopping(project, tmp_path_factory):
    """Overrides with which a callback from a file stops a run of 6 steps after 3, where nothing is due."""
    (file := tmp_path_factory.mktemp("code") / "countdown.py").write_text(COUNTDOWN)
    return (
        f"callbacks=[{{path: {file}, class: Countdown, kwargs: {{steps: 3}}}}]",
        f"data.eval={project.folder / 'test.jsonl'}",
        "run={steps: 6, save_every: 2, eval_every: 2}",
    )


@pytest.fixture(scope="module")
def stopped(project, stopping, tmp_path_factory):
    return project.train(tmp_path_factory.mktemp("stopped") / "run", *stopping)


@pytest.fixture
def run_with(project, tmp_path):
    def run(given, *overrides, project=project):
        config = project.config(tmp_path / "run", *overrides)
        return FinishedRun(rl_launch.train(config, callbacks=given), project.folder / "model")

    return run


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved(folder):
    return Checkpoints(folder / "checkpoints", keep=0).steps()


def test_a_callback_reads_what_is_logged_and_adds_to_the_same_line(run_with, grpo, capsys):
    calls, seen = [], {"metrics": {}, "samples": [], "evaluations": []}

    class Writer:  # it need not be a subclass
        def on_step_end(self, run, metrics, samples):
            run.log({"[bold]longest": max(len(sample["response"]) for sample in samples)})
            metrics.clear(), samples[0]["rewards"].clear()
            if run.step == 1:
                run.save()

        def on_evaluate(self, run, metrics, samples):
            run.log({"eval/count": len(samples)})

    class Reader(Callback):
        def on_train_begin(self, run):
            calls.append(f"begin {run.step} of {run.config.run.steps}")

        def on_step_end(self, run, metrics, samples):
            calls.append(f"step {run.step}")
            seen["metrics"][run.step] = metrics
            seen["samples"] += samples

        def on_evaluate(self, run, metrics, samples):
            calls.append(f"evaluate {run.step}")
            seen["metrics"][run.step] = metrics
            seen["evaluations"] += samples

        def on_save(self, run, checkpoint):
            calls.append(f"save {json.loads((checkpoint / 'manifest.json').read_text())['step']}")

        def on_train_end(self, run):
            calls.append(f"end {(run.folder / 'model/config.json').exists()}")

    settings = (f"data.eval={grpo.folder / 'test.jsonl'}", "run.save_every=0")
    run = run_with([Writer(), Reader()], *settings, "tracking.trackers=[tensorboard]", project=grpo)
    assert calls == [
        *("begin 0 of 3", "evaluate 0", "step 1", "save 1", "step 2"),
        *("step 3", "evaluate 3", "save 3", "end True"),
    ]
    assert list(seen["metrics"].values()) == lines(run.folder)
    assert (seen["samples"], seen["evaluations"]) == (run.samples(), run.samples("evaluations"))
    longest = [max(len(s["response"]) for s in run.samples() if s["step"] == step) for step in (1, 2, 3)]
    assert (run.series("[bold]longest"), run.series("eval/count")) == (longest, [5, 5])
    assert f"[bold]longest {longest[2]}  eval/count 5" in capsys.readouterr().out
    board = EventAccumulator(str(run.folder / "tracking/tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("eval/count")] == [(0, 5), (3, 5)]


def test_a_run_that_stops_early_is_finished(stopping, grpo, tmp_path, caplog):
    stopping = (*stopping, f"data.eval={grpo.folder / 'test.jsonl'}", "rollout.max_splits=2")
    folder = (stopped := grpo.train(tmp_path / "run", *stopping)).folder
    assert (stopped.series("left"), saved(folder)[-1], read_record(folder).model.step) == ([2, 1, 0], 3, 3)
    assert [line["step"] for line in lines(folder) if "eval/reward" in line] == [0, 2, 3]

    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    grpo.train(folder, *stopping)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
    assert "Countdown stopped the run after step 3 of 6: it is <b>time</b>. To go on, raise" in caplog.text

    def command(*words):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.stdout

    command("export", folder, "--to", tmp_path / "model")
    exported = FinishedRun(tmp_path, stopped.base).weight_changes()
    assert all(change.equal(exported[name]) for name, change in stopped.weight_changes().items())
    assert str(stopped.series("eval/reward")[-1]) in command("eval", folder, "--json", "--samples", "0")
    command("report", folder)
    assert '"finished":true' in (folder / "report.html").read_text().replace(" ", "")


@pytest.mark.parametrize(
    ("where", "step", "error"),
    [
        ((Run, "train_step"), 1, ProcessLost),  # before any checkpoint
        ((Run, "train_step"), 2, ProcessLost),  # in the middle of the count
        ((Run, "save"), 3, OSError),  # between the stop and its checkpoint
        ((callbacks.Exporter, "on_end"), 3, OSError),  # between its checkpoint and the export
    ],
)
def test_a_broken_run_stops_where_an_unbroken_one_does(
    where, step, error, stopped, stopping, train, monkeypatch
):
    working = getattr(*where)

    def broken(self, *arguments, **options):
        if (self if isinstance(self, Run) else arguments[0]).step == step:
            monkeypatch.undo()
            raise error("broken")
        return working(self, *arguments, **options)

    monkeypatch.setattr(*where, broken)
    if error is OSError:
        with pytest.raises(OSError, match="broken"):
            train(*stopping, at="run")
    run = train(*stopping, "cluster.max_restarts=1", at="run")
    assert getattr(*where) is working
    assert_identical_runs(run, stopped)


def test_a_stopped_run_goes_on_without_its_callback_or_with_more_steps(stopping, train, caplog):
    train(*stopping, at="run")
    further = train(*stopping[1:], "run.steps=4", at="run")
    assert read_record(further.folder).stopped is None and "That stop no longer holds" in caplog.text
    unbroken = train(*stopping[1:], "run.steps=4")
    assert further.samples() == unbroken.samples()
    assert all(v.equal(unbroken.weight_changes()[k]) for k, v in further.weight_changes().items())

    again = (*stopping, "callbacks.0.kwargs.steps=1")  # added on resume, so it has no state
    assert train(*again, at="run").series("step")[-1] == 5
    assert train(*again, "run.steps=7", at="run").series("left") == [2, 1, 0, 0, -1, -2]


def test_a_branch_takes_a_callbacks_state_if_there_is_one_and_never_the_stop(stopped, stopping, train):
    def left_from(checkpoint, at=None):
        run = train(*stopping, f"run.start_from={checkpoint}", at=at)
        return {line["step"]: line["left"] for line in lines(run.folder) if "left" in line}

    class Crash(callbacks.LoopCallback):
        def on_start(self, run):
            raise ZeroDivisionError

    checkpoint = stopped.folder / "checkpoints/step-2"
    with pytest.raises(ZeroDivisionError):  # so that the state comes from the branch's own first checkpoint
        train(*stopping, f"run.start_from={checkpoint}", at="crashed", callbacks=[Crash()])
    assert left_from(checkpoint, at="crashed") == {1: 2, 2: 1, 3: 0}
    assert max(left_from(stopped.folder)) == 6
    assert left_from(train(*stopping[1:], "run.steps=1").folder) == {2: 2, 3: 1, 4: 0}


def test_check_and_train_find_a_callback_beside_the_config_and_refuse_its_misspelt_hook(project, tmp_path):
    (tmp_path / "own.py").write_text(COUNTDOWN.replace("on_step_end", "on_step_ended"))
    settings = project.config(tmp_path / "run").model_dump(mode="json")
    settings["callbacks"] = [{"path": "own.py", "class": "Countdown", "kwargs": {"steps": 1}}]
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    for command in ("check", "train"):
        result = CliRunner().invoke(app, [command, str(tmp_path / "config.yaml")])
        assert (result.exit_code, "callbacks.0: Countdown.on_step_ended is not" in result.output) == (2, True)


def test_a_stop_at_the_first_evaluation_exports_the_model_as_it_was(run_with, project):
    class GoodEnough(Callback):
        def on_evaluate(self, run, metrics, samples):
            run.stop()

    for _ in range(2):
        run = run_with([GoodEnough()], f"data.eval={project.folder / 'test.jsonl'}")
        assert (run.series("step"), saved(run.folder)) == ([0], [0])
    assert not any(change.any() for change in run.weight_changes().values())


def test_a_callback_that_raises_is_named_after_its_step_is_saved(run_with, train, tmp_path):
    class Faulty(Callback):
        def on_step_end(self, run, metrics, samples):
            return 1 / (2 - run.step)

    message = r"Faulty failed in on_step_end \(.*callbacks.py, line \d+\): ZeroDivisionError.*Step 2 is saved"
    with pytest.raises(RunError, match=message) as failure:
        run_with([Faulty()])
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert (saved(tmp_path / "run"), len(lines(tmp_path / "run"))) == ([2], 2)
    assert_identical_runs(run_with([]), train())


def test_each_wrong_request_is_explained_and_the_step_is_saved_all_the_same(run_with, tmp_path, monkeypatch):
    def stepping(act):
        return {"on_step_end": lambda self, run, metrics, samples: act(run)}

    with_state = {"load_state_dict": lambda self, state: None}
    cases = {
        "logs actor/loss itself": stepping(lambda run: run.log({"actor/loss": 1})),
        "under eval/, are for on_evaluate": stepping(lambda run: run.log({"eval/reward": 1})),
        "names and numbers, but got 'a': '1'": stepping(lambda run: run.log({"a": "1"})),
        "takes a dict": stepping(lambda run: run.log("a")),
        "SystemExit: 3": stepping(lambda run: exec("raise SystemExit(3)")),
        "run.stop works only within": {"on_save": lambda self, run, checkpoint: run.stop()},
        "text as keys, but this one has 1": {
            **stepping(lambda run: state.update({run.step: 0})),
            **with_state,
            "state_dict": lambda self: state,
        },
    }
    state, failures = {}, []
    monkeypatch.setattr(UserHooks, "raise_failure", lambda self, step=None: failures.append(self))
    run_with([type("Wrong", (), hooks)() for hooks in cases.values()], "run.steps=1")
    messages = " ".join(map(str, failures[0]._failures.values()))
    assert [words for words in cases if words not in messages] == []
    assert json.loads((tmp_path / "run/checkpoints/step-1/state.json").read_text())["callbacks"] == {
        "Wrong_7": {}
    }


def having(**methods):
    return type("Mine", (Callback,), methods)()


async def _async_hook(self, run): ...


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (having(on_step_ned=print), "Mine.on_step_ned is not a hook.*Did you mean on_step_end"),
        (having(on_log=print), r"on_log is not a hook.*on_step_end\(self, run, metrics, samples\)"),
        (having(on_save=lambda self, run, path: 0, statedict=print), "Did you mean state_dict"),
        (having(on_save=lambda self, run, path: 0, state_dict=lambda self: 0), "needs both state_dict and"),
        (having(on_step_end=lambda self, run: 0), r"must take the arguments of on_step_end\(self, run, m"),
        (having(on_evaluate=lambda self, args, state, control, **_: 0), "arguments of a TrainerCallback"),
        (having(on_train_end=_async_hook), "without async"),
        (having(), "Mine has no hook"),
        (lambda run: 0, "a function has no hook"),
        (EarlyStopping, r"give an instance, as in EarlyStopping\(\)"),
        (
            type("Theirs", (TrainerCallback,), {})(),
            "Theirs is a transformers TrainerCallback.*on_train_begin",
        ),
        (EarlyStoppingCallback(), "Use rl_launch.EarlyStopping"),
        (EarlyStopping(), "EarlyStopping: it watches evaluations: set data.eval"),
    ],
)
def test_a_callback_that_could_not_work_is_refused_before_anything_is_written(
    given, message, run_with, tmp_path
):
    with pytest.raises(InputError, match=message):
        run_with([given])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "{path: FILE, class: Countdwon}",
            "callbacks.0: .* has no class 'Countdwon'; did you mean 'Countdown'",
        ),
        ("{path: FILE, class: Countdown}", "callbacks.0: cannot make a Countdown: .*'steps'"),
        ("{path: FILE}", "callbacks.0: set either name"),
        ("{path: missing.py, class: A}", "callbacks.0: there is no file"),
        ("{name: early_stopping, kwargs: {patience: 0}}", "callbacks.0: EarlyStopping: patience should be"),
        ("{name: early_stopping}", "callbacks.0: EarlyStopping: .*run.eval_every is 0"),
    ],
)
def test_a_bad_entry_in_a_config_names_its_key(entry, message, project, tmp_path):
    (tmp_path / "own.py").write_text(COUNTDOWN)
    listed = f"callbacks=[{entry.replace('FILE', str(tmp_path / 'own.py'))}]"
    with pytest.raises(InputError, match=message):
        load_callbacks(project.config(tmp_path, listed, "data.eval=test.jsonl", "run.eval_every=0"))


@pytest.mark.parametrize(
    ("settings", "values", "stops_at"),
    [
        ({"patience": 2}, [1, 2, 2, 3, 1, 3, 4], 5),  # a tie is no gain, and a gain renews the patience
        ({"patience": 2, "min_delta": 0.5}, [1, 1.4, 1.6, 2, 2.1, 9], 4),
        ({"patience": 2}, [math.nan, 1, math.nan, math.nan], 3),
        ({"patience": 1, "metric": "eval/loss"}, [3, 2, 1, 2], 3),
        ({"patience": 1, "metric": "eval/loss", "mode": "max"}, [3, 2], 1),
    ],
)
def test_early_stopping_counts_from_the_best_also_across_a_resume(settings, values, stops_at, grpo):
    config = grpo.config(grpo.folder / "unused", "data.eval=test.jsonl")
    stops, reused = [], EarlyStopping(**settings)
    for resumes_at in (None, None, *range(1, stops_at + 1)):  # the same object also serves a second run
        stopper, run = reused, SimpleNamespace(config=config)
        run.stop = lambda reason, run=run: stops.append(run.step)
        stopper.on_train_begin(run)
        for run.step, value in enumerate(values):
            if run.step == resumes_at:
                state, stopper = json.loads(json.dumps(stopper.state_dict())), EarlyStopping(**settings)
                stopper.load_state_dict(state)
                stopper.on_train_begin(run)
            stopper.on_evaluate(run, {settings.get("metric", "eval/reward"): value}, [])
    assert stops == [stops_at] * (stops_at + 2)


def test_early_stopping_from_yaml_watches_the_loss_of_a_run_without_rewards(project, tmp_path):
    settings = (f"data.eval={project.folder / 'test.jsonl'}", "run={steps: 9, eval_every: 1}")
    entry = "callbacks=[{name: early_stopping, kwargs: {patience: 2, min_delta: 100}}]"
    run = project.train(tmp_path / "run", *settings, entry)
    assert str(read_record(run.folder).stopped) == (
        "EarlyStopping stopped the run after step 2 of 9:"
        f" eval/loss has not improved on {run.series('eval/loss')[0]:.4g} at step 0"
    )
    for change, stop in (
        ("callbacks.0.kwargs.patience=1", 2),
        ("callbacks.0.kwargs.patience=3", 3),  # as if it had been 3 from the start
        ("run.steps=10", 5),  # with its whole patience again
    ):
        project.train(run.folder, *settings, entry, change)
        assert read_record(run.folder).stopped.step == stop
    # On other held-out rows, step 6 is the first value and not the first failure.
    project.train(run.folder, *settings, entry, "run.steps=11", "data.max_eval_prompts=2")
    assert read_record(run.folder).stopped.step == 8
    with pytest.raises(RunError, match=r"logs no eval/los\. The closest are eval/loss"):
        project.train(tmp_path / "misspelt", *settings, entry, "callbacks.0.kwargs.metric=eval/los")
