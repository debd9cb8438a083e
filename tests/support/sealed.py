"""Edits the files that carry a checksum, and makes the checksum fit again."""

import json

from streamq.containers.checksums import checksum


def sealed_line(text):
    """Of a journal, without its line end, or a tuned layer's record."""
    return b"%b %b" % (checksum(text).encode(), text)


def unsealed_manifest(data):
    return data.rpartition(b',\n"checksum"')[0] + b"}"


def sealed_manifest(text):
    body = text.removesuffix(b"}") + b",\n"
    return body + b'"checksum":"%b"\n}\n' % checksum(body).encode()


def edit_manifest(path, change):
    value = json.loads(unsealed_manifest(path.read_bytes()))
    change(value)
    path.write_bytes(sealed_manifest(json.dumps(value).encode()))
