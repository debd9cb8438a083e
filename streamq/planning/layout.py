"""Where every output byte goes. A plan holds a layout, and so does a manifest."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

import msgspec

from streamq.codecs import CODECS
from streamq.containers.dtypes import Shape, byte_size
from streamq.containers.folder import Span
from streamq.containers.safetensors_file import StoredTensor
from streamq.planning.pieces import PieceGrid


class OutputTensor(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    codec: str
    dtype: str  # Of the values that were encoded.
    shape: Shape  # Of those values too; each part has a shape of its own.
    piece_shape: Shape
    parts: tuple[StoredTensor, ...]
    global_scale: float | None = None
    input_scale: float | None = None
    cache_scales: tuple[float, float] | None = None  # Of keys and values, where it makes the keys.

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def grid(self) -> PieceGrid:
        return _grid(self.shape, self.piece_shape)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def is_quantized(self) -> bool:
        return CODECS[self.codec].quantizes

    def spans(self, piece: int) -> tuple[Span, ...]:
        """Where each part of a piece lies in the runtime's files."""
        elements = self.grid.elements(piece)
        starts = _bytes_before(self.codec, self.dtype, self.shape[-2:], elements.start)
        stops = _bytes_before(self.codec, self.dtype, self.shape[-2:], elements.stop)
        return tuple(
            Span(part.file, part.offset + start, stop - start)
            for part, start, stop in zip(self.parts, starts, stops, strict=True)
        )


_grid = functools.lru_cache(maxsize=1024)(PieceGrid)


@functools.lru_cache(maxsize=4096)
def _bytes_before(codec: str, dtype: str, matrix: Shape, element: int) -> tuple[int, ...]:
    """Whole matrices count apart from rows: each may end in a ragged block of them."""
    height, columns = (1, 1, *matrix)[-2:]
    matrices, rest = divmod(element, height * columns)
    rows, rest = divmod(rest, columns)
    shapes = (matrices, height, columns), (rows, columns), (min(rest, 1), rest)
    return tuple(
        sum(byte_size(part.dtype, part.shape) for part in same)
        for same in zip(*(CODECS[codec].parts(dtype, shape) for shape in shapes), strict=True)
    )


class Layout:
    """The output's tensors, with their pieces numbered through."""

    def __init__(self, tensors: Sequence[OutputTensor]) -> None:
        self.tensors = tensors
        self.first_piece = [0, *itertools.accumulate(tensor.grid.count for tensor in tensors)]
        self.piece_count = self.first_piece[-1]

    def find(self, number: int) -> tuple[int, int]:
        """Which tensor a piece belongs to, and which of that tensor's pieces it is."""
        tensor = bisect.bisect_right(self.first_piece, number) - 1
        return tensor, number - self.first_piece[tensor]

    def numbers(self, tensor: int) -> range:
        return range(self.first_piece[tensor], self.first_piece[tensor + 1])

    def pieces_by_file(self) -> dict[str, list[range]]:
        """A tensor's parts share a file."""
        found: dict[str, list[range]] = {}
        for index, tensor in enumerate(self.tensors):
            found.setdefault(tensor.parts[0].file, []).append(self.numbers(index))
        return found

    def quantized_pieces(self) -> Iterator[int]:
        return (n for i, t in enumerate(self.tensors) if t.is_quantized for n in self.numbers(i))

    def parts(self) -> Iterator[StoredTensor]:
        return (part for tensor in self.tensors for part in tensor.parts)
