"""Some rows of every kind of matrix in a real model, from early, middle and late layers."""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from streamq.containers.dtypes import numpy_dtype

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = (0, 11, 23)
KINDS = (
    *(f"self_attn.{letter}_proj" for letter in "qkvo"),
    *(f"block_sparse_moe.{side}_linear" for side in ("input", "output")),
)


def granite_samples(rows):
    """For each kind, BF16 matrices of `rows` rows spread over a tensor."""
    names = {kind: [f"model.layers.{n}.{kind}.weight" for n in LAYERS] for kind in KINDS}
    names["embed_tokens"] = ["model.embed_tokens.weight"]
    numpy_dtype("BF16")  # Teaches numpy the name.
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
        return {
            kind: [_spread(file.get_tensor(name), rows) for name in some]
            for kind, some in names.items()
        }


def _spread(tensor, rows):
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix[np.linspace(0, len(matrix) - 1, rows).astype(int)]
