import hashlib
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests import tiny

CONTENT = b"the weights"
DOWNLOAD_SCRIPT = (
    "from fewsight.features.weights import resolve_weights_file\n"
    "print(resolve_weights_file('a/b', None, 'key'))"
)


class MirrorHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("ETag", hashlib.sha256(CONTENT).hexdigest())
        self.send_header("X-Repo-Commit", 40 * "a")
        self.send_header("Content-Length", len(CONTENT))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)


@pytest.mark.slow
def test_download_from_mirror_succeeds_with_very_long_timeout(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://localhost:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
        output = tiny.run_process(tmp_path, sys.executable, "-c", DOWNLOAD_SCRIPT, env=env)
        server.shutdown()
    assert Path(output.splitlines()[-1]).read_bytes() == CONTENT
