import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rl_core.testing import tiny_model
from rl_launch.cli import app
from rl_launch.testing import assert_same_run


@pytest.fixture
def command(project, tmp_path):
    start = ["train", str(project.config_file), f"run.dir={tmp_path / 'run'}"]
    return lambda *overrides: CliRunner().invoke(app, [*start, *overrides], catch_exceptions=False)


def test_progress_shows_the_time_left(command):
    result = command()
    assert result.exit_code == 0
    lines = [line for line in result.stdout.splitlines() if line.startswith("step")]
    assert [line.split()[1] for line in lines] == ["1/3", "2/3", "3/3"]
    assert lines[0].endswith(" left")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.lrr=1", "Did you mean trainer.lr?"),
        ("model.path=./nowhere", "model.path"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl"),
        ("data.prompt_key=question", "data.prompt_key"),
        ("data.max_prompt_tokens=2", "data.max_prompt_tokens"),
        ("rewards.0.function=nothing", "nothing"),
        ("rollout.stop_ids=[100]", "rollout.stop_ids"),
        ("run.dir=session/runtime_resources/working_dir_files/_ray_pkg_1/runs", "give an absolute path"),
        ("cluster={address: auto, resource_wait_seconds: 60, device: auto}", "set device"),
        ("cluster.device=npu", "cluster.device"),
        ("cluster.claim_prompts.update=1", "cluster.claim_prompts.update"),
        ("algorithm.loss={path: nowhere.py, function: f}", "nowhere.py"),
    ],
)
def test_bad_input_is_status_2_and_does_not_spoil_the_folder(override, message, command):
    result = command(override)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert command("run.steps=1").exit_code == 0


def test_a_function_with_other_arguments_is_refused_before_the_run(command, tmp_path):
    (tmp_path / "mine.py").write_text("def loss(new, old, advantages, factor=1): ...")
    result = command(f"algorithm.loss={{path: {tmp_path}/mine.py, function: loss, kwargs: {{factr: 2}}}}")
    assert (result.exit_code, "algorithm.loss" in result.stderr, "factr" in result.stderr) == (2, True, True)
    assert not (tmp_path / "run").exists()


def test_learned_positions_must_cover_every_prompt_and_its_response(command, tmp_path):
    model = f"model.path={tiny_model(tmp_path / 'gpt2', 'gpt2', max_position_embeddings=22).folder}"
    result = command(model, "rollout.max_new_tokens=9")  # the longest prompt has 14 tokens
    assert (result.exit_code, "model has 22 positions" in result.stderr) == (2, True)
    assert command(model, "rollout.max_new_tokens=8").exit_code == 0


def test_a_bad_row_is_named(command, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "1"}\n{"prompt": "b", "answer": \n')
    result = command(f"data.train={tmp_path / 'rows.jsonl'}")
    assert result.exit_code == 2
    assert "rows.jsonl, row 2" in result.stderr


def test_a_failure_while_running_is_status_1(command, reward):
    result = command(reward("def score(response, answer): raise KeyError('gone')"))
    assert result.exit_code == 1
    assert "KeyError: 'gone'" in result.stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_to_the_process_group_saves_and_the_same_command_goes_on(
    workers, project, train, reward, tmp_path
):
    terminating = reward(f"""
        import os, signal
        def score(response, answer):
            if "DRIVER_FILE" in os.environ and os.path.exists(os.environ["DRIVER_FILE"]):
                with open(os.environ.pop("DRIVER_FILE")) as file:
                    os.killpg(int(file.read()), {int(signal.SIGTERM)})
            return len(response)
    """)
    arguments = ["train", project.config_file, f"run.dir={tmp_path / 'run'}", terminating]
    driver = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "rl_launch",
            *arguments,
            f"cluster.workers={workers}",
            f"cluster.env.DRIVER_FILE={tmp_path / 'pid'}",
        ],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    (tmp_path / "pid").write_text(str(driver.pid))
    assert "stopped by SIGTERM after step 1" in driver.communicate()[1]
    assert driver.returncode == 128 + signal.SIGTERM
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-1"]
    assert_same_run(train(terminating, at="run"), train(terminating))
