"""Guards the user's files: streamq writes only where nothing else is, and deletes only its own."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from streamq.containers.folder import Folder
from streamq.containers.gguf_output import MMPROJ
from streamq.containers.local_folder import LocalFolder
from streamq.containers.zarr_store import is_array_file
from streamq.engine.state.job_record import WORK, Owned
from streamq.errors import InputError, bulleted

# What operating systems leave in a folder that its user thinks is empty.
_LITTER = (".DS_Store", "lost+found", "Thumbs.db", ".directory", "System Volume Information")
_LOADED = (".safetensors", ".gguf", "zarr.json")
_LITTER_PREFIXES = ("._", ".nfs", ".smbdelete", ".Spotlight-", ".Trash", ".fseventsd")


def refuse_overlap(output: Folder, source: Folder, files: Iterable[str], whole: bool) -> None:
    """`whole` says that the source is the folder, not only some files in it."""
    if isinstance(output, LocalFolder) and isinstance(source, LocalFolder):
        own = map(output.path, output.list() if output.is_named_as_file else [""])
        sources = [source.root, *map(source.path, files)]
        overlaps = (whole and _is_within(output.root, source.root)) or any(
            _is_within(path, place) for place in own for path in sources
        )
    else:
        inner, outer = f"{output.locate()}/", f"{source.locate()}/"
        overlaps = (whole and inner.startswith(outer)) or outer.startswith(inner)
    if overlaps:
        raise InputError(
            f"The output {output.locate()} overlaps the source {source.locate()}, directly or "
            "through a link, and streamq never writes to a source. Choose another output."
        )


def _is_within(path: Path, folder: Path) -> bool:
    # By inode, which also sees through bind mounts and filesystems that ignore case.
    real = Path(os.path.realpath(path))
    return folder.exists() and any(p.exists() and p.samefile(folder) for p in (real, *real.parents))


def refuse_foreign_files(output: Folder, owned: Owned, wanted: Owned, is_ours: bool) -> None:
    """`wanted` is what the new job will write. An output that `is_ours` may have gained files."""
    if isinstance(output, LocalFolder):
        root = output.root
        if os.path.lexists(root) and not root.is_dir():
            raise InputError(f"The output {root} exists and is not a folder. Choose another path.")
    if MMPROJ in wanted.files and MMPROJ not in owned.files and output.stat(MMPROJ):
        raise InputError(
            f"{output.locate(MMPROJ)} exists, and streamq did not write it. Move it away, or give "
            "--text-only to go on using it."
        )
    foreign = list(_Known(owned).strangers(output, ""))
    if is_ours:
        foreign = _in_the_way(foreign, wanted)
    if foreign:
        raise _not_ours(output, foreign, "Choose a new or empty folder, or move them away.")


def _in_the_way(names: list[str], wanted: Owned) -> list[str]:
    """Those that the job would replace, even on a Mac, or that a loader would take for its."""
    paths = (PurePosixPath(name.casefold()) for name in wanted.files + wanted.arrays)
    taken = {str(step) for path in paths for step in (path, *path.parents)} if names else set()
    return [n for n in names if n.casefold().rstrip("/") in taken or n.endswith(_LOADED)]


def refuse_taken_names(output: Folder, names: Iterable[str]) -> None:
    """A job may run for hours, and publishing would replace a file that came meanwhile."""
    if taken := [name for name in names if output.stat(name)]:
        cure = "Move them away, then run the same command again; finished work is kept."
        raise _not_ours(output, taken, cure)


def _not_ours(output: Folder, names: list[str], cure: str) -> InputError:
    if output.is_named_as_file:
        return InputError(
            f"{output.locate(names[0])} exists, and no manifest beside it shows that streamq wrote "
            "it. Choose another name, or move it away."
        )
    return InputError(
        f"{output.locate()} holds files that streamq did not write:{bulleted(names, 5)}{cure}"
    )


class _Known:
    def __init__(self, owned: Owned) -> None:
        self.files, self.arrays = set(owned.files), set(owned.arrays)
        self.folders = {name.rpartition("/")[0] for name in owned.files}

    def strangers(self, output: Folder, subfolder: str) -> Iterator[str]:
        for name, entry in output.list(subfolder).items():
            path = f"{subfolder}/{name}" if subfolder else name
            is_link = isinstance(output, LocalFolder) and output.path(path).is_symlink()
            if not entry.is_folder or is_link:  # Nothing is written or deleted through a link.
                if path not in self.files and not _is_litter(name):
                    yield path
            elif path in self.folders:
                yield from self.strangers(output, path)
            elif path != WORK and path not in self.arrays and not _is_litter(name):
                yield f"{path}/"


def _is_litter(name: str) -> bool:
    return name in _LITTER or name.startswith(_LITTER_PREFIXES)


def remove_owned(output: Folder, owned: Owned) -> None:
    """In the reverse order of publishing, so that the first removal makes it unloadable."""
    if not owned.files and not owned.arrays:
        return
    output.remove(owned.files[-1:])
    output.sync([])
    output.remove(reversed(owned.files))
    for array in owned.arrays:
        # zarr.json sorts last, and must go first.
        names = sorted(filter(is_array_file, output.list(array)), reverse=True)
        output.remove(f"{array}/{name}" for name in names)
    for subfolder in {*owned.arrays, *(name.rpartition("/")[0] for name in owned.files)} - {""}:
        output.remove_if_empty(subfolder)
    output.sync([])
