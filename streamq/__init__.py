"""Quantize language models larger than RAM: out of core, resumable and fast."""

from typing import TYPE_CHECKING

from streamq.errors import InputError, StreamqError
from streamq.results import JobResult, PlanSummary, Verification
from streamq.version import __version__

if TYPE_CHECKING:
    from streamq.api import dequantize, export, open, plan, quantize, verify

__all__ = [
    "InputError",
    "JobResult",
    "PlanSummary",
    "StreamqError",
    "Verification",
    "__version__",
    "dequantize",
    "export",
    "open",
    "plan",
    "quantize",
    "verify",
]


def __getattr__(name: str) -> object:
    # numpy and Dask load on first use, which keeps `streamq --help` quick.
    if name in __all__:
        from streamq import api

        return getattr(api, name)
    raise AttributeError(f"module 'streamq' has no attribute {name!r}")
