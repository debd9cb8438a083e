"""What IQ1, IQ2 and IQ3 do beside the contract of all codecs. They have no level at zero."""

import numpy as np
import pytest
from support.ggml_numbers import CODEBOOK_CODECS, assert_kept_or_refused, heavy_tailed, round_trip
from support.numbers import noise

COLUMNS = 768
every_codec = pytest.mark.parametrize("codec", CODEBOOK_CODECS, ids=lambda codec: codec.type_name)
# The relative error on normal weights. The best possible at IQ1_S's 1.56 bits is 0.34.
USUAL = {"IQ1_S": 0.47, "IQ1_M": 0.44, "IQ2_XXS": 0.37, "IQ2_XS": 0.32, "IQ2_S": 0.28}
USUAL |= {"IQ3_XXS": 0.22, "IQ3_S": 0.17}


def misses(codec, values, importance=None):
    decoded = round_trip(codec, values, "F32", importance)
    return np.linalg.norm(decoded - values, axis=1) / np.linalg.norm(values, axis=1)


@every_codec
@pytest.mark.parametrize("size", [5e-4, 0.02, 1000])
def test_normal_weights_of_any_size_have_the_usual_error(codec, size):
    assert misses(codec, noise((32, COLUMNS), "F32", size)).mean() < USUAL[codec.type_name]


@every_codec
def test_weights_below_the_finest_scale_are_not_blown_up(codec):
    for size in (1e-5, 3e-6, 1e-6, 3e-7, 1e-7):
        assert (misses(codec, noise((8, COLUMNS), "F32", size)) < 1.2).all()


@every_codec
def test_constant_one_sided_and_half_empty_rows(codec):
    values = noise((5, COLUMNS), "F32", 1)
    values[0], values[1], values[2, :128] = 0.37, -12.5, 0
    values[3], values[4] = abs(values[3]) + 3, -abs(values[4]) - 3
    for importance in (None, heavy_tailed(COLUMNS)):
        assert (misses(codec, values, importance) < 0.6).all()


@every_codec
@pytest.mark.parametrize("sign", [1, -1])
def test_a_large_value_that_matters_is_kept_or_refused(codec, sign):
    values, index = noise((20, COLUMNS), "F32"), 19 * COLUMNS + 5
    for importance in (None, heavy_tailed(COLUMNS)):
        for size in (30, 6e4, 3e5, 2e6, 1e7, 1e8, 1e9, 1e19, 1e30, 3e38):
            assert_kept_or_refused(codec, values, index, sign * size, importance)


@every_codec
def test_importance_lowers_the_error_of_its_columns_at_a_bounded_cost(codec):
    values = noise((64, COLUMNS), "F32")
    gaps = heavy_tailed(COLUMNS) * (np.arange(COLUMNS) % 3 > 0) * (np.arange(COLUMNS) > 300)
    plain = np.square(round_trip(codec, values, "F32") - values)
    for importance in (heavy_tailed(COLUMNS), gaps):
        errors = np.square(round_trip(codec, values, "F32", importance) - values)
        assert (errors * importance).sum() < 0.7 * (plain * importance).sum()
        assert errors.sum() < 2.5 * plain.sum()
