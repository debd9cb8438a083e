"""A store's metadata may be spelt in any way that means the same, and in no other."""

import json

import pytest

from streamq.containers.zarr_store import array_metadata, group_metadata, is_same_metadata

RELEASED_ARRAY = (
    b'{"zarr_format":3,"node_type":"array","shape":[4,6],"data_type":"%b","chunk_grid":{"name":'
    b'"regular","configuration":{"chunk_shape":[2,6]}},"chunk_key_encoding":{"name":"default",'
    b'"configuration":{"separator":"."}},"fill_value":0,"codecs":[{"name":"bytes",'
    b'"configuration":{"endian":"little"}}],"attributes":{"name":"w","dtype":"%b"}}'
)
RELEASED_ROOT = (
    b'{"zarr_format":3,"node_type":"group","attributes":{"a":1},"consolidated_metadata":'
    b'{"kind":"inline","must_understand":false,"metadata":{"w":%b}}}'
)


@pytest.mark.parametrize(("dtype", "stored"), [("U8", "uint8"), ("F16", "float16")])
def test_another_spelling_is_the_same_and_a_flipped_bit_is_not(dtype, stored):
    array = array_metadata("w", dtype, (4, 6), (2, 6))
    root = group_metadata({"a": 1}, [("w", array)])
    released = RELEASED_ARRAY % (stored.encode(), dtype.encode())
    assert (array, root) == (released, RELEASED_ROOT % released)
    assert is_same_metadata(json.dumps(json.loads(root), indent=2, sort_keys=True).encode(), root)
    assert not is_same_metadata(None, root)
    for key in json.loads(root):
        rest = {other: value for other, value in json.loads(root).items() if other != key}
        assert not is_same_metadata(json.dumps(rest).encode(), root), key
    for place in range(len(root)):
        flipped = bytearray(root)
        flipped[place] ^= 1 << place % 8
        assert not is_same_metadata(bytes(flipped), root), flipped
