"""Makes vLLM's CUDA wheel believe in an H100, so that it picks the classes and kernels for one.

Only what a forward pass would need is replaced. No model class or weight loader is touched.
"""

import gc
import importlib.abc
import importlib.machinery
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

# The wheel's compiled parts, and packages that only process images, launch kernels or sample.
_ABSENT = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._flashkda_C",
    "vllm.vllm_flash_attn",
    "cuda",
    "cutlass",
    "quack",
    "torchvision",
    "xgrammar",
)


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(name == each or name.startswith(f"{each}.") for each in _ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(name=name)

        module.__getattr__ = anything


def pretend_h100():
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    gc.disable()
    import transformers.utils  # noqa: F401  It has to see that torchvision is missing.

    sys.meta_path.insert(0, _Absent())
    torch.cuda.Event = torch.cuda.Stream = torch.Event = MagicMock
    torch.accelerator.current_device_index = torch.accelerator.empty_cache = lambda: 0
    _stub_operators()
    _use_platform()
    _stub_triton()
    _import_shared_parts()


def _use_platform():
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Attention

    def always(value):
        return classmethod(lambda *_, **__: value)

    class H100(CudaPlatformBase):
        device_type, dist_backend = "cpu", "gloo"
        get_device_capability = always(DeviceCapability(9, 0))
        get_device_name = always("NVIDIA H100")
        get_device_total_memory = always(80 * 2**30)
        num_compute_units = always(132)
        device_count = always(1)
        is_pin_memory_available = is_integrated_gpu = always(False)
        get_vit_attn_backend = always(Attention.TORCH_SDPA)

        @classmethod
        def get_attn_backend_cls(cls, backend, attn_selector_config, **_):
            wanted = attn_selector_config
            latent = Attention.FLASHMLA_SPARSE if wanted.use_sparse else Attention.TRITON_MLA
            return (latent if wanted.use_mla else Attention.TRITON_ATTN).get_path()

    platforms._current_platform = H100()


def _stub_operators():
    class Stubbed(type(torch.ops._C)):
        def __getattr__(self, name):
            return super().__getattr__(name) if name.startswith("__") else MagicMock(name=name)

    torch.ops._C.__class__ = Stubbed
    torch.ops._flashkda_C.get_workspace_size = lambda *_: 0
    torch.library.register_fake = lambda *_, **__: lambda function: function


def _stub_triton():
    """vLLM has a placeholder of its own, which lacks what Mamba's kernels read on import."""
    from vllm.triton_utils import triton

    triton.Config = lambda kwargs, **_: SimpleNamespace(kwargs=kwargs, num_stages=1)


def _import_shared_parts():
    import vllm.model_executor.model_loader.utils
    import vllm.model_executor.models.qwen3_moe  # noqa: F401
    from vllm.config import model
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models import registry
    from vllm.utils import deep_gemm
    from vllm.v1.worker.workspace import init_workspace_manager

    get_quantization_config("compressed-tensors")
    init_workspace_manager(torch.device("cpu"))
    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would see no GPU.
    model.processor_has_attr = lambda *_, **__: False
    sparse_attn_indexer.has_deep_gemm = deep_gemm.has_deep_gemm = lambda: True
