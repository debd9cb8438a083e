"""The contract that the codecs of GGUF's types keep. runtimes/ compares them with ggml's."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.ggml_numbers import (
    BLOCK_CODECS,
    SCALAR_CODECS,
    assert_kept_or_refused,
    encode_ggml,
    heavy_tailed,
    round_trip,
)
from support.numbers import encode, rows_for

from streamq.codecs import CODECS
from streamq.codecs.codec import Part, UnencodableError, measure_error
from streamq.codecs.ggml import GGML_CODECS, repack_mxfp4
from streamq.containers.dtypes import QUANTIZABLE, numpy_dtype

CASTS = [GGML_CODECS[name] for name in QUANTIZABLE]
HALF_SCALED = [codec for codec in SCALAR_CODECS if codec.type_name != "MXFP4"]
COLUMNS = 768


def each(codecs):
    return pytest.mark.parametrize("codec", codecs, ids=lambda codec: codec.type_name)


def noise(rows, dtype="F32", seed=0):
    values = 0.02 * np.random.default_rng(seed).standard_normal((rows, COLUMNS))
    return values.astype(numpy_dtype(dtype))


def importances():
    some = heavy_tailed(COLUMNS)
    gaps = some * (np.arange(COLUMNS) % 3 > 0) * (np.arange(COLUMNS) > 300)
    lone = np.eye(1, COLUMNS, 40, np.float32)[0]
    return [None, some, gaps, lone * 3e38, some * 1e-40]


@each(SCALAR_CODECS)
@pytest.mark.parametrize("dtype", QUANTIZABLE)
def test_awkward_rows_stay_close_and_zeros_stay_zero(codec, dtype):
    values = rows_for(codec.name, dtype, COLUMNS)
    exact = values.astype(np.float32)
    for importance in importances():
        decoded = round_trip(codec, values, dtype, importance)
        assert not decoded[:2].any()
        assert not decoded[6, 32:].any()
        np.testing.assert_allclose(decoded[2:4], exact[2:4], rtol=0.05)
        np.testing.assert_allclose(decoded[6, 17], exact[6, 17], rtol=0.15)
        assert (np.abs(decoded - exact).max(axis=1) <= np.abs(exact).max(axis=1) + 1e-6).all()


@given(
    st.sampled_from(BLOCK_CODECS + CASTS),
    st.sampled_from(QUANTIZABLE),
    st.integers(1, 40),
    st.booleans(),
    st.randoms(),
)
def test_any_cut_gives_the_same_bytes_and_the_true_error(codec, dtype, rows, weighted, random):
    values, cut = noise(rows, dtype, random.getrandbits(32)), random.randint(0, rows)
    importance = heavy_tailed(COLUMNS) if weighted else None
    packed, sums = encode_ggml(codec, values, dtype, importance)
    halves = [encode_ggml(codec, half, dtype, importance)[0] for half in np.split(values, [cut])]
    np.testing.assert_array_equal(packed, np.concatenate(halves))
    exact = measure_error(values.ravel().view(np.uint8), dtype, codec.decode([packed], dtype))
    assert sums == pytest.approx(exact, rel=1e-4)


@each(BLOCK_CODECS)
def test_the_same_values_give_the_same_bytes_from_every_dtype(codec):
    values = np.round(noise(3) * 1024).clip(-127, 127) / 1024
    packed = [encode_ggml(codec, values.astype(numpy_dtype(d)), d)[0] for d in QUANTIZABLE]
    assert len({part.tobytes() for part in packed}) == 1


@each(SCALAR_CODECS)
def test_importance_spares_its_columns_and_does_not_ruin_the_others(codec):
    values, (_, some, gaps, lone, _) = noise(64), importances()
    plain = np.square(round_trip(codec, values, "F32") - values)
    for importance in (some, gaps, lone / lone.max()):
        errors = np.square(round_trip(codec, values, "F32", importance) - values)
        assert ((errors * importance).sum() < (plain * importance).sum()) == codec.takes_importance
        assert errors.sum() < 2 * plain.sum()
    np.testing.assert_array_equal(
        np.square(round_trip(codec, values, "F32", 0 * some) - values), plain
    )


@each([*HALF_SCALED, GGML_CODECS["F16"]])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_large_value_is_kept_or_refused_but_never_clipped(codec, sign):
    values, index = noise(90), 89 * COLUMNS + 5
    ignored = heavy_tailed(COLUMNS) * (np.arange(COLUMNS) != 5)
    for importance in (None, ignored):
        for size in (6e4, 3e5, 2e6, 1e7, 1e8, 1e9, 1e19, 1e30, 3e38):
            assert_kept_or_refused(codec, values, index, sign * size, importance)


@each([GGML_CODECS[name] for name in ("MXFP4", "BF16", "F32")])
def test_types_with_a_wide_range_take_values_whose_squares_overflow(codec):
    error, energy = encode_ggml(codec, noise(2) * 1e32, "F32")[1]
    assert error < 0.02 * energy < np.inf


def test_a_value_that_would_round_to_infinity_in_bf16_is_refused():
    with pytest.raises(UnencodableError) as caught:
        encode_ggml(GGML_CODECS["BF16"], np.float32([1, 3.4e38]), "F32")
    assert caught.value.index == 1


@each(CASTS)
@pytest.mark.parametrize("dtype", QUANTIZABLE)
def test_casts_round_as_numpy_does_at_any_shape(codec, dtype):
    rows = rows_for(codec.name, dtype, COLUMNS)
    for values in (rows, rows[-1, :37], rows[-1, 0, ...], rows[:0]):
        assert codec.parts(dtype, values.shape) == (Part("", codec.type_name, values.shape),)
        expected = values.astype(np.float32).astype(numpy_dtype(codec.type_name))
        assert encode_ggml(codec, values, dtype)[0].tobytes() == expected.tobytes()


def test_mxfp4_is_repacked_and_encoded_again_without_loss():
    source, target = CODECS["mxfp4"], GGML_CODECS["MXFP4"]
    parts = encode(source, noise(5, "BF16"), "BF16")[0]
    packed = np.empty(17 * parts[1].size, np.uint8)
    repack_mxfp4(*parts, packed)
    values = source.decode(parts, "BF16")
    np.testing.assert_array_equal(target.decode([packed], "BF16"), values)
    np.testing.assert_array_equal(round_trip(target, values, "F32"), values)


def test_arguments_of_the_wrong_size_never_reach_a_kernel():
    codec, data, out = GGML_CODECS["Q4_0"], np.zeros(128, np.uint8), np.empty(36, np.uint8)
    ones = np.ones(96, np.float32)
    for message, call in [
        ("whole blocks", lambda: codec.encode(data, "BF16", [out[1:]])),
        ("whole blocks", lambda: codec.encode(data[2:], "BF16", [out[:18]])),
        ("18-byte blocks", lambda: codec.decode([out[1:]], "BF16")),
        ("whole rows", lambda: codec.encode_weighted(data, "BF16", [out], ones)),
        ("shape", lambda: codec.encode_weighted(data, "BF16", [out], ones[:16])),
        ("negative", lambda: codec.encode_weighted(data, "BF16", [out], -ones[:32])),
        ("finite", lambda: codec.encode_weighted(data, "BF16", [out], ones[:32] * np.nan)),
        ("groups need", lambda: repack_mxfp4(data[:32], data[:2], out)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def digest_of_everything():
    digest = hashlib.sha256()
    for codec in BLOCK_CODECS:
        for dtype in QUANTIZABLE:
            for importance in importances():
                packed, sums = encode_ggml(
                    codec, rows_for(codec.name, dtype, COLUMNS), dtype, importance
                )
                digest.update(
                    b"".join([packed, codec.decode([packed], dtype), repr(sums).encode()])
                )
    return digest.hexdigest()


@pytest.mark.slow
def test_another_cpu_with_bounds_checks_gives_the_same_bytes_and_error_sums():
    code = "import test_ggml_codecs; print(test_ggml_codecs.digest_of_everything())"
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, env=env, text=True
    )
    assert printed.strip() == digest_of_everything()


def test_planning_does_not_import_numba():
    code = "import sys, streamq.codecs.ggml; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
