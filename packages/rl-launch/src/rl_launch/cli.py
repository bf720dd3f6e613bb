"""The `rl-launch` command line. Exit status: 0 done, 2 bad config, data or usage, 1 a failure while running.

Each command imports its dependencies when it runs, so that `--help` loads neither pydantic nor torch.
"""

import json
import logging
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rl_core import InputError, RunError
from rl_launch.safe_text import escape_controls, redact
from rl_launch.signals import Stopped, catching_signals
from rl_launch.tools.doctor.records import DEFAULT_TIMEOUT_SECONDS, Check, CheckResult, Invariant

app = typer.Typer(
    help="DockRL: reinforcement-learning post-training of language and vision-language models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()
        # sys.stderr is looked up on each call, since the progress bar replaces it.
        print(escape_controls(redact(message)), file=sys.stderr)


def main() -> None:
    for package in ("rl_core", "rl_launch"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
    try:
        app(prog_name="rl-launch")
    except Exception:  # its message may quote a prompt or a response
        sys.exit(escape_controls(redact(traceback.format_exc().rstrip())))


ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The config, as a YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Settings that override the file, such as trainer.lr=1e-5."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]


@contextmanager
def _exit_on_error(stopped: str = "") -> Iterator[None]:
    """Print an expected error without a traceback. `stopped` is the message for a signal."""
    try:
        yield
    except InputError as error:
        _exit(f"error: {error}", 2)
    except (RunError, OSError) as error:
        _exit("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]), 1)
    except Stopped as signalled:
        _exit(stopped or str(signalled), signalled.status)


def _print_text(text: str) -> None:
    """Print text from data or a model, escaping characters that standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _exit(message: str, status: int) -> NoReturn:
    print(escape_controls(redact(message)), file=sys.stderr)
    raise typer.Exit(status)


class _DeviceChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    NPU = "npu"


class _StarterChoice(StrEnum):
    MATH = "math"
    SFT = "sft"
    AGENT = "agent"
    VISION = "vision"


InitFolder = Annotated[
    Path, typer.Argument(metavar="DIR", help="The project's folder. It is created if needed.")
]


@app.command("init")
def init_command(
    folder: InitFolder = Path(),
    starter: Annotated[_StarterChoice, typer.Option(help="The kind of project.")] = _StarterChoice.MATH,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="ID_OR_FOLDER",
            help="The model to train. The default is a small model that trains on a CPU.",
        ),
    ] = None,
    device: Annotated[
        _DeviceChoice, typer.Option(help="The kind of device. auto prefers an accelerator.")
    ] = _DeviceChoice.AUTO,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=32, help="The number of workers. The default is one per accelerator."),
    ] = None,
    memory_gib: Annotated[
        float | None, typer.Option(help="One device's memory in GiB, to fit the project to another machine.")
    ] = None,
) -> None:
    """Write a project with sample data, fitted to the model and the devices. Nothing is overwritten."""
    with _exit_on_error():
        from rl_launch.tools.init import write_project

        summary = write_project(
            folder, starter.value, model, device=device.value, workers=workers, memory_gib=memory_gib
        )
    _print_text(escape_controls(summary))


@app.command("train")
def train_command(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model. The same command resumes an unfinished run."""
    with _exit_on_error():
        from rl_launch.config import load_config
        from rl_launch.config.loading import check_paths

        loaded = load_config(config, overrides or ())
        check_paths(loaded)
        if loaded.cluster.inline:
            os.environ.update(loaded.cluster.env)  # some are read when torch is imported
        from rl_launch import launch
        from rl_launch.run.refusal import ResumeRefused

        try:
            launch.train(loaded)
        except ResumeRefused as refusal:
            raise refusal.with_command(str(config), overrides or ()) from None


EveryRow = Annotated[bool, typer.Option("--all", help="Read and score every row, however long that takes.")]
JudgeCalls = Annotated[
    int | None,
    typer.Option(
        min=0, help="The number of rows on which to test each judge and async reward. The default is 3."
    ),
]


@app.command("check")
def check_command(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: AsJson = False,
    every_row: EveryRow = False,
    judge_calls: JudgeCalls = None,
) -> None:
    """Check the config, the data and the rewards, without loading weights."""
    with _exit_on_error(), redirect_stdout(sys.stderr):  # keeps user code's output out of the report
        from rl_launch.config import load_config
        from rl_launch.config.loading import check_paths

        loaded = load_config(config, overrides or ())
        check_paths(loaded)
        os.environ.update(loaded.cluster.env)  # as in a run, where rewards see these
        from rl_launch.tools.check.output import as_object, as_text
        from rl_launch.tools.check.splits import check_run

        reports = check_run(loaded, every_row=every_row, judge_calls=judge_calls)
    if as_json:
        print(json.dumps(as_object(loaded, reports)))
    else:
        _print_text(as_text(loaded, reports))


@app.command("plan")
def plan_command(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show a run's batch sizes, placement and memory. This needs no accelerator, weights or data."""
    with _exit_on_error():
        from rl_launch.config import load_config

        given = list(overrides or ())
        loaded = load_config(config, given)
        from rl_launch.tools.plan.output import as_object, as_text
        from rl_launch.tools.plan.plan import make_plan
        from rl_launch.tools.plan.search import suggest

        plan = make_plan(loaded)
        found = as_object(plan, suggest(plan, lambda further: load_config(config, [*given, *further])))
        print(json.dumps(found, indent=2) if as_json else as_text(found))


ConfigOrRun = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a run's folder or URL.")]
EvalCheckpoint = Annotated[
    str | None,
    typer.Option(
        "--checkpoint",
        metavar="last|best|STEP|base",
        help="The weights to evaluate. base is model.path itself. The default is the last checkpoint in"
        " run.dir if that run began with model.path, and otherwise base.",
    ),
]
Against = Annotated[
    str | None,
    typer.Option(
        "--against",
        metavar="base|last|best|STEP|PATH",
        help="Compare with these weights, prompt by prompt. PATH is a run, a checkpoint or a model folder.",
    ),
]
Samples = Annotated[
    int | None,
    typer.Option(
        "--samples",
        "-k",
        metavar="K",
        min=0,
        max=2**16,
        help="Samples per prompt, besides the greedy response. The default is algorithm.samples_per_prompt.",
    ),
]
CorrectBy = Annotated[
    str | None,
    typer.Option("--correct-by", metavar="LABEL", help="The reward that says whether a response is correct."),
]
CorrectFrom = Annotated[
    float | None,
    typer.Option(
        "--correct-from",
        metavar="X",
        help="The lowest reward that counts as correct. A yes-or-no reward needs none.",
    ),
]
Responses = Annotated[
    Path | None,
    typer.Option("--responses", metavar="FILE", help="Write every response to this new JSON Lines file."),
]


@app.command("eval")
def eval_command(
    config: ConfigOrRun,
    overrides: Overrides = None,
    checkpoint: EvalCheckpoint = None,
    against: Against = None,
    samples: Samples = None,
    correct_by: CorrectBy = None,
    correct_from: CorrectFrom = None,
    responses: Responses = None,
    as_json: AsJson = False,
) -> None:
    """Score a base model, a checkpoint or an export on data.eval, or compare two of them."""
    with _exit_on_error("stopped"), _stdout_to_stderr():
        from rl_launch.tools.eval.config import load_evaluated

        loaded = load_evaluated(config, overrides or ())
        if loaded.cluster.inline:
            os.environ.update(loaded.cluster.env)  # some are read when torch is imported
        with catching_signals():
            from rl_launch.tools.eval.evaluation import evaluate
            from rl_launch.tools.eval.result import Evaluation

            result = evaluate(
                loaded,
                checkpoint,
                against=against,
                samples=samples,
                correct_by=correct_by,
                correct_from=correct_from,
                responses=responses,
            )
    _print_text(json.dumps(result) if as_json else str(Evaluation(result)))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what engines and user code print out of the result, including output from native code."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


Grid = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE,VALUE,...]...", help="Every combination of these values is a run."),
]
Metric = Annotated[
    str | None,
    typer.Option(
        metavar="KEY",
        help="The key of metrics.jsonl to tabulate. The default is the final evaluation's result.",
    ),
]


@app.command("sweep")
def sweep_command(
    config: ConfigFile, grid: Grid = None, metric: Metric = None, as_json: AsJson = False
) -> None:
    """Train a grid of settings in subfolders of run.dir, and print a table. The same command resumes."""
    with _exit_on_error():
        from rl_launch.tools.sweep.results import describe
        from rl_launch.tools.sweep.runner import sweep

        with _stdout_to_stderr():
            outcome = sweep(config, grid or (), metric)
        _print_text(json.dumps(outcome.result) if as_json else describe(outcome.result))
        if outcome.problem:
            raise outcome.problem
    raise typer.Exit(int(outcome.has_failures))


@app.command("export")
def export_command(
    run_dir: Annotated[
        str, typer.Argument(metavar="RUN_DIR", help="A run's folder or URL. It may still be training.")
    ],
    to: Annotated[str, typer.Option("--to", metavar="DIR", help="A new or empty folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Overrides, such as model.dtype, or model.path if the base model has moved.",
        ),
    ] = None,
    checkpoint: Annotated[
        str, typer.Option(metavar="last|best|STEP", help="The checkpoint to export.")
    ] = "last",
    adapter: Annotated[
        bool,
        typer.Option("--adapter", help="For a LoRA run, write the PEFT folder instead of the merged model."),
    ] = False,
) -> None:
    """Turn a checkpoint into a Hugging Face folder, on the CPU."""
    with _exit_on_error("stopped; nothing was exported"), catching_signals():
        if "://" in to:
            raise InputError("--to takes a local folder, and no URL")
        from rl_launch.run.export import export
        from rl_launch.run.remote_copy import local_run

        export(local_run(run_dir, "RUN_DIR"), Path(to), checkpoint, overrides or (), adapter=adapter)


@app.command("report")
def report_command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="Live or finished runs, or a sweep's folder.")
    ],
    to: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The file to write. The default is report.html in the run folder, or in the working"
            " directory if you name several runs.",
        ),
    ] = None,
    megabytes: Annotated[int, typer.Option(min=1, max=200, help="The page's maximum size.")] = 8,
    serve: Annotated[
        bool,
        typer.Option("--serve", help="Serve the page on this machine, with every step, and keep it live."),
    ] = False,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            help="The port for --serve. The default is 8642, or any free port if that is taken.",
        ),
    ] = None,
) -> None:
    """Write one HTML page with the curves and samples of a run, a sweep, or several runs side by side."""
    with _exit_on_error():
        from rl_launch.tools.report import open_server, write_report

        if serve and to:
            raise InputError("--to cannot be used with --serve, which writes no file")
        if serve:
            with open_server(runs, port, megabytes * 10**6) as server, suppress(KeyboardInterrupt):
                print(server.url, flush=True)
                print("Open that address in a browser. Ctrl-C stops the server.", file=sys.stderr)
                server.serve_forever()
        elif port is not None:
            raise InputError("--port needs --serve")
        else:
            path = to or (runs[0] if len(runs) == 1 else Path()) / "report.html"
            write_report(runs, path, megabytes * 10**6)
            print(escape_controls(str(path)))


DumpFolder = Annotated[
    Path, typer.Argument(help="A run folder with a probe dump, or one step's folder in it.")
]
_UNMATCHED_SHOWN = 3


@app.command("compare")
def compare_command(
    a: DumpFolder,
    b: DumpFolder,
    rtol: Annotated[
        float | None,
        typer.Option(
            min=0, help="The relative tolerance. The default is 1e-4, or 0.25 if either run used bfloat16."
        ),
    ] = None,
    atol: Annotated[
        float | None, typer.Option(min=0, help="The absolute tolerance. The default is 1e-7.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Continue after the first divergence.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find where two runs' probe dumps first diverge. The exit status is 1 if they do."""
    with _exit_on_error():
        if not all(math.isfinite(limit or 0) for limit in (rtol, atol)):
            raise InputError("--rtol and --atol must be finite")
        from rl_launch.tools.compare import compare

        found = compare(a, b, rtol=rtol, atol=atol, every=every)
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        if unmatched := found.unmatched:
            more = (
                f"; and {len(unmatched) - _UNMATCHED_SHOWN} more" if len(unmatched) > _UNMATCHED_SHOWN else ""
            )
            print(f"In one dump only, and not compared: {'; '.join(unmatched[:_UNMATCHED_SHOWN])}{more}")
        print(f"{found.agreeing} tensors agree, to {found.largest_error:.2g} of their size.")
        for number, divergence in enumerate(found.divergences):
            print(f"{'Then' if number else 'First divergence'}: {divergence}")
    raise typer.Exit(1 if found.divergences else 0)


class _DtypeChoice(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


@app.command("doctor")
def doctor_command(
    run: Annotated[
        bool,
        typer.Option("--run", help="Also check the backends' results on your devices, with a tiny model."),
    ] = False,
    device: Annotated[
        _DeviceChoice | None,
        typer.Option(help="The kind of device to check. The default is an accelerator, if there is one."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="The number of workers. The default is one per accelerator, or 2 on a CPU."),
    ] = None,
    trainer: Annotated[
        list[str] | None, typer.Option(help="Check only this trainer. May be repeated.")
    ] = None,
    rollout: Annotated[
        list[str] | None, typer.Option(help="Check only this rollout engine. May be repeated.")
    ] = None,
    check: Annotated[
        list[Invariant] | None, typer.Option(help="Run only this check. May be repeated.")
    ] = None,
    dtype: Annotated[
        list[_DtypeChoice] | None, typer.Option(help="Run in this dtype. May be repeated.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="The time limit in seconds for each check, and for each import.")
    ] = DEFAULT_TIMEOUT_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Show versions, devices, backends and incompatible packages. The exit status is 1 on any error."""
    from rl_launch.tools.doctor.runner import DoctorOptions, run_checks, select_checks
    from rl_launch.tools.doctor.survey import outcome_line, survey, survey_lines, total_line

    def say(*lines: str) -> None:
        if not as_json:
            print(*map(escape_controls, lines), sep="\n", flush=True)

    with _exit_on_error():
        chosen = {"trainer": trainer, "rollout": rollout, "check": check, "dtype": dtype}
        options = {"device": device, "workers": workers, **chosen}
        if not run and (given := [name for name, value in options.items() if value]):
            raise InputError(f"--{given[0]} takes effect only with --run")
        if not 0 < timeout <= 86400:
            raise InputError(f"--timeout must be above 0 and at most 86400 seconds, not {timeout:g}")
        found = survey(timeout)
        say(*survey_lines(found))
        results: list[tuple[Check, CheckResult]] = []
        if run:
            dtypes = [each.value for each in dtype or ()]
            doctor_options = DoctorOptions(
                (device or _DeviceChoice.AUTO).value,
                workers,
                trainer or (),
                rollout or (),
                check or (),
                dtypes,
            )
            checks = select_checks(found, doctor_options) if found.devices else []
            say(f"\nChecks ({len(checks)})")
            for result in run_checks(checks, timeout):
                results.append(result)
                say(outcome_line(*result))
            say("", total_line([outcome for _, outcome in results]))
        failures = [(one, outcome) for one, outcome in results if outcome.status == "failed"]
        healthy = found.healthy and not failures and (bool(results) or not run)
        if as_json:
            listed = [{"name": str(one), **asdict(one), **asdict(outcome)} for one, outcome in results]
            print(json.dumps({"ok": healthy, **asdict(found), "checks": listed}, indent=2))
        elif failures:
            with tempfile.NamedTemporaryFile(
                "w", prefix="dockrl-doctor-", suffix=".log", delete=False
            ) as log:
                log.writelines(f"{one}: {outcome.summary}\n{outcome.details}\n" for one, outcome in failures)
            say(f"Tracebacks and output of the failed checks: {log.name}")
    raise typer.Exit(0 if healthy else 1)


@app.command("convert-config")
def convert_config_command(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A launch script of verl, or a YAML file of verl or MindSpeed."),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARGUMENT]...", help="The script's arguments, and further overrides for verl."
        ),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A variable that the script is started with."),
    ] = None,
    npu: Annotated[bool, typer.Option("--npu", help="Also write the options that only NPUs take.")] = False,
) -> None:
    """Print a config of verl or MindSpeed-RL in this format. A script is only read, and never run."""
    with _exit_on_error():
        from rl_launch.tools.convert import convert

        converted = convert(file, arguments or (), env or (), npu=npu)
        sys.stdout.buffer.write(converted.text(file.name).encode())  # configs are UTF-8 in any locale
        for warning in converted.warnings():
            print(escape_controls(f"warning: {warning}"), file=sys.stderr)


@app.command("schema")
def schema_command() -> None:
    """Print the JSON Schema of a config, for editors. It covers the backends that are installed."""
    from rl_launch.config.json_schema import installed_plugins, schema_text

    print(schema_text(installed_plugins()), end="")
