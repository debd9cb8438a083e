"""Codecs, by the names that manifests and recipes use."""

from streamq.codecs.affine import GROUP_SIZES, WIDTHS, Affine
from streamq.codecs.codec import Codec
from streamq.codecs.compressed import COMPRESSED_CODECS
from streamq.codecs.copy import COPY
from streamq.codecs.ggml import GGML_CODECS
from streamq.codecs.ggml.read_only import READ_ONLY
from streamq.codecs.microscaled import MODES, Microscaled

CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (
        COPY,
        *(Affine(bits, size) for bits in WIDTHS for size in GROUP_SIZES),
        *map(Microscaled, MODES),
        *GGML_CODECS.values(),
        *READ_ONLY.values(),
        *COMPRESSED_CODECS.values(),
    )
}
