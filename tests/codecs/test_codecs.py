"""The contract that every codec keeps."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbers import ENCODERS, awkward_rows, codec_for, encode, noise, rows_for

from streamq.codecs import CODECS
from streamq.codecs.affine import WIDTHS, Affine
from streamq.codecs.codec import UnencodableError, measure_error
from streamq.codecs.unpacking import unpack_fp8, unpack_with
from streamq.containers.dtypes import QUANTIZABLE, numpy_dtype

SOME = [CODECS["copy"], *(Affine(bits, 64) for bits in WIDTHS), Affine(3, 32), Affine(5, 128)]
every_codec = pytest.mark.parametrize("name", ENCODERS)


@pytest.mark.quick
@every_codec
def test_awkward_rows_stay_finite_and_zeros_stay_zero(name):
    values = rows_for(name, "BF16", 512)
    codec = codec_for(name, values, "BF16")
    decoded = codec.decode(encode(codec, values, "BF16")[0], "BF16").reshape(values.shape)
    assert np.isfinite(decoded).all()
    assert not decoded[:2].any()
    exact = values.astype(np.float64)
    assert np.linalg.norm(decoded - exact) < 0.5 * np.linalg.norm(exact)


@pytest.mark.quick
@every_codec
def test_every_byte_is_written_and_the_values_are_left_alone(name):
    values = noise((17, 256), "BF16", 1)
    codec, data = codec_for(name, values, "BF16"), values.ravel().view(np.uint8).copy()
    zeros = codec.empty_parts("BF16", values.shape)
    ones = [~part for part in zeros]
    for parts in (zeros, ones):
        codec.encode(data, "BF16", parts)
    assert b"".join(zeros) == b"".join(ones)
    assert data.tobytes() == values.tobytes()


@pytest.mark.quick
@every_codec
def test_a_cut_between_rows_gives_the_same_bytes_and_the_sums_are_true(name):
    values = noise((131, 256), "BF16", 1)
    codec = codec_for(name, values, "BF16")
    parts, sums = encode(codec, values, "BF16")
    cut = 3 * codec.row_block % 256 or 37
    halves = [encode(codec, half, "BF16")[0] for half in (values[:cut], values[cut:])]
    for whole, first, second in zip(parts, *halves, strict=True):
        np.testing.assert_array_equal(whole, np.concatenate([first, second]))
    exact = measure_error(values.ravel().view(np.uint8), "BF16", codec.decode(parts, "BF16"))
    if codec.quantizes:
        assert sums == pytest.approx(exact, rel=1e-3)
        bits = 8 * sum(part.size for part in parts) / values.size
        assert (exact.squared_error / exact.squared_values) ** 0.5 < max(0.03, 4 / 2**bits)
    else:
        assert exact.squared_error < 1e-12


@pytest.mark.parametrize("codec", SOME, ids=lambda codec: codec.name)
@pytest.mark.parametrize("dtype", QUANTIZABLE)
def test_affine_codes_keep_zero_and_constant_rows_exactly(codec, dtype):
    values = awkward_rows(dtype)
    decoded = codec.decode(encode(codec, values, dtype)[0], dtype).reshape(values.shape)
    assert np.isfinite(decoded).all()
    assert not decoded[:2].any()
    np.testing.assert_array_equal(decoded[2:4], values[2:4].astype(np.float32))


@given(st.sampled_from(SOME), st.sampled_from(QUANTIZABLE), st.integers(1, 150), st.randoms())
def test_any_cut_gives_the_same_affine_bytes_and_the_true_error(codec, dtype, rows, random):
    values = noise((rows, 128), dtype, 1, random.getrandbits(32))
    parts, sums = encode(codec, values, dtype)
    cut = random.randint(0, rows)
    halves = [encode(codec, half, dtype)[0] for half in (values[:cut], values[cut:])]
    for whole, first, second in zip(parts, *halves, strict=True):
        np.testing.assert_array_equal(whole, np.concatenate([first, second]))
    if isinstance(codec, Affine):
        exact = measure_error(values.ravel().view(np.uint8), dtype, codec.decode(parts, dtype))
        assert sums == pytest.approx(exact, rel=1e-4)
        assert (exact.squared_error / exact.squared_values) ** 0.5 < 2.8 / 2**codec.bits


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["BF16", "F32"])
def test_huge_values_are_encoded_until_the_scale_overflows(dtype):
    values = (np.random.default_rng(0).standard_normal((2, 64)) * 1e30).astype(numpy_dtype(dtype))
    sums = encode(Affine(4, 64), values, dtype)[1]
    assert 0.05 < (sums.squared_error / sums.squared_values) ** 0.5 < 0.12
    values[1, 5:7] = 3.3e38, -3e38
    with pytest.raises(UnencodableError) as caught:
        encode(Affine(4, 64), values, dtype)
    assert caught.value.index == 69


def test_parts_of_the_wrong_size_never_reach_a_kernel():
    parts = [np.empty(size, np.uint8) for size in (31, 2, 2)]
    with pytest.raises(ValueError, match="whole groups"):
        Affine(4, 64).encode(np.zeros(128, np.uint8), "BF16", parts)


def digest_of_everything():
    digest = hashlib.sha256()
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    samples = [(awkward_rows(dtype), dtype) for dtype in QUANTIZABLE]
    samples.append((np.repeat(every_half[np.isfinite(every_half)], 16).reshape(-1, 128), "F16"))
    for codec in (Affine(3, 32), Affine(8, 64)):
        for values, dtype in samples:
            parts, sums = encode(codec, values, dtype)
            digest.update(b"".join([*parts, codec.decode(parts, dtype), repr(sums).encode()]))
    return digest.hexdigest()


def digest_of_float_codecs_and_sources():
    digest = hashlib.sha256()
    values = np.random.default_rng(0).standard_normal((67, 96)).astype(numpy_dtype("BF16"))
    for name in ("mxfp4", "nvfp4", "affine-4-g32", "mxfp8"):
        parts, sums = encode(CODECS[name], values, "BF16")
        digest.update(b"".join([*parts, unpack_with(CODECS[name], parts, "BF16")]))
        digest.update(repr(sums).encode())
    digest.update(unpack_fp8(parts[0], np.full((2, 2), 0.37, np.float32), 67, 96, 64, 70, 3))
    return digest.hexdigest()


def digest_in_another_process(function, env):
    code = f"from {function.__module__} import {function.__name__} as digest; print(digest())"
    return subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, env=os.environ | env, text=True
    ).strip()


@pytest.mark.slow
def test_another_cpu_with_bounds_checks_and_no_cache_gives_the_same_bytes_and_error_sums():
    env = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CACHE_DIR": "/dev/null/x",
    }
    assert digest_in_another_process(digest_of_everything, env) == digest_of_everything()


@pytest.mark.slow
def test_float_codecs_and_sources_stay_in_bounds_and_agree_on_another_cpu():
    digest, env = digest_of_float_codecs_and_sources, {"NUMBA_BOUNDSCHECK": "1"}
    assert digest_in_another_process(digest, env | {"NUMBA_CPU_NAME": "generic"}) == digest()
