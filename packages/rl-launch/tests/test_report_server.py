"""What `rl-launch report --serve` answers. test_report_page.py has a browser follow a live run."""

import json
import signal
import socket
import subprocess
import sys
import threading
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest
from typer.testing import CliRunner

from rl_launch.cli import app
from rl_launch.tools.report import live, open_server, server


def write_step(run, step, *samples, kind="samples"):
    (run / kind).mkdir(exist_ok=True)
    (run / kind / f"step-{step:06}.jsonl").write_text("".join(json.dumps(s) + "\n" for s in samples))


def request(url, target, host=None):
    connection = HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request("GET", target, headers={} if host is None else {"Host": host})
        answer = connection.getresponse()
        return answer.status, answer.read()
    finally:
        connection.close()


def ask(url, path, **query):
    status, body = request(url, f"/{path}?{urlencode({'run': 'run', **query})}")
    assert status == 200
    return json.loads(body)


@pytest.fixture
def run(tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "metrics.jsonl").write_text('{"step": 1, "a": 1}\n')
    (run / "config.yaml").write_text("rewards: [{kwargs: {key: hunter2}}]")
    return run


@pytest.fixture
def url(run):
    with open_server([run], 0, 10**6) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.01,)).start()
        yield serving.url
        serving.shutdown()


def test_only_the_report_is_served_and_only_under_a_loopback_name(run, url):
    (run / "media").mkdir()
    (run / "media/ab.jpg").write_bytes(picture := b"\xff\xd8 a picture")
    write_step(run, 1, {"group": 0}, kind="schedule")
    status, page = request(url, "/")
    assert url.startswith("http://127.0.0.1:") and status == 200
    assert b"rewards.0.kwargs.key" in page and b"hunter2" not in page
    assert request(url, "/picture?run=run&name=ab") == (200, picture)
    assert request(url, "/picture?run=run&name=../media/ab") == (204, b"")
    others = ["/config.yaml", "/../run/config.yaml", "/step", "/step?run=..&kind=samples&step=1"]
    others += ["/step?run=run&kind=schedule&step=1", "/step?run=run&kind=samples&step=one"]
    assert {request(url, target)[0] for target in others} == {404}
    assert {request(url, "/overview", host)[0] for host in ("localhost:9000", "127.0.0.1")} == {200}
    foreign = ("report.invalid", "localhost.report.invalid", "127.0.0.1@report.invalid", "")
    assert {request(url, target, host)[0] for host in foreign for target in ("/", "/overview")} == {403}


def test_half_written_lines_wait_and_steps_that_are_done_again_replace_the_old(run, url):
    def curve():
        return ask(url, "overview")["runs"][0]["curves"]["a"]["y"]

    version = ask(url, "overview")["version"]
    assert ask(url, "overview", known=version) is None
    with (run / "metrics.jsonl").open("a") as file:
        print('{"step": 2, "a": 2', end="", file=file, flush=True)
        assert curve() == [1]
        print("5}", file=file, flush=True)
    write_step(run, 2, {"group": 7, "response": "first" + "." * 9000})
    assert ask(url, "overview", known=version)["runs"][0]["steps"] == {"samples": [2], "evaluations": []}
    assert curve() == [1, 25]
    assert len(ask(url, "group", kind="samples", step=2, id=7)["samples"][0]["response"]) == 9005

    (run / "samples/step-000002.jsonl").unlink()
    (run / "metrics.jsonl").write_text('{"step": 1, "a": 1}\n')
    assert curve() == [1] and ask(url, "step", kind="samples", step=2)["groups"] == []
    assert ask(url, "group", kind="samples", step=2, id=7) is None
    (run / "metrics.jsonl").write_text('{"step": 1, "a": 1}\n{"step": 2, "a": 52}\n')
    write_step(run, 2, {"group": 7, "response": "second"})
    (group,) = ask(url, "step", kind="samples", step=2)["groups"]
    assert curve() == [1, 52] and group["samples"][0]["response"] == "second"

    run.rename(run.with_name("moved"))
    status, message = request(url, "/overview")
    assert status == 503 and b"is not a run folder" in message


def test_a_search_reads_whole_texts_of_every_step_in_parts(run, url, monkeypatch):
    def found(**query):
        groups, part = [], {}
        while part.get("before", 0) is not None:
            part = ask(url, "search", **query, **({"before": part["before"]} if part else {}))
            groups += part["groups"]
        return [(group["step"], group["kind"], group["id"]) for group in groups]

    monkeypatch.setattr(live, "_SEARCH_MATCHES", 1)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {"for": "owls"}}}]}
    asked = {"prompt": 'Où est\n"l\u2019ÉTÉ" (2+2)?', "answer": "4"}
    write_step(run, 1, {"group": 0, **asked}, {"group": 1, "response": f"{'.' * 9000}needle{'.' * 9000}"})
    write_step(run, 2, {"group": 2, "messages": [call]}, {"group": 3, **asked, "answer": "5"})
    write_step(run, 2, {"group": 0, **asked}, kind="evaluations")

    assert found(text='où EST "l\u2019été" (2+2)') == [
        (2, "evaluations", "0"),
        (2, "samples", "3"),
        (1, "samples", "0"),
    ]
    assert found(text="needle") == [(1, "samples", "1")] and found(text='"for": "owls"') == [
        (2, "samples", "2")
    ]
    assert found(text="group") == []
    first = ask(url, "step", kind="samples", step=1)["groups"][0]
    assert found(key=first["key"], text=first["title"]) == [(2, "evaluations", "0"), (1, "samples", "0")]


def test_a_busy_port_is_passed_over_unless_it_was_asked_for(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(server, "_USUAL_PORT", port)
        with open_server([run], None, 10**6) as serving:
            assert serving.server_address[0] == "127.0.0.1" and serving.server_address[1] != port
        result = CliRunner().invoke(app, ["report", str(run), "--serve", "--port", str(port)])
    assert result.exit_code == 2 and f"cannot listen on port {port}" in result.stderr


def test_the_command_prints_its_address_writes_nothing_and_ends_on_ctrl_c(run):
    before = sorted(run.iterdir())
    with subprocess.Popen(
        [sys.executable, "-m", "rl_launch", "report", str(run), "--serve", "--port", "0"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            assert ask(process.stdout.readline().strip(), "overview")["runs"][0]["step"] == 1
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0 and sorted(run.iterdir()) == before
