"""Keys and metadata of a zarr v3 store with uncompressed chunks.

We write these ourselves: the library neither syncs nor writes create-only, and `verify` needs
metadata whose bytes do not change with the library's version.
"""

import json
import re
from collections.abc import Iterable

from streamq.containers.checksums import checksum
from streamq.containers.dtypes import NUMPY_NAMES, Shape

METADATA = "zarr.json"

# zarr has no such types, so their bit patterns are stored as unsigned integers.
_STORED_AS = {"BF16": "U16", "F8_E4M3": "U8", "F8_E5M2": "U8", "F8_E8M0": "U8"}
_ZEROS: dict[str, object] = {"BOOL": False, "C64": [0, 0]}
_ARRAY_FILE = re.compile(r"zarr\.json|c(\.\d+)*")


def array_paths(names: Iterable[str], reserved: Iterable[str]) -> dict[str, str]:
    """Each tensor's path: its name, unless that is unsafe or taken where case is ignored."""
    taken = {METADATA, *reserved}
    paths = {}
    for name in names:
        path = re.sub(r"[^A-Za-z0-9._-]|^[._]", "-", name)[:200]
        if not path or path != name or path.lower() in taken:
            path = f"{path}-{checksum(name.encode())}"
        taken.add(path.lower())
        paths[name] = path
    return paths


def chunk_key(path: str, position: Shape) -> str:
    return f"{path}/" + ".".join(["c", *map(str, position)])


def is_array_file(name: str) -> bool:
    return bool(_ARRAY_FILE.fullmatch(name))


def array_metadata(name: str, dtype: str, shape: Shape, chunk_shape: Shape) -> bytes:
    return _compact(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": NUMPY_NAMES[_STORED_AS.get(dtype, dtype)],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": _ZEROS.get(dtype, 0),
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
            "attributes": {"name": name, "dtype": dtype},
        }
    )


def group_metadata(attributes: dict[str, object], arrays: Iterable[tuple[str, bytes]]) -> bytes:
    """The root's metadata. It repeats the arrays', so that a reader makes one request."""
    members = b",".join(_compact(path) + b":" + metadata for path, metadata in arrays)
    return (
        b'{"zarr_format":3,"node_type":"group","attributes":%b,"consolidated_metadata":'
        b'{"kind":"inline","must_understand":false,"metadata":{%b}}}'
    ) % (_compact(attributes), members)


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
