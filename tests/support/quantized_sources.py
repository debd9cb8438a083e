"""Writes quantized checkpoints with numpy alone, together with the values that they hold."""

import json

import ml_dtypes
import numpy as np

from support.files import INDEX, edit_json, load_tensors

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
_NAMES = {"float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0", "bfloat16": "BF16"}
INT4_SCHEME = {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": True}


def save(tensors, path):
    header, end = {}, 0
    for name, array in tensors.items():
        kind = _NAMES.get(array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}")
        header[name] = {
            "dtype": kind,
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    text = json.dumps(header).encode() + b" " * (len(json.dumps(header)) % 2 == 0)  # Misaligned.
    data = b"".join(array.tobytes() for array in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _spread(scales, block, shape):
    full = scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)
    return full[..., : shape[-2], : shape[-1]]


def _fp8(random, name, shape, block, scale_name, draw_scales):
    codes = (60 * random.standard_normal(shape)).clip(-448, 448).astype(E4M3)
    scales = draw_scales((*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])))
    return {name: codes, scale_name: scales}, codes.astype(np.float32) * _spread(
        scales, block, shape
    )


def _nibbles(random, shape):
    codes = random.integers(0, 16, shape, np.uint8)
    return codes, codes[..., ::2] | (codes[..., 1::2] << 4)


def _fp4(random, shape):
    codes, packed = _nibbles(random, shape)
    exponents = random.integers(120, 124, (*shape[:-1], shape[-1] // 32), np.uint8)
    return packed, exponents, E2M1[codes] * _spread(exponents.view(E8M0), (1, 32), shape)


def deepseek_v3(random, name, shape):
    def draw(size):
        return random.uniform(5e-4, 2e-3, size).astype(np.float32)

    return _fp8(random, name, shape, (128, 128), f"{name}_scale_inv", draw)


def deepseek_v32(random, name, shape):
    def draw(size):
        return (2.0 ** random.integers(-12, -8, size)).astype(np.float32)

    return _fp8(random, name, shape, (48, 64), f"{name}_scale_inv", draw)


def deepseek_v4(random, name, shape):
    scale = name.removesuffix(".weight") + ".scale"
    if "experts" in name:
        packed, exponents, values = _fp4(random, shape)
        return {name: packed.view(np.int8), scale: exponents.view(E8M0)}, values

    def draw(size):
        return random.integers(115, 119, size, np.uint8).view(E8M0)

    return _fp8(random, name, shape, (128, 128), scale, draw)


def fp8_channels(random, name, shape):
    def draw(size):
        return random.uniform(5e-4, 2e-3, size).astype(ml_dtypes.bfloat16)

    return _fp8(random, name, shape, (1, shape[-1]), f"{name}_scale", draw)


def kimi_int4(random, name, shape):
    codes, packed = _nibbles(random, shape)
    scales = random.uniform(0.01, 0.03, (*shape[:-1], shape[-1] // 32)).astype(ml_dtypes.bfloat16)
    stored = {"packed": packed.view(np.int32), "scale": scales, "shape": np.array(shape)}
    values = (codes.astype(np.float32) - 8) * _spread(scales, (1, 32), shape)
    return {f"{name}_{part}": array for part, array in stored.items()}, values


def gpt_oss(random, name, shape):
    packed, exponents, values = _fp4(random, shape)
    return {
        f"{name}_blocks": packed.reshape(*shape[:-1], -1, 16),
        f"{name}_scales": exponents,
    }, values


def compressed_config(scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


BLOCKS = {
    deepseek_v3: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    deepseek_v32: {"quant_method": "fp8", "weight_block_size": [48, 64], "scale_fmt": "ue8m0"},
    deepseek_v4: {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"},
    fp8_channels: compressed_config({"type": "float", "num_bits": 8, "strategy": "channel"}),
    kimi_int4: compressed_config(INT4_SCHEME),
    gpt_oss: {"quant_method": "mxfp4"},
}


def requantized(folder, packer, chosen=lambda name: "_proj" in name):
    """Rewrites a model with its codes in one shard and its scales in another.

    Returns each tensor's exact values, as float32.
    """
    random, exact, shards = np.random.default_rng(0), {}, ({}, {})
    for name, array in load_tensors(folder).items():
        stored, exact[name] = {name: array}, array.astype(np.float32)
        if array.ndim > 1 and chosen(name):
            stored, exact[name] = packer(random, name, array.shape)
        for number, key in enumerate(stored):
            shards[number > 0][key] = stored[key]
    for file in [*folder.glob("*.safetensors"), *folder.glob(INDEX)]:
        file.unlink()
    for number, tensors in enumerate(shards, 1):
        save(tensors, folder / f"model-0000{number}-of-00002.safetensors")
    edit_json(
        folder / "config.json", lambda config: config.update(quantization_config=BLOCKS[packer])
    )
    return exact
