"""Byte counts as people type and read them."""

import re
from fractions import Fraction

from streamq.errors import InputError

MiB = 2**20
GiB = 2**30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?)(b?)|b?)", re.IGNORECASE)


def parse_size(size: int | str, option: str) -> int:
    """GB is decimal. GiB and a bare G are binary, as in SLURM, Docker and `free`."""
    match = _SIZE.fullmatch(str(size).strip())
    count = 0
    if match:
        number, prefix, binary, suffix = match.groups()
        base = 1000 if suffix and not binary else 1024
        count = int(Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
    if count <= 0:
        raise InputError(f"{option} {size!r} is not a size. Write it like 512MiB, 2GB or 1.5G.")
    return count


def format_size(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.{2 if power > 2 else 1}f} {unit}"
    return f"{count:.0f} B"
