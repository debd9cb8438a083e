"""The work of `export`: a finished output's pieces, copied and checked, never encoded again."""

from collections.abc import Iterator

from streamq.containers.folder import Span
from streamq.engine.makers import Transfer
from streamq.engine.runners.runner import Runner
from streamq.engine.state.manifest import MANIFEST, FileRecord, Manifest, decode_manifest
from streamq.engine.state.receipt import Receipts
from streamq.engine.stores.finished import Finished
from streamq.engine.work import Work, identity_changes
from streamq.errors import StreamqError
from streamq.targets.target import WeightFile


class Export(Work):
    def __init__(self, finished: Finished) -> None:
        self.finished = finished
        manifest, store = finished.manifest, finished.store
        self.layout, self.settings = store.layout, manifest.settings
        self.fingerprint = manifest.fingerprint
        self.identity = {**manifest.identity, "the store's contents": manifest.checksum}
        self.source = store.folder
        self.source_is_whole_folder = not store.folder.is_named_as_file
        entry = self.source.stat(MANIFEST)
        self.source_files = {MANIFEST: entry} if entry else {}
        self.source_bytes = sum(tensor.size for tensor in self.layout.tensors)
        self.weight_files = [
            WeightFile(file.name, finished.read_file(file), file.size)
            for file in manifest.files
            if file.header_size
        ]
        self._files = {file.name: file for file in manifest.files if not file.header_size}
        self.file_names = list(self._files)
        self.output_bytes = manifest.output_bytes

    def reading_order(self) -> Iterator[int]:
        return iter(range(self.layout.piece_count))

    def recipe_for(self, number: int) -> tuple[tuple[Span, ...], Transfer]:
        name = self.layout.tensors[self.layout.find(number)[0]].name
        return self.finished.store.slots(number), Transfer(name, self.finished.checksums(number))

    def read_file(self, name: str) -> bytes:
        return self.finished.read_file(self._files[name])

    def manifest(self, receipts: Receipts, files: list[FileRecord]) -> bytes | bytearray:
        data = self.source.read_whole(MANIFEST) or b""
        if decode_manifest(data, self.source).checksum != self.finished.manifest.checksum:
            raise StreamqError(f"{self.source.locate()} changed during the export. Add --restart.")
        return data

    def changes_since(self, manifest: Manifest, runner: Runner) -> list[str]:
        before = {**manifest.identity, "the store's contents": manifest.checksum}
        return identity_changes(before, self.identity)
