"""Keys and metadata of a zarr v3 store with uncompressed chunks.

zarr builds and reads the metadata in memory. We store the bytes, since it neither syncs nor writes
create-only. It takes a millisecond for an array, so it sees each kind of array only once.
"""

import functools
import re
import warnings
from collections.abc import Iterable
from json import dumps
from typing import Any

from msgspec import Raw, json

from streamq.containers.checksums import checksum
from streamq.containers.dtypes import NUMPY_NAMES, Shape
from streamq.sizes import MiB

METADATA = "zarr.json"
LIBRARY_BYTES = 35 * MiB  # What importing zarr takes, with a margin.

# zarr has no such types, so their bit patterns are stored as unsigned integers.
_STORED_AS = {"BF16": "U16", "F8_E4M3": "U8", "F8_E5M2": "U8", "F8_E8M0": "U8"}
_MEMBERS = "consolidated_metadata"
_ZEROS: dict[str, object] = {"BOOL": False, "C64": [0, 0]}
_BYTES: dict[str, Any] = {"name": "bytes", "configuration": {"endian": "little"}}
# Versions of zarr add optional keys, and spell a zero and the codec in their own ways. Leaving
# those out of what is taken from zarr keeps a store's bytes the same under any version.
_ROOT_KEYS = ("zarr_format", "node_type", "attributes", _MEMBERS)
_ARRAY_KEYS = ("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding")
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
    attributes = {"name": name, "dtype": dtype}
    return _ascii(_array(dtype, shape, chunk_shape) | {"attributes": attributes})


@functools.lru_cache(maxsize=1024)
def _array(dtype: str, shape: Shape, chunk_shape: Shape) -> dict[str, Any]:
    import zarr

    built = zarr.create_array(
        {},
        shape=shape,
        dtype=NUMPY_NAMES[_STORED_AS.get(dtype, dtype)],
        chunks=chunk_shape,
        chunk_key_encoding={"name": "default", "separator": "."},
        filters=None,
        serializer=_BYTES,
        compressors=None,
        zarr_format=3,
    ).metadata.to_dict()
    fixed = {"fill_value": _ZEROS.get(dtype, 0), "codecs": [_BYTES]}
    return {key: built[key] for key in _ARRAY_KEYS} | fixed


def group_metadata(attributes: dict[str, Any], arrays: Iterable[tuple[str, bytes]]) -> bytes:
    """The root's metadata. It repeats the arrays', so that a reader makes one request."""
    import zarr

    group = zarr.create_group({}, attributes=attributes, zarr_format=3)
    with warnings.catch_warnings(action="ignore"):  # That the specification lacks it so far.
        root = zarr.consolidate_metadata(group.store).metadata.to_dict()
    root[_MEMBERS]["metadata"] = {path: Raw(metadata) for path, metadata in arrays}
    root["attributes"] = Raw(_ascii(root["attributes"]))
    return json.encode({key: root[key] for key in _ROOT_KEYS})


def _ascii(value: object) -> bytes:
    return dumps(value, separators=(",", ":")).encode()


def is_same_metadata(found: bytes | None, expected: bytes) -> bool:
    """Whether zarr reads the two alike. Spacing and the order of keys make no difference."""
    if found is None or found == expected:
        return found == expected
    try:
        return _read(found) == _read(expected)
    except Exception:  # zarr has no one class for malformed metadata.
        return False


def _read(metadata: bytes | Raw) -> object:
    node: dict[str, Any] = json.decode(metadata, type=dict[str, Raw])
    attributes, members = json.decode(node.pop("attributes")), {}
    if _MEMBERS in node:
        listing = json.decode(node[_MEMBERS], type=dict[str, Raw])
        members = json.decode(listing["metadata"], type=dict[str, Raw])
        node[_MEMBERS] = listing | {"metadata": {}}
    return _opened(json.encode(node)), attributes, {p: _read(own) for p, own in members.items()}


@functools.lru_cache(maxsize=1024)
def _opened(metadata: bytes) -> object:
    """With its words, since zarr passes over some faults that other readers refuse."""
    import zarr
    from zarr.buffer.cpu import Buffer

    with warnings.catch_warnings(action="ignore"):
        node = zarr.open({METADATA: Buffer.from_bytes(metadata)}, mode="r", zarr_format=3)
    return node.metadata, set(re.findall(rb'"[^"]*"|true|false|null', metadata))
