"""GGUF headers, with the gguf package as the independent reader and writer."""

import functools
import struct

import gguf
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fuzzing import fuzz, mutate_bytes

from streamq.containers.ggml_types import GGML_TYPES
from streamq.containers.gguf_file import lay_out, read_header
from streamq.containers.gguf_values import (
    FIXED_SIZES,
    Value,
    ValueType,
    array,
    f32s,
    scalar,
    string,
    strings,
    u32,
)
from streamq.containers.limits import BadFileError
from streamq.containers.local_folder import LocalFolder
from streamq.errors import InputError

pytestmark = pytest.mark.quick


class OneFile(LocalFolder):
    def __init__(self, data):
        self.data, self.reads = data, 0

    def read(self, span):
        self.reads += 1
        return np.frombuffer(self.data, np.uint8, span.size, span.offset)


def header_of(data):
    return read_header(OneFile(data), "model.gguf", len(data))


def file_of(metadata, tensors):
    header, _, size = lay_out(metadata, tensors)
    return header.ljust(size, b"\0")


def items_of(kind):
    if kind == ValueType.STRING:
        return st.text(max_size=12)
    if kind == ValueType.BOOL:
        return st.booleans()
    bits = 8 * FIXED_SIZES[kind]
    if kind.name[0] == "F":
        return st.floats(width=bits, allow_nan=False)
    low = 0 if kind.name[0] == "U" else -(2 ** (bits - 1))
    return st.integers(low, low + 2**bits - 1)


@st.composite
def values(draw):
    kind = draw(st.sampled_from([kind for kind in ValueType if kind != ValueType.ARRAY]))
    plain = draw(items_of(kind) | st.lists(items_of(kind), min_size=1, max_size=4))
    return (array if isinstance(plain, list) else scalar)(kind, plain), plain


PACKAGED = sorted(map(int, gguf.GGML_QUANT_SIZES))  # The tests of llama.cpp check the newer types.


@st.composite
def tensor_lists(draw):
    tensors = []
    for index, type_id in enumerate(draw(st.lists(st.sampled_from(PACKAGED), max_size=5))):
        *outer, blocks = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
        tensors.append(
            (f"té.{index}", type_id, (*outer, blocks * GGML_TYPES[type_id].block_length))
        )
    return [tensor for tensor in tensors if tensor[1] != 9]  # The package has Q8_1's size wrong.


@given(drawn=st.lists(values(), max_size=5), tensors=tensor_lists())
def test_we_and_the_package_read_what_we_write(drawn, tensors, tmp_path_factory):
    metadata = {f"key.{index}": value for index, (value, _) in enumerate(drawn)}
    header, placed, size = lay_out(metadata, tensors)
    assert len(header) % 32 == size % 32 == 0
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    path.write_bytes(header.ljust(size, b"\0"))

    ours = read_header(LocalFolder(path.parent), path.name, size)
    assert (ours.metadata, ours.tensors, ours.data_start) == (metadata, placed, len(header))
    theirs = gguf.GGUFReader(path)
    for key, (value, plain) in zip(metadata, drawn, strict=True):
        assert ours.metadata[key].value == theirs.fields[key].contents() == plain
        assert theirs.fields[key].types[0] == value.kind
    assert [(t.name, t.type_id, t.shape, t.offset, t.size) for t in placed] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in theirs.tensors
    ]


def written_by_the_package(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_token_list(["a", b"\xff\xfe", ""])
    writer.add_tensor("first", np.arange(6, dtype=np.float32).reshape(2, 3))
    writer.add_tensor("second", np.arange(5, dtype=np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@pytest.mark.parametrize("alignment", [None, 8, 256])
@pytest.mark.parametrize("version", [2, 3])
def test_we_read_what_the_package_writes(alignment, version, tmp_path):
    data = written_by_the_package(tmp_path / "model.gguf", alignment)
    header = header_of(data[:4] + bytes([version]) + data[5:])
    assert (header.version, header.alignment) == (version, alignment or 32)
    assert header.metadata["nested"].value == [[1, 2], [3]]
    tokens = header.metadata["tokenizer.ggml.tokens"]
    assert strings(tokens.value) == tokens
    first, second = header.tensors
    assert first.shape == (2, 3)
    assert list(np.frombuffer(data, np.float16, 5, second.offset)) == [0, 1, 2, 3, 4]

    again = file_of(header.metadata, [(t.name, t.type_id, t.shape) for t in header.tensors])
    assert header_of(again).alignment == 32
    if not alignment:
        assert again[: first.offset] == data[: first.offset]
        assert len(again) == len(data)


def test_the_table_of_types_is_the_packages():
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    theirs[9] = ("Q8_1", 32, 36)  # As in ggml itself: its two floats are 16-bit.
    assert theirs == {number: GGML_TYPES[number] for number in PACKAGED}


def test_odd_values_survive():
    odd = {"nan": Value(ValueType.F32, b"\x01\x00\x80\x7f"), "empty": f32s([]), "text": string("")}
    assert header_of(file_of(odd, [])).metadata == odd
    assert msgspec.json.decode(msgspec.json.encode(odd), type=dict[str, Value]) == odd
    with pytest.raises(ValueError, match="-1 cannot be stored as U32"):
        u32(-1)


def test_a_large_vocabulary_takes_few_requests():
    metadata = {"tokens": strings(f"token{index}" for index in range(260_000))}
    folder = OneFile(file_of(metadata, [("a", 0, (8,))]))
    assert read_header(folder, "model.gguf", len(folder.data)).metadata == metadata
    assert folder.reads <= 5


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([("é" * 32, 0, (1,))], "over 63 bytes"),
        ([("a", 0, (1,))] * 2, "twice"),
        ([("a", 12, (2, 128))], "blocks of 256"),
        ([("a", 0, (1,) * 5)], "5 dimensions"),
    ],
)
def test_what_llama_cpp_cannot_load_is_not_laid_out(tensors, cause):
    with pytest.raises(InputError, match=cause):
        lay_out({}, tensors)


GOOD = file_of(
    {"general.alignment": u32(32), "words": strings(["a", "bc"]), "deep": array(9, [f32s([1])])},
    [("one", 0, (2, 8)), ("two", 8, (16, 32))],
)


def moved(offset):
    return GOOD.replace(struct.pack("<IQ", 8, 64), struct.pack("<IQ", 8, offset))


BAD = {
    "empty": b"",
    "not a GGUF": b"<html>Not found</html>",
    "LFS pointer.*expected 1,234": b"version https://git-lfs.github.com/spec/v1\nsize 1234\n",
    "version 1": GOOD[:4] + b"\1" + GOOD[5:],
    "tensors, over the limit": GOOD[:8] + b"\xff" * 8 + GOOD[16:],
    f"truncated: expected {len(GOOD)} bytes": GOOD[:-1],
    "two overlaps": moved(32),
    "two is not aligned": moved(65),
    "one appears twice": GOOD.replace(b"two", b"one"),
    "power of two": GOOD.replace(b"ment\4\0\0\0\x20", b"ment\4\0\0\0\0"),
    "ggml type 99": GOOD.replace(struct.pack("<IQ", 8, 64), struct.pack("<IQ", 99, 64)),
    "words would take it past": GOOD.replace(
        struct.pack("<IQ", 8, 2), struct.pack("<IQ", 8, 2**60)
    ),
    "nests arrays": file_of({"a": Value(ValueType.ARRAY, struct.pack("<IQ", 9, 1) * 5000)}, []),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause):
    with pytest.raises(BadFileError, match=cause):
        header_of(BAD[cause])


def test_a_big_endian_file_is_refused(tmp_path):
    with pytest.raises(BadFileError, match="big-endian"):
        header_of(written_by_the_package(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG))


def test_every_truncation_is_called_one():
    for size in range(1, len(GOOD)):
        with pytest.raises(BadFileError, match="truncated"):
            header_of(GOOD[:size])


def test_damage_raises_nothing_but_bad_file_errors():
    def attempt(data):
        header = header_of(data)
        repr(header)  # Decodes the values.
        assert all(tensor.offset + tensor.size <= len(data) for tensor in header.tensors)

    mutate = functools.partial(mutate_bytes, within=header_of(GOOD).data_start)
    fuzz("GGUF header", GOOD, mutate, attempt, 2000)
