"""The codecs against MLX itself."""

import ml_dtypes
import numpy as np
import pytest
from support.numbers import awkward_rows, encode
from support.searches import heavy_tailed

from streamq.codecs import CODECS
from streamq.codecs.affine import GROUP_SIZES, WIDTHS, Affine
from streamq.codecs.microscaled import MODES, Microscaled
from streamq.containers.dtypes import numpy_dtype

mx = pytest.importorskip("mlx.core")
MLX_TYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


@pytest.mark.slow_except("*-BF16", "4-64-*", "3-32-*", "8-64-*")
@pytest.mark.parametrize("dtype", MLX_TYPES)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_rtn_gives_the_bytes_of_mx_quantize(bits, group_size, dtype):
    codec = Affine(bits, group_size)
    values = np.concatenate([awkward_rows(dtype, seed=seed) for seed in range(25)])
    parts, _ = encode(codec, values, dtype)
    source = mx.array(values.view(np.uint8)).view(MLX_TYPES[dtype])
    with mx.stream(mx.cpu):
        theirs = mx.quantize(source, group_size, bits)
        for ours, expected in zip(parts, theirs, strict=True):
            np.testing.assert_array_equal(ours, np.array(expected.view(mx.uint8)).ravel())
        if group_size == 64:
            codes, *grid = theirs
            grid = [part.astype(mx.float32) for part in grid]
            decoded = np.array(mx.dequantize(codes, *grid, group_size, bits)).reshape(-1, 64)
            miss = np.abs(codec.decode(parts, dtype).reshape(-1, 64) - decoded)
            assert (miss <= 3e-7 * np.abs(decoded).max(axis=1, keepdims=True)).all()


def groups_of_every_peak(codec, dtype):
    """Each BF16 peak that the scales reach and its F32 neighbours, then groups full of ties."""
    peaks = np.arange(0x7F80, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    low, high = (0.00585, 2784) if codec.name == "nvfp4" else (3e-36, 2.9e38)
    peaks = peaks[(peaks > low) & (peaks < (min(high, 65000) if dtype == "F16" else high))]
    if dtype == "F32":
        peaks = np.concatenate([peaks, np.nextafter(peaks, np.inf), np.nextafter(peaks, 0)])
    random = np.random.default_rng(0)
    shares = random.uniform(-1, 1, (peaks.size, codec.block))
    shares[:, :3] = 1, -0.0, -1e-9
    ties = random.integers(-48, 49, (512, codec.block)) / 8
    ties[:, 0], ties[0], ties[1] = 6, 0, -0.0
    groups = np.concatenate([ties, random.permuted(shares, axis=1) * peaks[:, None]])
    return groups[: len(groups) // 2 * 2].astype(numpy_dtype(dtype))  # MLX packs 32 at a time.


@pytest.mark.parametrize("dtype", MLX_TYPES)
@pytest.mark.parametrize("mode", MODES)
def test_float_codecs_give_the_bytes_of_mx_quantize_and_mlx_reads_them(mode, dtype):
    codec = Microscaled(mode)
    values = groups_of_every_peak(codec, dtype)
    parts, _ = encode(codec, values, dtype)
    source = mx.array(values.view(np.uint8)).view(MLX_TYPES[dtype])
    with mx.stream(mx.cpu):
        theirs = mx.quantize(source.astype(mx.float32) if dtype == "F16" else source, mode=mode)
        for ours, expected in zip(parts, theirs, strict=True):
            np.testing.assert_array_equal(ours, np.array(expected.view(mx.uint8)).ravel())
        decoded = np.array(mx.dequantize(*theirs, mode=mode, dtype=mx.float32))
    np.testing.assert_array_equal(codec.decode(parts, dtype), decoded.ravel())


@pytest.mark.parametrize(
    ("mode", "dtype", "size"),
    [("mxfp4", "F32", 5e-39), ("mxfp8", "F32", 1e-38), ("mxfp8", "F16", 2e-6)],
)
def test_where_mx_quantize_loses_small_groups_mlx_reads_ours_well(mode, dtype, size):
    values = (size * np.random.default_rng(0).uniform(-1, 1, (8, 64))).astype(numpy_dtype(dtype))
    exact = values.astype(np.float64)
    codes, scales = (
        mx.array(p.reshape(8, -1)) for p in encode(Microscaled(mode), values, dtype)[0]
    )

    def error(*parts):
        decoded = np.array(mx.dequantize(*parts, mode=mode, dtype=mx.float32))
        return np.linalg.norm(decoded - exact) / np.linalg.norm(exact)

    with mx.stream(mx.cpu):
        assert error(codes.view(mx.uint32), scales) < 0.35
        assert not error(*mx.quantize(mx.array(values), mode=mode)) < 0.99


@pytest.mark.parametrize("name", [*(f"affine-{bits}-g64" for bits in WIDTHS), "mxfp4", "nvfp4"])
def test_mlx_decodes_a_search_to_less_weighted_error_than_its_own(name):
    values = np.random.default_rng(0).normal(0, 0.05, (37, 384)).astype(ml_dtypes.bfloat16)
    codec, importance = CODECS[name], heavy_tailed(384)
    settings = codec.block, codec.bits, name if name in MODES else "affine"
    parts, _ = encode(codec, values, "BF16", importance)
    with mx.stream(mx.cpu):
        theirs = mx.quantize(mx.array(values.view(np.uint8)).view(mx.bfloat16), *settings)
        ours = [
            mx.array(part.reshape(37, -1)).view(like.dtype)
            for part, like in zip(parts, theirs, strict=True)
        ]
        searched, plain = (
            np.array(mx.dequantize(*each, *[None] * (3 - len(each)), *settings).astype(mx.float32))
            for each in (ours, theirs)
        )
    # MLX rounds each product, and each sum, to BF16.
    np.testing.assert_allclose(searched.ravel(), codec.decode(parts, "BF16"), atol=2e-3)
    errors = [(np.square(each - values) @ importance).sum() for each in (searched, plain)]
    assert errors[0] < 0.9 * errors[1]
