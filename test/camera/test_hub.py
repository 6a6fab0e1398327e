"""Download of DETR from a local mock of the Hugging Face Hub."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from calib_perception.camera.detr_model import REPOSITORY, REVISION


@pytest.fixture
def hub_server():
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.paths.append(self.path)
            self.send_response(200)
            for header in (("X-Repo-Commit", REVISION), ("ETag", '"a"'), ("Content-Length", "7")):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_large_timeouts_are_bounded_and_a_cached_model_needs_no_request(hub_server, tmp_path):
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": str(10**12),
        "HF_HUB_DOWNLOAD_TIMEOUT": str(10**12),
        "NO_PROXY": "127.0.0.1",
    }
    script = """
from calib_perception.camera.detr_model import download_weights
print(download_weights().read_text())
"""
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=environment) == b"weights\n"
    assert f"/{REPOSITORY}/resolve/{REVISION}/model.safetensors" in hub_server.paths
    hub_server.paths.clear()
    assert subprocess.check_output(command, env=environment) == b"weights\n"
    assert hub_server.paths == []
