"""Fetching a model's files from a mirror of the Hub, which is a local server here."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

FIND = "from trainer.core.host.hub import find; print(find('a/b', 'optional.json', 'key'))"


@pytest.mark.parametrize(("status", "said"), [(404, "None"), (403, "could not be fetched")])
def test_only_a_file_that_a_mirror_lacks_counts_as_absent(status, said, tmp_path):
    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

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
