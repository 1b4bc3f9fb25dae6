"""Enough of Hugging Face for its client, on a real socket."""

import contextlib
import hashlib
import http.server
import json
import os
import threading


@contextlib.contextmanager
def hub(files, home):
    """Gives the environment of a process that uses it. Every repository holds `files`, except that
    `owner/missing` does not exist and `owner/slow` never sends one."""
    released = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if "/missing" in path:
                return self.send_error(404)
            if "/tree/" in path:
                listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
                data = json.dumps(listed).encode()
            elif "/slow/" in path:
                return released.wait(60)
            else:
                data = files.get(path.partition("/resolve/main/")[2], b"{}")
            self.send_response(200)
            self.send_header("Content-Length", len(data))
            self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(home),
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            released.set()
            server.shutdown()
