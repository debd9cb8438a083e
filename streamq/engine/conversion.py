"""The work of `quantize`: a plan's pieces, each tied to its bytes in the source."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from streamq.checkpoints.packings.packing import PackedTensor, stored_parts
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import byte_size
from streamq.containers.folder import Span
from streamq.containers.gguf_output import is_gguf_name
from streamq.engine import known_sources
from streamq.engine.makers import Encode, Piece, Slot
from streamq.engine.manifest_records import build_manifest, source_checksums
from streamq.engine.runners.runner import Runner
from streamq.engine.stage import Steps
from streamq.engine.state.manifest import FileRecord, Manifest
from streamq.engine.state.receipt import Receipts
from streamq.engine.work import Work, identity_changes
from streamq.errors import StreamqError
from streamq.models.weights import Weight
from streamq.planning.plan import Plan, global_scales_of
from streamq.planning.settings import GPTQ, SECOND_SEARCH

_INERT = re.compile(r"(bos|eos|pad)_token_id|transformers_version|_name_or_path|use_cache")


class Conversion(Work):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        checkpoint = plan.model.checkpoint
        self.layout, self.settings = plan.layout, plan.settings
        self.fingerprint, self.identity = plan.fingerprint, plan.identity
        self.source = checkpoint.source.folder
        self.source_is_whole_folder = checkpoint.source.only_file is None
        copied = {name: checkpoint.side_files[name] for name in plan.side_files}
        self.source_files = checkpoint.weight_files | copied
        self._sizes: dict[object, int] = {}
        self._repacks = [decision.is_repack for decision in plan.decisions]
        self.source_bytes = sum(
            self._bytes_read(weight, numbers) for _, weight, numbers in plan.pieces_by_weight()
        )
        self.weight_files, self.file_names = plan.files.weights, plan.file_names
        self.output_bytes = plan.output_bytes
        self.scale_groups = [] if plan.unmeasured else plan.scale_groups  # Those to measure.

    def take_peaks(self, peaks: Mapping[int, float]) -> None:
        known = global_scales_of(self.layout.tensors)
        found = self.plan.global_scales_from(self.scale_groups, peaks)
        self._take(self.plan.with_global_scales(known | found))

    def take_activation_peaks(self, found: Mapping[str, float]) -> None:
        """`found` is what `ActivationPeaks` found in a whole pass. It changes only headers."""
        if self.plan.needs_activations:
            self._take(self.plan.with_activation_scales(self.plan.activation_scales_from(found)))

    def _take(self, plan: Plan) -> None:
        self.plan, self.layout, self.weight_files = plan, plan.layout, plan.files.weights

    def refuse_unmeasured(self) -> None:
        if self.plan.lacks_activations:
            raise StreamqError(
                f"This output has scales for activations or a cache, and --method "
                f"{self.settings.method} has not measured them. Quantize with --method {GPTQ} "
                "and --restart."
            )

    def _in_source_order(self) -> list[tuple[Weight, range]]:
        runs = ((weight, numbers) for _, weight, numbers in self.plan.pieces_by_weight())
        return sorted(
            runs, key=lambda run: (run[0].stored.file, run[0].stored.offset, run[0].start)
        )

    def reading_order(self) -> Iterator[int]:
        return (n for _, numbers in self._in_source_order() for n in numbers if n not in self.kept)

    def in_steps(self, steps: Steps) -> list[tuple[int, list[range]]]:
        found: list[list[range]] = [[] for _ in range(steps.count)]
        sizes = [0] * steps.count
        for weight, numbers in self._in_source_order():
            if numbers and numbers[0] not in self.kept:
                found[step := steps.step_of(weight)].append(numbers)
                sizes[step] += self._bytes_read(weight, numbers)
        return list(zip(sizes, found, strict=True))

    def _find(self, number: int) -> tuple[int, Weight, range]:
        """A piece's tensor, its weight, and its elements within that weight."""
        index, piece = self.layout.find(number)
        weights = self.plan.decisions[index].tensor.weights
        elements = self.layout.tensors[index].grid.elements(piece)
        which, start = divmod(elements.start, math.prod(weights[0].shape))
        return index, weights[which], range(start, start + len(elements))

    def recipe_for(self, number: int) -> tuple[tuple[Span, ...], Encode]:
        return self._recipe(*self._find(number))

    def _recipe(self, index: int, weight: Weight, run: range) -> tuple[tuple[Span, ...], Encode]:
        tensor, cuts = self.layout.tensors[index], weight.cuts(run)
        return tuple(span for cut in cuts for span in cut.spans()), Encode(
            tensor.codec,
            tensor.dtype,
            cuts[0],
            cuts[1] if len(cuts) > 1 else None,
            self._repacks[index],
            first_column=run.start % tensor.columns,
            columns=tensor.columns,
            global_scale=tensor.global_scale,
            replace_non_finite=self.settings.replace_non_finite,
            has_first_search=SECOND_SEARCH not in self.settings.updates,
        )

    def piece(self, number: int, slots: tuple[Slot, ...]) -> Piece:
        index, weight, run = self._find(number)
        reads, encode = self._recipe(index, weight, run)
        for stage in self.stages:
            if maker := stage.maker(number, encode):
                return Piece(number, reads, maker, slots)
        importance, size = self.plan.rounding.importance, math.prod(weight.shape[-2:])
        if importance.covers(weight):
            matrices = range(run[0] // size, run[-1] // size + 1)
            rows = tuple(importance.row(weight, n) for n in matrices)
            encode = replace(encode, importance=rows, is_measured=importance.is_measured)
        return Piece(number, reads, encode, slots)

    def _bytes_read(self, weight: Weight, numbers: range) -> int:
        if weight.strides or weight.twin or isinstance(weight.stored, PackedTensor):
            kind = weight.shape, weight.strides, _layout_of(weight), len(numbers)
            if kind not in self._sizes:
                self._sizes[kind] = sum(s.size for n in numbers for s in self.recipe_for(n)[0])
            return self._sizes[kind]
        return byte_size(weight.stored.dtype, weight.shape)

    def read_file(self, name: str) -> bytes:
        if name in self.plan.files.generated:
            return self.plan.files.generated[name]
        return self.source.read(Span(name, 0, self.plan.side_files[name])).tobytes()

    def manifest(self, receipts: Receipts, files: list[FileRecord]) -> bytes | bytearray:
        return build_manifest(self.plan, receipts, files)

    def changes_since(self, manifest: Manifest, runner: Runner) -> list[str]:
        if changes := identity_changes(manifest.identity, self.identity):
            return changes
        if self._was_misspelled(manifest):
            return ["an earlier streamq wrote its config in a way that the runtime misreads"]
        if known_sources.is_known(manifest.checksum, self.source_files):
            return []
        # Two fine-tunes of one model have the same headers, so only the bytes can tell.
        changes = [
            f"the source's {file.name} changed"
            for file in manifest.files
            if file.name in self.plan.side_files
            and checksum(self.read_file(file.name)) != file.checksum
        ]
        read: dict[int, Sequence[str | None]] = {}
        runner.admit(self.source, self.source_files, None)
        runner.hash_pieces(
            runner.meter("checking the source", self.source_bytes),
            self.source,
            ((number, self.recipe_for(number)[0]) for number in self.reading_order()),
            read.__setitem__,
        )
        changes += map(changed_tensor, self.tensors_unlike(manifest, read))
        if not changes:
            self.remember(manifest.checksum)
        return changes

    def _was_misspelled(self, manifest: Manifest) -> bool:
        """The identity leaves out how the config is spelled for the runtime."""
        if not self.plan.is_respelled:
            return False
        ours = {file.name: file.header for file in self.weight_files if is_gguf_name(file.name)}
        ours |= self.plan.files.generated
        return any(
            file.name in ours and checksum(ours[file.name]) != file.checksum
            for file in manifest.files
        )

    def tensors_unlike(
        self, manifest: Manifest, read: dict[int, Sequence[str | None]]
    ) -> list[str]:
        found = source_checksums(self.plan, read.__getitem__)
        unlike = [
            t.name for t in manifest.tensors if t.checksum and found.get(t.name) != t.checksum
        ]
        # A tied head has no checksum in the manifest, but it equalled the embedding.
        return unlike or [
            weight.twin.name
            for _, weight, numbers in self.plan.pieces_by_weight()
            if weight.twin and not all(self.equals_twin(n, read[n]) for n in numbers)
        ]

    def equals_twin(self, number: int, read: Sequence[str | None]) -> bool:
        """Only bytes that differ are read again: another dtype may hold the same values."""
        spans, maker = self.recipe_for(number)
        half = len(read) // 2
        return read[:half] == read[half:] or maker.equals_twin(list(map(self.source.read, spans)))

    def remember(self, manifest_checksum: str) -> None:
        known_sources.remember(manifest_checksum, self.source_files)

    def origin(self) -> known_sources.Origin:
        checkpoint = self.plan.model.checkpoint
        source = checkpoint.source
        # The Hub names a file by its content, the same in the cache as when it is streamed.
        listed = source.on_hub.stat if source.on_hub and not source.folder.is_spooled else None
        stamps = {
            name: ((listed and listed(name)) or entry).stamp
            for name, entry in checkpoint.weight_files.items()
        }
        config = {k: v for k, v in (checkpoint.config or {}).items() if not _INERT.fullmatch(k)}
        return known_sources.Origin(stamps, checksum(ascii(sorted(config.items())).encode()))

    def stage_results(self) -> dict[str, str]:
        return {stage.name: name for stage in self.stages if (name := stage.keep())}

    def remember_results(self, manifest_checksum: str) -> None:
        origin = replace(self.origin(), results=self.stage_results())
        known_sources.remember_origin(manifest_checksum, origin)


def changed_tensor(name: str) -> str:
    return f"the source's {name} holds other values"


def _layout_of(weight: Weight) -> object:
    """Weights that agree in this read the same number of bytes, as a layer's experts do."""
    parts = [part for t in (weight.stored, weight.twin) if t for part in stored_parts(t)]
    matrix = max(1, math.prod(weight.stored.shape[-2:]))
    return tuple((part.dtype, part.shape) for part in parts), weight.start % matrix
