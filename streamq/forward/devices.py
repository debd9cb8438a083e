"""Runs a layer on a GPU where torch has one, and multiplies in BF16 where that is faster."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from streamq.forward.layer import Call
from streamq.forward.patches import holding
from streamq.sizes import MiB

CPU = torch.device("cpu")
FLOAT32_PRODUCTS = "STREAMQ_FLOAT32_PRODUCTS"
GPU_LIBRARIES = 1024 * MiB  # What the driver and its kernels take of the host's memory.


def best_device() -> torch.device:
    gpu = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return gpu or CPU


def multiplies_bf16(device: torch.device) -> bool:
    if device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def use_fast_products(device: torch.device) -> None:
    """In all threads, factors are rounded to BF16, or TF32 on a GPU. Sums stay float32."""
    if multiplies_bf16(device) and not os.environ.get(FLOAT32_PRODUCTS):
        torch.set_float32_matmul_precision("medium" if device == CPU else "high")


@contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    use_fast_products(device)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """For this thread, and for those that first use torch meanwhile."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def buffers_on(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Those that no checkpoint holds, such as a rope's frequencies."""
    with ExitStack() as stack:
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                if not buffer.is_meta:
                    stack.enter_context(holding(part, name, buffer.to(device)))
        yield


def moved(call: Call, device: torch.device) -> Call:
    """An argument that is there already is not copied: layers may fill it for each other."""

    def move(argument: object) -> object:
        tensors = (each for each in tree_leaves(argument) if isinstance(each, Tensor))
        if all(tensor.device.type == device.type for tensor in tensors):
            return argument
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), argument)

    return Call(tuple(map(move, call.args)), {key: move(own) for key, own in call.kwargs.items()})
