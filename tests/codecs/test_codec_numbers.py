"""What every codec does with unusual numbers, when it rounds and when it searches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ggml_numbers import CODEBOOK_CODECS
from support.numbers import ENCODERS, codec_for, encode, noise
from support.searches import heavy_tailed

from streamq.codecs import CODECS
from streamq.codecs.codec import UnencodableError, without_non_finite
from streamq.containers.dtypes import ITEM_SIZES, QUANTIZABLE, narrow, numpy_dtype, widen

COLUMNS = 256
# Each dtype has kernels of its own, so these stand for the rest.
IN_EVERY_DTYPE = ("affine-4-g64", "mxfp4", "mxfp8", "nvfp4", "ct-fp8-channel", "ct-fp8-block")
CASES = [
    *((name, "BF16") for name in ENCODERS),
    *((name, dtype) for name in ENCODERS if name.startswith("ggml") for dtype in ("F16", "F32")),
    *((name, dtype) for name in IN_EVERY_DTYPE for dtype in ("F16", "F32")),
    ("ct-int8-g64", "F32"),
    ("ct-int8-g128-asym", "F16"),
    ("ct-nvfp4", "F16"),
    ("ct-fp8-tensor-a8", "F16"),
    ("ct-int8-channel-a8", "F16"),
]
every_case = pytest.mark.parametrize(("name", "dtype"), CASES)
# A codebook has no level at zero. test_codebooks.py says what it does with such rows.
CODEBOOKS = {codec.name for codec in CODEBOOK_CODECS}


def importances(name, dtype):
    searches = CODECS[name].takes_importance and (dtype == "BF16" or name.startswith("ggml"))
    return [None, *[heavy_tailed(COLUMNS)] * searches]


def round_trip(name, values, dtype, importance):
    codec = codec_for(name, values, dtype)
    parts, sums = encode(codec, values, dtype, importance)
    assert np.isfinite(sums).all()
    return codec.decode(parts, dtype).reshape(values.shape).astype(np.float64)


@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if case[0] not in CODEBOOKS])
def test_zero_constant_spiked_and_one_sided_rows(name, dtype):
    values = noise((8, COLUMNS), dtype, 1)
    values[0], values[1], values[2], values[3] = 0, -0.0, 0.37, 0
    values[3, 200] = -500
    values[4, :128] = 0  # Within a block of 256 that has other values.
    values[5], values[6] = abs(values[5]) + 3, -abs(values[6]) - 3
    exact = values.astype(np.float64)
    for importance in importances(name, dtype):
        decoded = round_trip(name, values, dtype, importance)
        assert not decoded[:2].any()
        assert not decoded[3:5, :128].any()
        misses = np.linalg.norm(decoded - exact, axis=1)
        assert (misses <= 0.5 * np.linalg.norm(exact, axis=1)).all()


@every_case
@settings(max_examples=4)
@given(
    bad=st.sampled_from([np.nan, -np.nan, np.inf, -np.inf]),
    index=st.integers(0, 21 * COLUMNS - 1),
    size=st.sampled_from([0, 1]),
)
def test_a_non_finite_value_is_found_wherever_it_is(name, dtype, bad, index, size):
    values = noise((21, COLUMNS), dtype, size)
    codec = codec_for(name, values, dtype)
    values.flat[index] = bad
    for importance in importances(name, dtype):
        with pytest.raises(UnencodableError) as caught:
            encode(codec, values, dtype, importance)
        assert caught.value.index == index
        assert not np.isfinite(caught.value.value)


@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if case[1] != "F16"])
def test_values_beyond_f16_are_kept_or_refused_and_a_spike_spares_other_rows(name, dtype):
    usual = noise((130, COLUMNS), "F32", 1)
    for size in (1e5, 1e7, 1e19, 1e37):
        spiked = usual.copy()
        spiked[129, 3] = size
        for given_values in (usual[:4] * size, spiked):
            values = given_values.astype(numpy_dtype(dtype))
            exact = values[:128].astype(np.float64)
            for importance in importances(name, dtype):
                try:
                    decoded = round_trip(name, values, dtype, importance)
                except UnencodableError as fault:
                    assert name.startswith("ggml") or "nvfp4" in name or "fp8-tensor" in name
                    assert fault.value == values.flat[fault.index]
                else:
                    assert np.linalg.norm(decoded[:128] - exact) < 0.7 * np.linalg.norm(exact)


@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if case[0] != "nvfp4"])
def test_tiny_and_subnormal_values_stay_tiny(name, dtype):
    for size in (1e-6, 1e-9, 1e-30, 1e-39, 1e-44):
        values = noise((4, COLUMNS), dtype, size)
        for importance in importances(name, dtype):
            assert abs(round_trip(name, values, dtype, importance)).max() < 8 * size + 2**-22


@pytest.mark.parametrize("dtype", ["F8_E4M3", "F8_E5M2", *QUANTIZABLE, "F64", "C64"])
def test_a_copy_refuses_or_replaces_just_what_numpy_calls_not_finite(dtype):
    data = np.random.default_rng(0).integers(0, 256, 2**14 * ITEM_SIZES[dtype], np.uint8)
    values = data.view(numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        bad = ~np.isfinite(values)
    with pytest.raises(UnencodableError) as caught:
        encode(CODECS["copy"], values, dtype)
    assert caught.value.index == np.argmax(bad)
    mended, count = without_non_finite(data, dtype)
    assert count == bad.sum()
    np.testing.assert_array_equal(
        mended.reshape(bad.size, -1), data.reshape(bad.size, -1) * ~bad[:, None]
    )
    assert without_non_finite(mended, dtype)[0] is mended


def test_no_nan_rounds_to_a_number():
    nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7FFFE000, 0x7F800001]).view(np.float32)
    assert np.isnan(widen(narrow(nans, "BF16"), "BF16")).all()
