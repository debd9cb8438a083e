"""A model's repository on the Hub. Files gather on a branch, and reach main in one commit."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from streamq.containers.hub_replies import ReplyError
from streamq.errors import InputError, StreamqError, explained_os_errors
from streamq.releases.hub_calls import AGAIN, LOG_IN, ask_hub
from streamq.sizes import MiB, format_size

if TYPE_CHECKING:
    from huggingface_hub import CommitOperationAdd, HfApi

Result = TypeVar("Result")

STAGING = "streamq-upload"
_MAIN = "main"
_FILES_PER_COMMIT = 100  # The Hub's advice, since it gives a commit 60 s.
_LARGEST_SMALL_FILE = 32 * MiB  # The Hub puts any file above 10 MB in LFS.


class Digest(msgspec.Struct, frozen=True):
    size: int
    sha256: str
    blob_ids: tuple[str, ...] = ()  # A small file's names in git, by SHA-1 and by SHA-256.


@dataclass(frozen=True)
class HubFile:
    size: int
    sha256: str | None  # Only for a file in LFS.
    blob_id: str

    def is_same(self, digest: Digest) -> bool:
        has_content = (
            self.sha256 == digest.sha256 if self.sha256 else self.blob_id in digest.blob_ids
        )
        return has_content and self.size == digest.size


@dataclass(frozen=True)
class _Revision:
    commit: str
    files: dict[str, HubFile]
    is_private: bool

    def has(self, name: str, digest: Digest) -> bool:
        return name in self.files and self.files[name].is_same(digest)


def digest_of(path: Path) -> Digest:
    return _hashed("file", path)[1]


def _hashed(name: str, path: Path) -> tuple["CommitOperationAdd", Digest]:
    """The operation keeps its hash, so that the client does not compute it again."""
    from huggingface_hub import CommitOperationAdd

    with explained_os_errors(str(path)):
        blob_ids: tuple[str, ...] = ()
        if path.stat().st_size <= _LARGEST_SMALL_FILE:
            blob = b"blob %d\0%b" % (path.stat().st_size, path.read_bytes())
            kinds = hashlib.sha1, hashlib.sha256
            blob_ids = tuple(kind(blob, usedforsecurity=False).hexdigest() for kind in kinds)
        try:
            addition = CommitOperationAdd(name, path.absolute())
        except ValueError as error:
            raise InputError(f"{path} cannot be uploaded as {name}: {error} Rename it.") from None
        info = addition.upload_info
        return addition, Digest(info.size, info.sha256.hex(), blob_ids)


class HubRepo:
    def __init__(
        self, repo_id: str, public: bool = False, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        """`advance` hears once of each byte of a local file, also if the Hub had it already."""
        self.repo_id, self._public, self._advance = repo_id, public, advance

    @property
    def url(self) -> str:
        from huggingface_hub import constants

        return f"{constants.ENDPOINT}/{self.repo_id}"

    def check(self) -> None:
        """Refuses what would stop an upload later. It changes nothing."""
        from huggingface_hub import get_token
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        try:
            validate_repo_id(self.repo_id)
            owner, _ = self.repo_id.split("/")
            validate_repo_id(owner)
        except ValueError:
            raise InputError(
                f"{self.repo_id} is not a name that the Hub allows. Write owner/name, each with "
                "at most 96 letters, digits and `-_.`, without `--` or `..`, and with no `-` or "
                "`.` at either end."
            ) from None
        if not get_token():
            raise InputError(
                f"{self.repo_id}: an upload needs a token, and you are not logged in. Run "
                "`hf auth login` or set HF_TOKEN."
            )
        if why := _why_not_writable(self.repo_id, self._run(lambda api: api.whoami())):
            raise InputError(f"{self.repo_id}: {why}.")
        if (main := self._revision(_MAIN)) and not main.is_private and not self._public:
            raise InputError(
                f"{self.repo_id} exists and is public, so anyone could read the upload. Add "
                f"--public, or make it private at {self.url}/settings."
            )

    def files(self, staged: bool = False) -> dict[str, HubFile]:
        revision = self._revision(STAGING if staged else _MAIN)
        return revision.files if revision else {}

    def head(self) -> str | None:
        main = self._revision(_MAIN)
        return main.commit if main else None

    def read(self, name: str) -> bytes | None:
        """A small file of main. The user's cache is left alone."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if not (main := self._revision(_MAIN)) or name not in main.files:
            return None
        if (size := main.files[name].size) > _LARGEST_SMALL_FILE:
            raise InputError(
                f"{self.repo_id}: {name} has {format_size(size)}, too much for such a file. "
                f"Delete it at {self.url}, then {AGAIN}."
            )
        url = hf_hub_url(self.repo_id, name, revision=main.commit)

        def fetch(api: "HfApi") -> bytes:
            reply = get_session().get(url, headers=build_hf_headers(token=api.token))
            if not reply.is_success:
                raise ReplyError(reply)
            return reply.content

        return self._run(fetch, name)

    def stage(self, files: Mapping[str, Path]) -> dict[str, Digest]:
        """Once it returns, the staging branch holds these files, and they may be deleted."""
        digests: dict[str, Digest] = {}
        names = list(files)
        for start in range(0, len(names), _FILES_PER_COMMIT):
            some = {name: files[name] for name in names[start : start + _FILES_PER_COMMIT]}
            base = self._revision(STAGING) or self._new_staging()
            wanted, additions = self._upload(some, STAGING, base)
            self._commit(STAGING, base, additions, wanted, (), "Stage files for a release")
            digests |= wanted
        return digests

    def publish(
        self, local: Mapping[str, Path], sent: Mapping[str, Digest], stale: Collection[str]
    ) -> str:
        """A name in `local` outranks the same in `sent`, and both outrank `stale`."""
        from huggingface_hub import CommitOperationCopy, CommitOperationDelete

        main, staging = self._revision(_MAIN), self._revision(STAGING)
        copies = []
        for name, digest in sent.items():
            if name in local or (main and main.has(name, digest)):
                continue
            if not (staging and staging.has(name, digest)):
                raise StreamqError(
                    f"{self.repo_id}: {name} was uploaded, but neither main nor the branch "
                    f"{STAGING} has that content now. It must be made and uploaded again."
                )
            copies.append(CommitOperationCopy(name, name, src_revision=staging.commit))
        main = main or self._new_repo()
        digests, additions = self._upload(local, _MAIN, main)
        wanted = {**sent, **digests}
        gone = sorted(name for name in main.files if name in stale and name not in wanted)
        operations = [*additions, *copies, *(CommitOperationDelete(name) for name in gone)]
        self._commit(_MAIN, main, operations, wanted, gone, "Upload with streamq")
        if self._public and main.is_private:
            self._run(lambda api: api.update_repo_settings(self.repo_id, private=False))
        return self.url

    def drop_staging(self) -> None:
        def drop(api: "HfApi") -> None:
            if self._look(STAGING, api):  # An attempt whose reply was lost may have done it.
                api.delete_branch(self.repo_id, branch=STAGING)

        self._run(drop)

    def _new_repo(self) -> _Revision:
        # Not private at first, since that would count against a much smaller quota.
        is_private = not self._public
        self._run(lambda api: api.create_repo(self.repo_id, private=is_private, exist_ok=True))
        return self._existing(_MAIN)

    def _new_staging(self) -> _Revision:
        if not self._revision(_MAIN):
            self._new_repo()
        self._run(lambda api: api.create_branch(self.repo_id, branch=STAGING, exist_ok=True))
        return self._existing(STAGING)

    def _upload(
        self, files: Mapping[str, Path], branch: str, base: _Revision
    ) -> tuple[dict[str, Digest], list["CommitOperationAdd"]]:
        """One by one. The Hub keeps each whole LFS object, and never asks for it again."""
        digests, additions = {}, []
        for name, path in files.items():
            addition, digests[name] = _hashed(name, path)
            progress = _Progress(self._advance)
            if not base.has(name, digests[name]):
                send = partial(self._send, addition, branch, progress)
                with explained_os_errors(str(path)):
                    self._run(send, name, progress.add)
                additions.append(addition)
            progress.reach(digests[name].size)
        return digests, additions

    def _send(
        self, addition: "CommitOperationAdd", branch: str, progress: "_Progress", api: "HfApi"
    ) -> None:
        progress.sent = 0
        api.preupload_lfs_files(self.repo_id, [addition], revision=branch, free_memory=False)

    def _commit(
        self,
        branch: str,
        base: _Revision,
        operations: list[Any],
        wanted: Mapping[str, Digest],
        gone: Collection[str],
        message: str,
    ) -> None:
        """On top of `base`, and confirmed by the Hub's own checksums."""
        from huggingface_hub.errors import HfHubHTTPError

        def commit(api: "HfApi") -> str:
            try:
                return api.create_commit(
                    self.repo_id,
                    operations,
                    commit_message=message,
                    revision=branch,
                    parent_commit=base.commit,
                ).oid
            except HfHubHTTPError as error:
                if error.response.status_code == 409:  # Another commit is under way.
                    raise ConnectionError("it is busy with another commit") from None
                if error.response.status_code not in (404, 412):
                    raise
                # The branch may have moved by our own commit, whose reply was lost.
                if not (now := self._look(branch, api)) or now.commit == base.commit:
                    raise
            if _fault(now, wanted, gone):
                raise StreamqError(
                    f"{self.repo_id}: something else committed to {branch} during the upload. "
                    f"See {self.url}/commits/{branch}, then {AGAIN}."
                )
            return now.commit

        with explained_os_errors(self.repo_id):
            result = self._existing(self._run(commit) if operations else branch)
        if fault := _fault(result, wanted, gone):
            raise StreamqError(f"{self.repo_id}: after the commit to {branch}, {fault}.")

    def _existing(self, revision: str) -> _Revision:
        if found := self._revision(revision):
            return found
        raise StreamqError(
            f"{self.repo_id}: the Hub does not show its revision {revision}. Check that your "
            f"token may read and write {self.url}, then {AGAIN}."
        )

    def _revision(self, revision: str) -> _Revision | None:
        return self._run(partial(self._look, revision))

    def _look(self, revision: str, api: "HfApi") -> _Revision | None:
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        try:
            info = api.model_info(self.repo_id, revision=revision, files_metadata=True)
        except (RepositoryNotFoundError, RevisionNotFoundError) as error:
            if api.token and error.response.status_code != 404:  # It is the token's fault.
                raise
            return None
        files = {}
        for file in info.siblings or ():
            if file.size is None or not file.blob_id:
                raise InputError(
                    f"{self.url} lists no checksum for {file.rfilename}, so no upload can be "
                    "confirmed. Set HF_ENDPOINT to the Hub itself, not to a mirror."
                )
            sha256 = file.lfs.sha256 if file.lfs else None
            files[file.rfilename] = HubFile(file.size, sha256, file.blob_id)
        return _Revision(str(info.sha), files, bool(info.private))

    def _run(
        self,
        action: Callable[["HfApi"], Result],
        name: str = "",
        on_part: Callable[[int], None] = lambda _: None,
    ) -> Result:
        return ask_hub(f"{self.repo_id}/{name}" if name else self.repo_id, action, on_part)


def _fault(revision: _Revision, wanted: Mapping[str, Digest], gone: Collection[str]) -> str | None:
    for name, digest in wanted.items():
        if not (file := revision.files.get(name)):
            return f"the Hub lacks {name}. If a .gitignore there matches it, mend that, and {AGAIN}"
        if not file.is_same(digest):
            return (
                f"the Hub reports another checksum for {name}: {file.sha256 or file.blob_id} "
                f"({file.size:,} bytes), where ours has the SHA-256 {digest.sha256} "
                f"({digest.size:,} bytes). Check HF_ENDPOINT and any proxy, delete that file in "
                f"the repository's storage settings, then {AGAIN}"
            )
    kept = next((name for name in gone if name in revision.files), None)
    return kept and f"the Hub still has {kept}. Delete it there, or {AGAIN}"


def _why_not_writable(repo_id: str, account: dict[str, Any]) -> str | None:
    owner, user = repo_id.partition("/")[0], account["name"]
    orgs = {org["name"].lower(): org for org in account.get("orgs", ())}
    if owner.lower() not in (user.lower(), *orgs):
        names = ", ".join([user, *(org["name"] for org in orgs.values())])
        return f"{owner} is neither you nor one of your organizations. Upload to one of: {names}"
    org = orgs.get(owner.lower(), {})
    if org.get("roleInOrg") == "read" and not org.get("resourceGroups"):
        return f"{user} may only read in {owner}. Ask one of its admins for the role `write`"
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        return f"your token is read-only. Make one that may write, and {LOG_IN}"
    if token.get("role") == "fineGrained" and not any(
        "repo.write" in scope["permissions"]
        and scope["entity"].get("name", owner).lower() in (owner.lower(), repo_id.lower())
        for scope in token.get("fineGrained", {}).get("scoped", ())
    ):
        return f"your token may not write there. Give it write access to {owner}'s repositories"
    return None


class _Progress:
    """Of one file. What is sent again after a failure is not counted again."""

    def __init__(self, advance: Callable[[int], None]) -> None:
        self._advance, self._told, self.sent = advance, 0, 0

    def add(self, size: int) -> None:
        self.sent += size
        self.reach(self.sent)

    def reach(self, total: int) -> None:
        if total > self._told:
            self._advance(total - self._told)
            self._told = total
