"""Projects peak RSS, and from that how many tasks may run at once under a cap.

The constants are measured, with a margin; tests hold the projection against real peaks.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from streamq.codecs import CODECS
from streamq.codecs.copy import COPY
from streamq.containers.dtypes import byte_size
from streamq.containers.folder import WINDOW_BYTES
from streamq.errors import InputError
from streamq.models.weights import Weight
from streamq.planning.layout import Layout
from streamq.planning.pieces import choose_piece_shape
from streamq.planning.rounding import Rounding
from streamq.sizes import MiB, format_size

PROGRAM = 100 * MiB  # Python, numpy, Dask, and the Hub client.
_COMPILER = 125 * MiB  # numba, at the peak of its first compile.
EACH_KERNEL = 12 * MiB
LEAST_FOR_TASK = 5 * WINDOW_BYTES
PROCESS = 96 * MiB  # A worker process without its tasks. It compiles nothing.
_LARGE = 2**29  # Weights.
_REMOTE_CLIENT = 70 * MiB
_DASK_WORKER = 50 * MiB
_EACH_SOURCE_TENSOR = 900
_EACH_OUTPUT_TENSOR = 4000
_EACH_PIECE = 900
_EACH_PARSED_BYTE = 6


@dataclass(frozen=True)
class MemoryNeeds:
    program: int
    bookkeeping: int
    each_task: int
    remote: bool
    is_large: bool = False  # Whether the job takes much longer than starting a process.
    has_estimate: bool = False  # Then its tasks read a remote source from local files.

    @property
    def suits_processes(self) -> bool:
        return self.is_large and (self.has_estimate or not self.remote)

    def peak(self, workers: int) -> int:
        return self.program + self.bookkeeping + workers * self.each_task

    def after_parsing(self, size: int) -> "MemoryNeeds":
        """A tokenizer is parsed before any kernel is compiled, so only the larger peak counts."""
        return replace(self, program=max(self.program, PROGRAM + size * _EACH_PARSED_BYTE))

    def with_rounding(self, rounding: Rounding) -> "MemoryNeeds":
        program = self.program + rounding.kernels * EACH_KERNEL
        bookkeeping, has_estimate = (
            self.bookkeeping + rounding.driver_bytes,
            rounding.driver_bytes > 0,
        )
        return replace(self, program=program, bookkeeping=bookkeeping, has_estimate=has_estimate)

    def on_dask_worker(self) -> "MemoryNeeds":
        """A worker keeps no plan and no receipts."""
        return MemoryNeeds(self.program + _DASK_WORKER, 0, self.each_task, self.remote)

    def tasks_within(self, cap: int) -> int:
        if cap < self.peak(1):
            raise InputError(
                f"This job cannot run in {format_size(cap)} of memory. The smallest cap that it "
                f"can keep is --memory {-(-self.peak(1) // MiB)}MiB."
            )
        return (cap - self.peak(0)) // self.each_task


def memory_needs(
    layout: Layout,
    source_tensors: int,
    largest_file: int,
    remote: bool,
    weights: Iterable[Weight] = (),
) -> MemoryNeeds:
    """`largest_file` is the largest that is handled whole, such as a tokenizer."""
    kernels = {(t.codec, t.dtype) for t in layout.tensors if t.codec != COPY.name}
    piece = max((byte_size(t.dtype, t.piece_shape) for t in layout.tensors), default=0)
    # The window in use and the next, the encoded piece, and float32 values to measure or to
    # report a fault. A download also holds its bytes twice.
    each_task = (7 if remote else 5) * max(piece, WINDOW_BYTES)
    unusual = {
        (w.stored.dtype, w.shape, w.strides, w.is_quantized): w
        for w in weights
        if w.strides or w.is_quantized
    }
    by_rows = (math.prod(t.piece_shape) for t in layout.tensors if CODECS[t.codec].row_block)
    longest = max(by_rows, default=0)  # Whole blocks of rows can exceed the usual piece.
    each_task += 2 * max((_bytes_spanned(w, longest) for w in unusual.values()), default=0)
    decoders = {w.lossless_codec for w in unusual.values() if w.is_quantized}
    compiled = len(kernels) + len(decoders)
    compiler = _COMPILER + compiled * EACH_KERNEL if compiled else 0
    bookkeeping = (
        source_tensors * _EACH_SOURCE_TENSOR
        + len(layout.tensors) * _EACH_OUTPUT_TENSOR
        + layout.piece_count * _EACH_PIECE
        + 2 * largest_file
    )
    program = PROGRAM + compiler + remote * _REMOTE_CLIENT
    is_large = sum(math.prod(tensor.shape) for tensor in layout.tensors) >= _LARGE
    return MemoryNeeds(program, bookkeeping, each_task, remote, is_large)


def _bytes_spanned(weight: Weight, longest: int) -> int:
    """A piece that is decoded or rearranged passes through all that lies between its ends."""
    in_rows = min(longest - longest % max(1, weight.shape[-1]), math.prod(weight.shape[-2:]))
    cut = weight.cuts(range(max(in_rows, math.prod(choose_piece_shape(weight.shape, 1)))))[0]
    return byte_size(weight.stored.dtype, (cut.extent + 2 * weight.stored.shape[-1],))
