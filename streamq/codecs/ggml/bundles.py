"""Gives each lane several small blocks, so that the CPU overlaps their long chains of steps."""

from streamq.codecs.ggml.layouts import Layout
from streamq.codecs.kernels.ggml.geometry import BUNDLE, CODES


def bundled(layout: Layout) -> Layout:
    """To a kernel, a bundle is one block whose groups have scales of their own."""
    geometry = layout.geometry
    if geometry.block > geometry.group:
        return layout
    planes = tuple(
        plane._replace(
            first=plane.first + n * (geometry.block // 4 if plane.first == CODES else 1),
            byte=plane.byte + n * geometry.block_bytes,
        )
        for n in range(BUNDLE)
        for plane in layout.planes
    )
    longer = geometry._replace(
        block=BUNDLE * geometry.block, block_bytes=BUNDLE * geometry.block_bytes
    )
    return layout._replace(geometry=longer, planes=planes)
