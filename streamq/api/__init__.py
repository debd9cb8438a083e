"""The public functions, and the only wiring. docs/reference/api.md is their manual."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamq.api.audit import inspect, open, status, verify
    from streamq.api.jobs import dequantize, export, plan, presets, quantize, recipe
    from streamq.api.quality import calibrate, evaluate
    from streamq.api.releasing import release
    from streamq.api.reporting import report

_MODULES = {
    **dict.fromkeys(("inspect", "open", "status", "verify"), "audit"),
    **dict.fromkeys(("calibrate", "evaluate"), "quality"),
    "release": "releasing",
    "report": "reporting",
}
__all__ = [
    "calibrate",
    "dequantize",
    "evaluate",
    "export",
    "inspect",
    "open",
    "plan",
    "presets",
    "quantize",
    "recipe",
    "release",
    "report",
    "status",
    "verify",
]


def __getattr__(name: str) -> object:
    """A command loads only its own module, since start-up is a good part of a small job."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'jobs')}"), name)
