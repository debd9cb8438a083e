"""Rounds pieces of a matrix with feedback. Rows are independent, so each piece stands alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.codecs.feedback import joint_columns, rounder_for
from streamq.codecs.kernels.constants import FEEDBACK_RUN
from streamq.containers.dtypes import Bytes, Floats, narrow, widen
from streamq.containers.folder import Folder
from streamq.forward.parameters import as_tensor
from streamq.methods.gptq.hessian import Feedback, Hessian, feedback_from
from streamq.methods.gptq.matrices import Matrix, SourcePiece


def round_with_feedback(
    codec: Codec, data: Bytes, dtype: str, feedback: Feedback, shift: Tensor | None = None
) -> list[Bytes]:
    """The search sets the scales, and feedback the codes. `shift` is added to the values first."""
    values = as_tensor(widen(data, dtype)).view(-1, len(feedback.order))
    if shift is not None:
        values = values + shift
        data = narrow(values.numpy().ravel(), dtype)
    parts = codec.empty_parts(dtype, tuple(values.shape))
    codec.with_first_search().encode_weighted(data, dtype, parts, feedback.importance)
    searched = parts[0].copy()
    rounder = rounder_for(codec, parts, dtype, len(values), feedback.importance)
    lines = torch.zeros(values.shape[1], rounder.lanes)
    lines[:, : len(values)] = values.T.contiguous()[feedback.order]
    del values
    errors, shares = torch.empty_like(lines), feedback.shares
    for start in range(0, len(lines), FEEDBACK_RUN):
        run = slice(start, start + FEEDBACK_RUN)
        torch.addmm(lines[run], shares[run, :start], errors[:start], out=errors[run])
        own: Floats = shares[run, run].contiguous().numpy()
        rounder.round(feedback.order[run], lines[run].numpy(), own, errors[run].numpy())
    rounder.pack()
    if not errors.sum().isfinite():  # At the end of a float's range, not every code decodes.
        parts[0][:] = searched
    return parts


@dataclass(frozen=True)
class RoundPiece:
    source: Folder
    piece: SourcePiece
    feedback: Feedback
    shift: Tensor | None

    def __call__(self) -> list[Bytes]:
        encode = self.piece.encode
        data = encode.own([self.source.read(span) for span in self.piece.reads])
        rounded = partial(
            round_with_feedback,
            encode.bound_codec,
            dtype=encode.dtype,
            feedback=self.feedback,
            shift=self.shift,
        )
        return encode.on_values(self.source, data, rounded)[0]


def pieces_to_round(
    source: Folder, matrices: Sequence[Matrix], hessian: Hessian, shift: Tensor | None = None
) -> list[RoundPiece]:
    """Of matrices that have one input. A `shift` is for the first, laid out as the output is."""
    found: dict[object, Feedback] = {}
    tasks = []
    for matrix in matrices:
        joint = joint_columns(CODECS[matrix.pieces[0].encode.codec])
        places = matrix.weight.column_order
        if (kind := (joint, None if places is None else places.tobytes())) not in found:
            found[kind] = feedback_from(hessian, joint, places)
        for piece in matrix.pieces:
            own = None if shift is None else shift[piece.rows.start : piece.rows.stop]
            tasks.append(RoundPiece(source, piece, found[kind], own))
    return tasks
