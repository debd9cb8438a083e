"""Stops work whose source changes under it."""

from collections.abc import Mapping

from streamq.containers.folder import FileStat, Folder
from streamq.errors import StreamqError


def refuse_changed_source(source: Folder, files: Mapping[str, FileStat], cure: str) -> None:
    """`files` are as they were when the work was planned."""
    for name, entry in sorted(files.items()):
        if getattr(source.stat(name), "stamp", None) != entry.stamp:
            raise StreamqError(f"{source.locate(name)} changed while it was being read. {cure}")
