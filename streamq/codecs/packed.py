"""What codecs share that pack codes of a few bits, with a scale for each group of values."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from streamq.codecs.codec import Codec, ErrorSums, measure_error, refuse_non_finite, refuse_overflow
from streamq.codecs.search import check_importance
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, Shape, byte_size


class Packed(Codec):
    bits: int

    @abstractmethod
    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums: ...

    @abstractmethod
    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None: ...

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        self._check_sizes(data.size // ITEM_SIZES[dtype], dtype, parts)
        sums = self._run_encoder(data, dtype, parts)
        if math.isfinite(sum(sums)):
            return sums
        # Any NaN or infinity reaches the sums, so the kernel needs no check of its own.
        refuse_non_finite(data, dtype)
        decoded = self.decode(parts, dtype)
        refuse_overflow(data, dtype, self.block, decoded)
        return measure_error(data, dtype, decoded)

    def encode_weighted(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        """No group has more weighted error than `encode` gives it. The sums are not weighted."""
        count = data.size // ITEM_SIZES[dtype]
        check_importance(importance, count, self.block)
        if self.search_version > 1 and count:
            self._check_sizes(count, dtype, parts)
            if math.isfinite(sum(sums := self._run_search(data, dtype, parts, importance))):
                return sums
        plain = self.encode(data, dtype, parts)  # It refuses bad values, and gives grids to beat.
        if not self.takes_importance or not data.size:
            return plain
        error = self._run_search(data, dtype, parts, importance).squared_error
        if math.isfinite(error):
            return ErrorSums(error, plain.squared_values)
        sums = measure_error(data, dtype, self.decode(parts, dtype))
        # At the end of float32's range, the nearest code can overflow where `encode`'s did not.
        return sums if math.isfinite(sums.squared_error) else self.encode(data, dtype, parts)

    def _run_search(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        """Version 1 improves on the parts that `encode` filled, and sums only the errors."""
        raise NotImplementedError

    def decode(self, parts: Sequence[Bytes], dtype: str) -> Floats:
        return self.decode_to("F32", parts, dtype).view(np.float32)

    def decode_to(self, target: str, parts: Sequence[Bytes], dtype: str) -> Bytes:
        """The bytes of the flat values as `target`, which is F32 or BF16."""
        out = np.empty(self.count_values(parts, dtype) * ITEM_SIZES[target], np.uint8)
        self._run_decoder(parts, dtype, out, target)
        return out

    def count_values(self, parts: Sequence[Bytes], dtype: str) -> int:
        """Raises ValueError if the parts disagree."""
        count = parts[0].size * 8 // self.bits
        self._check_sizes(count, dtype, parts)
        return count

    def _shape_of(self, count: int) -> Shape:
        return (count,)

    def _check_sizes(self, count: int, dtype: str, parts: Sequence[Bytes]) -> None:
        """Kernels trust their arguments."""
        expected = _part_sizes(self, dtype, self._shape_of(count))
        if count % self.block or [part.size for part in parts] != expected:
            raise ValueError(f"{self.name} needs whole groups, and parts of {expected} bytes")


@functools.lru_cache(maxsize=256)
def _part_sizes(codec: Packed, dtype: str, shape: Shape) -> list[int]:
    return [byte_size(part.dtype, part.shape) for part in codec.parts(dtype, shape)]
