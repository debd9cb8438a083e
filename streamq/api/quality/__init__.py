"""`calibrate` and `eval`. They need the `quality` extra, which is imported only when they run."""

from streamq.api.quality.calibration import calibrate
from streamq.api.quality.evaluation import evaluate, quality_of, reference_pass

__all__ = ["calibrate", "evaluate", "quality_of", "reference_pass"]
