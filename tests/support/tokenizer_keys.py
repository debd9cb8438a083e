"""Calls `tokenizer_metadata` on a folder."""

from streamq.containers.local_folder import LocalFolder
from streamq.targets.gguf.tokenizer.metadata import tokenizer_metadata


def metadata_of(folder, config=None, size=512, pre=None, without=()):
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    read = LocalFolder(folder).read_whole
    return tokenizer_metadata(read, names - {*without}, config or {}, size, pre, str(folder))
