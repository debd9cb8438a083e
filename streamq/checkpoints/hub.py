"""The Hugging Face Hub. Its client finds the user's token, endpoint and cache."""

import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from streamq.checkpoints.module_folders import module_files_among
from streamq.checkpoints.side_files import (
    CONFIG,
    INDEX,
    LARGEST_INDEX,
    TEMPLATE_FOLDERS,
    read_json_object,
    side_files_in,
)
from streamq.containers.folder import FileStat
from streamq.containers.hub_folder import HubFolder
from streamq.containers.hub_replies import Attempts, ReplyError, UnreachableError
from streamq.containers.limits import BadFileError
from streamq.containers.local_folder import LocalFolder
from streamq.errors import InputError, StreamqError
from streamq.sizes import MiB, format_size

_URL = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(/.*)?")
_LISTING_PAUSES = (0.1, 0.5)  # Few, so that a cached model starts soon without a network.
_SPARE_DISK = 64 * MiB
_DOWNLOADER = "streamq-download"


class Commit(msgspec.Struct, frozen=True):
    model: str
    commit: str


@dataclass(frozen=True)
class Found:
    commit: Commit
    files: dict[str, FileStat] | None  # None where the Hub cannot be reached.
    cached: Path | None = None  # The snapshot, if it holds every file that a conversion reads.

    def folder(self, inside: str = "") -> HubFolder:
        assert self.files is not None
        return HubFolder(self.commit.model, self.commit.commit, self.files, inside)


def _ask(model: str, revision: str | None) -> Found:
    from huggingface_hub import HfApi

    api, attempts = HfApi(), Attempts(model, revision, _LISTING_PAUSES)
    info = attempts.run(
        lambda: api.model_info(model, revision=revision, files_metadata=True, timeout=30)
    )

    def tree(version: str | None) -> list[Any]:
        return attempts.run(lambda: [*api.list_repo_tree(model, recursive=True, revision=version)])

    listed: list[Any] = info.siblings or []
    if any(file.size is None for file in listed):  # Some mirrors give sizes only in the tree.
        try:
            listed = tree(info.sha)
        except InputError:  # And some know a tree only by its branch, which must not have moved.
            listed = tree(revision)
            if attempts.run(lambda: api.model_info(model, revision=revision)).sha != info.sha:
                return _ask(model, revision)
    files = {}
    for file in listed:
        if getattr(file, "size", None) is not None:
            version = file.blob_id or str(info.sha)
            files[file.rfilename] = FileStat(file.size, f"{file.size}:{version}", version)
    return Found(Commit(model, str(info.sha)), files)


def pin_url(url: str, revision: str | None, default: str | None) -> tuple[Found, str]:
    """One commit, so that a push in mid-run changes nothing, and the path inside it."""
    match = _URL.fullmatch(url)
    if not match:
        raise InputError(f"{url} is not a model's URL. Write hf://owner/model[@revision][/folder].")
    model, own_revision, inside = match.groups()
    if own_revision and revision:
        raise InputError(f"{url} names a revision already. Leave out --revision.")
    found = _ask(model, unquote(own_revision) if own_revision else revision or default)
    return found, (inside or "").strip("/")


def look_up(model: str, revision: str | None) -> Found:
    try:
        found = _ask(model, revision)
    except UnreachableError as error:
        if (snapshot := _snapshot(model, revision)) and _has_weights(snapshot):
            return Found(Commit(model, snapshot.name), None, snapshot)
        raise StreamqError(f"{model} is not a local path. {error}") from None
    snapshot, names = _snapshot(model, found.commit.commit), list(found.files or ())
    whole = snapshot and all((snapshot / name).exists() for name in _needed(snapshot, names))
    return Found(found.commit, found.files, snapshot if whole else None)


def _snapshot(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in (CONFIG, "model.safetensors"):
        if isinstance(path := try_to_load_from_cache(model, name, revision=revision), str):
            return Path(path).parent
    return None


def _has_weights(snapshot: Path) -> bool:
    """Other tools often cache only a config."""
    return any(path.suffix in (".safetensors", ".gguf") for path in snapshot.rglob("*"))


def _needed(snapshot: Path, names: list[str]) -> list[str]:
    of_modules = module_files_among(LocalFolder(snapshot), names)
    names = [name for name in names if name.rpartition("/")[0] in ("", *TEMPLATE_FOLDERS)]
    try:
        size = (snapshot / INDEX).stat().st_size
        index = read_json_object(LocalFolder(snapshot), INDEX, size, LARGEST_INDEX)
        weights = [*index["weight_map"].values()]
    except (OSError, BadFileError, LookupError, AttributeError):
        weights = [name for name in names if name.endswith(".safetensors")]
    others = [*of_modules, *(name for name in names if name in (CONFIG, INDEX))]
    return [*map(str, weights), *others, *side_files_in(dict.fromkeys(names, FileStat(0)))]


def why_not_download(
    commit: Commit, sizes: dict[str, int], output: LocalFolder | None, output_bytes: int
) -> str | None:
    """For these files, beside an output that has yet to grow by `output_bytes`."""
    from huggingface_hub import constants, try_to_load_from_cache

    missing = [
        size
        for name, size in sizes.items()
        if not isinstance(try_to_load_from_cache(commit.model, name, revision=commit.commit), str)
    ]
    if avoids_xet() and max(missing, default=0) > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return f"it has a file of {format_size(max(missing))}, which the Hub's client cannot fetch"
    cache = LocalFolder(constants.HF_HUB_CACHE)
    beside = output_bytes if output and output.device() == cache.device() else 0
    if sum(missing) + beside + _SPARE_DISK <= (free := cache.free_bytes()):
        return None
    return (
        f"{format_size(sum(missing))} would go to {cache.locate()}, whose disk has "
        f"{format_size(free)} free"
        + (f" and also takes {format_size(beside)} of output" if beside else "")
    )


def download(commit: Commit, revision: str | None, names: list[str]) -> Path:
    """The commit that was planned, even if `revision` has moved on since."""
    path = _fetch(commit.model, commit.commit, names)
    # Offline, the cache finds a branch only if something was once fetched by its name.
    with suppress(StreamqError):
        if revision != commit.commit and _ask(commit.model, revision).commit == commit:
            _fetch(commit.model, revision, names[:1])
    return path


def _fetch(model: str, revision: str | None, names: list[str]) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch(name: str) -> Path:
        path = Attempts(model, revision).run(
            lambda: hf_hub_download(model, name, revision=revision)
        )
        return Path(path).parents[name.count("/")]

    with _client_for_downloads(), ThreadPoolExecutor(2, _DOWNLOADER) as pool:
        return list(pool.map(fetch, names))[0]  # noqa: RUF015


def avoids_xet() -> bool:
    """Its client buffers gigabytes, which would break the memory cap."""
    from huggingface_hub import constants

    return constants.HF_HUB_DISABLE_XET or "HF_HUB_DISABLE_XET" not in os.environ


@contextmanager
def _client_for_downloads() -> Iterator[None]:
    from huggingface_hub import constants, get_session

    def raise_if_limited(response: Any) -> None:  # The client would wait without a word.
        if response.status_code == 429 and threading.current_thread().name.startswith(_DOWNLOADER):
            raise ReplyError(response)

    hooks, before = get_session().event_hooks["response"], constants.HF_HUB_DISABLE_XET
    constants.HF_HUB_DISABLE_XET = avoids_xet()
    hooks.append(raise_if_limited)
    try:
        yield
    finally:
        hooks.remove(raise_if_limited)
        constants.HF_HUB_DISABLE_XET = before
