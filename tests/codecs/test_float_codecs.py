"""mxfp4, mxfp8 and nvfp4, above all at the ends of their scales."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbers import encode, noise, rows_for

import streamq
from streamq.checkpoints.cuts import Cut
from streamq.codecs import CODECS
from streamq.codecs.codec import UnencodableError, VanishingError, measure_error
from streamq.codecs.microscaled import MODES
from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.locations import folder_at
from streamq.containers.safetensors_file import StoredTensor
from streamq.engine.makers import Encode

FLOATS = [CODECS[mode] for mode in MODES]
NVFP4 = CODECS["nvfp4"]
every_codec = pytest.mark.parametrize("codec", FLOATS, ids=lambda codec: codec.name)
every_dtype = pytest.mark.parametrize("dtype", QUANTIZABLE)
any_codec, any_dtype = st.sampled_from(FLOATS), st.sampled_from(QUANTIZABLE)


def by_definition(codec, values):
    """The decoded values, from float64 and ml_dtypes' rounding."""
    groups = values.astype(np.float64).reshape(-1, codec.block)
    code_type = ml_dtypes.float4_e2m1fn if codec.bits == 4 else ml_dtypes.float8_e4m3fn
    top = float(ml_dtypes.finfo(code_type).max)
    needed = np.abs(groups).max(axis=1, keepdims=True) / top
    if codec == NVFP4:
        scales = needed.astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    else:
        scales = 2 ** np.ceil(np.log2(np.maximum(needed, 2.0**-127)))
    codes = (groups / np.where(scales, scales, np.inf)).clip(-top, top).astype(code_type)
    return (codes.astype(np.float64) * scales).ravel()


@every_codec
@every_dtype
def test_zero_constant_spike_and_tied_rows(codec, dtype):
    values = rows_for(codec.name, dtype)
    parts, _ = encode(codec, values, dtype)
    np.testing.assert_array_equal(codec.decode(parts, dtype), by_definition(codec, values))


@given(any_codec, any_dtype, st.integers(1, 300), st.randoms())
def test_any_cut_gives_the_same_bytes_and_the_true_error(codec, dtype, groups, random):
    values = noise((groups, codec.block), dtype, 1, seed=random.getrandbits(32))
    parts, sums = encode(codec, values, dtype)
    cut = random.randint(0, groups)
    halves = [encode(codec, half, dtype)[0] for half in (values[:cut], values[cut:])]
    for whole, first, second in zip(parts, *halves, strict=True):
        np.testing.assert_array_equal(whole, np.concatenate([first, second]))
    decoded = codec.decode(parts, dtype)
    np.testing.assert_array_equal(decoded, by_definition(codec, values))
    exact = measure_error(values.ravel().view(np.uint8), dtype, decoded)
    assert sums == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", ["BF16", "F32"])
@pytest.mark.parametrize("size", [1e-40, 1e-38, 1e-36, 1e19, 1e37])
def test_power_scales_span_float32(name, dtype, size):
    codec, values = CODECS[name], noise((5, 64), dtype, size)
    parts, sums = encode(codec, values, dtype)
    decoded = codec.decode(parts, dtype)
    np.testing.assert_array_equal(decoded, by_definition(codec, values))
    exact = measure_error(values.ravel().view(np.uint8), dtype, decoded)
    assert sums == pytest.approx(exact, rel=1e-4, abs=1e-40)


@pytest.mark.parametrize("dtype", ["BF16", "F32"])
@pytest.mark.parametrize(
    ("name", "largest", "too_large"),
    [("mxfp4", 2.9e38, 3e38), ("mxfp8", 3.28e38, 3.31e38), ("nvfp4", 2784, 2800)],
)
def test_a_value_past_the_largest_scale_is_refused(name, largest, too_large, dtype):
    codec, values = CODECS[name], noise((3, 64), dtype, 1)
    values[1, 37] = -largest
    assert np.isfinite(codec.decode(encode(codec, values, dtype)[0], dtype)).all()
    for value in (too_large, 3.38e38):
        values[1, 37] = -value
        with pytest.raises(UnencodableError) as caught:
            encode(codec, values, dtype)
        assert (caught.value.index, caught.value.value) == (101, values[1, 37])


@every_dtype
@pytest.mark.parametrize("tiny", [3 / 512, -1e-7])
def test_nvfp4_may_lose_one_group_in_a_hundred_and_no_more(dtype, tiny):
    values = noise((300, 16), dtype, 1)
    values[:100], values[100:110] = 0, -0.0  # Zeros are no loss.
    values[200:204] = 0
    values[200:203, 5] = tiny
    parts, _ = encode(NVFP4, values, dtype)
    assert not parts[1][200:203].any()
    values[203, 5] = tiny
    with pytest.raises(VanishingError) as caught:
        encode(NVFP4, values, dtype)
    assert (caught.value.index, caught.value.value) == (3205, values[200, 5])


@pytest.mark.parametrize(
    ("size", "peak", "message"),
    [(1, 4096, r"4096 at \[0, 7\], too large"), (1e-30, 2**-9, r"at \[0, 7\], too small")],
)
def test_the_refusal_names_the_tensor_and_the_way_out(size, peak, message, tmp_path):
    values = noise((2, 32), "F32", size)
    values[0, 7] = peak
    cut = Cut(StoredTensor("up.weight", "F32", values.shape, "model.safetensors", 0), 0, (64,))
    parts = [np.empty(32, np.uint8), np.empty(4, np.uint8)]
    with pytest.raises(streamq.InputError, match=rf"up\.weight holds .*{message}.*nvfp4.*--rule"):
        Encode("nvfp4", "F32", cut).make(folder_at(tmp_path), [values.ravel().view("u1")], parts)
