"""The forms in which makers store a weight, with no use of streamq's codecs.

Each form lists the tensors of a weight (`parts`), and draws them at random (`draw`). Drawing also
gives the values that they stand for, which have about the spread that was asked for.
"""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

_E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E2M1_SPREAD, _INT4_SPREAD, _FP8_SPREAD = 2.9, 4.3, 96


@dataclass(frozen=True)
class Fp8:
    """A scale for each square block, or for the whole tensor."""

    block: int | None
    scale: str = "weight_scale_inv"
    scale_dtype: str = "F32"
    powers_of_two: bool = False
    input_scale: str | None = None

    def parts(self, module, shape):
        grid = tuple(-(-size // self.block) for size in shape) if self.block else ()
        parts = {f"{module}.weight": ("F8_E4M3", shape)}
        parts[f"{module}.{self.scale}"] = (self.scale_dtype, grid)
        return parts | ({f"{module}.{self.input_scale}": ("F32", ())} if self.input_scale else {})

    def draw(self, random, shape, spread):
        noise = _FP8_SPREAD * random.standard_normal(shape, np.float32)
        codes = noise.clip(-448, 448).astype(float8_e4m3fn)
        _, grid = self.parts("", shape)[f".{self.scale}"]
        scales = _scales(random, grid, spread / _FP8_SPREAD, self.powers_of_two)
        wide = scales.repeat(self.block, 0).repeat(self.block, 1) if self.block else scales
        values = codes.astype(np.float32) * (wide[: shape[0], : shape[1]] if self.block else wide)
        return [codes, scales, *[np.float32(0.02)] * bool(self.input_scale)], values


@dataclass(frozen=True)
class Mxfp4:
    """Pairs of E2M1 codes, and a power of two for every 32."""

    codes: str = ".weight_packed"
    scales: str = ".weight_scale"
    dtypes: tuple[str, str] = ("U8", "U8")
    in_blocks: bool = False

    def parts(self, module, shape):
        *rows, columns = shape
        packed = (*rows, columns // 32, 16) if self.in_blocks else (*rows, columns // 2)
        return {
            module + self.codes: (self.dtypes[0], packed),
            module + self.scales: (self.dtypes[1], (*rows, columns // 32)),
        }

    def draw(self, random, shape, spread):
        codes = random.integers(0, 16, shape, np.uint8)
        scales = _scales(random, (*shape[:-1], shape[-1] // 32), spread / _E2M1_SPREAD, True)
        exponents = (np.log2(scales) + 127).astype(np.uint8)
        return [_pairs(codes), exponents], _E2M1[codes] * scales.repeat(32, -1)


class Nvfp4:
    """As NVIDIA's ModelOpt writes it."""

    def parts(self, module, shape):
        rows, columns = shape
        return {
            f"{module}.weight": ("U8", (rows, columns // 2)),
            f"{module}.weight_scale": ("F8_E4M3", (rows, columns // 16)),
            f"{module}.weight_scale_2": ("F32", ()),
            f"{module}.input_scale": ("F32", ()),
        }

    def draw(self, random, shape, spread):
        codes = random.integers(0, 16, shape, np.uint8)
        scales = _scales(random, (shape[0], shape[1] // 16), 128).astype(float8_e4m3fn)
        whole = np.float32(spread / _E2M1_SPREAD / 128)
        values = _E2M1[codes] * scales.astype(np.float32).repeat(16, -1) * whole
        return [_pairs(codes), scales, whole, np.float32(0.02)], values


class Int4:
    """compressed-tensors' symmetric groups of 32."""

    def parts(self, module, shape):
        rows, columns = shape
        return {
            f"{module}.weight_packed": ("I32", (rows, columns // 8)),
            f"{module}.weight_scale": ("BF16", (rows, columns // 32)),
            f"{module}.weight_shape": ("I32", (2,)),
        }

    def draw(self, random, shape, spread):
        codes = random.integers(1, 16, shape, np.uint8)
        scales = _scales(random, (shape[0], shape[1] // 32), spread / _INT4_SPREAD).astype(bfloat16)
        values = (codes - np.float32(8)) * scales.astype(np.float32).repeat(32, -1)
        return [_pairs(codes), scales, np.int32(shape)], values


def _scales(random, shape, typical, powers_of_two=False):
    exponents = np.log2(typical) + random.uniform(-0.75, 0.75, shape)
    return np.asarray(np.exp2(exponents.round() if powers_of_two else exponents), np.float32)


def _pairs(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def form_of(module, quantization, model_type):
    """How a checkpoint with this `quantization_config` stores a linear layer. None is plain."""
    is_expert = ".experts." in module
    match quantization.get("quant_method"):
        case "fp8" if model_type == "deepseek_v4":
            if is_expert:
                return Mxfp4(".weight", ".scale", ("I8", "F8_E8M0"))
            return Fp8(128, "scale", "F8_E8M0", powers_of_two=True)
        case "fp8" if not quantization["weight_block_size"]:
            return Fp8(None, input_scale="activation_scale")
        case "fp8":
            # DeepSeek's o_proj does not keep the config's promise of powers of two.
            promised = quantization.get("scale_fmt") == "ue8m0" and not module.endswith("o_proj")
            return Fp8(quantization["weight_block_size"][0], powers_of_two=promised)
        case "mxfp4" if is_expert:
            return Mxfp4("_blocks", "_scales", in_blocks=True)
        case "compressed-tensors" if is_expert:
            return Int4() if quantization["format"] == "pack-quantized" else Mxfp4()
        case "modelopt" if not module.startswith("mtp."):
            if "expert" in module:
                return Nvfp4()
            if quantization["quant_algo"] == "MIXED_PRECISION":
                return Fp8(None, "weight_scale", input_scale="input_scale")
    return None
