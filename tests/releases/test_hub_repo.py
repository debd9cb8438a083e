"""Uploads, against a Hub on loopback."""

import hashlib
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import constants
from support.writable_hub import ORG, READ_TOKEN, READS, TOKEN, USER, account, writable_hub

from streamq import notices
from streamq.checkpoints.hub import pin_url
from streamq.containers.folder import Span
from streamq.errors import InputError, StreamqError
from streamq.releases import hub_calls, hub_repo
from streamq.releases.hub_repo import STAGING, Digest, HubRepo, digest_of
from streamq.sizes import MiB

REPO = f"{USER}/model-4bit"
PARTED, WHOLE = "a.safetensors", "sub folder/b.gguf"
CONTENTS = {
    PARTED: random.Random(0).randbytes(25_000),
    WHOLE: random.Random(1).randbytes(3000),
    "config.json": b'{"bits": 4}',
    "empty.bin": b"",
    "README.md": b"---\nlicense: mit\n---\nA model.",
}
STAGED = (PARTED, WHOLE, "config.json")
# Requests of these kinds make up a release.
KINDS = "whoami listing create branch preupload batch part complete put verify commit validate"
KINDS = [*KINDS.split(), "paths", "resolve", "settings", "unbranch"]


@pytest.fixture
def hub(tmp_path):
    with writable_hub(tmp_path / "hub") as hub:
        hub.part_size = 10_000
        yield hub


@pytest.fixture
def files(tmp_path):
    return written(tmp_path / "out", CONTENTS)


def written(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return {name: folder / name for name in contents}


def held(hub, branch="main"):
    tree = hub.repos[REPO].tree(branch)
    return {name: path.read_bytes() for name, path in tree.items() if name != ".gitattributes"}


def branches_committed_to(hub):
    return [commit.branch for commit in hub.repos[REPO].commits[1:]]


def release(files, stale=(), **options):
    repo = HubRepo(REPO, **options)
    repo.check()
    sent = repo.stage({name: files[name] for name in STAGED})
    url = repo.publish({name: files[name] for name in files if name not in sent}, sent, stale)
    repo.drop_staging()
    return url


@pytest.mark.quick
def test_staged_files_can_be_deleted_and_reach_main_in_one_commit(hub, files):
    repo = HubRepo(REPO)
    assert (repo.files(), repo.files(True), repo.head(), repo.read("a")) == ({}, {}, None, None)
    sent = repo.stage(files)
    assert (held(hub), held(hub, STAGING)) == ({}, CONTENTS)
    assert sent == {name: digest_of(path) for name, path in files.items()}
    assert sent[WHOLE].sha256 == hashlib.sha256(CONTENTS[WHOLE]).hexdigest()
    assert all(repo.files(staged=True)[name].is_same(sent[name]) for name in sent)
    for path in files.values():
        path.unlink()
    sent = msgspec.json.decode(msgspec.json.encode(sent), type=dict[str, Digest])
    assert repo.publish({}, sent, ()) == f"{hub.url}/{REPO}"
    repo.drop_staging()
    assert held(hub) == CONTENTS
    assert branches_committed_to(hub) == [STAGING, "main"]
    assert hub.repos[REPO].branches == {"main": repo.head()}
    assert hub.repos[REPO].private
    assert (hub.count("part"), hub.count("put")) == (3, 1)


def test_an_upload_can_be_read_back_without_the_cache(hub, files):
    release(files)
    repo = HubRepo(REPO)
    assert {name: repo.read(name) for name in CONTENTS} == CONTENTS
    assert repo.read("absent") is None
    folder = pin_url(f"hf://{REPO}@{repo.head()}", None, None)[0].folder()
    assert bytes(folder.read(Span(PARTED, 20_000, 99))) == CONTENTS[PARTED][20_000:20_099]
    assert not Path(constants.HF_HUB_CACHE).exists()
    assert {each.token for each in hub.requests if "/storage/" in each.path} == {None}


def test_a_large_file_is_not_read_whole(hub, files, monkeypatch):
    release(files)
    monkeypatch.setattr(hub_repo, "_LARGEST_SMALL_FILE", 10_000)
    with pytest.raises(InputError, match=f"{PARTED} has .* too much"):
        HubRepo(REPO).read(PARTED)


def test_the_same_release_again_sends_and_commits_nothing(hub, files):
    release(files)
    received = hub.received
    release(files, stale=["absent", PARTED])
    assert (hub.received, branches_committed_to(hub)) == (received, [STAGING, "main"])


def test_a_new_release_replaces_the_old_at_once(hub, files, tmp_path):
    old = {PARTED: b"old", "old.gguf": b"x", "config.json": b'{"bits": 8}', "notes.txt": b"mine"}
    written(tmp_path / "old", old)
    hub.push(REPO, tmp_path / "old", private=True)
    seen = []
    hub.on_request = lambda *_: seen.append(held(hub))
    release(files, stale=["old.gguf"])
    assert seen[-1] == CONTENTS | {"notes.txt": b"mine"}
    assert all(state in (old, seen[-1]) for state in seen)


def release_and_open(files):
    release(files)
    HubRepo(REPO, public=True).publish(files, {}, ())


def test_a_new_repository_that_is_to_be_public_never_counts_as_private(hub, files):
    HubRepo(REPO, public=True).stage(files)
    assert not hub.repos[REPO].private and not held(hub)


def test_a_private_repository_goes_public_only_when_it_is_whole(hub, files):
    hub.create(REPO, private=True)
    seen = []
    hub.on_request = lambda kind, _: kind == "settings" and seen.append(held(hub))
    release(files, public=True)
    assert seen == [CONTENTS]
    assert not hub.repos[REPO].private


def test_publishing_needs_no_staging(hub, files):
    HubRepo(REPO).drop_staging()
    HubRepo(REPO).publish(files, {}, ())
    assert (held(hub), branches_committed_to(hub)) == (CONTENTS, ["main"])


def test_many_files_are_staged_in_several_commits(hub, files, monkeypatch):
    monkeypatch.setattr(hub_repo, "_FILES_PER_COMMIT", 3)
    assert HubRepo(REPO).stage(files).keys() == files.keys()
    assert (held(hub, STAGING), branches_committed_to(hub)) == (CONTENTS, [STAGING] * 2)


def test_progress_counts_each_byte_once_and_the_client_is_silent(hub, files, capfd, caplog):
    hub.fail("part", 403, after=1)  # An expired link, after which the file starts again.
    hub.fail("put", 503)
    hub.fail("verify", "lost", times=6)
    release(files, advance=(steps := []).append)
    assert steps[:4] == [10_000, 10_000, 5000, 3000]
    assert sum(steps) == sum(map(len, CONTENTS.values()))
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_xet_is_avoided_unless_asked_for(hub, files, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    seen = set()
    hub.on_request = lambda *_: seen.add(constants.HF_HUB_DISABLE_XET)
    release(files)
    assert (seen, constants.HF_HUB_DISABLE_XET, hub.count("part")) == ({True}, False, 3)


def scoped(name, permission):
    scope = {"entity": {"type": "user", "name": name}, "permissions": [permission]}
    return account(role="fineGrained", fineGrained={"scoped": [scope]})


@pytest.mark.parametrize(
    ("repo_id", "token", "cure"),
    [
        ("model", TOKEN, "Write owner/name"),
        (f"{USER}/a b", TOKEN, "Write owner/name"),
        (f"{USER}/a/b", TOKEN, "Write owner/name"),
        (REPO, "", "not logged in. Run `hf auth login`"),
        (REPO, "hf_revoked", "does not accept your token"),
        (REPO, READ_TOKEN, "read-only. Make one that may write"),
        (REPO, scoped(USER, "repo.content.read"), "Give it write access"),
        (REPO, scoped(ORG, "repo.write"), "Give it write access"),
        (f"{ORG}/model", account("read", role="write"), "may only read in team"),
        ("stranger/model", TOKEN, "Upload to one of: owner, team"),
        (f"{USER}/open", TOKEN, "exists and is public.*--public"),
    ],
)
def test_the_check_names_the_cure(repo_id, token, cure, hub, monkeypatch):
    hub.create(f"{USER}/open")
    if isinstance(token, dict):
        hub.accounts[TOKEN], token = token, TOKEN
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=cure):
        HubRepo(repo_id).check()
    assert not hub.waits


def test_the_check_only_reads(hub):
    hub.create(f"{USER}/open")
    HubRepo(f"{ORG.upper()}/model").check()
    hub.accounts[TOKEN] = scoped(USER, "repo.write")
    HubRepo(f"{USER}/open", public=True).check()
    assert {each.kind for each in hub.requests} <= set(READS)


@pytest.mark.parametrize("how", [503, 429, "cut", "lost"])
def test_any_request_may_fail_for_a_while(how, hub, files):
    for kind in KINDS:
        hub.fail(kind, how)
    release_and_open(files)
    # An older client does not verify an object whose upload it had to begin again.
    assert {kind for kind in KINDS if hub.failures[kind]} <= {"verify"}
    assert (held(hub), branches_committed_to(hub)) == (CONTENTS, [STAGING, "main"])
    assert ([*hub.repos[REPO].branches], hub.repos[REPO].private) == (["main"], False)


@pytest.mark.parametrize("how", [503, 429])  # After a cut, an older client restarts the file.
def test_only_the_part_that_failed_is_sent_again(how, hub, files):
    hub.fail("part", how, after=2)
    release(files)
    assert (held(hub), hub.count("part")) == (CONTENTS, 4)


@pytest.mark.parametrize("how", ["lost", 409])
def test_main_gets_one_commit_whatever_the_reply(how, hub, files, tmp_path):
    written(tmp_path / "old", {"old.gguf": b"x"})
    hub.push(REPO, tmp_path / "old", private=True)
    hub.fail("commit", how, after=1)
    release(files, stale=["old.gguf"])
    assert (held(hub), branches_committed_to(hub)) == (CONTENTS, ["main", STAGING, "main"])


def test_a_wait_for_the_limit_is_told(hub, files):
    hub.fail("batch", 429, headers={"Retry-After": "90"})
    with notices.heard_by((told := []).append):
        release(files)
    assert (told, hub.waits) == (["The Hub limits requests; waiting 91 s."], [91])


def test_a_silent_hub_is_asked_again(hub, monkeypatch):
    monkeypatch.setattr(hub_calls, "_TIMEOUT", 0.2)
    asked_again = threading.Event()
    hub.on_request = lambda *_: asked_again.set() if hub.waits else asked_again.wait(60)
    assert HubRepo(REPO).head() is None
    assert asked_again.is_set()


@pytest.mark.parametrize(
    ("kind", "how", "said", "cure"),
    [
        ("create", 403, "No rights", "may write there.*No rights"),
        ("listing", 401, "Expired", "does not accept your token"),
        ("batch", 401, "", f"{PARTED}: the Hub does not accept your token"),
        ("batch", 403, "Private repository storage limit reached", f"{PARTED}: .*is used up"),
        ("put", 413, "", f"{WHOLE} is too large.*smaller shards"),
        ("part", 403, "", f"{PARTED}: .*refuses new links too"),
        ("part", 500, "", rf"cannot be reached for .*{PARTED} \(status 500\)"),
        ("part", "corrupt", "", f"{PARTED} did not reach the Hub intact"),
        ("commit", "corrupt", "", "another checksum for config.json"),
        ("commit", "cut", "", "cannot be reached"),
        ("commit", 429, "", "still limits requests"),
        ("commit", 400, f"Not with {TOKEN}", r"\(status 400\).*Not with <token>"),
    ],
)
def test_a_lasting_failure_names_its_cause_and_can_be_mended(kind, how, said, cure, hub, files):
    hub.fail(kind, how, times=100, message=said)
    with pytest.raises(StreamqError, match=cure) as caught:
        release(files)
    assert REPO in str(caught.value) or how == 429
    assert TOKEN not in str(caught.value)
    assert "secret" not in str(caught.value)
    assert REPO not in hub.repos or not held(hub)
    hub.failures.clear()
    release(files)
    assert held(hub) == CONTENTS


def test_a_file_above_the_limit_is_refused_unsent(hub, files):
    hub.largest_file = 20_000
    with pytest.raises(StreamqError, match=f"{PARTED} is too large.*size is 20000"):
        release(files)
    assert (hub.received, hub.waits) == (0, [])


@pytest.mark.parametrize(("name", "branch"), [(PARTED, STAGING), ("README.md", "main")])
def test_another_checksum_stops_the_release(name, branch, hub, files):
    hub.create(REPO, private=True)
    hub.misreported.add(name)
    with pytest.raises(StreamqError, match=f"to {branch}, .* another checksum for {name}"):
        release(files, public=True)
    assert hub.repos[REPO].private


def test_a_refused_model_card_is_named(hub, files):
    files["README.md"].write_text("---\n[\n---\n")
    with pytest.raises(StreamqError, match=r"README\.md.*Invalid YAML"):
        release(files)
    assert (held(hub), hub.waits) == ({}, [])


def test_a_missing_local_file_is_named(hub, files):
    files[WHOLE].unlink()
    with pytest.raises(StreamqError, match=f"{WHOLE}: No such file"):
        release(files)


def test_a_sent_file_that_has_changed_on_the_hub_is_named(hub, files):
    repo = HubRepo(REPO)
    sent = repo.stage(files)
    repo.stage({WHOLE: files[PARTED]})
    with pytest.raises(StreamqError, match=f"{WHOLE} was uploaded, but neither main nor"):
        repo.publish({}, sent, ())
    assert not held(hub)


def test_a_commit_by_someone_else_is_not_overwritten(hub, files, tmp_path):
    written(tmp_path / "theirs", {"README.md": b"Theirs"})
    hub.on_request = lambda _, path: "commit/main" in path and hub.push(REPO, tmp_path / "theirs")
    with pytest.raises(StreamqError, match="something else committed to main"):
        release(files)
    assert held(hub) == {"README.md": b"Theirs"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_release_that_stopped_sends_no_whole_file_again(kind, hub, files):
    hub.fail(kind, 401, times=100)
    with pytest.raises(StreamqError):
        release_and_open(files)
    hub.failures.clear()
    release_and_open(files)
    assert (held(hub), branches_committed_to(hub)) == (CONTENTS, [STAGING, "main"])
    assert hub.count("verify") <= 2
    assert len(hub.uploads) <= 2 + {"part": 3, "put": 3, "complete": 1}.get(kind, 0)


_UPLOADER = """
import sys, tracemalloc
from pathlib import Path
from streamq.releases.hub_repo import HubRepo
repo, (first, *others) = HubRepo(sys.argv[1]), map(Path, sys.argv[2:])
repo.stage({first.name: first})
tracemalloc.start()
repo.stage({path.name: path for path in others})
print(tracemalloc.get_traced_memory()[1])
"""


def uploader(*paths):
    environment = {key: value for key, value in os.environ.items() if key != "HF_HUB_DISABLE_XET"}
    command = [sys.executable, "-c", _UPLOADER, REPO, *paths]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_a_killed_upload_goes_on_with_the_next_file(hub, files):
    paths = files["config.json"], files[WHOLE], files[PARTED]
    hub.on_request = lambda kind, _: kind == "part" and process.kill()
    process = uploader(*paths)
    process.communicate()
    assert (process.returncode, hub.count("put")) == (-9, 1)
    hub.on_request = lambda *_: None
    HubRepo(REPO).stage({path.name: path for path in paths})
    assert held(hub, STAGING) == {path.name: path.read_bytes() for path in paths}
    assert hub.count("put") == 1


def test_memory_does_not_grow_with_a_file(hub, files, tmp_path):
    hub.part_size, sizes = 40 * MiB, {"whole.gguf": 40 * MiB, "parted.gguf": 50 * MiB}
    for name, size in sizes.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    peak, errors = uploader(files[WHOLE], *(tmp_path / name for name in sizes)).communicate()
    assert not errors
    assert hub.received > sum(sizes.values())
    assert int(peak) < 16 * MiB
