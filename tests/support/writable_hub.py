"""A Hub on loopback that takes uploads, with its storage on a second port."""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import re
import threading
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from support.hub import Request, _Handler, _Server, _sha1
from support.servers import serving

USER, ORG = "owner", "team"
TOKEN, READ_TOKEN = "hf_writer", "hf_reader"
_LFS_SUFFIXES = (".safetensors", ".gguf", ".bin")
_LARGEST_REGULAR = 10_000_000
_REPO = r"(?P<id>[^/]+/[^/]+)"
_MODEL, _AT = f"/api/models/{_REPO}", "(?P<revision>[^/]+)"
# The kinds of request. A handler's method has the name of each.
_ROUTES = {
    "whoami": "GET /api/whoami-v2",
    "create": "POST /api/repos/create",
    "validate": "POST /api/validate-yaml",
    "complete": "POST /api/complete_multipart",
    "listing": f"GET {_MODEL}(?:/revision/{_AT})?",
    "tree": f"GET {_MODEL}/tree/{_AT}",
    "paths": f"POST {_MODEL}/paths-info/{_AT}",
    "settings": f"PUT {_MODEL}/settings",
    "branch": f"POST {_MODEL}/branch/(?P<branch>[^/]+)",
    "unbranch": f"DELETE {_MODEL}/branch/{_AT}",
    "preupload": f"POST {_MODEL}/preupload/{_AT}",
    "commit": f"POST {_MODEL}/commit/{_AT}",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "verify": rf"POST /{_REPO}\.git/info/lfs/objects/verify",
    "resolve": f"(?:GET|HEAD) /{_REPO}/resolve/{_AT}/(?P<name>.+)",
    "put": r"PUT /storage/(?P<upload>\w+)",
    "part": r"PUT /storage/(?P<upload>\w+)/(?P<number>\d+)",
    "cdn": r"(?:GET|HEAD) /storage/(?P<oid>\w+)",
}
READS = ("whoami", "listing", "tree", "paths", "resolve", "cdn")


class Blob(NamedTuple):
    path: Path
    size: int
    sha256: str
    is_lfs: bool

    @property
    def stored(self):
        """What git holds."""
        if not self.is_lfs:
            return self.path.read_bytes()
        spec = "https://git-lfs.github.com/spec/v1"
        return f"version {spec}\noid sha256:{self.sha256}\nsize {self.size}\n".encode()

    @property
    def id(self):
        return hashlib.sha1(b"blob %d\0%b" % (len(data := self.stored), data)).hexdigest()


class Commit(NamedTuple):
    id: str
    branch: str
    summary: str
    files: dict


class Repo:
    def __init__(self, id, private):
        self.id, self.private = id, private
        self.commits, self.branches = [], {}  # The first commit is the Hub's own.
        self.objects = {}  # In LFS, by SHA-256.

    def at(self, revision):
        id = self.branches.get(revision, revision)
        return next((commit for commit in self.commits if commit.id == id), None)

    def tree(self, branch="main"):
        return {name: blob.path for name, blob in self.at(branch).files.items()}

    def commit(self, branch, summary, files):
        id = self.branches[branch] = _sha1(self.id, len(self.commits))
        self.commits.append(Commit(id, branch, summary, files))
        return id


class WritableHub:
    def __init__(self, folder):
        self.folder, self.repos, self.requests = folder, {}, []
        self.received = self.sent = 0  # Bytes of files' contents.
        self.largest_file, self.part_size = 50 * 10**9, 16 * 2**20
        self.misreported = set()  # Listings give a wrong checksum for these names.
        self.on_request = lambda kind, path: None  # Before each one is read or answered.
        self.accounts = {TOKEN: account(role="write"), READ_TOKEN: account(role="read")}
        self.failures, self.uploads = defaultdict(list), {}
        self.lock, self._numbers = threading.RLock(), itertools.count()
        (folder / "objects").mkdir(parents=True)

    def fail(self, kind, how, times=1, after=0, message="", headers=()):
        """`how` is a status, "cut" (not done), "lost" (done, with no reply) or "corrupt"."""
        assert kind in _ROUTES
        self.failures[kind] += [None] * after + [(how, message, dict(headers))] * times

    def count(self, kind):
        return sum(each.kind == kind for each in self.requests)

    def create(self, repo_id, private=False):
        repo = self.repos[repo_id] = Repo(repo_id, private)
        rules = "".join(f"*{end} filter=lfs diff=lfs merge=lfs -text\n" for end in _LFS_SUFFIXES)
        repo.commit("main", "initial commit", {".gitattributes": self.keep([rules.encode()])})
        return repo

    def push(self, repo_id, folder, private=False):
        """Adds a folder's files to main, as someone else's client would. They stay in place."""
        repo = self.repos.get(repo_id) or self.create(repo_id, private)
        files = dict(repo.at("main").files)
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            with path.open("rb") as file:
                size, sample = path.stat().st_size, file.peek(512)[:512]
                oid = hashlib.file_digest(file, "sha256").hexdigest()
            blob = Blob(path, size, oid, _goes_to_lfs(path.name, size, sample))
            files[path.relative_to(folder).as_posix()] = blob
            if blob.is_lfs:
                repo.objects[oid] = blob
        return repo.commit("main", "Push", files)

    def keep(self, chunks, is_lfs=False):
        path, hash = self.folder / "objects" / str(next(self._numbers)), hashlib.sha256()
        with path.open("wb") as file:
            for chunk in chunks:
                hash.update(chunk)
                file.write(chunk)
        return Blob(path, path.stat().st_size, hash.hexdigest(), is_lfs)

    @property
    def environment(self):
        home = self.folder / "home"
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HUGGING_FACE_HUB_TOKEN": "",
            "HUGGINGFACE_CO_STAGING": "0",
            "no_proxy": "127.0.0.1",
        }


def account(role_in_org="write", **token):
    orgs = [{"type": "org", "name": ORG, "roleInOrg": role_in_org}]
    auth = {"type": "access_token", "accessToken": token}
    return {"type": "user", "name": USER, "orgs": orgs, "auth": auth}


def _goes_to_lfs(name, size, sample):
    return name.endswith(_LFS_SUFFIXES) or size > _LARGEST_REGULAR or b"\0" in sample


@contextlib.contextmanager
def writable_hub(folder):
    """Meanwhile this process, and those that inherit its environment, use no other Hub."""
    hub = WritableHub(folder)
    with serving(_Server(hub, _Site)) as site, serving(_Server(hub, _Site)) as storage:
        hub.url, hub.storage = f"http://127.0.0.1:{site}", f"http://127.0.0.1:{storage}"
        with _client_of(hub):
            yield hub


@contextlib.contextmanager
def _client_of(hub):
    """The client reads HF_ENDPOINT and the like only once, so its constants are set too."""
    from huggingface_hub import constants, hf_api
    from huggingface_hub.utils import _http

    def refuse_others(request):
        if not str(request.url).startswith((f"{hub.url}/", f"{hub.storage}/")):
            raise SystemExit(f"{request.url} is not the test's Hub")  # No retry catches it.

    def new_client():
        client = _http.default_client_factory()
        client.event_hooks["request"].insert(0, refuse_others)
        return client

    hub.waits = []  # What would have been slept.
    clock = SimpleNamespace(
        **vars(time) | {"sleep": hub.waits.append, "monotonic": lambda: sum(hub.waits)}
    )
    patches = [
        mock.patch.dict(os.environ, hub.environment),
        mock.patch.multiple(
            constants,
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_OFFLINE=False,
            **{name: hub.environment[name] for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH")},
        ),
        mock.patch.object(hf_api.api, "endpoint", hub.url),
        mock.patch.multiple(_http, time=clock, _GLOBAL_CLIENT_FACTORY=new_client),
        mock.patch.multiple("streamq.containers.retries", time=clock, _told_until={}),
        mock.patch("streamq.containers.hub_replies.time", clock),
        mock.patch("streamq.containers.hub_folder._spools", {}),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        _http.close_session()
        stack.callback(_http.close_session)
        yield


class _Refusal(Exception):
    """A status, a message, and perhaps headers."""


class _Site(_Handler):
    def do_GET(self):
        hub = self.hub = self.server.hub
        parts = urlsplit(self.path)
        self.query = {key: values[0] for key, values in parse_qs(parts.query).items()}
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ") or None
        self.unread, self.how = int(self.headers["Content-Length"] or 0), None
        line = f"{self.command} {parts.path}"
        matches = ((kind, re.fullmatch(route, line)) for kind, route in _ROUTES.items())
        kind, match = next((each for each in matches if each[1]), ("unknown", None))
        hub.requests.append(Request(kind, parts.path, self.token))
        hub.on_request(kind, parts.path)
        if hub.failures[kind] and (failure := hub.failures[kind].pop(0)):
            self.how, message, headers = failure
        if self.how == "cut":
            self.rfile.read(min(self.unread // 2, 2**16))
            raise ConnectionAbortedError
        try:
            if isinstance(self.how, int):
                raise _Refusal(self.how, message, headers)
            if not match:
                raise _Refusal(404, "No such route")
            given = {key: unquote(value) for key, value in match.groupdict().items() if value}
            is_transfer = kind in ("put", "part", "cdn", "resolve")
            with contextlib.nullcontext() if is_transfer else hub.lock:
                self.admit(kind, given.pop("id", None), given.pop("revision", "main"))
                answer = getattr(self, kind)(**given)
            if answer is not None:
                self.reply(200, body=json.dumps(answer).encode())
        except _Refusal as refusal:
            self.refuse(*refusal.args)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def reply(self, status, headers=(), body=b"", size=None):
        for _ in self.chunks():
            pass
        if self.how == "lost":
            raise ConnectionAbortedError
        super().reply(status, headers, body, size)
        if self.command not in ("GET", "HEAD"):
            self.wfile.write(body)

    def refuse(self, status, message, headers=(), more=()):
        body = json.dumps({"error": message, **dict(more)}).encode()
        self.reply(status, {"X-Error-Message": message, **dict(headers)}, body)

    def chunks(self):
        while self.unread:
            if not (chunk := self.rfile.read(min(self.unread, 2**18))):
                raise ConnectionAbortedError
            self.unread -= len(chunk)
            yield chunk

    def body(self):
        return b"".join(self.chunks())

    def admit(self, kind, repo_id, revision):
        self.account = self.hub.accounts.get(self.token)
        if self.token and not self.account:
            raise _Refusal(401, "Invalid credentials in Authorization header")
        if not repo_id:
            return
        repo = self.repo = self.hub.repos.get(repo_id)
        if not repo or (repo.private and not self.is_member(repo_id)):
            if self.token:
                raise _Refusal(404, "Repository not found", {"X-Error-Code": "RepoNotFound"})
            raise _Refusal(401, "Invalid username or password.")
        if kind not in READS:
            self.require_writer(repo_id)
        self.revision, self.head = revision, repo.at(revision)
        if not self.head:
            raise _Refusal(404, "Invalid rev id", {"X-Error-Code": "RevisionNotFound"})

    def is_member(self, repo_id):
        return self.account and repo_id.partition("/")[0] in (USER, ORG)

    def require_writer(self, repo_id):
        if not self.account:
            raise _Refusal(401, "Invalid username or password.")
        if not self.is_member(repo_id) or self.account["auth"]["accessToken"]["role"] == "read":
            raise _Refusal(403, "You do not have the rights to write there")

    def whoami(self):
        if not self.account:
            raise _Refusal(401, "Invalid username or password.")
        return self.account

    def create(self):
        asked = json.loads(self.body())
        self.require_writer(id := f"{asked['organization'] or USER}/{asked['name']}")
        answer = {"url": f"{self.hub.url}/{id}"}
        if id in self.hub.repos:
            raise _Refusal(409, "This repository exists", {}, answer)
        self.hub.create(id, _asks_for_private(asked))
        return answer

    def settings(self):
        self.repo.private = _asks_for_private(json.loads(self.body()))
        return {}

    def validate(self):
        import yaml

        front = re.match(r"---\n(.*?)\n---", json.loads(self.body())["content"], re.DOTALL)
        try:
            yaml.safe_load(front[1] if front else "")
        except yaml.YAMLError:
            raise _Refusal(400, "", {}, {"errors": [{"message": "Invalid YAML"}]}) from None
        return {"errors": [], "warnings": []}

    def entries(self, id_key, hash_key):
        for name, blob in self.head.files.items():
            id, sha256 = blob.id, blob.sha256
            if name in self.hub.misreported:
                id, sha256 = id[::-1], sha256[::-1]
            lfs = {hash_key: sha256, "size": blob.size, "pointerSize": 134}
            yield name, {"size": blob.size, id_key: id} | ({"lfs": lfs} if blob.is_lfs else {})

    def listing(self):
        siblings = [
            {"rfilename": name} | (entry if "blobs" in self.query else {})
            for name, entry in self.entries("blobId", "sha256")
        ]
        repo = self.repo
        return {"id": repo.id, "sha": self.head.id, "private": repo.private, "siblings": siblings}

    def tree(self):
        return [{"type": "file", "path": n} | entry for n, entry in self.entries("oid", "oid")]

    def paths(self):
        names = parse_qs(self.body().decode())["paths"]
        return [entry for entry in self.tree() if entry["path"] in names]

    def branch(self, branch):
        if branch in self.repo.branches:
            raise _Refusal(409, "This branch exists")
        start = json.loads(self.body()).get("startingPoint", "main")
        self.repo.branches[branch] = self.repo.at(start).id
        return {}

    def unbranch(self):
        del self.repo.branches[self.revision]
        return {}

    def preupload(self):
        files = []
        for file in json.loads(self.body())["files"]:
            is_lfs = _goes_to_lfs(file["path"], file["size"], base64.b64decode(file["sample"]))
            mode, old = "lfs" if is_lfs else "regular", self.head.files.get(file["path"])
            oid = old and (old.sha256 if old.is_lfs else old.id)
            files += [{"path": file["path"], "uploadMode": mode, "shouldIgnore": False, "oid": oid}]
        return {"files": files}

    def batch(self):
        objects = [each | self.plan(**each) for each in json.loads(self.body())["objects"]]
        return {"transfer": "basic", "objects": objects}

    def plan(self, oid, size):
        hub = self.hub
        if oid in self.repo.objects:
            return {}
        if size > hub.largest_file:
            message = f"Maximum individual file size is {hub.largest_file} bytes"
            return {"error": {"code": 422, "message": message}}
        hub.uploads[key := _sha1(len(hub.uploads))] = self.repo, {}
        upload = {"href": (place := f"{hub.storage}/storage/{key}") + "?signature=secret"}
        if size > hub.part_size:
            numbers = range(1, -(-size // hub.part_size) + 1)
            parts = {f"{n:05}": f"{place}/{n}?signature=secret" for n in numbers}
            upload["href"] = f"{hub.url}/api/complete_multipart?upload={key}"
            upload["header"] = {"chunk_size": str(hub.part_size), **parts}
        verify = {"href": f"{hub.url}/{self.repo.id}.git/info/lfs/objects/verify"}
        return {"actions": {"upload": upload, "verify": verify}}

    def receive(self):
        if self.token or "Content-Length" not in self.headers:  # As S3 does for a signed URL.
            raise _Refusal(400, "Give a length and no token")
        for chunk in self.chunks():
            self.hub.received += len(chunk)
            yield chunk[::-1] if self.how == "corrupt" else chunk

    def put(self, upload):
        blob = self.hub.keep(self.receive(), is_lfs=True)
        self.hub.uploads[upload][0].objects[blob.sha256] = blob
        return {}

    def part(self, upload, number):
        blob = self.hub.uploads[upload][1][int(number)] = self.hub.keep(self.receive())
        self.reply(200, {"ETag": blob.sha256})

    def complete(self):
        repo, parts = self.hub.uploads[self.query["upload"]]
        asked = json.loads(self.body())
        if asked["oid"] not in repo.objects:
            named = [(part["partNumber"], part["etag"]) for part in asked["parts"]]
            if not parts or named != [(n, parts[n].sha256) for n in sorted(parts)]:
                raise _Refusal(400, "These are not the upload's parts")
            blob = self.hub.keep(_drained(parts), is_lfs=True)
            repo.objects[blob.sha256] = blob
        return {}

    def object(self, oid, size=None, **_):
        if not (blob := self.repo.objects.get(oid)) or size not in (None, blob.size):
            raise _Refusal(422, f"No object has the hash {oid} and that size")
        return blob

    def verify(self):
        self.object(**json.loads(self.body()))
        return {}

    def commit(self):
        header, *operations = map(json.loads, self.body().splitlines())
        if header["value"].get("parentCommit", self.head.id) != self.head.id:
            raise _Refusal(412, "A commit has happened since")
        files = dict(self.head.files)
        for operation in operations:
            key, value = operation["key"], operation["value"]
            if key == "lfsFile":
                files[value["path"]] = self.object(**value)
            elif key == "file":
                data = base64.b64decode(value["content"])
                self.hub.received += len(data)
                files[value["path"]] = self.hub.keep(
                    [data[::-1] if self.how == "corrupt" else data]
                )
            elif key != "deletedFile" or not files.pop(value["path"], None):
                raise _Refusal(404, "No such file", {"X-Error-Code": "EntryNotFound"})
        id = self.repo.commit(self.revision, header["value"]["summary"], files)
        return {"commitOid": id, "commitUrl": f"{self.hub.url}/{self.repo.id}/commit/{id}"}

    def resolve(self, name):
        headers = {"X-Repo-Commit": self.head.id}
        if not (blob := self.head.files.get(name)):
            raise _Refusal(404, "Entry not found", headers | {"X-Error-Code": "EntryNotFound"})
        if not blob.is_lfs:
            return self.send_file(blob.path, headers | {"ETag": f'"{blob.id}"'})
        headers |= {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": blob.size}
        place = f"{self.hub.storage}/storage/{blob.sha256}?repo={self.repo.id}"
        return self.reply(302, headers | {"Location": place})

    def cdn(self, oid):
        self.send_file(self.hub.repos[self.query["repo"]].objects[oid].path)


def _asks_for_private(settings):
    return bool(settings.get("private") or settings.get("visibility") == "private")


def _drained(parts):
    for number in sorted(parts):
        with (path := parts.pop(number).path).open("rb") as file:
            while chunk := file.read(2**18):
                yield chunk
        path.unlink()
