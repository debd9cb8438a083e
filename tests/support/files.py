"""Reads and edits checkpoints without streamq's own readers."""

import errno
import json
import os

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

NUMPY = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "U32": np.uint32}
INDEX = "model.safetensors.index.json"


def contents(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def raw_tensors(folder):
    return {
        name: tensor
        for file in sorted(folder.glob("*.safetensors"))
        for name, tensor in safetensors.deserialize(file.read_bytes())
    }


def load_tensors(folder):
    return {
        name: np.frombuffer(tensor["data"], NUMPY[tensor["dtype"]]).reshape(tensor["shape"]).copy()
        for name, tensor in raw_tensors(folder).items()
    }


def edit_tensors(folder, change):
    """Leaves the model in one file."""
    tensors = load_tensors(folder)
    change(tensors)
    for file in [*folder.glob("*.safetensors"), *folder.glob(INDEX)]:
        file.unlink()
    save_file(tensors, folder / "model.safetensors")


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def manifest_of(output):
    return json.loads((output / "streamq-manifest.json").read_text())


def flip_bit(path, bit):
    with path.open("r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ (1 << bit % 8)]))


def looks_finished(output):
    """Whether a loader would find anything to open."""
    marks = ("config.json", "zarr.json", "model*.safetensors", "streamq-manifest.json")
    return any(list(output.glob(mark)) for mark in marks)


def fill_disk(monkeypatch, code=errno.ENOSPC):
    """From now on, no data can be written to a file."""

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "pwrite", refuse)
