"""Model ids, against a stand-in for the Hugging Face Hub on loopback."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from commands import MATRIX, write, write_shards
from helpers import run
from numpy.testing import assert_array_equal

import pyembed as pe

pytestmark = pytest.mark.slow

ERRORS = {"private": (401, "RepoNotFound"), "gated": (403, "GatedRepo"), "gone": (404, "")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        model, _, name = self.path.removeprefix("/org/").partition("/resolve/")
        revision, _, name = name.partition("/")
        # The model "pushed" has a new commit as soon as its first shard has been fetched.
        is_new = revision == "main" and model == "pushed" and Path("fetched").exists()
        path = Path("hub", "new" if is_new else model, name)
        body = path.read_bytes() if path.is_file() else b""
        status, code = ERRORS.get(model, (200, "") if body else (404, "EntryNotFound"))
        if model == "failing" and name == "adapter_config.json":
            status, code = 503, ""
        if name == "a.safetensors" and self.command == "GET":
            Path("fetched").touch()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "ab"[is_new] * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def quantize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }

        def command(model, dest="out", **more):
            arguments = "quantize", f"org/{model}", dest, "--format", "fp32"
            return run(sys.executable, "-m", "pyembed", *arguments, check=False, **settings, **more)

        yield command
        server.shutdown()


def test_only_the_needed_shard_is_fetched_and_the_cache_is_safe(quantize):
    write({"hub/m/modules.json": [{"path": "0_Transformer"}]})
    write_shards("hub/m/0_Transformer", a={"wte.weight": MATRIX}, b={"head.weight": MATRIX})
    for more in {}, {"HF_HUB_OFFLINE": "1"}:
        assert quantize("m", **more).returncode == 0
        assert_array_equal(pe.load("out")["wte.weight"].dequantize(), MATRIX)
        Path("out").unlink()
    (shard,) = Path("cache").glob("*/snapshots/*/*/*.safetensors")
    assert "no table file" in quantize("m", shard.resolve()).stderr


def test_a_push_between_two_shards_is_not_seen(quantize):
    for model, values in ("pushed", MATRIX), ("new", -MATRIX):
        write_shards(f"hub/{model}", a={"user_emb": values}, b={"item_emb": values})
    assert quantize("pushed").returncode == 0
    assert_array_equal(list(map(np.asarray, pe.load("out").values())), [MATRIX, MATRIX])


def test_a_file_that_the_hub_fails_to_give_is_not_absent(quantize):
    write({"hub/failing/model.safetensors": {"wte.weight": MATRIX}})
    assert "failed to give adapter_config.json of org/failing (503)" in quantize("failing").stderr


@pytest.mark.parametrize(
    ("model", "more", "advice"),
    [
        ("private", {}, "hf auth login"),
        ("gated", {}, "accept its terms"),
        ("gone", {}, "check the spelling"),
        ("empty", {}, "no model.safetensors"),
        ("uncached", {"HF_HUB_OFFLINE": "1"}, "cannot be reached"),
    ],
)
def test_a_failure_says_what_to_do(quantize, model, more, advice):
    (line,) = quantize(model, **more).stderr.splitlines()
    assert f"org/{model}" in line
    assert advice in line
