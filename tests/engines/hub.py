"""A hub on loopback with one gated model, as much of its protocol as the hub's client needs to download."""

import json
import re
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

REPO, TOKEN, COMMIT = "tests/gated", "only-for-tests", "a" * 40


@contextmanager
def gated_hub(folder):
    """Serve the folder's files to holders of the token, and yield the address."""
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    tree = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
    info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if "/resolve/" not in path:  # a gated model's listing is public
                self.answer(200, json.dumps(tree if "/tree/" in path else info).encode())
            elif self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
            elif (data := files.get(path.rpartition("/")[2])) is None:
                self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
            elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                self.answer(206, data[int(span[1]) : int(span[2]) + 1])
            else:
                self.answer(200, data)

        do_HEAD = do_GET

        def answer(self, status, data, headers=None):
            self.send_response(status)
            usual = {"Content-Length": len(data), "X-Repo-Commit": COMMIT, "ETag": sha256(data).hexdigest()}
            for name, value in (usual | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
