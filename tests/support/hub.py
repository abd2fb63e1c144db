"""As much of the Hub's HTTP API as reading and downloading a model takes."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c0ffee" + "0" * 34


class Hub:
    def __init__(self, repos, address="127.0.0.1"):
        """`repos` maps an id to its files' contents, or to an error code."""
        self.sent, self.commits = {}, [COMMIT]
        self.flowing = threading.Event()
        """While it is cleared, weights stop halfway."""
        self.flowing.set()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = unquote(urlparse(self.path).path)
                repo, rest = re.match(r"(?:/api/models)?/([^/]+/[^/]+)/?(.*)", path).groups()
                files = repos.get(repo, "RepoNotFound")
                kind, revision, name = [*rest.split("/", 2), "", ""][:3]
                if isinstance(files, str) or revision not in ("", "main", *hub.commits):
                    code = files if isinstance(files, str) else "RevisionNotFound"
                    return self.reply(403 if code == "GatedRepo" else 404, b"", {"X-Error-Code": code})
                commit = revision if revision in hub.commits else hub.commits[-1]
                if kind in ("tree", "paths-info"):
                    listing = [{"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in files.items()]
                    return self.reply(200, json.dumps(listing).encode())
                if kind != "resolve":
                    return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
                data, headers = files[name], {"X-Repo-Commit": commit, "ETag": digest(files[name])}
                if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    data = data[int(span[1]) : int(span[2]) + 1]
                if self.command == "GET":
                    hub.sent[name] = hub.sent.get(name, 0) + len(data)
                return self.reply(206 if span else 200, data, headers)

            do_HEAD = do_POST = do_GET

            def reply(self, status, body, headers=None):
                self.send_response(status)
                for key, value in {"Content-Length": len(body), **(headers or {})}.items():
                    self.send_header(key, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body[: len(body) // 2])
                    if self.path.endswith(".safetensors"):
                        hub.flowing.wait()
                    self.wfile.write(body[len(body) // 2 :])

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((address, 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def env(self, home):
        url = "http://{}:{}".format(*self._server.server_address)
        return {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def digest(data):
    return hashlib.sha1(data).hexdigest()
