"""A Hub and its CDN on loopback, which reply as the Hub's documentation and client describe."""

import contextlib
import hashlib
import http.server
import json
import re
from collections import Counter
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlsplit

import generate_checkpoint

from support.servers import serving

MODEL = "owner/model"
TOKEN, OTHER_TOKEN = "hf_accepted", "hf_stranger"  # Only the first one's account may pass a gate.
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_RESOLVE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_SMALL_FILE = re.compile(r"/api/resolve-cache/models/([^/]+/[^/]+)/([^/]+)/(.+)")
_LARGE = (".safetensors", ".gguf")


class Request(NamedTuple):
    kind: str  # listing, resolve, small or cdn
    path: str
    token: str | None


class Hub:
    def __init__(self):
        self.commits, self.branches, self.requests = {}, {}, []
        self.sent = 0
        self.is_gated = self.is_private = False
        self.lists_sizes = self.lists_commits = self.redirects = True
        self.upsets = {}  # From a kind of request to the (status, headers) to answer first.
        self.keys = Counter()  # A signed URL expires when its file's key changes.
        self.cut_after = None  # The CDN breaks off after so many bytes of a reply,
        self.cut_expires = False  # and may change the key then.

    def push(self, folder, branch="main"):
        files = {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = _sha1(folder, len(self.commits))
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def count(self, kind, name=""):
        return sum(each.kind == kind and each.path.endswith(name) for each in self.requests)

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}


def generate_as_published(folder, **sizes):
    """The safetensors library stores tensors in the order of their names: 1, 10, 100, 11, 2."""
    tensors = generate_checkpoint.family_tensors
    with mock.patch.object(
        generate_checkpoint, "family_tensors", lambda *given: dict(sorted(tensors(*given).items()))
    ):
        return generate_checkpoint.generate(folder, for_gguf=True, **sizes)


def _sha1(*things):
    return hashlib.sha1(repr(things).encode()).hexdigest()


@contextlib.contextmanager
def hub_of(folder):
    hub = Hub()
    hub.push(folder)
    with serving(_Server(hub, _Site)) as site, serving(_Server(hub, _Cdn)) as cdn:
        hub.url, hub.cdn = f"http://127.0.0.1:{site}", f"http://127.0.0.1:{cdn}"
        yield hub


class _Server(http.server.ThreadingHTTPServer):
    def __init__(self, hub, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.hub = hub

    def handle_error(self, *_):
        pass


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.hub, parts = self.server.hub, urlsplit(self.path)
        self.query = {key: values[0] for key, values in parse_qs(parts.query).items()}
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ") or None
        kind = self.kind_of(parts.path)
        self.hub.requests.append(Request(kind, parts.path, self.token))
        if upsets := self.hub.upsets.get(kind):
            return self.reply(*upsets.pop(0))
        return self.answer(parts.path)

    do_HEAD = do_GET

    def reply(self, status, headers=(), body=b"", size=None):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": size or len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_file(self, path, headers=(), cut_after=None):
        size, headers = path.stat().st_size, dict(headers)
        start, stop = 0, size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, stop = int(wanted[1]), min(size, int(wanted[2] or size) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.reply(206 if wanted else 200, headers, size=stop - start)
        if self.command == "HEAD":
            return
        if cut_after and stop - start > cut_after:
            stop, self.close_connection = start + cut_after, True
            self.hub.keys[path] += self.hub.cut_expires
        with path.open("rb") as file:
            for at in range(start, stop, 2**18):
                file.seek(at)
                self.wfile.write(data := file.read(min(2**18, stop - at)))
                self.hub.sent += len(data)

    def log_message(self, *_):
        pass


class _Site(_Handler):
    def kind_of(self, path):
        return "listing" if _API.fullmatch(path) else "small" if "-cache/" in path else "resolve"

    def refuse(self, status, code, message):
        self.reply(status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}))

    def answer(self, path):
        hub, listing, small = self.hub, _API.fullmatch(path), _SMALL_FILE.fullmatch(path)
        if not (match := listing or small or _RESOLVE.fullmatch(path)):
            return self.reply(404)
        if self.token not in (None, TOKEN, OTHER_TOKEN):
            return self.refuse(401, None, "Invalid credentials in Authorization header")
        if match[1] != MODEL or (hub.is_private and self.token != TOKEN):
            if self.token:
                return self.refuse(404, "RepoNotFound", "Repository not found")
            return self.refuse(401, None, "Invalid username or password.")
        if hub.is_gated and not listing and self.token != TOKEN:  # Anyone may see the listing.
            why = "you are not in the authorized list" if self.token else "you must log in"
            return self.refuse(403 if self.token else 401, "GatedRepo", f"Restricted, and {why}.")
        revision = unquote(match[3] or "main") if listing else unquote(match[2])
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        if listing and match[2] == "tree" and revision == commit and not hub.lists_commits:
            return self.reply(404)
        if listing:
            return self.reply(200, body=json.dumps(self.listing(commit, match[2])).encode())
        if not (file := hub.commits[commit].get(name := unquote(match[3]))):
            return self.refuse(404, "EntryNotFound", "Entry not found")
        return self.resolve(commit, name, file, is_final=small or not hub.redirects)

    def listing(self, commit, view):
        files = [(n, p.stat().st_size, _sha1(p)) for n, p in self.hub.commits[commit].items()]
        if view == "tree":
            return [{"type": "file", "path": n, "size": size, "oid": id} for n, size, id in files]
        has_sizes = self.hub.lists_sizes and "blobs" in self.query
        siblings = [
            {"rfilename": name} | ({"size": size, "blobId": id} if has_sizes else {})
            for name, size, id in files
        ]
        return {"id": MODEL, "sha": commit, "siblings": siblings}

    def resolve(self, commit, name, file, is_final):
        headers, tag = {"X-Repo-Commit": commit}, f'"{_sha1(file)}"'
        if is_final:
            return self.send_file(file, headers | {"ETag": tag})
        if not name.endswith(_LARGE):
            place = f"/api/resolve-cache/models/{MODEL}/{commit}/{quote(name)}"
            return self.reply(307, headers | {"Location": place})
        # As on the Hub, a URL that was asked for with a range is signed for that range.
        signed = f"key={self.hub.keys[file]}&range={quote(self.headers['Range'] or '')}"
        headers |= {"X-Linked-Etag": tag, "X-Linked-Size": file.stat().st_size}
        place = f"{self.hub.cdn}/{commit}/{quote(name)}?{signed}"
        return self.reply(302, headers | {"Location": place})


class _Cdn(_Handler):
    def kind_of(self, path):
        return "cdn"

    def answer(self, path):
        _, commit, name = path.split("/", 2)
        file, wanted = self.hub.commits[commit][unquote(name)], self.headers["Range"]
        if (
            int(self.query["key"]) != self.hub.keys[file]
            or self.query.get("range", wanted) != wanted
        ):
            return self.reply(403)
        return self.send_file(file, (), self.hub.cut_after)
