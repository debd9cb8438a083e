"""streamq-manifest.json. It holds no path, time or host, so equal jobs give equal bytes."""

import math
from collections.abc import Iterator
from typing import Literal, Self

import msgspec

from streamq.checkpoints.hub import Commit
from streamq.codecs import CODECS
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Shape
from streamq.containers.folder import Folder
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.state.manifest_checks import contradiction
from streamq.errors import InputError
from streamq.planning.layout import OutputTensor
from streamq.planning.settings import Settings

MANIFEST = "streamq-manifest.json"
VERSION = 1

_MOST_NAMED = 5
_SEAL = b'"checksum":"%b"\n}\n'
_SEAL_LENGTH = len(_SEAL % (b"0" * 16))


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
        elif key != "checksum" and (key, value) != ("replaced", None):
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
