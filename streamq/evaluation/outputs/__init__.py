"""Any tool's quantized output, read as the weights of the model that it was made from."""

from streamq.evaluation.outputs.decoded import DecodedOutput
from streamq.evaluation.outputs.opening import open_output

__all__ = ["DecodedOutput", "open_output"]
