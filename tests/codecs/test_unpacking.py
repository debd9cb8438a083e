"""The decoders of quantized sources, on every code, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbers import awkward_rows, encode
from support.quantized_sources import E2M1, E4M3, E8M0

from streamq.codecs import CODECS
from streamq.codecs.codec import UnencodableError
from streamq.codecs.non_finite_codes import refuse_non_finite_codes, without_non_finite_codes
from streamq.codecs.unpacking import unpack_fp8, unpack_with
from streamq.containers.dtypes import QUANTIZABLE

BYTES = np.arange(256, dtype=np.uint8)
NAN_WITH_PAYLOAD = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
ODD_SCALES = [0, -0.0, 1e-44, 1e-38, -0.37, 7e35, 2e36, 3e38, np.inf, NAN_WITH_PAYLOAD]

pytestmark = [
    pytest.mark.quick,
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]


def assert_rounded_once(data, exact):
    found, expected = data.view(ml_dtypes.bfloat16), exact.ravel().astype(ml_dtypes.bfloat16)
    nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(found), nan)
    np.testing.assert_array_equal(found[~nan].view(np.uint16), expected[~nan].view(np.uint16))


@pytest.mark.parametrize("width", [256, 31], ids=["vectors", "tails"])
def test_every_fp8_code_under_every_kind_of_scale(width):
    codes, scales = np.tile(BYTES, (len(ODD_SCALES), 1)), np.array(ODD_SCALES, np.float32)[:, None]
    blocks = scales.repeat(-(-256 // width), 1)
    data = unpack_fp8(codes.ravel(), blocks, *codes.shape, 1, width, 0)
    assert_rounded_once(data, codes.view(E4M3).astype(np.float32) * scales)


@given(*[st.integers(1, most) for most in (20, 200, 9, 140)], st.integers(0, 2**32))
def test_fp8_blocks_of_any_size_from_any_row(rows, columns, height, width, seed):
    random = np.random.default_rng(seed)
    first = int(random.integers(height))
    codes = random.integers(0, 256, (rows, columns), np.uint8)
    scales = random.random((-(-(first + rows) // height), -(-columns // width)), np.float32)
    spread = scales.repeat(height, 0).repeat(width, 1)[first : first + rows, :columns]
    data = unpack_fp8(codes.ravel(), scales, rows, columns, height, width, first)
    assert_rounded_once(data, codes.view(E4M3).astype(np.float32) * spread)


def every_code_and_scale(name):
    codec, codes, scale_type = CODECS[name], np.tile(BYTES, 256), E4M3 if name == "nvfp4" else E8M0
    if codec.bits == 8:
        values = codes.view(E4M3).astype(np.float32)
    else:
        values = E2M1[np.stack([codes & 15, codes >> 4], 1).ravel()]
    scales = BYTES.repeat(values.size // codec.block // 256)
    return [codes, scales], values * scales.view(scale_type).astype(np.float32).repeat(codec.block)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4"])
def test_every_float_code_under_every_scale(name):
    codec, (parts, exact) = CODECS[name], every_code_and_scale(name)
    np.testing.assert_array_equal(codec.decode(parts, "BF16"), exact)
    assert_rounded_once(unpack_with(codec, parts, "BF16"), exact)

    groups = [part.reshape(parts[1].size, -1) for part in parts]
    finite = np.isfinite(exact).reshape(-1, codec.block)
    good = np.flatnonzero(finite.all(axis=1))
    refuse_non_finite_codes(codec, [part[good].ravel() for part in groups], "BF16")
    for bad in np.flatnonzero(~finite.all(axis=1))[::7]:
        with pytest.raises(UnencodableError) as caught:
            refuse_non_finite_codes(codec, [p[[good[0], bad]].ravel() for p in groups], "BF16")
        assert caught.value.index == codec.block + np.argmin(finite[bad])

    mended, count = without_non_finite_codes(codec, parts, "F32")
    np.testing.assert_array_equal(codec.decode(mended, "F32"), np.where(finite.ravel(), exact, 0))
    assert count == np.count_nonzero(~finite)


@pytest.mark.parametrize("dtype", QUANTIZABLE)
def test_the_short_way_for_4_bits_gives_what_the_general_decoder_does(dtype):
    codec = CODECS["affine-4-g32"]
    parts, _ = encode(codec, awkward_rows(dtype), dtype)
    parts[1][:4] = 0xFF  # NaN in any dtype.
    assert_rounded_once(unpack_with(codec, parts, dtype), codec.decode(parts, dtype))
