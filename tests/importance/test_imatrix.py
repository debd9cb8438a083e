"""Importance matrices in both formats, good and bad."""

import functools
import pickle
import struct

import numpy as np
import pytest
from support.fuzzing import fuzz, mutate_bytes
from support.imatrices import CHUNK, write_gguf

from streamq.errors import InputError
from streamq.importance.imatrix import read_imatrix

pytestmark = pytest.mark.quick

DENSE, EXPERTS = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight"


def measurements():
    """Sums and counts. Expert 1 was never routed, and expert 2 saw only zeros."""
    sums = np.random.default_rng(0).random((5, 64), np.float32)
    sums[2:4] = 0
    counts = np.array([[112], [37], [0], [5], [70]], np.float32)
    return {DENSE: (sums[:1], counts[:1]), EXPERTS: (sums[1:], counts[1:])}


def write_legacy(path, measured):
    data = struct.pack("<i", len(measured))
    for name, (sums, counts) in measured.items():
        calls = -(-int(counts.max()) // CHUNK)
        means = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0)
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, sums.size)
        data += (means * np.float32(calls)).tobytes()
    path.write_bytes(data + struct.pack("<ii8s", 7, 8, b"wiki.txt"))
    return path


@pytest.fixture(params=[write_gguf, write_legacy])
def write(request, tmp_path):
    return lambda measured: request.param(tmp_path / "im é.dat", measured)


def test_values_and_rows(write):
    imatrix = read_imatrix(write(measurements()))
    assert (imatrix.datasets, imatrix.chunk_count) == (("wiki.txt",), 7)
    sums, counts = measurements()[EXPERTS]
    values = imatrix.importance(EXPERTS, 4, 64)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values[[0, 3]], sums[[0, 3]] / counts[[0, 3]], rtol=2e-7)
    assert (values[1:3] == 1).all()
    assert imatrix.importance("output.weight", 1, 64) is None

    assert imatrix.unseen(EXPERTS, 4, 64) == [False, True, True, False]
    sent = pickle.dumps([imatrix.row(EXPERTS, expert) for expert in range(4)])
    np.testing.assert_array_equal([read() for read in pickle.loads(sent)], values)


def test_one_count_may_serve_several_heads(write):
    imatrix = read_imatrix(write(measurements()))
    heads = [imatrix.row(DENSE, head)() for head, _ in enumerate(imatrix.unseen(DENSE, 2, 32))]
    np.testing.assert_array_equal(np.concatenate(heads), imatrix.importance(DENSE, 1, 64)[0])


def test_the_checksum_follows_the_values_alone(tmp_path):
    measured = measurements()
    first = read_imatrix(write_gguf(tmp_path / "a", measured)).checksum
    backwards = dict(reversed(measured.items()))
    assert read_imatrix(write_legacy(tmp_path / "b.gguf", backwards)).checksum == first
    measured[DENSE][0][0, 5] *= 1.001
    assert read_imatrix(write_gguf(tmp_path / "c", measured)).checksum != first


def test_another_models_matrix_is_refused(write):
    with pytest.raises(InputError, match=rf"im é.dat has .* for {EXPERTS}.* needs 8 x 64"):
        read_imatrix(write(measurements())).importance(EXPERTS, 8, 64)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_bad_numbers_are_refused(write, bad):
    measured = measurements()
    measured[EXPERTS][0][3, 1] = bad
    with pytest.raises(InputError, match=f"{EXPERTS} has the importance .* position 193"):
        read_imatrix(write(measured))


def test_a_file_that_changes_is_noticed(write):
    measured = measurements()
    imatrix = read_imatrix(write(measured))
    imatrix.unseen(DENSE, 1, 64)
    measured[DENSE][0][0, 0] += 1
    write(measured)
    for read in (imatrix.row(DENSE, 0), lambda: imatrix.importance(DENSE, 1, 64)):
        with pytest.raises(InputError, match="has changed"):
            read()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b"The calibration text itself.", "neither of"),
        (b"GGUF\3" + bytes(19), "not an importance matrix"),
    ],
)
def test_other_files_are_refused(data, cause, tmp_path):
    if data is not None:
        (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_imatrix(tmp_path / "file")


@pytest.mark.filterwarnings("error")
def test_damage_raises_nothing_but_input_errors(write):
    path = write(measurements())
    good = path.read_bytes()
    path.write_bytes(good[:-40])
    with pytest.raises(InputError, match="truncated"):
        read_imatrix(path)

    def attempt(data):
        path.write_bytes(data)
        imatrix = read_imatrix(path)
        imatrix.unseen(DENSE, 1, 64)
        imatrix.unseen(EXPERTS, 4, 64)

    fuzz("imatrix rows", good, functools.partial(mutate_bytes, within=500), attempt, 300)
