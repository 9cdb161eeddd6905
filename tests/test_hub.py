"""Downloads, from a small hub on the loopback interface. The client reads HF_ENDPOINT on import, hence processes."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from helpers import process

from tunekit import UserError
from tunekit.hub import model_folder

COMMIT = "a" * 40
TOKEN = "hf_made_up"
FILES = {
    "config.json": b"{}",
    "model.safetensors": b"weights",
    "pytorch_model.bin": b"the same, pickled",
    "original/tokenizer.model": b"ranks",
}


class Hub(BaseHTTPRequestHandler):
    """Serves acme/open and acme/gated. As on the real hub, a gated model shows its listing but not its files."""

    def do_GET(self):
        path = urlsplit(self.path).path
        _, resolve, name = path.partition(f"/resolve/{COMMIT}/")
        if "/acme/open" not in path and "/acme/gated" not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in FILES.items()]
            self.reply(200, json.dumps(tree).encode())
        elif not resolve:
            info = {"id": "acme/open", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            self.reply(200, json.dumps(info).encode())
        elif "/gated/" in path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.reply(200, FILES[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{oid(FILES[name])}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(autouse=True)
def _hub(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.upper().startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


@pytest.fixture
def down():
    """An environment whose hub refuses connections: the port is ours, and nothing listens on it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}


def contents(folder):
    return {name: path.read_bytes() for name in FILES if (path := Path(folder, name)).exists()}


def failure(*args, **options):
    result = process(*args, **options)
    assert result.returncode == 2, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def test_download_leaves_out_pickled_weights():
    assert process("download", "acme/open").stdout == "Downloaded acme/open to open\n"
    assert contents("open") == {name: data for name, data in FILES.items() if not name.endswith(".bin")}


def test_a_gated_model_says_how_to_log_in_and_downloads_with_a_token():
    message = failure("download", "acme/gated")
    assert "acme/gated is a gated model" in message
    assert "hf auth login" in message
    options = ["--output-dir", "my model [1]", "--ignore-patterns", "*.safetensors, original/*, "]
    assert process("download", "acme/gated", "--hf-token", TOKEN, *options).returncode == 0
    assert contents("my model [1]").keys() == {"config.json", "pytorch_model.bin"}


def test_a_failed_download_is_no_success_for_a_folder_that_holds_files(down):
    Path("notes.txt").touch()
    assert "'acme/absent' is neither a folder nor a model" in failure("download", "acme/absent", "--output-dir", ".")
    assert "Could not download acme/open" in failure("download", "acme/open", "--output-dir", ".", env=down)


def test_weights_are_fetched_only_when_asked_for_and_then_serve_offline(down):
    def python(code, **options):
        command = [sys.executable, "-c", f"from tunekit.hub import *; {code}"]
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout.split()

    fetch = "print(has_weights('acme/open'), model_folder('acme/open', weights=True), has_weights('acme/open'))"
    before, folder, after = python(fetch)
    assert (before, after) == ("False", "True")
    assert contents(folder).keys() == FILES.keys() - {"pytorch_model.bin"}
    assert python(fetch, env=down) == ["True", folder, "True"]


def test_a_local_folder_wins_and_a_path_is_not_taken_for_a_hub_id():
    Path("acme/open").mkdir(parents=True)
    Path("acme/open/config.json").touch()
    assert model_folder("acme/open", weights=True) == Path("acme/open")
    with pytest.raises(UserError, match="Name the model's folder instead: acme/open"):
        model_folder("acme/open/config.json")
    with pytest.raises(UserError, match=r"no model folder '\./absent'"):
        model_folder("./absent")
