"""The folders in which a sentence-transformers model keeps its pooling and its last layers."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from streamq.checkpoints.side_files import CONFIG, MODULES, TEMPLATE_FOLDERS, side_files_in
from streamq.containers.folder import FileStat, Folder, Span, is_safe_name
from streamq.containers.limits import JSON_ERRORS
from streamq.containers.local_folder import LocalFolder
from streamq.containers.remote_folder import RefusedError, RemoteFolder
from streamq.sizes import MiB

_WEIGHTS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_LARGEST_LIST, _LARGEST_WEIGHTS, _MOST_MODULES = MiB, 128 * MiB, 64


class _Module(msgspec.Struct):
    path: str = ""
    type: str = ""


class ModuleFolders(NamedTuple):
    files: dict[str, FileStat]  # Those that travel with the model.
    gaps: tuple[str, ...]  # What sentence-transformers would miss in a copy of them.


def read_module_folders(folder: Folder, listing: Collection[str]) -> ModuleFolders:
    if MODULES not in listing:
        return ModuleFolders({}, ())
    if (modules := _modules(folder)) is None:
        return ModuleFolders({}, (f"it is not a list of at most {_MOST_MODULES} modules",))
    files: dict[str, FileStat] = {}
    gaps = []
    for module in modules:
        if not _is_inside(folder, module.path):
            gaps.append(f"{module.path:.200} is not a folder directly in the model's own")
            continue
        entries = _entries(folder, module.path, listing)
        carried = _carried(entries)
        files |= {f"{module.path}/{name}": entry for name, entry in carried.items()}
        gaps += _gaps(module, entries, carried)
    return ModuleFolders(files, tuple(gaps))


def module_files_among(folder: Folder, names: Iterable[str]) -> list[str]:
    """Of a repository's files, by the modules.json that `folder` has of it."""
    paths = {module.path for module in _modules(folder) or ()}
    places = (name.partition("/") for name in names)
    return [f"{p}/{own}" for p, _, own in places if p in paths and _carried({own: FileStat(0)})]


def is_module_file(side_file: str) -> bool:
    return side_file.rpartition("/")[0] not in ("", *TEMPLATE_FOLDERS)


def _modules(folder: Folder) -> list[_Module] | None:
    """Those that have a folder of their own, or None if the file is unusable."""
    entry = folder.stat(MODULES)
    if not entry or entry.is_folder or not 0 < entry.size <= _LARGEST_LIST:
        return None
    data = folder.read(Span(MODULES, 0, entry.size)).tobytes().removeprefix(b"\xef\xbb\xbf")
    try:
        modules = msgspec.json.decode(data, type=list[_Module])
    except JSON_ERRORS:
        return None
    for module in modules:
        module.path = module.path.removeprefix("./").rstrip("/")
    return (
        [m for m in modules if m.path not in ("", ".")] if len(modules) <= _MOST_MODULES else None
    )


def _is_inside(folder: Folder, path: str) -> bool:
    if not (is_safe_name(path) and path.isprintable()) or "/" in path or path.startswith("."):
        return False
    return not (isinstance(folder, LocalFolder) and os.path.islink(folder.path(path)))  # noqa: PTH114


def _entries(folder: Folder, path: str, listing: Collection[str]) -> dict[str, FileStat]:
    if not (isinstance(folder, RemoteFolder) and folder.is_http):
        inside = folder.list(path) if path in listing else {}
        return {name: entry for name, entry in inside.items() if not name.startswith(".")}
    entries = {}
    for name in (CONFIG, _WEIGHTS, _PICKLE):  # A web server lists nothing.
        with suppress(RefusedError):
            if entry := folder.stat(f"{path}/{name}"):
                entries[name] = entry
    return entries


def _carried(entries: dict[str, FileStat]) -> dict[str, FileStat]:
    wanted = {CONFIG, _WEIGHTS, *side_files_in(entries)}
    return {
        name: entry
        for name, entry in entries.items()
        if name in wanted and "/" not in name
        if not entry.is_folder and entry.size <= _LARGEST_WEIGHTS
    }


def _gaps(module: _Module, entries: dict[str, FileStat], carried: Collection[str]) -> Iterator[str]:
    if not entries and not module.type.endswith(".Normalize"):  # That has nothing to store.
        yield f"{module.path} is missing or empty"
    if _PICKLE in entries and _WEIGHTS not in entries:
        yield f"{module.path}/{_PICKLE} is a pickle, which streamq does not copy"
    if _WEIGHTS in entries and _WEIGHTS not in carried:
        yield f"{module.path}/{_WEIGHTS} is over {_LARGEST_WEIGHTS // MiB} MiB, and is not copied"
    for name in (name for name, entry in entries.items() if entry.is_folder):
        yield f"{module.path}/{name} is a further folder, which is not copied"
