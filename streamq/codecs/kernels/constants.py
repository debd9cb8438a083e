"""The numbers that select a kernel's variant. This file must not import numba."""

BF16, F16, F32 = range(3)
KINDS = {"BF16": BF16, "F16": F16, "F32": F32}

STEP = 32  # Values handled at once. At any width, their codes fill whole words.
RUN = 16  # Values handled at once where a group can be shorter than a step.

# Grids: MLX's with a bias, and compressed-tensors' with a zero point, in the middle or stored.
BIASED, SYMMETRIC, ZERO_POINT = range(3)

# Importance is a sample or an estimate, so no column counts for nothing: each gains a share of its
# group's median, and a share of its group's greatest that float32 sums can still see.
MEDIAN_SHARE, LEAST_SHARE = 0.25, 2.0**-16
PAIR_LINES = 5  # See search/importance.py.

# A byte for each value: its type, and whether a block's scale follows from its peak or is given.
E4M3_FROM_PEAK, E4M3_GIVEN, INT8_FROM_PEAK = range(3)

# How a group's peak gives its scale. The powers of two are MLX's, compressed-tensors' and
# AutoRound's; only the first never clips.
POWER_ABOVE, POWER_NEAR, POWER_BELOW, E4M3_ALONE, E4M3_OVER_GLOBAL = range(5)

E4M3_LEVELS = 4  # Beside the families in ggml/geometry.py, for error feedback.
FEEDBACK_RUN = 256  # The most columns that its kernels round in one call.
