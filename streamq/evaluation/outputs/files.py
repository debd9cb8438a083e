"""Reads the headers of an output, wherever it lies and whichever tool wrote it."""

from dataclasses import replace

from msgspec.structs import replace as changed

from streamq.checkpoints.checkpoint import Checkpoint, read_as_stored
from streamq.checkpoints.packings.detection import is_mlx_block, quantization_block, unpack_tensors
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.side_files import CONFIG
from streamq.checkpoints.source import Source, find_source
from streamq.containers.gguf_output import GgufOutput, is_gguf_name
from streamq.containers.locations import Location, is_url, output_at
from streamq.containers.zarr_store import METADATA
from streamq.engine.state.job_record import RECORD
from streamq.engine.state.manifest import MANIFEST
from streamq.engine.stores.finished import open_finished
from streamq.errors import InputError
from streamq.evaluation.outputs.store_view import StoreView


def read_output(location: Location) -> Checkpoint:
    """Quantized tensors appear as F32 ones, and the config keeps its quantization block."""
    source = _find(location)
    stored = read_as_stored(source)
    if stored.gguf_metadata:
        return stored
    if stored.config is None:
        raise InputError(
            f"{source.locate()} has no {CONFIG}, which says how its weights are stored. Give a "
            "folder that a runtime could load, or a GGUF file."
        )
    block = quantization_block(stored.config)
    tensors, unneeded = unpack_tensors(stored.tensors, block, source.locate(), as_source=False)
    exact = {
        name: changed(tensor, dtype="F32") if isinstance(tensor, PackedTensor) else tensor
        for name, tensor in tensors.items()
    }
    is_mlx = stored.is_mlx or is_mlx_block(block)
    return replace(stored, tensors=exact, is_mlx=is_mlx, unneeded=tuple(unneeded))


def _find(location: Location) -> Source:
    if is_url(location) and not str(location).lower().rstrip("/").endswith(".zarr"):
        return find_source(location)
    folder = output_at(location)
    if folder.stat(RECORD) or (folder.stat(METADATA) and folder.stat(MANIFEST)):
        finished = open_finished(folder)  # It refuses an unfinished one.
        if finished.store.has_file_per_part:
            return Source(StoreView(finished))
    if isinstance(folder, GgufOutput):
        # A split output goes by the name that it was asked for, which none of its parts has.
        parts = [folder.path(name) for name in folder.list() if is_gguf_name(name)]
        if parts and not folder.root.joinpath(str(location).rpartition("/")[2]).exists():
            return find_source(parts[0])
    return find_source(location)
