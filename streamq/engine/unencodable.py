"""Tells the user where a value lies that cannot be stored, why, and what to do."""

import math

from streamq.checkpoints.cuts import Cut
from streamq.checkpoints.packings.packing import stored_parts
from streamq.codecs.codec import Codec, UnencodableError, VanishingError
from streamq.containers.folder import Folder
from streamq.errors import InputError


def explain(
    fault: UnencodableError, source: Folder, cut: Cut, codec: Codec, replacing: bool
) -> InputError:
    found = (
        f"{source.locate(cut.stored.file)}: {cut.stored.name} holds {fault.value:g} at "
        f"{cut.position(fault.index)}"
    )
    if math.isfinite(fault.value):
        return InputError(
            f"{found}, {_out_of_range(fault, codec)}. Give this tensor another codec with --rule, "
            "and add --restart."
        )
    if scales := stored_parts(cut.stored)[1:]:  # They may lie in another file, and be at fault.
        found += ", as decoded with " + " and ".join(f"{s.name} of {s.file}" for s in scales)
    other_way = (
        "--replace-non-finite has no way to store zero there."
        if replacing
        else "Or make such values zero: start again (--restart) with --replace-non-finite."
    )
    return InputError(
        f"{found}. The checkpoint is damaged, or its training diverged. Replace the file with a "
        f"good copy, then run the same command again. {other_way}"
    )


def _out_of_range(fault: UnencodableError, codec: Codec) -> str:
    if not isinstance(fault, VanishingError):
        return f"too large for {'the scales of ' * codec.quantizes}{codec.name}"
    beside = " beside a huge value in this tensor or in one that the runtime joins with it"
    return (
        f"too small for the scales of {codec.name}{beside * codec.has_global_scale}, which would "
        "turn its group and others to zeros"
    )
