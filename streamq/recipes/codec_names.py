"""The ways in which recipes spell a codec."""

import re

from streamq import defaults
from streamq.codecs import CODECS
from streamq.codecs.affine import GROUP_SIZES, WIDTHS
from streamq.codecs.copy import COPY
from streamq.codecs.ggml import GGML_CODECS
from streamq.codecs.microscaled import MODES
from streamq.recipes.recipe import BadRecipeError
from streamq.recipes.schemes import SCHEMES

_AFFINE = re.compile(r"(?:affine-)?([0-9]{1,2})(?:-g([0-9]{1,3}))?")


def codec_named(spelling: object) -> str:
    text = str(spelling).strip().lower()
    if match := _AFFINE.fullmatch(text):
        return codec_of("affine", int(match[1]), match[2] and int(match[2]))
    if text not in CODECS and text.upper() in SCHEMES:  # MLX's modes are left to the target.
        return SCHEMES[text.upper()]
    if text not in CODECS and text.upper() in GGML_CODECS:
        return GGML_CODECS[text.upper()].name
    if text not in CODECS:
        raise _no_codec(f"{spelling!r:.60}")
    return text


def codec_of(mode: object, bits: object, group_size: object) -> str:
    """From MLX's three parameters, of which a float mode needs only the first."""
    mode = str(mode).lower()
    if mode in MODES and bits in (None, MODES[mode][0]) and group_size in (None, MODES[mode][1]):
        return mode
    if mode == "affine" and bits == 16:
        return COPY.name
    name = f"{mode}-{bits}-g{defaults.GROUP_SIZE if group_size is None else group_size}"
    if name not in CODECS:
        raise _no_codec(f"{mode:.20} with {bits!r:.20} bits in groups of {group_size!r:.20}")
    return name


def _no_codec(what: str) -> BadRecipeError:
    return BadRecipeError(
        f"{what} is not a codec. Use affine-BITS-gSIZE (bits {', '.join(map(str, WIDTHS))}; size "
        f"{', '.join(map(str, GROUP_SIZES))}), {', '.join(MODES)}, {COPY.name}, for GGUF a "
        "type such as Q4_K, or for compressed-tensors a scheme such as W4A16"
    )
