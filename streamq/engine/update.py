"""The work of --update: a finished output's job for a changed source, keeping all that it can.

It runs as an output of its own, in the old one's work folder, and `swap_in` then replaces that.
"""

import math
from collections.abc import Collection, Iterator

from streamq.checkpoints.packings.packing import stored_parts
from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.folder import Span
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Piece, Slot, Transfer
from streamq.engine.manifest_records import KeptFigures, build_manifest
from streamq.engine.state.manifest import FileRecord, file_checksums
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.stores.finished import Finished
from streamq.planning.plan import Plan, activation_scales_of, global_scales_of


class Update(Conversion):
    def __init__(self, plan: Plan, old: Finished, unchanged: Collection[str]) -> None:
        """`unchanged` are source tensors. Set `kept_in` to where the old files are, as shown."""
        super().__init__(plan)
        self.old, self._unchanged = old, unchanged
        self.is_outdated = bool(old.manifest.outdated_importance)
        self.results: dict[str, str] = {}  # Those of earlier stages, for a job that runs none.
        self._places = {output.name: index for index, output in enumerate(old.manifest.outputs)}
        redone = {
            d.tensor.name for d, w, _ in plan.pieces_by_weight() if w.stored.name not in unchanged
        }
        names = [decision.tensor.name for decision in plan.decisions]
        self.scale_groups = [g for g in self.scale_groups if any(names[i] in redone for i in g)]
        rescaled = {names[index] for group in self.scale_groups for index in group}
        whole = {*names} - redone - rescaled
        self._whole = [output for output in old.manifest.outputs if output.name in whole]
        self.kept, self.source_bytes = set[int](), 0
        for decision, weight, numbers in plan.pieces_by_weight():
            if weight.stored.name in unchanged and decision.tensor.name not in rescaled:
                self.kept.update(numbers)
            else:
                self.source_bytes += self._bytes_read(weight, numbers)
        self._take_scales()
        theirs, ours = old.file_checksums(), self._kept_file_checksums()
        self.staying = {name for name, own in ours.items() if theirs.get(name) == own}
        self.source_bytes += sum(
            span.size
            for file, ranges in self.layout.pieces_by_file().items()
            if file not in self.staying
            for numbers in ranges
            for span in (s for n in numbers if n in self.kept for s in self._old_spans(n))
        )
        self.output_bytes -= sum(f.size for f in self.weight_files if f.name in self.staying)
        stamps = sorted((name, entry.stamp) for name, entry in self.source_files.items())
        state = [old.manifest.checksum, ascii((stamps, sorted(unchanged)))]
        self.identity = {**plan.identity, "the state of the source": combined_checksum(state)}

    def _take_scales(self) -> None:
        if scales := global_scales_of(self._whole):
            self._take(self.plan.with_global_scales(scales))
        if self.plan.needs_activations and self.keeps_all:
            self._take(self.plan.with_activation_scales(activation_scales_of(self._whole)))

    @property
    def keeps_all(self) -> bool:
        return len(self.kept) == self.layout.piece_count

    @property
    def is_idle(self) -> bool:
        return not self.changed_files() and self.plan.identity == self.old.manifest.identity

    def changed_files(self) -> list[str]:
        """Those that would be written, or removed."""
        old = {file.name: file.checksum for file in self.old.manifest.files}
        names = [*(file.name for file in self.weight_files), *self.file_names]
        same = {n for n in self.file_names if old.get(n) == checksum(self.read_file(n))}
        return sorted({*names, *old} - {*same, *self.staying})

    def _old_number(self, number: int) -> int:
        index, piece = self.layout.find(number)
        return (
            self.old.store.layout.first_piece[self._places[self.layout.tensors[index].name]] + piece
        )

    def _old_spans(self, number: int) -> tuple[Span, ...]:
        store = self.old.store
        slots = store.slots(self._old_number(number))
        return tuple(Span(store.folder.shown(s.file), s.offset, s.size) for s in slots)

    def _kept_file_checksums(self) -> dict[str, str]:
        return file_checksums(
            self.weight_file_records(),
            self.layout,
            lambda n: self.old.checksums(self._old_number(n)) if n in self.kept else None,
        )

    def piece(self, number: int, slots: tuple[Slot, ...]) -> Piece:
        if number not in self.kept:
            return super().piece(number, slots)
        name = self.layout.tensors[self.layout.find(number)[0]].name
        transfer = Transfer(name, self.old.checksums(self._old_number(number)))
        return Piece(number, self._old_spans(number), transfer, slots)

    def manifest(self, receipts: Receipts, files: list[FileRecord]) -> bytes | bytearray:
        old, weights = self.old.manifest, self.plan.model.checkpoint.tensors
        parts = {part.name for name in self._unchanged for part in stored_parts(weights[name])}
        kept = KeptFigures(
            {record.name: record for record in old.tensors if record.name in parts},
            {output.name: output for output in self._whole},
            old.error if self.keeps_all and len(self._whole) == len(old.outputs) else None,
            self.is_outdated or None,
        )
        every = Receipts()
        every.update(receipts)
        every.update((receipt.piece, receipt) for receipt in self._kept_receipts(kept))
        return build_manifest(self.plan, every, files, kept)

    def _kept_receipts(self, kept: KeptFigures) -> Iterator[Receipt]:
        """For sums with new pieces. Each has its share of what was recorded for its tensor."""
        old = self.old.manifest
        replaced = dict(old.replaced or {})
        for decision, weight, numbers in self.plan.pieces_by_weight():
            if not numbers or numbers[0] not in self.kept:
                continue
            record, error = kept.sources[weight.stored.name], None
            if record.outputs == (decision.tensor.name,):
                error = record.error
            error = error or old.outputs[self._places[decision.tensor.name]].error
            squares = error.rmse**2 * math.prod(weight.shape) / len(numbers)
            values = squares / error.relative**2 if error.relative else 0.0
            read = ("",) * len(stored_parts(weight.stored))
            for number in numbers:
                wrote = self.old.checksums(self._old_number(number))
                count = replaced.pop(weight.stored.name, 0)
                yield Receipt(number, 0, read, wrote, squares, values, None, count)

    def stage_results(self) -> dict[str, str]:
        return self.results | super().stage_results()
