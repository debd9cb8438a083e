"""The public functions, and the only wiring. docs/reference/api.md is their manual."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamq.api.audit import inspect, open, status, verify
    from streamq.api.exports import export
    from streamq.api.jobs import dequantize, plan, quantize
    from streamq.api.plans import presets, recipe

_MODULES = {
    "audit": ("inspect", "open", "status", "verify"),
    "exports": ("export",),
    "jobs": ("dequantize", "plan", "quantize"),
    "plans": ("presets", "recipe"),
}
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
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
