"""`rl-launch report --serve`: the report over HTTP, on loopback. No part of a request is used as a path."""

import errno
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl

from rl_core import InputError
from rl_launch.tools.report.live import LiveReport, NotFound
from rl_launch.tools.report.logs import script_json
from rl_launch.tools.report.page import render_page

_ADDRESS, _USUAL_PORT = "127.0.0.1", 8642
# A web site can point its own name at this machine, and its pages could then read the report.
# Any port passes, since an SSH tunnel may have another one.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_log = logging.getLogger(__name__)


class ReportServer(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, report: LiveReport, port: int) -> None:
        super().__init__((_ADDRESS, port), _Handler)
        self.report = report
        self.url = f"http://{_ADDRESS}:{self.server_address[1]}/"


def open_server(given: Sequence[Path], port: int | None, max_bytes: int) -> ReportServer:
    """Without a `port` it takes the usual one, or any free one if that is busy."""
    report = LiveReport(given, max_bytes)
    try:
        return ReportServer(report, _USUAL_PORT if port is None else port)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            _log.info("Port %d is busy, so the report takes another", _USUAL_PORT)
            return ReportServer(report, 0)
        problem = f"cannot listen on port {port or _USUAL_PORT}: {error.strerror}"
        raise InputError(f"--port: {problem}. Name another port, or 0 for any free one") from None


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 60  # browsers open connections that they never use

    def handle(self) -> None:
        with suppress(ConnectionError):  # the reader has closed the page
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """The page asks every few seconds, which would fill the terminal."""

    def do_GET(self) -> None:
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            return self._refuse(HTTPStatus.FORBIDDEN, "Open the report at 127.0.0.1 or localhost.")
        path, _, query = self.path.partition("?")
        try:
            media_type, body = _answer(self.server.report, path, _Query(parse_qsl(query)))
        except NotFound:
            return self._refuse(HTTPStatus.NOT_FOUND, "The report has no such part.")
        except (InputError, OSError) as error:  # as when a run's folder has been moved
            return self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        return self._send(HTTPStatus.OK if body else HTTPStatus.NO_CONTENT, media_type, body)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "text/plain; charset=utf-8", message.encode(errors="backslashreplace"))

    def _send(self, status: HTTPStatus, media_type: str, body: bytes) -> None:
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": media_type, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class _Query(dict[str, str]):
    def __missing__(self, name: str) -> str:
        raise NotFound

    def number(self, name: str) -> int:
        if not re.fullmatch("[0-9]{1,16}", self[name]):
            raise NotFound
        return int(self[name])


def _answer(report: LiveReport, path: str, query: _Query) -> tuple[str, bytes]:
    """The media type and the body."""
    data: Mapping[str, Any] | None
    match path:
        case "/":
            return "text/html; charset=utf-8", render_page(report.overview() or {}, live=True).encode()
        case "/picture":
            return "image/jpeg", report.picture(query["run"], query["name"]) or b""
        case "/overview":
            data = report.overview(query.get("known"))
        case "/step":
            data = report.step(query["run"], query["kind"], query.number("step"))
        case "/group":
            data = report.group(query["run"], query["kind"], query.number("step"), query["id"])
        case "/search":
            before = query.number("before") if "before" in query else sys.maxsize
            data = report.search(query["run"], query.get("text", ""), query.get("key"), before)
        case _:
            raise NotFound
    return "application/json", script_json(data)
