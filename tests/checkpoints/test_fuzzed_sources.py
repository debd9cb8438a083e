"""Damaged sources, through the public functions: a file that parses can break what follows."""

import json
import math
import shutil
import struct
from pathlib import Path

import pytest
from support.files import edit_json
from support.fuzzing import fuzz, mutate_bytes, mutate_json, mutate_value, take_turns
from support.gguf_sources import gguf_ready, write_imatrix

import streamq
from streamq import api
from streamq.containers import gguf_file
from streamq.containers.dtypes import ITEM_SIZES, QUANTIZABLE
from streamq.containers.ggml_types import GGML_TYPES
from streamq.containers.gguf_values import array, scalar
from streamq.containers.local_folder import LocalFolder
from streamq.importance.imatrix import read_imatrix

STORED = Path(__file__).parents[1] / "stored/version-1"
LARGEST_FILE = 2**24
LENGTHS = [0, 0, 1, 2, 3, 32, 256, 2**31, 2**45, 2**62]


def use(source, output, **options):
    def read_arrays():
        arrays = streamq.open(source)
        for name in sorted(arrays)[:2]:
            arrays[name].compute(scheduler="sync")

    def quantize():
        shutil.rmtree(output.parent, ignore_errors=True)
        streamq.quantize(source, output, workers=1, **options)
        assert streamq.verify(output, workers=1).ok

    api.inspect(source)
    take_turns(read_arrays, quantize)


def write_sparse(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(min(size, LARGEST_FILE))


def reshaped(tensors, rng, dtypes):
    """A list of [name, dtype, shape], changed but still well formed."""
    tensors = list(tensors)
    for _ in range(min(len(tensors), rng.choice([1, 1, 2]))):
        at = rng.randrange(len(tensors))
        name, dtype, shape = tensors[at]
        odd = [rng.choice(LENGTHS) for _ in range(rng.randrange(4))]
        renamed = [mutate_value(name, rng), name.replace("0", rng.choice(["1", "00", "9" * 12]))]
        changes = [
            [],
            [(name, rng.choice(dtypes), shape)],
            [(name, dtype, rng.choice([odd, odd + shape[1:], [1, *shape], shape[::-1]]))],
            [(name, dtype, shape), (f"extra.{at}.weight", rng.choice(dtypes), odd)],
            [(str(rng.choice(renamed)), dtype, shape)],
        ]
        tensors[at : at + 1] = rng.choice(changes)
    return tensors


def safetensors_start(data):
    return data[: 8 + int.from_bytes(data[:8], "little")], len(data)


def mutate_safetensors(valid, rng):
    start, size = valid
    if rng.random() < 0.1:
        return mutate_bytes(start, rng), size
    if rng.random() < 0.3:
        text = mutate_json(start[8:], rng)
        return struct.pack("<Q", len(text)) + text, size - len(start) + 8 + len(text)
    entries = json.loads(start[8:])
    header, end = {"__metadata__": entries.pop("__metadata__", {})}, 0
    tensors = [(name, entry["dtype"], entry["shape"]) for name, entry in entries.items()]
    for name, dtype, shape in reshaped(tensors, rng, [*ITEM_SIZES, *QUANTIZABLE * 6]):
        begin, end = end, end + ITEM_SIZES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text, 8 + len(text) + end


@pytest.mark.parametrize("sample", ["source", "finished", "global-scales", "unknown"])
def test_safetensors(sample, tmp_path):
    source = shutil.copytree(STORED / sample.replace("unknown", "source"), tmp_path / "source")
    (source / "streamq-manifest.json").unlink(missing_ok=True)
    (source / "model.safetensors.index.json").unlink(missing_ok=True)
    path, options = source / "model.safetensors", {"bits": 3, "group_size": 32, "method": "rtn"}
    if sample == "unknown":  # No family then says which shapes to expect, so more gets through.
        edit_json(source / "config.json", lambda config: config.update(model_type="unheard_of"))
        options = {"to": "bf16", "bits": 16}

    def attempt(mutant):
        write_sparse(path, mutant[0] + b"\x3c" * min(mutant[1], 2**16), mutant[1])
        use(source, tmp_path / "out/model", **options)

    valid = safetensors_start(path.read_bytes())
    fuzz(f"safetensors of {sample}", valid, mutate_safetensors, attempt, 30)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    source = gguf_ready(folder / "source", layers=1, experts=2, hidden=64, width=32)
    streamq.quantize(source, folder / "m.gguf", recipe="BF16")
    streamq.quantize(source, folder / "split/m.gguf", recipe="Q8_0", shard_size=60_000)
    for manifest in folder.rglob("*manifest.json"):
        manifest.unlink()
    return folder / "m.gguf"


def gguf_start(path):
    header = gguf_file.read_header(LocalFolder(path.parent), path.name, path.stat().st_size)
    return path.read_bytes()[: header.data_start], path.stat().st_size, header


def mutate_gguf(valid, rng):
    start, size, header = valid
    if rng.random() < 0.2:
        cut = rng.choice([0, max(0, len(start) - 1000)])  # Around the long vocabulary.
        return start[:cut] + mutate_bytes(start[cut:], rng, within=1000), size, None
    metadata = dict(header.metadata)
    tensors = [(t.name, t.type_id, list(t.shape)) for t in header.tensors]
    if tensors and rng.random() < 0.5:
        tensors = reshaped(tensors, rng, [0, 1, 8, 30, 24, 28, 16])
    else:
        key = rng.choice(list(metadata))
        numbers = [scalar(4, n) for n in (0, 1, 3, 2**32 - 1)] + [scalar(11, -1), scalar(10, 2**63)]
        others = [scalar(6, math.nan), scalar(7, True), scalar(8, "\udcff"), scalar(8, "")]
        lists = [array(4, []), array(4, [0, 9]), array(8, ["a"]), array(9, [array(5, [-1])])]
        metadata[key] = rng.choice([None, *numbers, *others, *lists])
    listed = [scalar(8, k).encoded + struct.pack("<I", v.kind) + v.encoded
              for k, v in metadata.items() if v]  # fmt: skip
    start, end = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(listed)) + b"".join(listed), 0
    for name, type_id, shape in tensors:
        start += scalar(8, name.replace("\ud800", "\udcff")).encoded
        start += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, end % 2**64)
        kind = GGML_TYPES[type_id]
        end += -(-math.prod(shape) // kind.block_length * kind.block_bytes // 32) * 32
    return start, len(start) + -len(start) % 32 + end, None


@pytest.mark.parametrize("part", ["m.gguf", "split/m-00001-*", "split/m-00002-*"])
def test_gguf(part, plain, tmp_path):
    [path] = shutil.copytree(plain.parent, tmp_path / "source").glob(part)

    def attempt(mutant):
        write_sparse(path, *mutant[:2])
        take_turns(
            lambda: use(path, tmp_path / "out/m.gguf", recipe="Q8_0"),
            lambda: streamq.plan(path, recipe="Q4_K_M"),
        )

    fuzz(f"GGUF {part}", gguf_start(path), mutate_gguf, attempt, 30)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", ["gguf", "legacy"])
def test_imatrix(form, plain, tmp_path):
    path = tmp_path / "imatrix"
    found = write_imatrix(path, plain)
    if form == "legacy":
        data = struct.pack("<i", len(found))
        for name, values in found.items():
            data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, values.size)
            data += values.tobytes()
        path.write_bytes(data + struct.pack("<ii4s", 1, 4, b"text"))
    good, header = path.read_bytes(), gguf_start(path) if form == "gguf" else None

    def mutate(data, rng):
        if header and rng.random() < 0.4:
            start, size, _ = mutate_gguf(header, rng)
            start += bytes(-len(start) % 32) + data[len(header[0]) :]
            return start.ljust(min(size, LARGEST_FILE), b"\0")
        if rng.random() < 0.4:
            at = len(data) - 4 * rng.randrange(4, 300)
            odd = rng.choice([0, -0.0, 1e-45, 1e-20, 1e20, 3e38, -1, math.inf, math.nan])
            return data[:at] + struct.pack("<f", odd) + data[at + 4 :]
        return mutate_bytes(data, rng, within=rng.choice([60, None]))

    def attempt(data):
        path.write_bytes(data)
        try:
            read_imatrix(path)
        except streamq.InputError as error:
            assert str(path) in str(error)
            raise
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        output = tmp_path / "out/m.gguf"
        streamq.quantize(plain, output, recipe="Q4_0", imatrix=path, workers=1)
        assert streamq.verify(output, source=plain, workers=1).ok

    fuzz(f"{form} imatrix", good, mutate, attempt, 30)
