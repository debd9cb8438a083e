"""A source's tensors and files, from its headers. Everything wrong with them is said at once."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from streamq.containers.dtypes import numpy_dtype
from streamq.containers.folder import Entry, Folder, Span, is_safe_name
from streamq.containers.gguf_values import Value
from streamq.containers.local_folder import LocalFolder
from streamq.containers.safetensors_file import BadFileError, Header, StoredTensor, read_header
from streamq.errors import InputError, bulleted
from streamq.models.gguf_checkpoint import gguf_files, read_gguf
from streamq.models.packings.detection import (
    is_mlx_block,
    quantization_block,
    unpack_tensors,
    without_quantization,
)
from streamq.models.packings.packing import PackedTensor
from streamq.models.side_files import CONFIG, INDEX, JANG_CONFIGS, is_side_file, unusable_side_files
from streamq.models.source import Source

_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-0*(\d{1,5})\.safetensors)")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    tensors: dict[str, StoredTensor]
    weight_files: dict[str, Entry]
    side_files: dict[str, Entry]
    ignored_files: list[str]
    config: dict[str, Any] | None
    is_mlx: bool = False  # Whether its names and layout are mlx-lm's.
    unneeded: tuple[StoredTensor, ...] = ()  # Stored tensors that only a quantized runtime reads.
    gguf_metadata: dict[str, Value] | None = None
    jang_config: dict[str, Any] | None = None

    @property
    def needed_files(self) -> list[str]:
        jang = [name for name in JANG_CONFIGS if name in self.ignored_files]  # Read, not copied.
        return [CONFIG, INDEX, *jang, *self.weight_files, *self.side_files]


def read_checkpoint(source: Source) -> Checkpoint:
    """Quantized tensors appear as BF16 ones, and the config as that of the unquantized model."""
    stored = read_as_stored(source)
    if stored.gguf_metadata:
        return stored
    block = quantization_block(stored.config or {})
    tensors, unneeded = unpack_tensors(stored.tensors, block, source.locate())
    _refuse_padding(source, tensors, unneeded)
    return replace(
        stored,
        tensors=tensors,
        config=without_quantization(stored.config) if block and stored.config else stored.config,
        is_mlx=stored.is_mlx or is_mlx_block(block),
        unneeded=tuple(unneeded),
    )


def _refuse_padding(
    source: Source, tensors: dict[str, StoredTensor], unneeded: list[StoredTensor]
) -> None:
    """With one scale for a row, only `weight_shape` shows that its last word is not full."""
    for stated in unneeded:
        tensor = tensors.get(stated.name.removesuffix("_shape"))
        if not isinstance(tensor, PackedTensor) or tensor.parts[1].shape[-1:] != (1,):
            continue
        if stated.dtype in ("I32", "I64") and stated.shape == (len(tensor.shape),):
            data = source.folder.read(Span(stated.file, stated.offset, stated.size))
            if (shape := data.view(numpy_dtype(stated.dtype)).tolist()) != list(tensor.shape):
                raise InputError(
                    f"{source.locate()} has {tensor.name} as {shape}, in rows padded to "
                    f"{tensor.shape[-1]}, which streamq cannot read. Start from its BF16 weights."
                )


def read_as_stored(source: Source) -> Checkpoint:
    listing = source.listing()
    has_safetensors = INDEX in listing or any(map(_is_weight_file, listing))
    if files := gguf_files(source, () if has_safetensors else listing):
        entries, tensors, metadata = read_gguf(source, files)
        return Checkpoint(source, tensors, entries, {}, [], None, gguf_metadata=metadata)
    index = None
    if source.only_file:
        files = [source.only_file]
    elif INDEX in listing:
        index = _read_index(source.folder)
        files = _with_sibling_shards(set(index.values()))
    else:
        files = _with_sibling_shards({name for name in listing if _is_weight_file(name)})
    if not files or not files[0].endswith(".safetensors"):
        raise _no_safetensors(source, files or list(listing))

    entries, tensors, formats, problems = _read_headers(source.folder, files)
    if index is not None and not problems:
        problems = _index_mismatches(index, tensors)
    side_files = {name: entry for name, entry in listing.items() if is_side_file(name, entry)}
    problems += unusable_side_files(source.folder, side_files)
    if problems:
        raise InputError(
            f"{source.locate()} cannot be used:{bulleted(problems, most=200)}"
            "Download or copy these files again, and remove any that do not belong."
        )
    if not tensors:
        raise InputError(f"{source.locate()} holds no tensors. Check the path.")

    used = {*entries, *side_files, CONFIG, INDEX}
    ignored = [name for name in listing if name not in used and not name.startswith(".")]
    config = read_json_object(source.folder, CONFIG) if CONFIG in listing else None
    jang = next((read_json_object(source.folder, n) for n in JANG_CONFIGS if n in listing), None)
    return Checkpoint(
        source, tensors, entries, side_files, ignored, config, "mlx" in formats, jang_config=jang
    )


def read_json_object(folder: Folder, name: str) -> dict[str, Any]:
    try:
        # From bytes, json works out UTF-8, UTF-16 and a BOM by itself.
        value = json.loads(folder.read_whole(name) or b"")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{folder.locate(name)} is not valid JSON ({error}). Mend it, or download it again."
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"{folder.locate(name)} is not a JSON object. Download it again.")
    return value


def _is_weight_file(name: str) -> bool:
    return name.endswith(".safetensors") and not name.startswith(".")


def _read_index(folder: Folder) -> dict[str, str]:
    index = read_json_object(folder, INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise InputError(
            f"{folder.locate(INDEX)} has no weight_map from tensors to files. Download it again."
        )
    files = {file: file.removeprefix("./") for file in index.values()}
    for file in files.values():
        if not is_safe_name(file):
            raise InputError(
                f"{folder.locate(INDEX)} names {file}, which is outside the model's folder. "
                "Move the shard into the folder, and correct the index."
            )
    return {name: files[file] for name, file in index.items()}


def _with_sibling_shards(files: set[str]) -> list[str]:
    """Shard 1 of 3 implies the other two, even if the index or the folder lacks them."""
    implied = set()
    numbered = [match for file in files if (match := _SHARD.fullmatch(file))]
    # Some publishers count from zero, and then the highest number may or may not be used.
    from_zero = {(match[1], match[3]) for match in numbered if int(match[2]) == 0}
    for stem, digits, ending, count in {(m[1], len(m[2]), m[3], int(m[4])) for m in numbered}:
        last = count - 1 if (stem, ending) in from_zero else count
        implied |= {f"{stem}{number:0{digits}}{ending}" for number in range(1, last + 1)}
    return sorted(files | implied)


def _read_headers(
    folder: Folder, files: list[str]
) -> tuple[dict[str, Entry], dict[str, StoredTensor], set[str | None], list[str]]:
    def read(file: str) -> tuple[Entry, Header] | str:
        entry = folder.stat(file)
        if entry is None or entry.is_folder:
            return f"{file}: it is missing"
        try:
            return entry, read_header(folder, file, entry.size)
        except BadFileError as error:
            return f"{file}: {error}"

    entries: dict[str, Entry] = {}
    tensors: dict[str, StoredTensor] = {}
    formats, problems = set(), []
    with ThreadPoolExecutor(1 if isinstance(folder, LocalFolder) else 8) as pool:
        for file, result in zip(files, pool.map(read, files), strict=True):
            if isinstance(result, str):
                problems.append(result)
                continue
            entries[file], header = result
            found = header.tensors
            formats.add(header.metadata.get("format"))
            if twice := [tensors[tensor.name] for tensor in found if tensor.name in tensors]:
                problems.append(
                    f"{file}: {len(twice):,} of its tensors are also in another file, "
                    f"such as {twice[0].name} in {twice[0].file}"
                )
            tensors |= {tensor.name: tensor for tensor in found}
    return entries, tensors, formats, problems


def _index_mismatches(index: dict[str, str], tensors: dict[str, StoredTensor]) -> list[str]:
    absent = [
        f"{file}: it lacks {name}, which the index puts there"
        for name, file in index.items()
        if name not in tensors or tensors[name].file != file
    ]
    unlisted = [
        f"{tensor.file}: it holds {name}, which the index does not list"
        for name, tensor in tensors.items()
        if name not in index
    ]
    return absent + unlisted


def _no_safetensors(source: Source, names: list[str]) -> InputError:
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        return InputError(
            f"{source.folder.locate(pickles[0])} is a pickle, and reading one can run code. Get "
            "the model's safetensors, or load it in transformers and call save_pretrained()."
        )
    if "zarr.json" in names:
        return InputError(
            f"{source.locate()} is a zarr store. `streamq export` writes its runtime's files."
        )
    return InputError(
        f"{source.locate()} has no .safetensors or .gguf weights. Give a model's folder, or one "
        "such file."
    )
