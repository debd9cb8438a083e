"""Opens an output of either kind: a finished one from its manifest, or a new one by its name."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from streamq.containers.checksums import checksum
from streamq.containers.folder import FileStat, Folder, MissingBytesError, Span
from streamq.containers.gguf_file import MAGIC
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, output_at
from streamq.containers.remote_folder import RemoteFolder
from streamq.containers.zarr_store import METADATA, is_same_metadata
from streamq.engine.makers import damaged
from streamq.engine.state.job_record import RECORD, UPDATE, read_record
from streamq.engine.state.manifest import (
    MANIFEST,
    FileRecord,
    Manifest,
    file_checksums,
    read_manifest,
)
from streamq.engine.stores.runtime_files import RuntimeFiles
from streamq.engine.stores.store import Store
from streamq.engine.stores.zarr_arrays import ZarrArrays, header_place
from streamq.engine.work import Work
from streamq.errors import InputError, StreamqError
from streamq.planning.layout import Layout
from streamq.planning.memory import MemoryNeeds, memory_needs


class ReplacedError(InputError):
    pass


@dataclass(frozen=True)
class Finished:
    manifest: Manifest
    store: Store

    def checksums(self, number: int) -> tuple[str, ...]:
        tensor, piece = self.store.layout.find(number)
        return self.manifest.outputs[tensor].checksums[piece]

    def file_checksums(self) -> dict[str, str]:
        return file_checksums(self.manifest.files, self.store.layout, self.checksums)

    def memory_needs(self, remote: bool) -> MemoryNeeds:
        largest = max((file.header_size or file.size for file in self.manifest.files), default=0)
        return memory_needs(self.store.layout, len(self.manifest.tensors), largest, remote)

    def stored_size(self, file: FileRecord) -> int:
        only_header = self.store.has_file_per_part and file.header_size
        return only_header or file.size

    def intact_bytes(self, file: FileRecord) -> bytes | None:
        """All of a file, or a weight file's header."""
        span = Span(self.store.place_of(file.name), 0, file.header_size or file.size)
        try:
            data = self.store.folder.read(span).tobytes()
        except MissingBytesError:
            return None
        return data if checksum(data) == file.checksum else None

    def read_file(self, file: FileRecord) -> bytes:
        if (data := self.intact_bytes(file)) is None:
            raise damaged(self.store.folder, self.store.place_of(file.name))
        return data

    def refuse_replaced(self) -> "Finished":
        """People move a GGUF file and leave its manifest, and another model then takes the name."""
        folder = self.store.folder
        if folder.is_named_as_file and any(map(self._is_another_model, self.manifest.files)):
            raise ReplacedError(
                f"{folder.locate()} is not the file that {folder.locate(MANIFEST)} describes, so "
                "streamq leaves it alone. Move the manifest to the file that it belongs to, or "
                "delete it."
            )
        return self

    def _is_another_model(self, file: FileRecord) -> bool:
        folder, layout = self.store.folder, self.store.layout
        entry = folder.stat(file.name)
        if not entry or entry.size < len(MAGIC) or self.intact_bytes(file) is not None:
            return False
        if folder.read(Span(file.name, 0, len(MAGIC))).tobytes() != MAGIC:
            return False  # A repair has blanked it.
        # Damage to the header leaves the size and the first weights as they were.
        numbers = (n for n in range(layout.piece_count) if self.store.slots(n)[0].file == file.name)
        if entry.size != file.size or (first := next(numbers, None)) is None:
            return True
        return checksum(folder.read(self.store.slots(first)[0])) != self.checksums(first)[0]

    def paddings(self) -> Iterator[Span]:
        """The zeros that align a weight file's tensors, which no checksum covers."""
        if self.store.has_file_per_part:
            return
        ends = {file.name: file.header_size or file.size for file in self.manifest.files}
        parts = [Span(part.file, part.offset, part.size) for part in self.store.layout.parts()]
        for span in sorted([*parts, *(Span(f.name, f.size, 0) for f in self.manifest.files)]):
            if span.offset > ends[span.file]:
                yield Span(span.file, ends[span.file], span.offset - ends[span.file])
            ends[span.file] = span.offset + span.size

    def size_problems(self) -> dict[str, str]:
        problems = {}
        for file in self.manifest.files:
            place, size = self.store.place_of(file.name), self.stored_size(file)
            if problem := _size_problem(self.store.folder.stat(place), size):
                problems[place] = problem
        return problems

    def evident_problems(self) -> dict[str, str]:
        """All that shows without reading a weight."""
        store, problems = self.store, self.size_problems()
        for file in self.manifest.files:
            # A repair may blank a header until the file is whole again.
            if file.header_size and self.intact_bytes(file) is None:
                problems.setdefault(store.place_of(file.name), "its header is damaged")
        listing, sizes = functools.lru_cache(maxsize=8)(store.folder.list), {}
        for name, size in store.chunk_sizes():
            subfolder, _, bare = name.rpartition("/")
            if problem := _size_problem(listing(subfolder).get(bare), size):
                problems[name] = problem
            if metadata := listing(subfolder).get(METADATA):
                sizes[f"{subfolder}/{METADATA}"] = metadata.size
        return problems | self.metadata_problems(sizes)

    def metadata_problems(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """A file is not read if it has its right size in `sizes`."""
        return {
            name: "it is missing, or does not match the manifest"
            for name, expected in self.store.own_metadata()
            if sizes.get(name) != len(expected)
            and not is_same_metadata(self.store.folder.read_whole(name), expected)
        }


def _size_problem(entry: FileStat | None, size: int) -> str | None:
    if entry is None:
        return "it is missing"
    return None if entry.size == size else f"expected {size:,} bytes, found {entry.size:,}"


def store_kind(folder: Folder, weight_files: Sequence[str] = ()) -> type[Store]:
    """By name, or by content for a store that has been renamed."""
    is_zarr = folder.locate().lower().endswith(".zarr") or _holds_arrays(folder, weight_files)
    return ZarrArrays if is_zarr else RuntimeFiles


def _holds_arrays(folder: Folder, weight_files: Sequence[str]) -> bool:
    if record := read_record(folder):
        return bool(record.owned.arrays)
    # A root proves least: it may be lost, and `zarr.open` leaves one in any folder.
    for name in weight_files[:2]:
        if folder.stat(name):
            return False
        if folder.stat(header_place(name)):
            return True
    return folder.stat(METADATA) is not None


def with_manifest(folder: Folder, manifest: Manifest) -> Finished:
    weight_files = [file.name for file in manifest.files if file.header_size]
    files = [file.name for file in manifest.files if not file.header_size]
    layout = Layout(manifest.outputs)
    store = store_kind(folder, weight_files)(folder, layout, manifest.settings, weight_files, files)
    if folder.is_named_as_file:
        store.owned().refuse_outside(folder)
    return Finished(manifest, store)


def is_output(folder: Folder) -> bool:
    return bool(folder.stat(MANIFEST) or folder.stat(RECORD))


def is_being_replaced(folder: Folder) -> bool:
    """Whether an update is whole, and has yet to take the output's place."""
    return isinstance(folder, LocalFolder) and (
        bool(folder.stat(f"{UPDATE}/{MANIFEST}")) and not folder.stat(f"{UPDATE}/{RECORD}")
    )


def not_an_output(folder: Folder) -> InputError:
    return InputError(
        f"{folder.locate()} is not an output of streamq: it has no {MANIFEST}. Check the path."
    )


def open_finished(folder: Folder) -> Finished:
    if folder.stat(RECORD) or is_being_replaced(folder):
        raise StreamqError(
            f"{folder.locate()} is unfinished. Wait for its job, or run that command again; "
            "`streamq status` shows where it stands."
        )
    if (manifest := read_manifest(folder)) is None:
        raise not_an_output(folder)
    return with_manifest(folder, manifest).refuse_replaced()


def writable_folder(location: Location) -> Folder:
    folder = output_at(location)
    name = folder.locate()
    if isinstance(folder, RemoteFolder):
        if folder.is_http or folder.protocol == "hf":
            raise InputError(f"{name} can only be read. Write to a folder or an object store.")
        if not name.lower().endswith(".zarr"):
            raise InputError(
                f"{name}: an output at a URL must be a zarr store. End its name in .zarr; "
                "`streamq export` then writes the runtime's files to a disk."
            )
    elif name.lower().endswith(".safetensors"):
        raise InputError(
            f"{name}: the output is a folder, for the weights and their manifest. "
            "Name it without the extension."
        )
    return folder


def new_store(folder: Folder, work: Work) -> Store:
    if folder.is_named_as_file and work.settings.to != "gguf":
        raise InputError(
            f"{folder.locate()} is the name of a GGUF file, but the target is {work.settings.to}. "
            "Name a folder, or quantize with --to gguf."
        )
    weight_files = [file.name for file in work.weight_files]
    kind = store_kind(folder, weight_files)
    return kind(folder, work.layout, work.settings, weight_files, work.file_names)
