"""The public functions, and the only wiring. docs/api.md is their manual."""

from streamq.api.audit import inspect, open, status, verify
from streamq.api.exports import export
from streamq.api.jobs import dequantize, plan, quantize
from streamq.api.plans import presets, recipe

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
