"""`rl-launch sweep`. One test starts real processes; the others train in this one, to be quick."""

import json
import os
import shutil
import signal
from statistics import fmean, stdev

import pytest
import yaml
from typer.testing import CliRunner

from rl_core import InputError, RunError
from rl_launch import launch, load_config
from rl_launch.cli import app
from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs
from rl_launch.tools.sweep import runner
from rl_launch.tools.sweep.folder import SweepFolder
from rl_launch.tools.sweep.grid import read_grid

pytestmark = pytest.mark.usefixtures("quick_collections")

HOOKS = """
import os, signal, time

class Signals:
    def on_step_end(self, run, metrics, samples):
        if "SWEEP_PID" in os.environ and run.step == 1:
            os.kill(int(os.environ["SWEEP_PID"]), signal.SIGTERM)
            time.sleep(1)

class Scores:
    def on_evaluate(self, run, metrics, samples):
        seed = run.config.run.seed
        if seed == 3:
            raise KeyError("gone")
        run.log({"score": [1.0, float("nan"), 4.0][seed] - run.step})

    def on_step_end(self, run, metrics, samples):
        if run.config.run.seed == 2:
            run.stop()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = TinyProject(folder := tmp_path_factory.mktemp("project"))
    (folder / "hooks.py").write_text(HOOKS)
    settings = yaml.safe_load(project.config_file.read_text())
    settings["data"]["eval"] = "test.jsonl"
    settings["run"]["steps"] = 2
    project.config_file.write_text(json.dumps(settings))
    return project


@pytest.fixture
def root(tmp_path):
    return tmp_path / "sweep"


@pytest.fixture
def sweep(project, root):
    def command(*arguments, status=0, config=project.config_file):
        given = ["sweep", str(config), f"run.dir={root}", *arguments]
        result = CliRunner().invoke(app, given, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return command


def train_here(monkeypatch):
    """Returns the names of the folders that are trained."""
    names = []

    def train(self, arguments):
        config = load_config(arguments[0], arguments[1:])
        names.append(config.run.dir.rpartition("/")[2])
        try:
            launch.train(config)
        except (InputError, RunError) as error:
            return str(error)

    monkeypatch.setattr(runner._Trainer, "train", train)
    return names


@pytest.fixture
def trained(monkeypatch):
    return train_here(monkeypatch)


def finished(project, folder):
    return FinishedRun(folder, project.folder / "model")


def test_sigterm_saves_and_ends_the_sweep_whose_run_then_equals_one_alone(
    project, root, sweep, train, monkeypatch
):
    hooks = f"callbacks=[{{path: {project.folder}/hooks.py, class: Signals}}]"
    with monkeypatch.context() as patch:
        patch.setenv("SWEEP_PID", str(os.getpid()))
        stopped = sweep(hooks, "run.seed=1,2", status=128 + signal.SIGTERM)
    assert "0 of 2" in stopped.stdout and "2 unfinished" in stopped.stdout
    assert (root / "seed=1/checkpoints/step-1").is_dir() and not (root / "seed=2").exists()

    train_here(monkeypatch)
    sweep(hooks, "run.seed=1")
    assert_identical_runs(finished(project, root / "seed=1"), train(hooks, "run.seed=1"))


@pytest.mark.parametrize(
    ("status", "lines", "cause"),
    [
        (2, ["warning: a", "error: these differ:", "lr"], "these differ: lr"),
        (-9, ["step 3"], "ended by signal 9 (Killed)"),
        (1, ["Traceback", "KeyError: 1", ""], "KeyError: 1"),
        (3, [], "exit status 3"),
    ],
)
def test_a_failure_s_cause_is_the_run_s_own_message(status, lines, cause):
    assert runner._cause(status, lines) == cause


def test_a_process_that_fails_gives_its_error(tmp_path):
    assert runner._Trainer().train([str(tmp_path / "none.yaml")]).startswith("cannot read the config")


def test_a_grid_grows_without_training_anything_twice(project, root, sweep, trained):
    sweep("trainer.lr=0.05", "run.seed=0,1")
    found = json.loads(sweep("trainer.lr=0.01,5e-2", "run.seed=0,1", "--json").stdout)
    assert trained == ["seed=0", "seed=1", "lr=0.01_seed=0", "lr=0.01_seed=1"]
    assert found == json.loads((root / "sweep.json").read_text())
    assert [group["settings"] for group in found["groups"]] == [
        {"trainer.lr": "0.01"},
        {"trainer.lr": "5e-2"},
    ]
    for group, names in zip(found["groups"], (trained[2:], trained[:2]), strict=True):
        values = [finished(project, root / name).series("eval/reward")[-1] for name in names]
        assert (group["folders"], group["mean"], group["std"]) == (names, fmean(values), stdev(values))
    assert stdev(values) > 0

    text = sweep("run.seed=1,0", "trainer.lr=0.05").stdout
    numbers = " ".join(f"{value:#.4g}" for value in (fmean(values), stdev(values), *sorted(values)))
    assert text.startswith("eval/reward") and f"{numbers} 2 of 2 2" in " ".join(text.split())
    assert "list both values" in sweep("run.seed=0,1", "trainer.eps=1", status=2).stderr
    unknown = sweep("run.seed=0", "--metric", "eval/rewrd", status=2)
    assert "nearest are eval/reward" in unknown.stderr and len(trained) == 4

    longer = json.loads(sweep("trainer.lr=0.05", "run.seed=1", "run.steps=3", "--json").stdout)
    assert (trained[4:], longer["runs"][0]["step"]) == (["seed=1"], 3)


def test_runs_that_fail_stop_early_or_have_no_value_are_shown(project, root, sweep, trained):
    grid = [f"callbacks=[{{path: {project.folder}/hooks.py, class: Scores}}]", "run.seed=3,0,1,2"]
    text = " ".join(sweep(*grid, "--metric", "score", status=1).stdout.split())
    (group,) = json.loads((root / "sweep.json").read_text())["groups"]
    # The last values, though step 0 was the best: 1 - 2 steps, and 4 - 1 step.
    assert (group["counted"], group["min"], group["max"]) == (2, -1, 3)
    assert "2 of 4 1 to 2 1 failed, 1 without a finite value, 1 stopped early" in text
    assert "gone" in text.partition("seed=3 failed: ")[2]
    sweep(grid[0], "run.seed=2,3", status=1)
    assert trained[4:] == ["seed=3"]


def test_branches_of_one_checkpoint_are_swept(project, root, sweep, trained, train):
    parent = train("run.steps=1").folder
    grid = [f"run.start_from={parent}", "rollout.max_new_tokens=8,4", "--json"]
    found = json.loads(sweep(*grid).stdout)
    assert [(run["step"], run["value"]) for run in found["runs"]] == [
        (2, finished(project, root / name).series("eval/reward")[-1]) for name in trained
    ]
    shutil.rmtree(parent)
    assert (json.loads(sweep(*grid).stdout), len(trained)) == (found, 2)


def test_an_edit_during_the_sweep_ends_it(project, tmp_path):
    copy = shutil.copytree(project.folder, tmp_path / "copy")
    (point,) = read_grid(copy / "config.yaml", [])
    point.check_unedited(copy / "config.yaml")
    for name, old, new in (("rewards.py", "/ 8", "/ 9"), ("config.yaml", "0.7", "0.8")):
        (copy / name).write_text((copy / name).read_text().replace(old, new))
        with pytest.raises(InputError, match=f"{name} was edited"):
            point.check_unedited(copy / "config.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.lr=1e-6,-1"], "trainer.lr"),
        (["trainer.lrr=1,2"], "Did you mean trainer.lr?"),
        (["model.path=org/name,./nowhere"], "nowhere"),
        (["trainer.lr=1e-5,0.00001"], "trainer.lr=1e-5 and trainer.lr=0.00001 give the same run"),
        (["run.seed=0,1,0"], "run.seed is listed twice"),
        (["run.seed=0", "run.seed=1"], "run.seed is given twice"),
        (["trainer.lr=1e-6,", "1e-5"], "trainer.lr has an empty value"),
        (["data.system_prompt=Think, then answer"], "in quotes"),
        (["run={dir: a},{dir: b}"], "one folder"),
        ([f"key{n}=0,1,2,3" for n in range(500)], "over a billion runs"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(arguments, message, root, sweep):
    assert message in sweep(*arguments, status=2).stderr
    assert not root.exists()


def test_a_later_versions_folder_is_not_called_damaged(tmp_path):
    (tmp_path / "sweep-points.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="later version"), SweepFolder(tmp_path).locked():
        pass


def test_a_folder_that_is_in_use_is_refused(root, sweep):
    with SweepFolder(root).locked():
        assert "another sweep" in sweep(status=2).stderr
    (root / "run.json").touch()
    assert "holds a single run" in sweep(status=2).stderr


def placed(project, root, *arguments):
    points, folder = read_grid(project.config_file, [f"run.dir={root}", *arguments]), SweepFolder(root)
    with folder.locked():
        folder.remember(dict(zip(paths := folder.place(points), points, strict=True)))
    return points, [path.name for path in paths]


@pytest.mark.parametrize(
    ("argument", "values", "names"),
    [
        ("rollout.stop_ids=[4, 5],[6]", [[4, 5], [6]], ["stop_ids=4-5", "stop_ids=6"]),
        ("rollout.stop_ids=[4,5]", [[4, 5]], ["run"]),
        ("trainer.lr=1e-6, 1e-5", [1e-6, 1e-5], ["lr=1e-6", "lr=1e-5"]),
        ("algorithm.name=grpo,rloo", ["grpo", "rloo"], ["algorithm.name=grpo", "algorithm.name=rloo"]),
        ("model.path=org/a,org/b", ["org/a", "org/b"], ["model.path=a", "model.path=b"]),
        ("data.suffix=don't,can't", ["don't", "can't"], ["suffix=don-t", "suffix=can-t"]),
        ("data.suffix=${oc.env:UNSET_SUFFIX,x}", ["x"], ["run"]),
        (
            """data.suffix='a, b',"A, \\"b]",'../..'""",
            ["a, b", 'A, "b]', "../.."],
            ["suffix=a-b", "suffix=A-b_2", "suffix=.."],
        ),
    ],
)
def test_values_are_split_outside_brackets_and_quotes_and_name_their_folders(
    argument, values, names, project, root
):
    section, key = argument.partition("=")[0].split(".")
    points, found = placed(project, root, argument)
    assert ([point.config.model_dump(mode="json")[section][key] for point in points], found) == (
        values,
        names,
    )


def test_a_moved_project_keeps_its_runs(project, tmp_path):
    def names(folder, order):
        moved = type("Moved", (), {"config_file": folder / "config.yaml"})
        return placed(
            moved, folder / "sweep", f"data.train={','.join(f'{folder}/{n}.jsonl' for n in order)}"
        )[1]

    before = names(shutil.copytree(project.folder, tmp_path / "a"), ["train", "test"])
    assert names((tmp_path / "a").rename(tmp_path / "b"), ["test", "train"]) == before[::-1]


def test_secrets_stay_out_of_names_and_tables(root, sweep, monkeypatch):
    monkeypatch.setattr(runner._Trainer, "train", lambda *_: "no luck")
    grid = ["rewards.0.kwargs={key: sk-first},{key: sk-second}", "cluster.env.LEVEL=1,2"]
    result = sweep(*grid, "data.suffix=https://me:sk-third@localhost,plain", status=1)
    written = "".join(path.read_text() for path in root.iterdir())
    assert "sk-" not in result.stdout + result.stderr + written
    assert "kwargs=hidden-2_LEVEL=1_suffix=plain failed" in result.stdout
