"""Makes a packed tensor of codes and scales, once their shapes and dtypes are seen to agree."""

import math

from streamq.checkpoints.packings.fp8_blocks import EXPONENT_DTYPES, Fp8Blocks
from streamq.checkpoints.packings.grouped import NVFP4_GROUP, Grouped, Nvfp4, SymmetricIntegers
from streamq.checkpoints.packings.packing import PackedTensor, packed
from streamq.codecs import CODECS
from streamq.containers.dtypes import QUANTIZABLE, Shape, byte_size
from streamq.containers.safetensors_file import StoredTensor

Tensors = dict[str, StoredTensor]

_SCALE_DTYPES = {"mxfp4": EXPONENT_DTYPES, "mxfp8": EXPONENT_DTYPES, "nvfp4": ("F8_E4M3", "U8")}


class UnreadableError(Exception):
    pass


def mismatched(wanted: str, *parts: StoredTensor) -> UnreadableError:
    found = ", ".join(f"{part.name} {part.dtype} {list(part.shape)}" for part in parts)
    return UnreadableError(f"these do not make {wanted}: {found}")


def grouped_tensor(name: str, shape: Shape, packing: Grouped, *parts: StoredTensor) -> PackedTensor:
    if len(shape) < 2 or not math.prod(shape):
        raise UnreadableError(f"{parts[0].name} is not a matrix")
    tensor, codec = packed(name, shape, packing, *parts), CODECS[packing.codec]
    expected = codec.parts(packing.repacked_dtype(tensor), shape)
    wanted = 2 if isinstance(packing, SymmetricIntegers) else len(expected)
    if (
        shape[-1] % codec.block
        or len(parts) != wanted
        or parts[0].size != byte_size(expected[0].dtype, expected[0].shape)
        or any(p.shape != expected[1].shape or p.dtype != parts[1].dtype for p in parts[1:])
        or parts[1].dtype not in _SCALE_DTYPES.get(codec.name, QUANTIZABLE)
    ):
        raise mismatched(f"a {codec.name} tensor", *parts)
    return tensor


def with_columns(codes: StoredTensor, bits: int) -> Shape:
    if not codes.shape:
        return ()
    return (*codes.shape[:-1], byte_size(codes.dtype, codes.shape[-1:]) * 8 // bits)


def fp4_tensor(name: str, codes: StoredTensor, scales: StoredTensor) -> PackedTensor:
    if scales.dtype not in EXPONENT_DTYPES:
        raise UnreadableError(f"{scales.name} is {scales.dtype}, and only MXFP4's E8M0 is read")
    return grouped_tensor(name, with_columns(codes, 4), Grouped("mxfp4"), codes, scales)


def nvfp4_tensor(
    name: str, packing: Nvfp4, codes: StoredTensor, scales: StoredTensor, whole: StoredTensor
) -> PackedTensor:
    shape = with_columns(codes, 4)
    if (
        len(shape) < 2
        or not codes.size
        or codes.dtype != "U8"
        or shape[-1] % NVFP4_GROUP
        or (scales.dtype, scales.shape) != ("F8_E4M3", (*shape[:-1], shape[-1] // NVFP4_GROUP))
        or whole.dtype not in QUANTIZABLE
        or math.prod(whole.shape) != 1
    ):
        raise mismatched("an NVFP4 tensor", codes, scales, whole)
    return packed(name, shape, packing, codes, scales, whole)


def fp8_tensor(
    codes: StoredTensor, scales: StoredTensor, size: object, powers_of_two: bool
) -> PackedTensor:
    if len(codes.shape) < 2 or not codes.size:
        raise UnreadableError(f"{codes.name} is not a matrix")
    matrices, count = math.prod(codes.shape[:-2]), math.prod(scales.shape)
    if size is None:  # One scale for each matrix, or one for each row.
        size = [codes.shape[-2] if count == matrices else 1, codes.shape[-1]]
    if not (
        isinstance(size, list) and len(size) == 2 and all(type(n) is int and n > 0 for n in size)
    ):
        raise UnreadableError(f"the block size {size!r:.40} is not two positive numbers")
    rows, columns = map(min, size, codes.shape[-2:])
    packing = Fp8Blocks(rows, columns, powers_of_two or scales.dtype in EXPONENT_DTYPES)
    expected = packing.scale_shape(codes.shape)
    fits = [n for n in scales.shape if n != 1] == [n for n in expected if n != 1]
    if not fits or scales.dtype not in (*QUANTIZABLE, *EXPONENT_DTYPES):
        raise UnreadableError(
            f"{scales.name} is {scales.dtype} {list(scales.shape)}, but blocks of {size} over "
            f"{list(codes.shape)} need scales of {list(expected)}"
        )
    return packed(codes.name, codes.shape, packing, codes, scales)
