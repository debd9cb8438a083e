"""Defaults that the command line shows. This imports nothing, so that --help stays quick."""

TARGET = "mlx"
BITS = 4
GROUP_SIZE = 64
METHOD = "auto"
METHODS = {  # Each is the name of a module in methods/.
    "rtn": "the format's reference rounding, fastest",
    "search": "less loss at the same size",
    "gptq": "error feedback, from a pass over text",
    "tune": "gradient descent on text, slowest",
}
SHARD_SIZE = "5GiB"
ITERS = 200
CONTEXT = 512
CALIBRATION_TOKENS = 16384
FEEDBACK_TOKENS = 65536
EVALUATION_TOKENS = 8192
