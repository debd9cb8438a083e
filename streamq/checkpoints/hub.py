"""The Hugging Face Hub. Its client finds the user's token, endpoint and cache."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from urllib.parse import unquote

import msgspec

from streamq.checkpoints.side_files import CONFIG, INDEX, TEMPLATE_FOLDERS, side_files_in
from streamq.containers.folder import FileStat
from streamq.errors import InputError, StreamqError

_URL = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(/.*)?")


class Commit(msgspec.Struct, frozen=True):
    model: str
    commit: str


@dataclass(frozen=True)
class Found:
    commit: Commit
    cached: Path | None  # The snapshot, if it holds every file that a conversion reads.
    online: bool = True


class _UnreachableError(StreamqError):
    pass


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        raise InputError(f"{model} has no revision {revision}. Check --revision.") from None
    except Exception as error:  # The client's transport errors share no base class.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"{model} is not a local path, and the Hub has no such model"
                f"{f' at {revision}' if revision else ''} that you may read. Check the spelling. "
                "For a private or gated model, accept its terms and run `hf auth login`."
            ) from None
        if isinstance(error, OSError) and error.filename:
            raise
        raise _UnreachableError(
            f"{model} is not a local path, and the Hub cannot be reached ({error}). "
            "Check the path or the connection, then run the same command again."
        ) from None


def _ask(model: str, revision: str | None) -> tuple[Commit, list[str]]:
    from huggingface_hub import HfApi

    with _explained(model, revision):
        info = HfApi().model_info(model, revision=revision, timeout=30)
    return Commit(model, str(info.sha)), [file.rfilename for file in info.siblings or []]


def pin_url(url: str, revision: str | None, default: str | None) -> tuple[str, Commit]:
    """Fix an hf:// URL to one commit, so that a push in mid-run changes nothing."""
    match = _URL.fullmatch(url)
    if not match:
        raise InputError(f"{url} is not a model's URL. Write hf://owner/model[@revision][/folder].")
    model, own_revision, inside = match.groups()
    if own_revision and revision:
        raise InputError(f"{url} names a revision already. Leave out --revision.")
    commit, _ = _ask(model, unquote(own_revision) if own_revision else revision or default)
    return f"hf://{model}@{commit.commit}{inside or ''}", commit


def look_up(model: str, revision: str | None) -> Found:
    try:
        commit, names = _ask(model, revision)
    except _UnreachableError:
        if snapshot := _snapshot(model, revision):
            return Found(Commit(model, snapshot.name), snapshot, online=False)
        raise
    snapshot = _snapshot(model, commit.commit)
    whole = snapshot and all((snapshot / name).exists() for name in _needed(snapshot, names))
    return Found(commit, snapshot if whole else None)


def _snapshot(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in (CONFIG, "model.safetensors"):
        if isinstance(path := try_to_load_from_cache(model, name, revision=revision), str):
            return Path(path).parent
    return None


def _needed(snapshot: Path, names: list[str]) -> list[str]:
    names = [name for name in names if name.rpartition("/")[0] in ("", *TEMPLATE_FOLDERS)]
    try:
        weights = [*json.loads((snapshot / INDEX).read_bytes())["weight_map"].values()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        weights = [name for name in names if name.endswith(".safetensors")]
    others = [name for name in names if name in (CONFIG, INDEX)]
    return [*map(str, weights), *others, *side_files_in(dict.fromkeys(names, FileStat(0)))]


def download(commit: Commit, revision: str | None, names: list[str]) -> Path:
    """The commit that was planned, even if `revision` has moved on since."""
    path = _fetch(commit.model, commit.commit, names)
    # Offline, the cache finds a branch only if something was once fetched by its name.
    with suppress(StreamqError):
        if revision != commit.commit and _ask(commit.model, revision)[0] == commit:
            _fetch(commit.model, revision, [CONFIG])
    return path


def _fetch(model: str, revision: str | None, names: list[str]) -> Path:
    from huggingface_hub import constants, snapshot_download

    # The Xet client buffers gigabytes, which would break the memory cap.
    before = constants.HF_HUB_DISABLE_XET
    constants.HF_HUB_DISABLE_XET = before or "HF_HUB_DISABLE_XET" not in os.environ
    try:
        with _explained(model, revision):
            patterns = [escape(name) for name in names]
            path = snapshot_download(
                model, revision=revision, allow_patterns=patterns, max_workers=2
            )
    finally:
        constants.HF_HUB_DISABLE_XET = before
    return Path(path)
