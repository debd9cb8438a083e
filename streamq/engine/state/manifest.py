"""streamq-manifest.json. It holds no path, time or host, so equal jobs give equal bytes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, Self

import msgspec

from streamq.checkpoints.hub import Commit
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.dtypes import ITEM_SIZES, QUANTIZABLE, Shape
from streamq.containers.folder import Folder, is_safe_name
from streamq.containers.gguf_file import ALIGNMENT
from streamq.containers.gguf_output import is_gguf_name
from streamq.containers.limits import JSON_ERRORS, shape_excess
from streamq.engine.state.job_record import WORK
from streamq.errors import InputError
from streamq.planning.layout import Layout, OutputTensor
from streamq.planning.settings import Settings

MANIFEST = "streamq-manifest.json"
VERSION = 1

_MOST_NAMED = 5
_OPTIONAL = ("replaced", "outdated_importance")
_SEAL = b'"checksum":"%b"\n}\n'
_SEAL_LENGTH = len(_SEAL % (b"0" * 16))
_LARGEST_FILE = 2**62
_LARGEST_ERROR = 1e100


class MeasuredError(msgspec.Struct, frozen=True, gc=False):
    rmse: float
    relative: float  # The error's norm over the weights' norm.

    @classmethod
    def of(cls, squared_error: float, squared_values: float, count: int) -> Self:
        rmse = math.sqrt(squared_error / count) if count else 0.0
        relative = math.sqrt(squared_error / squared_values) if squared_values else 0.0
        return cls(float(f"{rmse:.6g}"), float(f"{relative:.6g}"))


class CodecRecord(msgspec.Struct, frozen=True):
    version: int
    description: str


class FileRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    size: int
    checksum: str  # For a weight file, of its header: the rest is covered piece by piece.
    header_size: int | None = None


class SourceRecord(msgspec.Struct, frozen=True, gc=False):
    name: str
    dtype: str
    shape: Shape
    status: Literal["quantized", "copied", "dropped"]
    codec: str | None
    reason: str
    outputs: tuple[str, ...]
    checksum: str | None
    error: MeasuredError | None


class OutputRecord(OutputTensor, frozen=True, gc=False, kw_only=True):
    checksums: list[tuple[str, ...]]  # For each piece, one for each part.
    error: MeasuredError
    expert_errors: tuple[float, ...] = ()  # Relative, for a quantized stack.
    fallback: str | None = None  # Why it lacks the codec that was asked for.


class Headline(msgspec.Struct, kw_only=True):
    """A manifest without its long lists."""

    format: str = "streamq-manifest"
    version: int = VERSION
    streamq: str
    fingerprint: str
    identity: dict[str, str]
    settings: Settings
    family: str | None
    hub: Commit | None
    codecs: dict[str, CodecRecord]
    error: MeasuredError  # Over the quantized tensors.
    files: list[FileRecord]  # In the order of publishing.
    replaced: dict[str, int] | None = None  # By source tensor, with --replace-non-finite.
    # Set where --update kept importance or codes that came from an earlier state of the source.
    outdated_importance: bool | None = None
    checksum: str = ""  # Of every byte before this key, which is written last.

    @property
    def output_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def warnings(self) -> list[str]:
        """What only the job, and not its plan, could find."""
        if not self.replaced:
            return []
        worst = sorted(self.replaced.items(), key=lambda item: -item[1])[:_MOST_NAMED]
        named = ", ".join(f"{name} ({count:,})" for name, count in worst)
        more = ", and more; the manifest lists them all" * (len(self.replaced) > _MOST_NAMED)
        return [
            f"Replaced {sum(self.replaced.values()):,} NaN or infinite value(s) with zero, in "
            f"{len(self.replaced):,} tensor(s): {named}{more}."
        ]


class Manifest(Headline, kw_only=True):
    tensors: list[SourceRecord]
    outputs: list[OutputRecord]


def file_checksums(
    files: Iterable[FileRecord], layout: Layout, wrote: Callable[[int], tuple[str, ...] | None]
) -> dict[str, str]:
    """Of each weight file's header and pieces together, if all its pieces are known."""
    found, pieces = {}, layout.pieces_by_file()
    for file in files:
        sums = [wrote(number) for numbers in pieces.get(file.name, ()) for number in numbers]
        if file.header_size and None not in sums:
            parts = (each for own in sums for each in own or ())
            found[file.name] = combined_checksum([file.checksum, *parts])
    return found


class DamagedManifestError(InputError):
    def __init__(self, folder: Folder, problem: str) -> None:
        super().__init__(
            f"{folder.locate(MANIFEST)}: {problem}. "
            "`streamq verify OUT --source SRC --repair` makes it again."
        )
        self.problem = problem


class _Versioned(msgspec.Struct):
    version: int


def encode_manifest(
    headline: Headline, tensors: Iterator[SourceRecord], outputs: Iterator[OutputRecord]
) -> bytearray:
    """One record on each line, so that grep and diff work."""
    text = bytearray(b"{\n")
    fields = {**msgspec.structs.asdict(headline), "tensors": tensors, "outputs": outputs}
    for key, value in fields.items():
        if isinstance(value, list | Iterator):
            text += b'"%b":[' % key.encode()
            for number, record in enumerate(value):
                text += (b",\n" if number else b"\n") + msgspec.json.encode(record)
            text += b"\n],\n"
        elif key != "checksum" and not (key in _OPTIONAL and value is None):
            text += b'"%b":%b,\n' % (key.encode(), msgspec.json.encode(value))
    text += _SEAL % checksum(text).encode()
    return text


def decode_headline(data: bytes | bytearray) -> Headline:
    return msgspec.json.decode(data, type=Headline)


def read_manifest(folder: Folder) -> Manifest | None:
    data = folder.read_whole(MANIFEST)
    return None if data is None else decode_manifest(data, folder)


def decode_manifest(data: bytes | bytearray, folder: Folder) -> Manifest:
    if not data.endswith(_SEAL % checksum(memoryview(data)[:-_SEAL_LENGTH]).encode()):
        raise DamagedManifestError(folder, "its contents do not match its checksum")
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version > VERSION:
            raise _too_new(folder, f"format version {version}")
        manifest = msgspec.json.decode(data, type=Manifest)
    except JSON_ERRORS as error:
        raise DamagedManifestError(folder, f"it is malformed ({error})") from None
    if unknown := sorted({output.codec for output in manifest.outputs} - CODECS.keys()):
        raise _too_new(folder, f"the codec {unknown[0]}")
    if (name := contradiction(manifest, MANIFEST)) is not None:
        raise DamagedManifestError(folder, f"its records contradict each other about {name!r:.200}")
    return manifest


def _too_new(folder: Folder, feature: str) -> InputError:
    return InputError(
        f"{folder.locate(MANIFEST)} has {feature}, from a newer streamq. Upgrade streamq."
    )


def contradiction(manifest: Manifest, own_name: str) -> str | None:
    """What the first impossible record is about.

    A manifest may come from a stranger, and its names, shapes and offsets steer reads and writes.
    """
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


def _is_sound_file(file: FileRecord) -> bool:
    return (
        is_safe_name(file.name)
        and file.name.partition("/")[0] != WORK
        and 0 <= (file.header_size or 0) <= file.size <= _LARGEST_FILE
    )


def _is_possible(shape: Shape) -> bool:
    return min(shape, default=0) >= 0 and not shape_excess(shape)


def _is_sound_output(output: OutputRecord) -> bool:
    codec = CODECS[output.codec]
    errors = (output.error.rmse, output.error.relative, *output.expert_errors)
    if not (
        output.dtype in (QUANTIZABLE if codec.quantizes else ITEM_SIZES)
        and _is_possible(output.shape)
        and _is_grid(output.shape, output.piece_shape, codec)
        and (not codec.has_global_scale or _is_scale(output.global_scale))
        and (_is_scale(output.input_scale) if codec.has_input_scale else not output.input_scale)
        and all(map(_is_scale, output.cache_scales or ()))
        and 0 <= min(errors) <= max(errors) <= _LARGEST_ERROR
    ):
        return False
    expected = [(part.dtype, part.shape) for part in codec.parts(output.dtype, output.shape)]
    return (
        expected == [(part.dtype, part.shape) for part in output.parts]
        and len(output.checksums) == output.grid.count
        and all(len(sums) == len(output.parts) for sums in output.checksums)
    )


def _is_scale(scale: float | None) -> bool:
    return 2.0**-149 <= (scale or 0) < 2.0**128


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


def _is_filled(file: FileRecord, places: list[tuple[int, int]]) -> bool:
    """A gap would be exported as zeros, and an overlap as another tensor's bytes."""
    end, padding = file.header_size or 0, ALIGNMENT if is_gguf_name(file.name) else 1
    for offset, size in [*sorted(places), (file.size, 0)]:
        if not end <= offset < end + padding:
            return False
        end = offset + size
    return True
