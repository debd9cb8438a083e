"""Encoders against mx.quantize, and their searches, on one thread each."""

import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import numpy as np
from tables import print_table

from streamq.codecs import CODECS
from streamq.codecs.affine import WIDTHS, Affine
from streamq.codecs.microscaled import MODES, Microscaled
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import byte_size, numpy_dtype

SHAPE = (8192, 4096)  # Larger than the CPU's caches.
ROUNDS = 7
SEARCHED = ("affine-4-g64", "affine-4-g32", "affine-8-g64", "mxfp4", "nvfp4")
SEARCHED_COMPRESSED = ("ct-int4-g128", "ct-int4-g128-asym", "ct-mxfp4", "ct-nvfp4")
MLX_TYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


def best_rates(*contenders: Callable[[], object]) -> list[float]:
    """Millions of weights a second. They take turns, so that noise hits all alike."""
    best = [float("inf")] * len(contenders)
    for _ in range(ROUNDS):
        for number, contender in enumerate(contenders):
            started = time.perf_counter()
            contender()
            best[number] = min(best[number], time.perf_counter() - started)
    return [SHAPE[0] * SHAPE[1] / seconds / 1e6 for seconds in best]


def compare(noise: np.ndarray, dtype: str, codec: Packed) -> list[object]:
    values = noise.astype(numpy_dtype(dtype)).view(np.uint8)
    parts = [np.empty(byte_size(p.dtype, p.shape), np.uint8) for p in codec.parts(dtype, SHAPE)]
    theirs = mx.array(values).view(MLX_TYPES[dtype])
    mx.eval(theirs)
    mode = codec.name if codec.name in MODES else "affine"
    ours, peer = best_rates(
        lambda: codec.encode(values.ravel(), dtype, parts),
        lambda: mx.eval(mx.quantize(theirs, codec.block, codec.bits, mode, stream=mx.cpu)),
    )
    return [codec.name, dtype, f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.1f}"]


def time_search(noise: np.ndarray, name: str) -> list[object]:
    codec = CODECS[name]
    peak = float(np.abs(noise).max())
    global_scale = codec.global_scale(peak, "BF16") if codec.has_global_scale else None
    codec = codec.for_matrix(SHAPE[1], global_scale)
    values = noise.astype(numpy_dtype("BF16")).view(np.uint8).ravel()
    parts = [np.empty(byte_size(p.dtype, p.shape), np.uint8) for p in codec.parts("BF16", SHAPE)]
    importance = np.random.default_rng(1).lognormal(0, 2, SHAPE[1]).astype(np.float32)
    rates = best_rates(
        lambda: codec.encode_weighted(values, "BF16", parts, importance),
        lambda: codec.encode(values, "BF16", parts),
    )
    return [name, *(f"{rate:,.0f}" for rate in rates)]


def run(_folder: Path) -> None:
    noise = 0.02 * np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    cases = [("BF16", Affine(bits, 64)) for bits in WIDTHS]
    cases += [("BF16", Affine(4, 32)), ("BF16", Affine(4, 128))]
    cases += [("F16", Affine(4, 64)), ("F32", Affine(4, 64))]
    cases += [("BF16", Microscaled(mode)) for mode in MODES]
    heading = ["Codec", "Source", "streamq, M weights/s", "`mx.quantize`", "Speed-up"]
    print_table(heading, [compare(noise, *case) for case in cases])
    print()
    heading = ["Codec, from BF16", "`search`, M weights/s", "`rtn`"]
    print_table(heading, [time_search(noise, name) for name in SEARCHED + SEARCHED_COMPRESSED])
