"""A small Hugging Face Hub on loopback, which notes each request and the bytes that it sends."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTES = {
    "info": r"/api/models/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?",
    "tree": r"/api/models/(?P<repo>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)",
    "file": r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


def digest(data):
    return hashlib.sha1(data).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        """For each, the commit and files of each revision."""
        self.tokens = {}
        """The token that each gated repository asks for."""
        self.requests = []
        self.downloaded = []
        """The files that were asked for whole."""
        self.sent = Counter()
        self.honours_ranges = self.lists_sizes = True
        self.send_body = lambda stream, body: stream.write(body)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def publish(self, repo, files, branch="main"):
        commit = digest(repr([(name, digest(data)) for name, data in files.items()]).encode())
        self.repos.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        for route, pattern in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return self.serve(route, match)
        return self.reply(404)

    do_HEAD = do_GET

    def serve(self, route, match):
        hub, repo, revision = self.server, match["repo"], unquote(match["revision"] or "main")
        if repo not in hub.repos:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in hub.repos[repo]:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repos[repo][revision]
        if route == "info":
            siblings = [
                {"rfilename": name, "size": len(data) if hub.lists_sizes else None}
                for name, data in files.items()
            ]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if repo in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[repo]}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        return self.serve_file(unquote(match["file"]), commit, files)

    def serve_file(self, name, commit, files):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if name not in files:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data, status = files[name], 200
        headers["ETag"] = f'"{digest(data)}"'
        if self.headers["Range"] and hub.honours_ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        if self.command == "GET":
            hub.sent[name] += len(data)
            if not self.headers["Range"]:
                hub.downloaded.append(name)
        return self.reply(status, data, headers)

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.server.send_body(self.wfile, body)
