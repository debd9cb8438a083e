"""Quantize language models larger than RAM: out of core, resumable and fast."""

from typing import TYPE_CHECKING

from streamq.errors import InputError, StreamqError
from streamq.results import (
    Calibration,
    Evaluation,
    Inspection,
    JobResult,
    PlanSummary,
    RecipeText,
    ReleaseResult,
    Report,
    Status,
    Verification,
)
from streamq.version import __version__

if TYPE_CHECKING:
    from streamq.api import (
        calibrate,
        dequantize,
        evaluate,
        export,
        inspect,
        open,
        plan,
        quantize,
        recipe,
        release,
        report,
        status,
        verify,
    )

__all__ = [
    "Calibration",
    "Evaluation",
    "InputError",
    "Inspection",
    "JobResult",
    "PlanSummary",
    "RecipeText",
    "ReleaseResult",
    "Report",
    "Status",
    "StreamqError",
    "Verification",
    "__version__",
    "calibrate",
    "dequantize",
    "evaluate",
    "export",
    "inspect",
    "open",
    "plan",
    "quantize",
    "recipe",
    "release",
    "report",
    "status",
    "verify",
]


def __getattr__(name: str) -> object:
    # numpy and Dask load on first use, which keeps `streamq --help` quick.
    if name in __all__:
        from streamq import api

        return getattr(api, name)
    raise AttributeError(f"module 'streamq' has no attribute {name!r}")
