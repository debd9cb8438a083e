"""A forward pass through transformers' own classes that holds one layer at a time."""

from streamq.containers.locations import Location, is_url, local_path
from streamq.errors import InputError
from streamq.extras import require_quality


def check_requirements(text: Location | None) -> None:
    """Call it before importing the other files here, which need torch."""
    if text is not None and (is_url(text) or not local_path(text).exists()):
        raise InputError(f"{text}: no such file. Give --text a plain text file on this machine.")
    require_quality()
