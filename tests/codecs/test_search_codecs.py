"""The contract of `encode_weighted`, but for GGUF. tests/runtimes has the runtimes decode it."""

import hashlib

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.numbers import codec_for, encode, rows_for
from support.searches import heavy_tailed
from test_codecs import digest_in_another_process

from streamq.codecs.codec import UnencodableError, VanishingError, measure_error
from streamq.containers.dtypes import numpy_dtype

# Each with the most weighted error that it may leave, as a share of `encode`'s.
CASES = {
    ("affine-2-g32", "BF16"): 0.4,
    ("affine-3-g64", "BF16"): 0.4,
    ("affine-4-g64", "BF16"): 0.4,
    ("affine-5-g128", "BF16"): 0.5,
    ("affine-6-g64", "F16"): 0.4,
    ("affine-8-g64", "BF16"): 0.4,
    ("ct-int4-g128", "BF16"): 0.6,
    ("ct-int4-g32-asym", "BF16"): 0.6,
    ("mxfp4", "BF16"): 0.95,
    ("ct-mxfp4", "BF16"): 0.95,
    ("ar-mxfp8", "F32"): 1.0,
    ("nvfp4", "BF16"): 0.5,
    ("ct-nvfp4", "BF16"): 0.5,
}
every_case = pytest.mark.parametrize(("name", "dtype"), CASES)


def noise(shape, dtype, seed=0):
    return (0.05 * np.random.default_rng(seed).standard_normal(shape)).astype(numpy_dtype(dtype))


def weighted_errors(codec, parts, values, dtype, importance):
    misses = codec.decode(parts, dtype).reshape(values.shape) - values.astype(np.float64)
    return (np.square(misses) * importance).reshape(-1, codec.block).sum(axis=1)


@every_case
def test_it_loses_much_less_where_it_matters(name, dtype):
    values, importance = noise((67, 384), dtype), heavy_tailed(384)
    codec = codec_for(name, values, dtype)
    assert codec.takes_importance
    plain, searched = (
        weighted_errors(codec, parts, values, dtype, importance).sum()
        for parts, _ in (
            encode(codec, values, dtype),
            encode(codec, values, dtype, importance),
        )
    )
    assert searched < CASES[name, dtype] * plain


@every_case
@settings(max_examples=4)
@given(seed=st.integers(0, 999), power=st.integers(-45, 30))
def test_no_group_gets_worse_and_the_sums_are_not_weighted(name, dtype, seed, power):
    values = rows_for(name, dtype, seed=seed)
    importance = heavy_tailed(384, seed) * np.float32(10.0**power)
    importance[128:256] *= seed % 2
    codec = codec_for(name, values, dtype)
    parts, sums = encode(codec, values, dtype, importance)
    searched = weighted_errors(codec, parts, values, dtype, importance)
    plain = weighted_errors(codec, encode(codec, values, dtype)[0], values, dtype, importance)
    assert (searched <= plain * (1 + 1e-4)).all()
    decoded = codec.decode(parts, dtype)
    assert sums == pytest.approx(measure_error(values.ravel().view("u1"), dtype, decoded), rel=1e-4)
    assert not decoded.reshape(values.shape)[:2].any()


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("name", ["affine-2-g32", "affine-8-g128", "ct-int8-g64-asym"])
def test_no_group_gets_worse_at_any_size_or_offset(name, dtype):
    powers = np.linspace(-8, 3, 48) if dtype == "F16" else np.linspace(-42, 25, 48)
    offsets = np.resize([0, 1, -40, 3000], (48, 1)) / (100 if dtype == "F16" else 1)
    values = (noise((48, 256), "F32") + offsets) * 10 ** powers[:, None]
    values, importance = values.astype(numpy_dtype(dtype)), heavy_tailed(256) ** 2
    codec = codec_for(name, values, dtype)
    searched, plain = (
        weighted_errors(codec, encode(codec, values, dtype, own)[0], values, dtype, importance)
        for own in (importance, None)
    )
    assert (searched <= plain * (1 + 1e-4)).all()


@pytest.mark.parametrize("name", ["affine-4-g64", "ct-int4-g128", "ct-int4-g32-asym"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_it_refuses_a_value_that_is_not_finite_even_if_it_has_no_importance(name, bad):
    values, importance = noise((24, 128), "BF16"), heavy_tailed(128)
    codec = codec_for(name, values, "BF16")
    values[20, 5], importance[5] = bad, 0
    with pytest.raises(UnencodableError) as refusal:
        encode(codec, values, "BF16", importance)
    assert refusal.value.index == 20 * 128 + 5


@every_case
def test_a_group_depends_on_its_own_values_and_importance_alone(name, dtype):
    values, importance = noise((19, 384), dtype), heavy_tailed(384)
    codec = codec_for(name, values, dtype)
    whole = codec.decode(encode(codec, values, dtype, importance)[0], dtype)
    run = codec.for_matrix(128, getattr(codec, "_global_scale", None))
    parts, _ = encode(run, values[7:8, 256:], dtype, importance[256:] * 2.0**40)
    np.testing.assert_array_equal(run.decode(parts, dtype), whole.reshape(19, -1)[7, 256:])


@pytest.mark.parametrize(("size", "fault"), [(1e5, UnencodableError), (1e-3, VanishingError)])
def test_it_refuses_what_no_scale_reaches(size, fault):
    values = np.full((2, 64), size, numpy_dtype("BF16"))
    with pytest.raises(fault):
        encode(codec_for("nvfp4", values, "BF16"), values, "BF16", heavy_tailed(64))


@pytest.mark.parametrize("name", ["affine-4-g64", "ct-int4-g128", "ct-mxfp4"])
def test_values_near_the_largest_stay_finite(name):
    values = np.random.default_rng(0).uniform(-1.6e38, 1.6e38, (9, 128)).astype(numpy_dtype("BF16"))
    codec = codec_for(name, values, "BF16")
    parts, sums = encode(codec, values, "BF16", heavy_tailed(128))
    assert sums == measure_error(values.ravel().view("u1"), "BF16", codec.decode(parts, "BF16"))
    assert sums.squared_error < 0.5 * sums.squared_values


@pytest.mark.parametrize(
    "importance", [[], [1] * 32, [1] * 192, [[1] * 64], [-1] * 64, [np.nan] * 64, [np.inf] * 64]
)
def test_it_refuses_importance_that_does_not_fit(importance):
    values = noise((2, 64), "BF16")
    with pytest.raises(ValueError, match="importance"):
        encode(codec_for("affine-4-g64", values, "BF16"), values, "BF16", np.float32(importance))


def digest_of(*cases, first=False):
    digest = hashlib.sha256()
    for name, dtype in cases:
        # Integers alone make the input, so that it is the same everywhere.
        random = np.random.default_rng(0)
        values = (random.integers(-500, 500, (4, 21, 384)).sum(0) / 2**13).astype(
            numpy_dtype(dtype)
        )
        importance = np.float32(random.integers(0, 9, (5, 384)).prod(0))
        codec = codec_for(name, values, dtype)
        codec = codec.with_first_search() if first else codec
        parts, sums = encode(codec, values, dtype, importance)
        digest.update(b"".join(parts) + repr(sums).encode())
    return digest.hexdigest()[:16]


def test_the_bytes_change_only_with_search_version():
    versions = {
        codec_for(name, noise((1, 128), dtype), dtype).search_version for name, dtype in CASES
    }
    assert (versions, digest_of(*CASES)) == ({1, 2}, "945d66382d8a12ba")
    assert digest_of(*CASES, first=True) == "b608498178dabfcb"


def digest_of_the_default():
    return "".join(digest_of(("affine-4-g64", "BF16"), first=first) for first in (False, True))


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+avx2,+fma,+f16c"], ids=["generic", "avx2"])
def test_another_cpu_gives_the_same_bytes_within_bounds(features):
    if features and not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    env = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_BOUNDSCHECK": "1"}
    assert digest_in_another_process(digest_of_the_default, env) == digest_of_the_default()
