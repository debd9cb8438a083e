"""Which files hold a model's weights, by its index and by the numbers in their names."""

import re
from typing import Any

from streamq.containers.folder import is_safe_name
from streamq.containers.safetensors_file import BadFileError, StoredTensor

_SHARD = re.compile(r"(.*-)([0-9]{1,5})(-of-0*([0-9]{1,5})\.safetensors)")
_LEADING_DOTS = re.compile(r"^(\./)+")
_DRIVE = re.compile(r"[A-Za-z]:/")


def is_weight_file(name: str) -> bool:
    return name.endswith(".safetensors") and not name.startswith(".")


def weight_map(index: dict[str, Any]) -> dict[str, str]:
    """From each tensor to its file."""
    given = index.get("weight_map")
    if not (given and type(given) is dict and all(type(file) is str for file in given.values())):
        raise BadFileError("it has no weight_map from tensors to files")
    # An index that was written on Windows has its backslashes.
    files = {file: _LEADING_DOTS.sub("", file.replace("\\", "/")) for file in set(given.values())}
    for written, file in sorted(files.items()):
        if not is_safe_name(file) or _DRIVE.match(file):
            raise BadFileError(f"it names {written!r:.200}, which is outside the model's folder")
    return {name: files[file] for name, file in given.items()}


def with_sibling_shards(files: set[str]) -> list[str]:
    """Shard 1 of 3 implies the other two, even if the index or the folder lacks them."""
    implied = set()
    numbered = [match for file in files if (match := _SHARD.fullmatch(file))]
    # Some publishers count from zero, and then the highest number may or may not be used.
    from_zero = {(match[1], match[3]) for match in numbered if int(match[2]) == 0}
    for stem, digits, ending, count in {(m[1], len(m[2]), m[3], int(m[4])) for m in numbered}:
        last = count - 1 if (stem, ending) in from_zero else count
        implied |= {f"{stem}{number:0{digits}}{ending}" for number in range(1, last + 1)}
    return sorted(files | implied)


def index_mismatches(
    index: dict[str, str], tensors: dict[str, StoredTensor], unread: set[str]
) -> list[str]:
    """What the `unread` files hold is not known, and they have been reported already."""
    absent = [
        f"{file}: it lacks {name}, which the index puts there"
        for name, file in index.items()
        if file not in unread and (name not in tensors or tensors[name].file != file)
    ]
    unlisted = [
        f"{tensor.file}: it holds {name}, which the index does not list"
        for name, tensor in tensors.items()
        if name not in index
    ]
    return absent + unlisted
