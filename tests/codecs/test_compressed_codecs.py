"""The contract of the compressed-tensors codecs. tests/runtimes holds them against the peers."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compressed import bound
from support.numbers import encode, noise, rows_for
from test_codecs import digest_in_another_process

from streamq.codecs import CODECS
from streamq.codecs.codec import UnencodableError, VanishingError, measure_error
from streamq.codecs.compressed import COMPRESSED_CODECS
from streamq.containers.dtypes import QUANTIZABLE, narrow, widen

# Each case compiles kernels, so the dtypes take turns.
CASES = [
    ("ct-int4-g128", "BF16"),
    ("ct-int8-g64", "F32"),
    ("ct-int4-g32-asym", "BF16"),
    ("ct-int8-g128-asym", "F16"),
    *((name, dtype) for name in ("ct-fp8-channel", "ct-fp8-block") for dtype in QUANTIZABLE),
    ("ct-mxfp4", "BF16"),
    ("ct-mxfp8", "F32"),
    ("ar-mxfp4", "BF16"),
    ("ar-mxfp8", "BF16"),
    ("ct-nvfp4", "BF16"),
    ("ct-nvfp4", "F16"),
    ("ct-fp8-tensor-a8", "BF16"),
    ("ct-fp8-tensor-a8", "F16"),
    ("ct-int8-channel-a8", "BF16"),
    ("ct-int8-channel-a8", "F16"),
]
every_case = pytest.mark.parametrize(("name", "dtype"), CASES)


@every_case
def test_awkward_rows_stay_finite_and_zeros_stay_zero(name, dtype):
    values = rows_for(name, dtype)
    codec, _ = bound(name, values, dtype)
    parts, sums = encode(codec, values, dtype)
    decoded = codec.decode(parts, dtype)
    assert np.isfinite(decoded).all()
    assert not decoded[values.ravel() == 0].any()
    assert sums == pytest.approx(measure_error(values.ravel().view("u1"), dtype, decoded), rel=1e-4)
    if name in ("ct-int4-g32-asym", "ct-fp8-block", "ct-nvfp4", "ct-int8-channel-a8"):
        rounded = codec.decode_to("BF16", parts, dtype)
        np.testing.assert_array_equal(rounded, narrow(decoded, "BF16"))
    zeros = np.zeros_like(values)
    codec, _ = bound(name, zeros, dtype)
    assert not codec.decode(encode(codec, zeros, dtype)[0], dtype).any()


@every_case
@settings(max_examples=15)
@given(rows=st.integers(1, 300), blocks=st.integers(1, 70), random=st.randoms())
def test_any_cut_gives_the_same_bytes_and_the_true_error(name, dtype, rows, blocks, random):
    block, unit = CODECS[name].block, CODECS[name].row_block or 1
    columns = blocks if block == 1 else block * (1 + blocks % 3)
    values = noise((rows, columns), dtype, 10 ** random.uniform(-3, 3), random.getrandbits(32))
    codec, _ = bound(name, values, dtype)
    parts, sums = encode(codec, values, dtype)
    cut = random.randint(0, rows // unit) * unit
    halves = [encode(codec, half, dtype)[0] for half in (values[:cut], values[cut:])]
    for whole, first, second in zip(parts, *halves, strict=True):
        np.testing.assert_array_equal(whole, np.concatenate([first, second]))
    exact = measure_error(values.ravel().view(np.uint8), dtype, codec.decode(parts, dtype))
    # In float32, an error near the last place of the values is itself rounded.
    assert sums == pytest.approx(exact, rel=1e-3, abs=1e-12 * exact.squared_values)
    assert (exact.squared_error / exact.squared_values) ** 0.5 < (0.25 if codec.bits == 4 else 0.1)


@pytest.mark.parametrize("name", ["ct-int4-g32-asym", "ct-mxfp4", "ct-nvfp4"])
def test_huge_values_are_encoded_until_a_scale_cannot_hold_them(name):
    values = noise((9, 64), "BF16", 1e30)
    codec, _ = bound(name, values, "BF16")
    error, energy = encode(codec, values, "BF16")[1]
    assert 0.05 < (error / energy) ** 0.5 < 0.13
    values[1, 5:7] = 3.3e38, -3e38
    with pytest.raises(UnencodableError) as caught:
        encode(codec, values, "BF16")
    assert caught.value.index == 69


def test_a_spike_may_not_zero_the_other_groups_but_dead_rows_are_no_loss():
    values = noise((9, 64), "BF16")
    values[1:5] *= 1e-3
    values[0, 0] = 3000
    codec, _ = bound("ct-nvfp4", values, "BF16")
    decoded = codec.decode(encode(codec, values, "BF16")[0], "BF16").reshape(9, 4, 16)
    assert not decoded[1:5].any()
    assert decoded[5:].any(axis=2).all()
    values[0, 0] = 1e6
    with pytest.raises(VanishingError) as caught:
        encode(bound("ct-nvfp4", values, "BF16")[0], values, "BF16")
    assert 16 <= caught.value.index < 32


@pytest.mark.parametrize("dtype", QUANTIZABLE)
def test_any_peak_has_a_global_scale_that_fits_it(dtype):
    codec = COMPRESSED_CODECS["ct-nvfp4"]
    low, high = (-24, 15.99) if dtype == "F16" else (-133, 127.99)
    for peak in (0.0, *2 ** np.linspace(low, high, 300)):
        scale = codec.global_scale(float(peak), dtype)
        assert 0 < scale == float(np.float32(scale)) < np.inf
        assert peak < 1e-34 or peak * scale == pytest.approx(2688, rel=0.01)


def test_a_spike_may_not_zero_the_other_rows_of_static_fp8():
    values = noise((9, 64), "BF16")
    values[0, 0] = 1e6
    with pytest.raises(VanishingError) as caught:
        encode(bound("ct-fp8-tensor-a8", values, "BF16")[0], values, "BF16")
    assert 64 <= caught.value.index < 128


@pytest.mark.parametrize("dtype", QUANTIZABLE)
def test_any_peak_has_an_fp8_scale_that_its_dtype_holds(dtype):
    for peak in (0.0, *2 ** np.linspace(-149, 127.99, 300)):
        scale = COMPRESSED_CODECS["ct-fp8-tensor-a8"].global_scale(float(peak), dtype)
        assert 0 < scale == float(widen(narrow(np.float32([scale]), dtype), dtype)[0]) < np.inf
        assert not 0.1 < peak < 1e7 or peak / scale == pytest.approx(448, rel=2**-8)


def test_a_codec_that_lacks_its_matrix_never_reaches_a_kernel():
    for name in ("ct-int4-g32-asym", "ct-fp8-channel", "ct-nvfp4", "ct-fp8-tensor-a8"):
        with pytest.raises(ValueError, match="for_matrix"):
            encode(CODECS[name], noise((8, 64), "BF16"), "BF16")


def test_activation_bits_change_no_byte():
    values = noise((3, 128), "BF16")
    for name in ("ct-fp8-block-a8", "ct-mxfp4-a4", "ct-nvfp4-a4", "ar-mxfp8-a4"):
        codec, plain = (bound(each, values, "BF16")[0] for each in (name, name[:-3]))
        assert (codec.activation_bits, plain.activation_bits) == (int(name[-1]), None)
        assert b"".join(encode(codec, values, "BF16")[0]) == b"".join(
            encode(plain, values, "BF16")[0]
        )


def test_smaller_groups_keep_the_width_and_the_zero_point():
    names = [codec.name for codec in CODECS["ct-int8-g128-asym"].smaller_blocks()]
    assert names == ["ct-int8-g64-asym", "ct-int8-g32-asym"]


def test_importing_the_codecs_does_not_import_numba():
    code = "import sys, streamq.codecs.compressed; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def digest_of_each_kernel():
    digest = hashlib.sha256()
    for name, dtype, columns in [
        ("ct-int4-g32-asym", "BF16", 96),
        ("ct-fp8-channel", "F16", 77),
        ("ct-fp8-block", "F16", 256),
        ("ct-nvfp4", "F16", 48),
        ("ct-fp8-tensor-a8", "F16", 77),
        ("ct-int8-channel-a8", "F16", 77),
    ]:
        values = rows_for(name, dtype, columns)
        codec, _ = bound(name, values, dtype)
        parts, sums = encode(codec, values, dtype)
        digest.update(b"".join([*parts, codec.decode(parts, dtype), repr(sums).encode()]))
    return digest.hexdigest()


@pytest.mark.slow
def test_kernels_stay_in_bounds_and_agree_on_another_cpu():
    env = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic"}
    assert digest_in_another_process(digest_of_each_kernel, env) == digest_of_each_kernel()
