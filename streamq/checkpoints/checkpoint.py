"""A source's tensors and files, from its headers. Everything wrong with them is said at once."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from streamq.checkpoints.gguf import gguf_files, read_gguf, refuse_undecodable
from streamq.checkpoints.module_folders import read_module_folders
from streamq.checkpoints.packings.detection import (
    is_mlx_block,
    is_stale,
    method_of,
    quantization_block,
    refuse_own_codes,
    unpack_tensors,
    without_quantization,
)
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.packings.scaled_floats import MODELOPT
from streamq.checkpoints.side_files import (
    CONFIG,
    INDEX,
    JANG_CONFIGS,
    LARGEST_CONFIG,
    LARGEST_INDEX,
    MOST_SETTINGS,
    read_json_object,
    side_files_in,
    unusable_side_files,
)
from streamq.checkpoints.source import Source, no_weights, why_absent
from streamq.containers.dtypes import numpy_dtype
from streamq.containers.folder import FileStat, Folder, Span, is_safe_name
from streamq.containers.gguf_values import Value
from streamq.containers.limits import MOST_TENSORS, BadFileError, excess, refuse_crowded_json
from streamq.containers.local_folder import LocalFolder
from streamq.containers.safetensors_file import SafetensorsHeader, StoredTensor, read_header
from streamq.errors import InputError, bulleted

UNNEEDED = "not needed to decode the weights"

_SHARD = re.compile(r"(.*-)([0-9]{1,5})(-of-0*([0-9]{1,5})\.safetensors)")
_LEADING_DOTS = re.compile(r"^(\./)+")
_MODELOPT_CONFIG = "hf_quant_config.json"
_DRIVE = re.compile(r"[A-Za-z]:/")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    tensors: dict[str, StoredTensor]
    weight_files: dict[str, FileStat]
    side_files: dict[str, FileStat]
    ignored_files: list[str]
    config: dict[str, Any] | None
    is_mlx: bool = False  # Whether its names and layout are mlx-lm's.
    unneeded: tuple[StoredTensor, ...] = ()  # Stored tensors that only a quantized runtime reads.
    gguf_metadata: dict[str, Value] | None = None
    jang_config: dict[str, Any] | None = None
    bare_files: frozenset[str] = frozenset()  # Those that --to safetensors wrote.
    side_faults: tuple[str, ...] = ()  # They matter only where it is read as a model.
    module_gaps: tuple[str, ...] = ()  # What sentence-transformers would miss in a copy.
    quant_method: str | None = None  # What its config declares, truly or not.
    has_first_families: bool = False  # Whether it is read with the first release's families only.
    is_clean: bool = False  # Whether the leftovers of training and quantizing are dealt with.

    @property
    def needed_files(self) -> list[str]:
        read = [name for name in (*JANG_CONFIGS, _MODELOPT_CONFIG) if name in self.ignored_files]
        return [CONFIG, INDEX, *read, *self.weight_files, *self.side_files]


def read_checkpoint(source: Source) -> Checkpoint:
    """Quantized tensors appear as BF16 ones, and the config as that of the unquantized model."""
    stored = read_as_stored(source)
    if stored.gguf_metadata:
        refuse_undecodable(source, stored.tensors.values())
        return stored
    refuse_own_codes(stored.tensors, stored.bare_files, source.locate())
    block = quantization_block(stored.config or {})
    if not block and _MODELOPT_CONFIG in stored.ignored_files:
        block = {"quant_method": MODELOPT}  # The headers show the rest.
    used = {} if is_stale(block, stored.tensors) else block
    tensors, unneeded = unpack_tensors(stored.tensors, used, source.locate())
    _refuse_padding(source, tensors, unneeded)
    return replace(
        stored,
        tensors=tensors,
        config=without_quantization(stored.config) if block and stored.config else stored.config,
        is_mlx=stored.is_mlx or is_mlx_block(used),
        quant_method=method_of(block) if block else None,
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
    has_safetensors = INDEX in listing or any(map(is_weight_file, listing))
    if files := gguf_files(source, () if has_safetensors else listing):
        entries, tensors, metadata = read_gguf(source, files)
        return Checkpoint(source, tensors, entries, {}, [], None, gguf_metadata=metadata)

    reader = _CheckpointReader(source.folder, listing)
    index = None if source.only_file else reader.index()
    if source.only_file:
        files = [source.only_file]
    elif index:
        # The index decides, as in every loader: some makers' shards are fewer than their names say.
        named = set(index.values())
        files = [file for file in with_sibling_shards(named) if file in named or file in listing]
    else:
        files = with_sibling_shards(set(filter(is_weight_file, listing)))
    if not reader.problems and not (files and files[0].endswith(".safetensors")):
        raise no_weights(source, files or list(listing))
    entries, tensors, notes = reader.headers(files)
    if index:
        reader.problems += index_mismatches(index, tensors, set(files) - entries.keys())
    config = reader.config()
    jang = next((reader.json_object(n, LARGEST_CONFIG) for n in JANG_CONFIGS if n in listing), None)
    modules = read_module_folders(source.folder, listing)
    side_files = side_files_in(listing) | modules.files
    side_faults = tuple(unusable_side_files(source.folder, side_files))
    if reader.problems:
        raise bad_files(source, [*reader.problems, *side_faults])
    if not tensors:
        raise InputError(f"{source.locate()} holds no tensors. Check the path.")

    used = {*entries, *side_files, *(n.partition("/")[0] for n in modules.files), CONFIG, INDEX}
    ignored = [name for name in listing if name not in used and not name.startswith(".")]
    is_mlx = any(own.get("format") == "mlx" for own in notes.values())
    bare = frozenset(file for file, own in notes.items() if own.keys() == {"streamq"})
    return Checkpoint(
        source,
        tensors,
        entries,
        side_files,
        ignored,
        config,
        is_mlx,
        jang_config=jang,
        bare_files=bare,
        side_faults=side_faults,
        module_gaps=modules.gaps,
    )


def bad_files(source: Source, problems: Sequence[str]) -> InputError:
    return InputError(
        f"{source.locate()} cannot be used:{bulleted(problems, most=200)}"
        "Mend these files or download them again, and remove any that do not belong."
    )


class _CheckpointReader:
    """Goes on past a bad file, and keeps what was wrong with it."""

    def __init__(self, folder: Folder, listing: dict[str, FileStat]) -> None:
        self.folder, self.listing = folder, listing
        self.problems: list[str] = []

    def _entry(self, name: str) -> FileStat:
        entry = self.folder.stat(name)
        if cause := why_absent(name, entry, self.listing):
            raise BadFileError(cause)
        assert entry
        return entry

    def json_object(self, name: str, largest: int) -> dict[str, Any] | None:
        if name not in self.listing:
            return None
        try:
            return read_json_object(self.folder, name, self._entry(name).size, largest)
        except BadFileError as error:
            self.problems.append(f"{name}: {error}")
            return None

    def config(self) -> dict[str, Any] | None:
        config = self.json_object(CONFIG, LARGEST_CONFIG)
        rest = json.dumps(without_quantization(config or {})).encode()
        try:
            refuse_crowded_json("apart from its quantization, it", rest, MOST_SETTINGS)
        except BadFileError as error:
            self.problems.append(f"{CONFIG}: {error}")
        return config

    def index(self) -> dict[str, str] | None:
        if (index := self.json_object(INDEX, LARGEST_INDEX)) is None:
            return None
        try:
            return weight_map(index)
        except BadFileError as error:
            self.problems.append(f"{INDEX}: {error}")
            return None

    def _header(self, file: str) -> tuple[FileStat, SafetensorsHeader] | str:
        try:
            entry = self._entry(file)
            return entry, read_header(self.folder, file, entry.size)
        except BadFileError as error:
            return f"{file}: {error}"

    def headers(
        self, files: list[str]
    ) -> tuple[dict[str, FileStat], dict[str, StoredTensor], dict[str, dict[str, str]]]:
        """The files that could be read, their tensors, and the metadata of each."""
        entries: dict[str, FileStat] = {}
        tensors: dict[str, StoredTensor] = {}
        notes = {}
        with ThreadPoolExecutor(1 if isinstance(self.folder, LocalFolder) else 8) as pool:
            for file, result in zip(files, pool.map(self._header, files), strict=True):
                if isinstance(result, str):
                    self.problems.append(result)
                    continue
                entries[file], header = result
                found = header.tensors
                notes[file] = header.metadata
                if twice := [tensors[tensor.name] for tensor in found if tensor.name in tensors]:
                    self.problems.append(
                        f"{file}: {len(twice):,} of its tensors are also in another file, "
                        f"such as {twice[0].name} in {twice[0].file}"
                    )
                tensors |= {tensor.name: tensor for tensor in found}
                if fault := excess(len(tensors), MOST_TENSORS, "tensors"):
                    pool.shutdown(cancel_futures=True)
                    raise InputError(f"{self.folder.locate()} has {fault}. Check the path.")
        return entries, tensors, notes


def is_weight_file(name: str) -> bool:
    return name.endswith(".safetensors") and not name.startswith(".")


def weight_map(index: dict[str, Any]) -> dict[str, str]:
    """From each tensor to its file."""
    given = index.get("weight_map")
    if not (given and type(given) is dict and all(type(file) is str for file in given.values())):
        raise BadFileError("it has no weight_map from tensors to files")
    # An index that was written on Windows has its backslashes.
    files = {file: _LEADING_DOTS.sub("", file.replace("\\", "/")) for file in set(given.values())}
    for written, file in sorted(files.items()):
        if not is_safe_name(file) or _DRIVE.match(file):
            raise BadFileError(f"it names {written!r:.200}, which is outside the model's folder")
    return {name: files[file] for name, file in given.items()}


def with_sibling_shards(files: set[str]) -> list[str]:
    """Shard 1 of 3 implies the other two, even if the folder lacks them."""
    implied = set()
    numbered = [match for file in files if (match := _SHARD.fullmatch(file))]
    # Some publishers count from zero, and then the highest number may or may not be used.
    from_zero = {(match[1], match[3]) for match in numbered if int(match[2]) == 0}
    for stem, digits, ending, count in {(m[1], len(m[2]), m[3], int(m[4])) for m in numbered}:
        last = count - 1 if (stem, ending) in from_zero else count
        implied |= {f"{stem}{number:0{digits}}{ending}" for number in range(1, last + 1)}
    return sorted(files | implied)


def index_mismatches(
    index: dict[str, str], tensors: dict[str, StoredTensor], unread: set[str]
) -> list[str]:
    """What the `unread` files hold is not known, and they have been reported already."""
    absent = [
        f"{file}: it lacks {name}, which the index puts there"
        for name, file in index.items()
        if file not in unread and (name not in tensors or tensors[name].file != file)
    ]
    unlisted = [
        f"{tensor.file}: it holds {name}, which the index does not list"
        for name, tensor in tensors.items()
        if name not in index
    ]
    return absent + unlisted
