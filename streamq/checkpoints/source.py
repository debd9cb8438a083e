"""Finds the files that a source argument names: a folder, one file, a URL or a Hub id."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from streamq.checkpoints import hub
from streamq.checkpoints.side_files import TEMPLATE_FOLDERS, USUAL_NAMES
from streamq.containers.folder import FileStat, Folder
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, is_url, local_path
from streamq.containers.remote_folder import RefusedError, RemoteFolder
from streamq.errors import InputError

_WEIGHT_FILES = (".safetensors", ".gguf")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


@dataclass(frozen=True)
class Source:
    folder: Folder
    only_file: str | None = None
    hub_commit: hub.Commit | None = None
    needs_download: bool = False  # A Hub id that is not in the cache is planned by byte ranges.
    notes: tuple[str, ...] = ()

    def locate(self) -> str:
        if self.hub_commit and not self.only_file:
            return self.hub_commit.model
        return self.folder.locate(self.only_file or "")

    def listing(self) -> dict[str, FileStat]:
        if isinstance(self.folder, RemoteFolder) and self.folder.is_http:
            return self._probe()
        entries = self.folder.list()
        for subfolder in TEMPLATE_FOLDERS:
            if subfolder in entries and entries.pop(subfolder).is_folder:
                inside = self.folder.list(subfolder)
                entries |= {f"{subfolder}/{name}": entry for name, entry in inside.items()}
        return entries

    def _probe(self) -> dict[str, FileStat]:
        entries, refusals = {}, []
        for name in USUAL_NAMES:
            try:
                if entry := self.folder.stat(name):
                    entries[name] = entry
            except RefusedError as refusal:  # Buckets and signed URLs forbid what is not there.
                refusals.append(refusal)
        if refusals and not entries and not self.only_file:
            raise refusals[0]
        return entries


def find_source(
    location: Location, revision: str | None = None, default_revision: str | None = None
) -> Source:
    text = os.fspath(location)
    if text.startswith("hf://"):
        url, commit = hub.pin_url(text, revision, default_revision)
        return _at_url(url, commit)
    if (
        _HUB_ID.fullmatch(text)
        and not text.lower().endswith(_WEIGHT_FILES)
        and not os.path.lexists(text)
    ):
        return _on_hub(text, revision or default_revision)
    if revision is not None:
        raise InputError(f"--revision is for Hub ids, and {text} is not one. Leave it out.")
    if is_url(text):
        return _at_url(text, None)
    path = local_path(text)
    if path.is_dir():
        return Source(LocalFolder(path))
    if path.is_file():
        return Source(LocalFolder(path.parent), path.name)
    raise InputError(
        f"{path}: no such file or folder. Give a model's folder, a .safetensors or .gguf file, "
        "a URL, or a Hub id such as owner/model."
    )


def download(source: Source, revision: str | None, names: list[str]) -> Source:
    assert source.hub_commit
    path = hub.download(source.hub_commit, revision, names)
    return Source(LocalFolder(path), hub_commit=source.hub_commit)


def _at_url(url: str, commit: hub.Commit | None) -> Source:
    address, mark, query = url.partition("?")
    if not address.lower().endswith(_WEIGHT_FILES):
        return Source(RemoteFolder(url), hub_commit=commit)
    parent, _, name = address.rpartition("/")
    folder = RemoteFolder(parent + mark + query)
    return Source(folder, unquote(name) if folder.is_http else name, commit)


def _on_hub(model: str, revision: str | None) -> Source:
    found = hub.look_up(model, revision)
    notes = () if found.online else (f"The Hub cannot be reached; using the cached {model}.",)
    if found.cached:
        return Source(LocalFolder(found.cached), hub_commit=found.commit, notes=notes)
    remote = RemoteFolder(f"hf://{model}@{found.commit.commit}")
    return Source(remote, hub_commit=found.commit, needs_download=True)
