"""Cuts a tensor that holds all of a layer's experts into the matrices of single experts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from streamq.containers.dtypes import Shape
from streamq.containers.safetensors_file import StoredTensor

_STACK = re.compile(
    r"(.*)\.(?:experts\.(gate_up_proj|gate_proj|up_proj|down_proj)(_blocks|_bias|\.weight)?"
    r"|(input_linear|output_linear)\.weight|(?<=\.moe\.)(gate_proj|up_proj|down_proj)\.weight)"
)
_GRANITE = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
NUMBERED_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_TRANSPOSED = ("llama4", "gpt_oss", "qwen3_vl_moe")  # They store each expert as [in, out].


class Slice(NamedTuple):
    name: str
    expert: int
    shape: Shape
    start: int
    strides: Shape | None


def is_stack(stored: StoredTensor) -> bool:
    dimensions = 2 if stored.name.endswith("_bias") else 3
    return len(stored.shape) == dimensions and bool(_STACK.fullmatch(stored.name))


def slices(
    stored: StoredTensor, model_type: str, hidden: object, numbered: bool
) -> list[Slice] | None:
    """None if the shape does not show the layout. `numbered` asks for the names w1, w2 and w3."""
    match = _STACK.fullmatch(stored.name)
    assert match
    kind = match[2] or match[5] or _GRANITE[match[4]]
    names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    is_bias = match[3] == "_bias"
    experts, rows, columns = (*stored.shape, 1) if is_bias else stored.shape
    transposed = False
    if not is_bias:
        as_linear, as_transposed = (rows, columns) if kind == "down_proj" else (columns, rows)
        if hidden not in (rows, columns):
            return None
        expected = model_type.startswith(_TRANSPOSED) and match[3] != "_blocks"
        transposed = expected if as_linear == as_transposed else as_transposed == hidden
    if transposed:
        rows, columns = columns, rows
    if rows % len(names):
        return None
    row_step, column_step = (1, rows) if transposed else (columns, 1)
    each = rows // len(names)

    # gpt-oss interleaves gate and up, but is halved like the rest: its loader joins the outputs of
    # the halves again before it tells the two apart.
    def cut() -> Iterator[Slice]:
        for expert in range(experts):
            for half, name in enumerate(names):
                module = f"{match[1]}.experts.{expert}.{NUMBERED_NAMES[name] if numbered else name}"
                yield Slice(
                    f"{module}.{'bias' if is_bias else 'weight'}",
                    expert,
                    (each,) if is_bias else (each, columns),
                    expert * rows * columns + half * row_step * each,
                    (row_step, column_step) if transposed else None,
                )

    return list(cut())
