"""What the Hub answers about a model, through its own client and a server on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download

from rl_core import InputError
from rl_core.config import ModelConfig
from rl_core.model import hub_commit, local_folder

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "misspelt" in self.path:
            self.answer(401, {"error": "Invalid username or password."})
        elif "/revision/" in self.path and not self.path.partition("?")[0].endswith(("main", "v2", COMMIT)):
            self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in self.path:
            self.answer(200, [{"type": "file", "path": "config.json", "size": 2, "oid": "d" * 40}])
        elif self.path.startswith("/api/"):
            self.answer(200, {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]})
        elif "gated" in self.path:
            self.answer(401, {}, {"X-Error-Code": "GatedRepo"})
        else:
            self.answer(200, {}, {"X-Repo-Commit": COMMIT, "ETag": f'"{"d" * 40}"'})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(
            "huggingface_hub.snapshot_download", lambda *a, **k: snapshot_download(*a, **k, **here)
        )
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "owner/gated"}, "owner/gated is gated. Ask for access .* HF_TOKEN"),
        ({"path": "owner/misspelt"}, "the Hub has no model of that name .* Check the spelling.* HF_TOKEN"),
        (
            {"path": "owner/open", "revision": "v3"},
            "model.revision: owner/open has no branch, tag or commit v3",
        ),
    ],
)
def test_a_model_that_cannot_be_had_says_why(settings, message, hub):
    with pytest.raises(InputError, match=message):
        local_folder(ModelConfig(**settings))


def test_a_revision_comes_to_a_commit(hub):
    model = ModelConfig(path="owner/open", revision="v2")
    assert hub_commit(model, local_folder(model)) == COMMIT


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(InputError, match=r"model\.revision takes effect only on a Hub model"):
        local_folder(ModelConfig(path=str(tmp_path), revision="v2"))
