"""A manifest may come from a stranger, and its names, shapes and offsets steer reads and writes."""

from collections import defaultdict
from typing import TYPE_CHECKING

from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.containers.dtypes import ITEM_SIZES, QUANTIZABLE, Shape
from streamq.containers.folder import is_safe_name
from streamq.containers.gguf_file import ALIGNMENT
from streamq.containers.gguf_output import is_gguf_name
from streamq.containers.limits import shape_excess
from streamq.engine.state.job_record import WORK

if TYPE_CHECKING:
    from streamq.engine.state.manifest import FileRecord, Manifest, OutputRecord

_LARGEST_FILE = 2**62
_LARGEST_ERROR = 1e100


def contradiction(manifest: "Manifest", own_name: str) -> str | None:
    """What the first impossible record is about."""
    taken = {own_name}
    for file in manifest.files:
        if file.name in taken or not _is_sound_file(file):
            return file.name
        taken.add(file.name)
    places: dict[str, list[tuple[int, int]]] = defaultdict(list)
    names, part_names = set(), set()
    for output in manifest.outputs:
        if output.name in names or not _is_sound_output(output):
            return output.name
        names.add(output.name)
        for part in output.parts:
            if part.name in part_names:
                return part.name
            part_names.add(part.name)
            places[part.file].append((part.offset, part.size))
    for file in manifest.files:
        if file.header_size and not _is_filled(file, places.pop(file.name, [])):
            return file.name
    if places or not any(file.header_size for file in manifest.files):
        return next(iter(places), "the weight files")
    return next((t.name for t in manifest.tensors if not _is_possible(t.shape)), None)


def _is_sound_file(file: "FileRecord") -> bool:
    return (
        is_safe_name(file.name)
        and file.name.partition("/")[0] != WORK
        and 0 <= (file.header_size or 0) <= file.size <= _LARGEST_FILE
    )


def _is_possible(shape: Shape) -> bool:
    return min(shape, default=0) >= 0 and not shape_excess(shape)


def _is_sound_output(output: "OutputRecord") -> bool:
    codec = CODECS[output.codec]
    errors = (output.error.rmse, output.error.relative, *output.expert_errors)
    if not (
        output.dtype in (QUANTIZABLE if codec.quantizes else ITEM_SIZES)
        and _is_possible(output.shape)
        and _is_grid(output.shape, output.piece_shape, codec)
        and (not codec.has_global_scale or 2.0**-149 <= (output.global_scale or 0) < 2.0**128)
        and 0 <= min(errors) <= max(errors) <= _LARGEST_ERROR
    ):
        return False
    expected = [(part.dtype, part.shape) for part in codec.parts(output.dtype, output.shape)]
    return (
        expected == [(part.dtype, part.shape) for part in output.parts]
        and len(output.checksums) == output.grid.count
        and all(len(sums) == len(output.parts) for sums in output.checksums)
    )


def _is_grid(shape: Shape, piece: Shape, codec: Codec) -> bool:
    """Whether pieces of this shape are runs of elements, made of the codec's whole blocks."""
    least = 2 if codec.row_block else codec.block > 1
    if not least <= len(shape) == len(piece) or min(piece, default=1) < 1:
        return False
    if not shape or 0 in shape:
        return not shape_excess(piece)
    cut = next((axis for axis, length in enumerate(piece) if length > 1), len(piece) - 1)
    if piece[cut] > shape[cut] or piece[cut + 1 :] != shape[cut + 1 :]:
        return False
    if shape[-1] % codec.block or piece[-1] % codec.block:
        return False
    return not codec.row_block or (
        piece[-1] == shape[-1] and (piece[-2] == shape[-2] or piece[-2] % codec.row_block == 0)
    )


def _is_filled(file: "FileRecord", places: list[tuple[int, int]]) -> bool:
    """A gap would be exported as zeros, and an overlap as another tensor's bytes."""
    end, padding = file.header_size or 0, ALIGNMENT if is_gguf_name(file.name) else 1
    for offset, size in [*sorted(places), (file.size, 0)]:
        if not end <= offset < end + padding:
            return False
        end = offset + size
    return True
