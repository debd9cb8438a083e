"""Our codecs of GGUF's types against ggml's own."""

import numpy as np
import pytest
from ggml_library import ggml_decode, ggml_encode, library
from granite_samples import granite_samples
from support.current_llama_cpp import needs_current_llama_cpp
from support.ggml_numbers import BLOCK_CODECS, SCALAR_CODECS, encode_ggml, heavy_tailed

from streamq.codecs.ggml import GGML_CODECS
from streamq.codecs.ggml.read_only import READ_ONLY

every_block_codec = pytest.mark.parametrize("codec", BLOCK_CODECS, ids=lambda c: c.type_name)


@pytest.fixture(scope="module")
def samples():
    library()
    return granite_samples(rows=96)


@pytest.mark.parametrize("name", [name for name in GGML_CODECS if name != "F32"])
def test_ggml_reads_any_bytes_as_we_do(name):
    codec = (GGML_CODECS | READ_ONLY)[name]
    packed = np.random.default_rng(0).integers(0, 256, 4099 * codec.block_bytes, np.uint8)
    ours, theirs = codec.decode([packed], "F32"), ggml_decode(codec, packed)
    numbers = ~np.isnan(theirs)
    np.testing.assert_array_equal(~np.isnan(ours), numbers)
    np.testing.assert_array_equal(ours[numbers].view(np.uint32), theirs[numbers].view(np.uint32))


@needs_current_llama_cpp
@pytest.mark.parametrize("name", sorted({*READ_ONLY} - {"Q8_1"}))  # ggml has no decoder for it.
def test_so_it_does_the_types_that_we_only_read(name):
    test_ggml_reads_any_bytes_as_we_do(name)


def round_trips(codec, values, importance):
    """Ours and ggml's, both as ggml reads them."""
    both = encode_ggml(codec, values, "BF16", importance)[0], ggml_encode(codec, values, importance)
    return np.stack([ggml_decode(codec, packed).reshape(values.shape) for packed in both])


def clipping(exact, decoded):
    """The sum of squares of what is cut off the largest of every 32 values."""
    sizes = np.abs(exact).reshape(-1, 32)
    peaks = sizes == sizes.max(axis=1, keepdims=True)
    return np.square((sizes - np.abs(decoded).reshape(-1, 32))[peaks].clip(0)).sum()


@pytest.mark.parametrize("codec", SCALAR_CODECS, ids=lambda codec: codec.type_name)
def test_plain_error_is_no_worse_than_ggmls_and_peaks_are_not_clipped_more(codec, samples):
    clipped = np.zeros(2)
    for kind, matrices in samples.items():
        for values in matrices:
            exact, both = values.astype(np.float64), round_trips(codec, values, None)
            ours, theirs = np.square(both - exact).sum(axis=(1, 2))
            assert ours <= 1.01 * theirs, kind
            clipped += [clipping(exact, decoded) / theirs for decoded in both]
    assert clipped[0] <= 1.01 * clipped[1]


@every_block_codec
def test_weighted_error_is_no_worse_than_ggmls(codec, samples):
    for kind, matrices in samples.items():
        for seed, values in enumerate(matrices):
            importance = heavy_tailed(values.shape[1], seed)
            misses = round_trips(codec, values, importance) - values.astype(np.float64)
            ours, theirs = (np.square(misses) * importance).sum(axis=(1, 2))
            assert ours <= 1.01 * theirs, kind
