"""The bars of the work that Python does. tests/io/progress_display_test.cpp has their wording."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading

import pyarrow
import pytest
from chats import make_chat_model
from pyarrow import parquet
from support import command, write_shard
from turnout._helper import files, progress

ERASE = b"\r\033[K"
SCRIPT = "import sys, turnout; turnout.train(**dict(each.split('=') for each in sys.argv[1:]))"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, and holds back the weights' second half until `server.may_end`."""

    def do_HEAD(self):
        files, commit = self.server.files, "0" * 40
        if "/resolve/" in self.path:
            body = files[self.path.rpartition("/")[2]]
        elif "/tree/" in self.path:
            entries = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "someone/small", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[: len(body) // 2])
        if self.path.endswith(".safetensors"):
            self.server.may_end.wait(60)
        self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = make_chat_model(tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        server.may_end = threading.Event()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_end.set()
        server.shutdown()


@pytest.mark.lengthy
@pytest.mark.parametrize("caller", ["program", "python"])
def test_a_slow_download_has_a_bar_that_leaves_nothing_on_the_terminal(settings, hub, caller):
    data = settings["out"].with_name("a.bin")
    settings |= {"model": "someone/small", "data": write_shard(data, range(200)), "steps": 2}
    settings |= {"seq_len": 8, "val_fraction": 0}
    words = command("train", settings)
    if caller == "python":
        words = [sys.executable, "-c", SCRIPT, *(word[2:] for word in words[2:])]
    reader, terminal = os.openpty()
    shown = b""
    with subprocess.Popen(words, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while piece := os.read(reader, 4096):
                shown += piece
                if b"downloading" in shown:
                    hub.may_end.set()
    os.close(reader)
    assert process.returncode == 0, shown
    assert re.search(rb"downloading \S+  \[[# ]+\] \d+% of [\d.]+ KiB", shown)
    left = b"\n".join(line.rpartition(ERASE)[2] for line in shown.split(b"\r\n"))
    assert b"step 2/2" in left
    assert b"downloading" not in left
    assert b"\r" not in left


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_reading_records_reports_its_way_through_the_file(tmp_path, monkeypatch, name):
    records = [{"text": hashlib.sha512(bytes(i)).hexdigest() * 4} for i in range(8000)]
    path = tmp_path / name
    if name == "a.parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=500)
    else:
        with pyarrow.output_stream(path) as file:
            file.write("\n".join(map(json.dumps, records)).encode())
    reports = []
    monkeypatch.setattr(progress, "_listeners", [reports.append])
    shares = [reports[-1]["done"] / reports[-1]["total"] for _ in files.read_records(path)]
    assert reports[0]["task"] == f"tokenising {name}"
    # Readers take up to 1 MiB of text ahead.
    assert shares == pytest.approx([i / 8000 for i in range(8000)], abs=0.3)
