"""Reads a model's config and index, however an editor saved them, within stated limits."""

import json
from typing import Any

from streamq.containers.folder import Folder, Span
from streamq.containers.limits import DEEPEST_JSON, nesting
from streamq.containers.safetensors_file import BadFileError, refuse_lfs_pointer
from streamq.sizes import MiB

LARGEST_CONFIG = 64 * MiB  # A quantized model's may have an entry for each expert.
LARGEST_INDEX = 256 * MiB
DEEPEST = DEEPEST_JSON
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"


def read_json_object(folder: Folder, name: str, size: int, largest: int) -> dict[str, Any]:
    """As in transformers, the last of two equal keys wins, and NaN and Infinity are numbers."""
    if not size:
        raise BadFileError("it is empty")
    if size > largest:
        raise BadFileError(f"it is {size:,} bytes, and the limit is {largest // MiB} MiB")
    data = folder.read(Span(name, 0, size)).tobytes()
    refuse_lfs_pointer(data[:256], size)
    try:
        value = json.loads(data)  # From bytes, json works out UTF-8, UTF-16 and a BOM by itself.
    except RecursionError:
        raise BadFileError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise BadFileError(f"it is neither UTF-8 nor UTF-16, at byte {error.start:,}") from None
    except ValueError as error:
        is_page = data.lstrip().startswith(b"<")
        cause = "a web page, not JSON" if is_page else f"not valid JSON ({error})"
        raise BadFileError(f"it is {cause}") from None
    if not isinstance(value, dict):
        raise BadFileError("it is not a JSON object")
    if nesting(value) > DEEPEST:
        raise BadFileError(_TOO_DEEP)
    return value
