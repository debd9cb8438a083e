"""What the codecs of ggml's types share: one part, and the refusal of what cannot be stored."""

import math
from abc import abstractmethod
from collections.abc import Sequence

from streamq.codecs.codec import Codec, ErrorSums, measure_error, refuse_non_finite
from streamq.codecs.losses import refuse_overflow
from streamq.codecs.search import check_importance
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats
from streamq.containers.ggml_types import GGML_TYPES, TYPE_IDS

_RUN = 2**16  # Values decoded at once for a closer look.


class GgmlCodec(Codec):
    def __init__(self, type_name: str) -> None:
        self.name = f"ggml-{type_name.lower()}"
        self.type_name = type_name
        self.type_id = TYPE_IDS[type_name]
        _, self.block, self.block_bytes = GGML_TYPES[self.type_id]

    @abstractmethod
    def _run_encoder(
        self, data: Bytes, dtype: str, out: Bytes, importance: Floats | None
    ) -> list[tuple[float, float]]:
        """The error sums of each call of a kernel."""

    @abstractmethod
    def decode(self, parts: Sequence[Bytes], dtype: str) -> Floats: ...

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        return self._encode(data, dtype, parts, None)

    def encode_weighted(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        """As `encode`, for whole rows, sparing the columns with the most `importance`.

        The sums are not weighted. Importance that is all zero counts as none.
        """
        check_importance(importance, data.size // ITEM_SIZES[dtype], self.block)
        is_used = importance.any() and self.takes_importance
        return self._encode(data, dtype, parts, importance if is_used else None)

    def _encode(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats | None
    ) -> ErrorSums:
        blocks, rest = divmod(data.size, self.block * ITEM_SIZES[dtype])
        size = blocks * self.block_bytes
        if rest or [part.size for part in parts] != [size]:  # Kernels trust their arguments.
            raise ValueError(f"{self.name} needs whole blocks, and one part of {size} bytes")
        runs = self._run_encoder(data, dtype, parts[0], importance)
        sums = ErrorSums(*map(sum, zip(*runs, strict=True)))
        # Any NaN or infinity, in a value or in a scale, reaches the sums.
        return sums if math.isfinite(sum(sums)) else self._look_closer(data, dtype, parts[0])

    def _look_closer(self, data: Bytes, dtype: str, out: Bytes) -> ErrorSums:
        """Find the value at fault. There is none if only the float32 sums overflowed."""
        refuse_non_finite(data, dtype)
        sources = data.reshape(-1, self.block * ITEM_SIZES[dtype])
        blocks, step = out.reshape(-1, self.block_bytes), _RUN // self.block
        runs = []
        for first in range(0, len(blocks), step):
            decoded = self.decode([blocks[first : first + step].ravel()], dtype)
            refuse_overflow(data, dtype, self.block, decoded, first)
            runs.append(measure_error(sources[first : first + step].ravel(), dtype, decoded))
        return ErrorSums(*map(sum, zip(*runs, strict=True)))
