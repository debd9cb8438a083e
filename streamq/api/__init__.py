"""The public functions, and the only wiring. docs/reference/api.md is their manual."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamq.api.audit import inspect, open, status, verify
    from streamq.api.jobs import dequantize, export, plan, presets, quantize, recipe

_AUDIT = ("inspect", "open", "status", "verify")
__all__ = [
    "dequantize",
    "export",
    "inspect",
    "open",
    "plan",
    "presets",
    "quantize",
    "recipe",
    "status",
    "verify",
]


def __getattr__(name: str) -> object:
    """A command loads only its own module, since start-up is a good part of a small job."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "audit" if name in _AUDIT else "jobs"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
