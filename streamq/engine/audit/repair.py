"""Makes damaged pieces and files again. Only bytes that match the manifest are ever written."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import msgspec

from streamq.containers import gguf_file
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Folder
from streamq.containers.gguf_output import is_gguf_name
from streamq.containers.limits import JSON_ERRORS
from streamq.containers.local_folder import LocalFolder
from streamq.containers.safetensors_file import read_header
from streamq.containers.zarr_store import METADATA
from streamq.engine.audit.damage import Findings
from streamq.engine.conversion import Conversion
from streamq.engine.known_sources import origin_of
from streamq.engine.makers import Piece, Slot
from streamq.engine.runners.runner import Runner
from streamq.engine.sinks import Chunks, InPlace, Sink
from streamq.engine.stage import Workspace
from streamq.engine.state.job_record import WORK
from streamq.engine.state.lock import Fence
from streamq.engine.state.manifest import FileRecord
from streamq.engine.state.receipt import Receipts
from streamq.engine.stores.finished import Finished
from streamq.errors import InputError, StreamqError
from streamq.planning.settings import Settings
from streamq.targets.gguf.splits import SETTINGS_KEY


def _cannot(what: str) -> StreamqError:
    return StreamqError(
        f"{what} cannot be made again as the manifest has it: the source's copy has changed, or "
        "this streamq writes it differently. Run `streamq quantize` with --restart."
    )


def _unrepeatable(what: str, settings: Settings) -> StreamqError:
    how = "were tuned" if settings.tuning else "got error feedback"
    return StreamqError(
        f"{what} cannot be made again from the source: the weights {how}, and a finished job "
        "keeps no second copy. Nothing was changed. Restore the file from a backup, or run "
        "`streamq quantize` with --restart."
    )


@dataclass
class _OnlyExpected(Sink):
    sink: Sink
    expected: dict[Sequence[Slot], tuple[str, ...]]
    folder: Folder

    def write(self, slots: Sequence[Slot], parts: Sequence[Bytes]) -> None:
        if tuple(map(checksum, parts)) != self.expected[slots]:
            raise _cannot(self.folder.locate(slots[0].file))
        with closing(self.sink.for_one_attempt()) as sink:
            sink.write(slots, parts)


def repair(
    finished: Finished, findings: Findings, work: Conversion, fence: Fence, runner: Runner
) -> None:
    store, folder = finished.store, finished.store.folder
    if any(number in stage.unrepeatable for stage in work.stages for number in findings.pieces):
        raise _unrepeatable(f"The damaged weights of {folder.locate()}", work.settings)
    if findings.pieces:
        if finished.manifest.outdated_importance:
            results = origin_of(finished.manifest.checksum).results
            for each in work.stages:
                each.recall(results.get(each.name, ""))
        _run_stages(work, runner)
    pieces = [work.piece(n, store.slots(n)) for n in sorted(findings.pieces)]
    touched = {*findings.files, *(slot.file for piece in pieces for slot in piece.writes)}
    files = {
        file: _good_bytes(finished, file, work)
        for file in finished.manifest.files
        if store.place_of(file.name) in touched
    }
    in_place = [file for file in files if file.header_size and not store.has_file_per_part]
    sink: Sink = Chunks(fence)
    if not store.has_file_per_part:
        assert isinstance(folder, LocalFolder)
        sink = InPlace(folder)
        for file in in_place:
            _open_for_patching(folder, file, is_framed=file.name not in findings.files)

    checked = _OnlyExpected(sink, {p.writes: finished.checksums(p.number) for p in pieces}, folder)
    stage = runner.meter("repairing", sum(piece.size for piece in pieces))
    runner.scan(stage, work.source, pieces, Receipts(), fence, sink=checked)
    for file, data in files.items():
        if file in in_place and isinstance(folder, LocalFolder):
            for span in (span for span in finished.paddings() if span.file == file.name):
                folder.write_at(file.name, span.offset, bytes(span.size))
            folder.write_at(file.name, 0, data)
        else:
            folder.replace(store.place_of(file.name), data, WORK)
    for name, data in store.own_metadata():
        if name in findings.files:
            folder.replace(name, data, WORK)
    folder.sync(touched)


def _run_stages(work: Conversion, runner: Runner) -> None:
    """A finished job keeps no stage's results, and the same source gives the same ones."""
    for stage in work.stages:
        if not stage.unrepeatable:
            stage.run(Workspace(runner, work.source, work.source_files))


def _open_for_patching(folder: LocalFolder, file: FileRecord, is_framed: bool) -> None:
    """`is_framed` says that the file's size and header are right."""
    path = folder.path(file.name)
    if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
        raise InputError(
            f"{folder.locate(file.name)} is a link, and streamq does not write through one. "
            "Replace it with a copy of the file, and repair again."
        )
    if is_framed:  # Each patch only makes it better, even if the repair then fails.
        return
    # The header comes back last, so a repair that is killed leaves no loadable file with holes.
    if folder.stat(file.name):
        folder.write_at(file.name, 0, bytes(8))
        folder.sync([file.name])
    folder.resize(file.name, file.size)


def _good_bytes(finished: Finished, file: FileRecord, work: Conversion) -> bytes:
    if (data := finished.intact_bytes(file)) is None:
        headers = {own.name: own.header for own in work.weight_files}
        data = work.read_file(file.name) if file.name in work.file_names else headers.get(file.name)
    if data is None or checksum(data) != file.checksum:
        raise _cannot(finished.store.folder.locate(finished.store.place_of(file.name)))
    return data


def remake_manifest(work: Conversion, runner: Runner) -> bytes | bytearray:
    """Encode everything again, only for the receipts."""
    if any(stage.unrepeatable for stage in work.stages):
        raise _unrepeatable("The manifest", work.settings)
    if work.plan.lacks_activations:
        raise StreamqError(
            "The manifest cannot be made again from the source: it held scales that a pass over "
            "text had measured. Restore it from a backup, or run `streamq quantize` with --restart."
        )
    _run_stages(work, runner)

    def piece(number: int) -> Piece:
        tensor, own = work.layout.find(number)
        spans = work.layout.tensors[tensor].spans(own)
        slots = tuple(Slot(span.file, span.offset, span.size) for span in spans)
        return work.piece(number, slots)

    receipts, stage = Receipts(), runner.meter("remaking the manifest", work.source_bytes)
    runner.scan(stage, work.source, map(piece, work.reading_order()), receipts)
    files = work.weight_file_records()
    for _ in work.recorded_files(files):
        pass
    return work.manifest(receipts, files)


class _Attributes(msgspec.Struct):
    attributes: dict[str, object]


def stored_settings(folder: Folder) -> Settings | None:
    """From the note in a store's root or in a weight file, for when the manifest is lost."""
    with suppress(InputError, *JSON_ERRORS, KeyError):
        if root := folder.read_whole(METADATA):
            note = msgspec.json.decode(root, type=_Attributes).attributes["streamq"]
            return msgspec.json.decode(str(note), type=Settings)
    for name, entry in folder.list().items():
        with suppress(InputError, *JSON_ERRORS, KeyError):
            if name.endswith(".safetensors") and not entry.is_folder:
                note = read_header(folder, name, entry.size).metadata["streamq"]
                return msgspec.json.decode(note, type=Settings)
            if is_gguf_name(name) and not entry.is_folder:
                note = gguf_file.read_header(folder, name, entry.size).metadata[SETTINGS_KEY].value
                return msgspec.json.decode(str(note), type=Settings)
    return None
