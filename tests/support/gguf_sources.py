"""Small models and importance matrices for GGUF jobs, and the gguf package's view of a file."""

import numpy as np
import pytest
from generate_checkpoint import generate

from streamq.containers.ggml_types import TYPE_IDS
from streamq.containers.gguf_file import lay_out
from streamq.containers.gguf_values import string, u32
from support.tokenizer_files import write_byte_bpe

gguf = pytest.importorskip("gguf")


def gguf_ready(folder, family="qwen3_moe", **sizes):
    usual = {"layers": 2, "experts": 3, "hidden": 256, "width": 256, "vocabulary": 512}
    usual |= {"norm_topk_prob": True}  # llama.cpp has no other routing.
    generate(folder, family, **usual | sizes)
    write_byte_bpe(folder)
    return folder


def tensors_in(*files):
    return {tensor.name: tensor for file in files for tensor in gguf.GGUFReader(file).tensors}


def decoded(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tuple(tensor.shape[::-1]))


def write_imatrix(path, model, seed=0, unrouted=()):
    """Heavy-tailed importance for a GGUF model's layers, different for each expert."""
    random, writer, found = np.random.default_rng(seed), gguf.GGUFWriter(path, ""), {}
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, tensor in tensors_in(model).items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            experts = int(tensor.shape[2]) if len(tensor.shape) > 2 else 1
            found[name] = random.lognormal(0, 3, (experts, int(tensor.shape[0]))).astype(np.float32)
            counts = np.ones((experts, 1), np.float32)
            counts[list(unrouted) if experts > 1 else []] = 0
            writer.add_tensor(f"{name}.in_sum2", found[name] * counts)
            writer.add_tensor(f"{name}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return found


def write_hollow(path, architecture, tensors, **counts):
    """A GGUF model of zeros. `tensors` maps a name to its type's name and its shape."""
    keys = {"general.architecture": string(architecture)}
    keys |= {f"{architecture}.{key.replace('__', '.')}": u32(n) for key, n in counts.items()}
    listed = [(name, TYPE_IDS[kind], shape) for name, (kind, shape) in tensors.items()]
    header, _, size = lay_out(keys, listed)
    with path.open("wb") as stream:
        stream.write(header)
        stream.truncate(size)
    return path
