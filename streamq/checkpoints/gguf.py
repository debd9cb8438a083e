"""A GGUF file, or all the parts of a split one, as a source."""

import re
from collections.abc import Iterable

from streamq.checkpoints.packings.grouped import GgmlBlocks
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.source import Source
from streamq.codecs.ggml import GGML_CODECS
from streamq.codecs.ggml.read_only import READ_ONLY
from streamq.containers.dtypes import ITEM_SIZES, Shape
from streamq.containers.folder import FileStat
from streamq.containers.ggml_types import GGML_TYPES, TYPE_IDS, tensor_bytes
from streamq.containers.gguf_file import GgufHeader, TensorInfo, read_header
from streamq.containers.gguf_output import SPLIT, is_gguf_name, split_name
from streamq.containers.gguf_values import Value, ValueType
from streamq.containers.limits import MOST_TENSORS, BadFileError, refuse_excess
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError, bulleted

ARCHITECTURE = "general.architecture"
_CODECS = GGML_CODECS | READ_ONLY
_NOT_A_MODEL = re.compile(r"^(imatrix|mmproj|\._)|imatrix\.gguf$", re.IGNORECASE)


def gguf_files(source: Source, names: Iterable[str]) -> list[str]:
    """The parts of the GGUF model that the source names, if it names one."""
    if source.only_file:
        return _parts(source.only_file) if is_gguf_name(source.only_file) else []
    models = sorted(
        {_parts(name)[0] for name in names if is_gguf_name(name) and not _NOT_A_MODEL.search(name)}
    )
    if len(models) > 1:
        raise InputError(
            f"{source.locate()} holds several GGUF models:{bulleted(models, 5)}Name one of them."
        )
    return _parts(models[0]) if models else []


def _parts(name: str) -> list[str]:
    if not (split := SPLIT.fullmatch(name)) or not int(split[3]):
        return [name]
    count = int(split[3])
    return [split_name(split[1], number, count, split[4]) for number in range(1, count + 1)]


def read_gguf(
    source: Source, files: list[str]
) -> tuple[dict[str, FileStat], dict[str, StoredTensor], dict[str, Value]]:
    entries: dict[str, FileStat] = {}
    headers: dict[str, GgufHeader] = {}
    problems, count = [], 0
    for file in files:
        try:
            if (entry := source.folder.stat(file)) is None or entry.is_folder:
                raise BadFileError("it is missing")
            entries[file], headers[file] = entry, read_header(source.folder, file, entry.size)
            count += sum(stacked_experts(t.name, t.shape) or 1 for t in headers[file].tensors)
            refuse_excess("with it, the model", count, MOST_TENSORS, "tensors and experts")
        except BadFileError as error:
            problems.append(f"{file}: {error}")
            if count > MOST_TENSORS:
                break
    if problems := problems or _mismatches(headers):
        raise InputError(
            f"{source.locate()} cannot be used:{bulleted(problems)}Download or copy these files "
            "again, and keep the names of a split model's parts."
        )
    tensors = {
        info.name: _stored(file, info)
        for file, header in headers.items()
        for info in header.tensors
    }
    metadata = headers[files[0]].metadata
    if not tensors or ARCHITECTURE not in metadata:
        raise InputError(f"{source.locate()} is a GGUF file, but not a model. Check the path.")
    named = metadata[ARCHITECTURE]
    if named.kind != ValueType.STRING or not named.value.isprintable():
        raise InputError(
            f"{source.folder.locate(files[0])} is damaged: its {ARCHITECTURE} is {named!r:.60}, "
            "which is not a name. Download or copy it again."
        )
    return entries, tensors, metadata


def stacked_experts(name: str, shape: Shape) -> int:
    """0 for a tensor that is not a stack of them."""
    return shape[0] if "_exps." in name and len(shape) == 3 and 0 not in shape else 0


def _mismatches(headers: dict[str, GgufHeader]) -> list[str]:
    names = [tensor.name for header in headers.values() for tensor in header.tensors]
    problems = ["a tensor is in two of its parts"] * (len(set(names)) < len(names))
    for number, (file, header) in enumerate(headers.items()):
        expected = {
            "split.no": number,
            "split.count": len(headers),
            "split.tensors.count": len(names),
        }
        for key, wanted in expected.items():
            found = header.metadata[key].value if key in header.metadata else None
            if found != wanted and (found or len(headers) > 1):
                problems.append(
                    f"{file}: its {key} is {found!r:.20}, where its name needs {wanted}"
                )
    return problems


class _Undecodable(StoredTensor, frozen=True, gc=False):
    """An empty tensor of blocks. Its dtype is the ggml type's name."""

    @property
    def size(self) -> int:
        return tensor_bytes(TYPE_IDS[self.dtype], self.shape)


def refuse_undecodable(source: Source, tensors: Iterable[StoredTensor]) -> None:
    if tensor := next((each for each in tensors if isinstance(each, _Undecodable)), None):
        raise InputError(
            f"{source.folder.locate(tensor.file)}: {tensor.name} is {tensor.dtype} "
            f"{list(tensor.shape)}, which streamq cannot decode. Use the model's BF16, F16 or "
            "Q8_0 file."
        )


def stored_type(tensor: StoredTensor) -> str:
    """A GGUF tensor's own type, not the one that it decodes to."""
    if isinstance(tensor, PackedTensor) and isinstance(tensor.packing, GgmlBlocks):
        return next(n for n, codec in _CODECS.items() if codec.name == tensor.packing.codec)
    return tensor.dtype


def _stored(file: str, info: TensorInfo) -> StoredTensor:
    kind = GGML_TYPES[info.type_id].name
    # Like NVFP4, it decodes without its scale, which stays a tensor of its own.
    if kind in ITEM_SIZES and kind != "F8_E4M3":
        return StoredTensor(info.name, kind, info.shape, file, info.offset)
    if not info.size:
        return _Undecodable(info.name, kind, info.shape, file, info.offset)
    codec = _CODECS[kind]
    [part] = codec.parts("F32", info.shape)
    blocks = StoredTensor(info.name, part.dtype, part.shape, file, info.offset)
    packing = GgmlBlocks(codec.name)
    return PackedTensor(info.name, "F32", info.shape, file, info.offset, packing, (blocks,))
