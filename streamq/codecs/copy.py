"""The codec of tensors that keep their dtype and bytes."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from streamq.codecs.codec import Codec, ErrorSums, Part, refuse_non_finite
from streamq.containers.dtypes import (
    QUANTIZABLE,
    Bytes,
    Shape,
    numpy_dtype,
    widen,
)


class Copy(Codec):
    name = "copy"
    version = 1
    block = 1
    description = "The source's values, in the source's dtype."

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        return (Part("", dtype, shape),)

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        refuse_non_finite(data, dtype)
        parts[0][:] = data
        return ErrorSums()

    def decode(self, parts: Sequence[Bytes], dtype: str) -> NDArray[Any]:
        return widen(parts[0], dtype) if dtype in QUANTIZABLE else parts[0].view(numpy_dtype(dtype))


COPY = Copy()
