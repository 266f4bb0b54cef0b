"""Fetching a model's files from a mirror of the Hub, which is a local server here."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

from trainer import InputError
from trainer.core.engine.host import hub

FIND = "from trainer.core.engine.host.hub import find; print(find('a/b', 'optional.json', 'key'))"


@pytest.mark.parametrize(
    ("status", "said"), [(404, "None"), (401, "gated"), (400, "could not be fetched")]
)
@pytest.mark.sampled(1)
def test_only_a_file_that_a_mirror_lacks_counts_as_absent(status, said, tmp_path):
    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    model = tmp_path / "hub/models--a--b"  # An earlier command has fetched its config.
    for name, text in {"refs/main": "c" * 40, f"snapshots/{'c' * 40}/config.json": "{}"}.items():
        (model / name).parent.mkdir(parents=True)
        (model / name).write_text(text)
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", FIND]
        ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        server.shutdown()
    assert said in (ended.stdout or ended.stderr)


@pytest.mark.slow
def test_a_run_records_the_commit_that_a_revision_meant_and_keeps_to_it(sh, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    model = Path("hub/models--a--b")
    for commit in ("c" * 40, "d" * 40):
        shutil.copytree(Path(__file__).parent / "llamas/llama", model / "snapshots" / commit)
    (model / "refs").mkdir()
    (model / "refs/v1").write_text("c" * 40)
    Path("t.txt").write_text("abc" * 50)
    data = {"kind": "text", "path": "t.txt", "tokenizer": "characters", "context": 4}
    named = {"kind": "llama", "hidden": None, "pretrained": "a/b", "revision": "v1"}
    sh("run", sh.recipe(data=data, model=named, task=None), "--stop-at", 0)
    (model / "refs/v1").write_text("d" * 40)
    sh("run", "r.toml", "--resume", "--stop-at", 0)
    assert f'revision = "{"c" * 40}"' in Path("runs/r/recipe.toml").read_text()


def test_offline_a_chat_template_that_may_exist_is_not_passed_over(sh, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    model = Path("hub/models--a--b")
    snapshot = model / "snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    asked = f"a/b@{snapshot.name}", "chat_template.jinja", "data.tokenizer"
    with pytest.raises(InputError, match=f"chat_template.jinja.*data.tokenizer = .*{snapshot}"):
        hub.find(*asked, matters=True)
    entries = {"config.json": TreeCacheEntry(size=2, blob_id="d" * 40)}
    write_tree_cache(str(model.absolute()), snapshot.name, entries)  # As `hf download` does.
    assert hub.find(*asked, matters=True) is None
