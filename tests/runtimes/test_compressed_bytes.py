"""The compressed-tensors codecs against that library's and auto-round's own arithmetic."""

import functools

import numpy as np
import pytest
from support.compressed import bound
from support.numbers import awkward_rows, encode, rows_for
from support.searches import heavy_tailed

from streamq.containers.dtypes import numpy_dtype

torch = pytest.importorskip("torch")
compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")
helpers = pytest.importorskip("compressed_tensors.quantization.utils")

TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
}
# The library's preset and format, and the group size where it is not the preset's.
PEERS = {
    "ct-int4-g128": ("W4A16", "pack-quantized", None),
    "ct-int8-g64": ("W8A16", "pack-quantized", 64),
    "ct-int4-g32-asym": ("W4A16_ASYM", "pack-quantized", 32),
    "ct-int8-g128-asym": ("W8A16", "pack-quantized", None),
    "ct-int8-channel-a8": ("W8A8", "int-quantized", None),
    "ct-fp8-tensor-a8": ("FP8", "float-quantized", None),
    "ct-fp8-channel": ("FP8_DYNAMIC", "float-quantized", None),
    "ct-fp8-block": ("FP8_BLOCK", "float-quantized", None),
    "ct-nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", None),
    "ct-mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", None),
    "ct-mxfp8": ("MXFP8A16", "mxfp8-quantized", None),
}
# Each case compiles kernels, so the dtypes take turns.
CASES = [
    *((name, "BF16") for name in PEERS if name not in ("ct-int8-g64", "ct-int8-g128-asym")),
    *((name, "F16") for name in ("ct-int8-g128-asym", "ct-fp8-channel", "ct-nvfp4")),
    *((name, "F32") for name in ("ct-int8-g64", "ct-fp8-block", "ct-mxfp8")),
]


@functools.cache
def weights(kind):
    """Row counts that fill neither a word of zero points nor a block."""
    if kind == "gaussian":
        return 0.02 * np.random.default_rng(0).standard_normal((203, 384), np.float32)
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with safe_open(path, "pt") as file:
        return file.get_tensor("model.layers.11.mlp.down_proj.weight")[:571].float().numpy()


def as_torch(data, dtype, shape):
    return torch.from_numpy(data.ravel().view(np.uint8).copy()).view(TYPES[dtype]).reshape(shape)


def library(name):
    preset, form, group_size = PEERS[name]
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.symmetric = not name.endswith("asym")
    if group_size:
        scheme.weights.group_size = group_size
    return compressors.BaseCompressor.get_value_from_registry(form), scheme


def by_library(name, weight):
    compressor, scheme = library(name)
    args, (rows, columns) = scheme.weights, weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -rows % height))
    blocks = padded.reshape(-1, height, columns // width, width)
    state = {"weight": weight}
    if args.strategy == "tensor":
        state["weight_scale"] = helpers.calculate_qparams(weight.min(), weight.max(), args)[0]
        return compressor.compress(state, scheme)
    if name == "ct-nvfp4":
        state["weight_global_scale"] = helpers.generate_gparam(weight.min(), weight.max())
    state["weight_scale"], zero_point = helpers.calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale")
    )
    if not args.symmetric:
        state["weight_zero_point"] = zero_point
    return compressor.compress(state, scheme)


def by_streamq(name, values, dtype, importance=None):
    """The tensors of a checkpoint, and the values that streamq takes them for."""
    codec, global_scale = bound(name, values, dtype)
    if importance is None:
        parts, _ = encode(codec, values, dtype)
    else:
        parts, _ = encode(codec, values, dtype, importance)
    state = {
        f"weight_{part.suffix}".rstrip("_"): as_torch(data, part.dtype, part.shape)
        for part, data in zip(codec.parts(dtype, values.shape), parts, strict=True)
    }
    if codec.kind == "int":
        state["weight_shape"] = torch.tensor(values.shape)
    if codec.kind == "fp8-tensor":
        state["weight_scale"] = torch.tensor([global_scale], dtype=TYPES[dtype])
    elif global_scale:
        state["weight_global_scale"] = torch.tensor([global_scale])
    return state, torch.from_numpy(codec.decode(parts, dtype).reshape(values.shape))


def decoded_by_library(name, state):
    compressor, scheme = library(name)
    return compressor.decompress(state, scheme)["weight"]


def forms(state):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in state.items()}


def assert_same_bytes(ours, theirs):
    assert forms(ours) == forms(theirs)
    for name, tensor in ours.items():
        expected = theirs[name].contiguous().view(torch.uint8)
        np.testing.assert_array_equal(tensor.view(torch.uint8), expected, name)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_the_library_decodes_our_tensors_as_we_do(name, dtype):
    for values in (rows_for(name, dtype), weights("gaussian").astype(numpy_dtype(dtype))):
        state, ours = by_streamq(name, values, dtype)
        theirs = decoded_by_library(name, state)
        assert torch.equal(ours.to(theirs.dtype), theirs)


@pytest.mark.parametrize("kind", ["gaussian", "real"])
@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if "mx" not in case[0]])
def test_the_error_is_no_worse_than_the_librarys(name, dtype, kind):
    values = weights(kind).astype(numpy_dtype(dtype))
    weight = as_torch(values, dtype, values.shape)
    ours, theirs = by_streamq(name, values, dtype)[0], by_library(name, weight)
    assert forms(ours) == forms(theirs)
    errors = [
        float((decoded_by_library(name, state).double() - weight.double()).square().sum())
        for state in (ours, theirs)
    ]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("name", ["ct-int4-g128", "ct-int4-g32-asym", "ct-nvfp4", "ct-mxfp4"])
def test_the_library_decodes_a_search_to_less_weighted_error_than_its_own(name):
    values, importance = weights("gaussian").astype(numpy_dtype("BF16")), heavy_tailed(384)
    weight = as_torch(values, "BF16", values.shape)
    state, ours = by_streamq(name, values, "BF16", importance)
    searched, plain = (decoded_by_library(name, each) for each in (state, by_library(name, weight)))
    assert torch.equal(ours.to(searched.dtype), searched)
    assert (state["weight_scale"].float() > 0).all()
    errors = [(each.float() - weight).square().numpy() @ importance for each in (searched, plain)]
    assert errors[0].sum() < (0.95 if "mx" in name else 0.9) * errors[1].sum()


def mx_samples(dtype):
    for kind in ("gaussian", "real"):
        yield weights(kind).astype(numpy_dtype(dtype))
    yield awkward_rows(dtype)


@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if "mx" in case[0]])
def test_mx_bytes_are_the_librarys(name, dtype):
    for values in mx_samples(dtype):
        theirs = by_library(name, as_torch(values, dtype, values.shape))
        assert_same_bytes(by_streamq(name, values, dtype)[0], theirs)


@pytest.mark.parametrize(("bits", "dtype"), [(4, "BF16"), (8, "BF16")])
def test_mx_bytes_are_auto_rounds(bits, dtype):
    model_free = pytest.importorskip("auto_round.utils.model_free_utils")
    for values in mx_samples(dtype):
        weight = as_torch(values, dtype, values.shape)
        theirs = model_free._quantize_weight_mxfp(
            weight, "layer", bits, 32, "mx_fp", disable_opt_rtn=True
        )
        theirs = {name.removeprefix("layer."): tensor for name, tensor in theirs.items()}
        assert_same_bytes(by_streamq(f"ar-mxfp{bits}", values, dtype)[0], theirs)
