"""Finds the files that a source names (a folder, one file, a URL or a Hub id), or says why not."""

import itertools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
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
# What download tools add to the name of a file until it is whole.
_UNFINISHED = (".incomplete", ".part", ".partial", ".crdownload", ".download", ".tmp")
_WEIGHTS = (".safetensors", ".gguf")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_MOST_SEARCHED, _MOST_NAMED = 20, 3


@dataclass(frozen=True)
class Source:
    folder: Folder
    only_file: str | None = None
    hub_commit: hub.Commit | None = None
    needs_download: bool = False  # A Hub id that is not in the cache is planned by byte ranges.
    notes: tuple[str, ...] = ()
    on_hub: Folder | None = None  # The whole commit, of which `folder` may hold only a part.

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
        found, inside = hub.pin_url(text, revision, default_revision)
        if not inside.lower().endswith(_WEIGHT_FILES):
            return Source(found.folder(inside), hub_commit=found.commit, on_hub=found.folder())
        parent, _, name = inside.rpartition("/")
        return Source(found.folder(parent), name, found.commit, on_hub=found.folder())
    if (
        _HUB_ID.fullmatch(text)
        and not text.lower().endswith(_WEIGHT_FILES)
        and not os.path.lexists(text)
    ):
        return _on_hub(text, revision or default_revision)
    if revision is not None:
        raise InputError(f"--revision is for Hub ids, and {text} is not one. Leave it out.")
    if is_url(text):
        return _at_url(text)
    path = local_path(text)
    if path.is_dir():
        return Source(LocalFolder(path))
    if path.is_file():
        return Source(LocalFolder(path.parent), path.name)
    raise InputError(
        f"{path}: no such file or folder. Give a model's folder, a .safetensors or .gguf file, "
        "a URL, or a Hub id such as owner/model."
    )


def streamed_if_too_large(
    source: Source, names: list[str], output: Folder | None = None, output_bytes: int = 0
) -> Source:
    """A Hub id whose files cannot go to the cache is read as its hf:// URL would be."""
    assert source.hub_commit
    local = output if isinstance(output, LocalFolder) else None
    cause = hub.why_not_download(source.hub_commit, _sizes(source, names), local, output_bytes)
    if cause is None:
        return source
    note = f"Streaming {source.locate()} instead of downloading it: {cause}."
    return replace(source, needs_download=False, notes=(*source.notes, note))


def _sizes(source: Source, names: list[str]) -> dict[str, int]:
    return {name: entry.size for name in names if (entry := source.folder.stat(name))}


def download(source: Source, revision: str | None, names: list[str]) -> Source:
    assert source.hub_commit
    path = hub.download(source.hub_commit, revision, list(_sizes(source, names)))
    return Source(LocalFolder(path), hub_commit=source.hub_commit, on_hub=source.on_hub)


def _at_url(url: str) -> Source:
    address, mark, query = url.partition("?")
    if not address.lower().endswith(_WEIGHT_FILES):
        return Source(RemoteFolder(url))
    parent, _, name = address.rpartition("/")
    folder = RemoteFolder(parent + mark + query)
    return Source(folder, unquote(name) if folder.is_http else name)


def _on_hub(model: str, revision: str | None) -> Source:
    found = hub.look_up(model, revision)
    if found.files is None:
        assert found.cached
        note = f"The Hub cannot be reached; using the cached {model}."
        return Source(LocalFolder(found.cached), hub_commit=found.commit, notes=(note,))
    whole = found.folder()
    if found.cached:
        return Source(LocalFolder(found.cached), hub_commit=found.commit, on_hub=whole)
    return Source(whole, hub_commit=found.commit, needs_download=True, on_hub=whole)


def why_absent(name: str, entry: FileStat | None, listing: Collection[str]) -> str | None:
    """None where the file is there. `entry` is what the name itself leads to."""
    if entry is None:
        return "it is a link to nothing" if name in listing else _why_unlisted(name, listing)
    if entry.is_folder:
        return "it is a folder, not a file"
    if f"{name}.aria2" in listing:  # aria2 gives a file its full size first, and fills it later.
        return f"its download is unfinished, as {name}.aria2 shows"
    return None


def _why_unlisted(name: str, listing: Collection[str]) -> str:
    if unfinished := [name + ending for ending in _UNFINISHED if name + ending in listing]:
        return f"it is missing, and {unfinished[0]} is an unfinished download"
    if other := next((each for each in listing if each.lower() == name.lower()), None):
        return f"it is missing, but {other} differs only in case: rename that"
    return "it is missing"


def no_weights(source: Source, names: list[str]) -> InputError:
    """`names` are the files that were named as weights, or else all of the folder's."""
    locate = source.folder.locate
    for name in (name for name in names if not name.startswith(".")):
        stem, dot, ending = name.rpartition(".")
        if dot + ending in _UNFINISHED and stem.endswith(_WEIGHTS):
            return InputError(f"{locate(name)} is an unfinished download. Finish it first.")
        if name.lower().endswith(_WEIGHTS[0]) and not name.endswith(_WEIGHTS[0]):
            return InputError(f"{locate(name)} must end in .safetensors, in lower case. Rename it.")
    if "zarr.json" in names:
        return InputError(
            f"{source.locate()} is a zarr store. `streamq export` writes its runtime's files."
        )
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        return InputError(
            f"{locate(pickles[0])} is a pickle, and reading one can run code. Get the model's "
            "safetensors, or load it in transformers and call save_pretrained()."
        )
    if inner := list(itertools.islice(_subfolders_with_weights(source), _MOST_NAMED)):
        return InputError(
            f"{source.locate()} has no weights of its own, but has some in {', '.join(inner)}. "
            f"Give the model's own folder, such as {locate(inner[0])}."
        )
    return InputError(
        f"{source.locate()} has no .safetensors or .gguf weights. Give a model's folder, or one "
        "such file."
    )


def _subfolders_with_weights(source: Source) -> Iterator[str]:
    """Two levels down, which reaches the snapshots of a model in the Hub's cache."""
    folder = source.folder
    if source.only_file or (isinstance(folder, RemoteFolder) and folder.is_http):
        return
    waiting = [""]
    for path in itertools.islice(waiting, _MOST_SEARCHED):  # It grows on the way.
        try:
            entries = {n: entry for n, entry in folder.list(path).items() if n[:1] != "."}
        except OSError:
            continue
        if path and any(name.endswith(_WEIGHTS) for name in entries):
            yield path
        elif "/" not in path:
            waiting += [f"{path}/{n}".lstrip("/") for n, each in entries.items() if each.is_folder]
