"""Says why a file that a model needs is not there, from what lies in its place."""

import itertools
from collections.abc import Collection, Iterator

from streamq.checkpoints.source import Source
from streamq.containers.folder import FileStat
from streamq.containers.remote_folder import RemoteFolder
from streamq.errors import InputError

# What download tools add to the name of a file until it is whole.
_UNFINISHED = (".incomplete", ".part", ".partial", ".crdownload", ".download", ".tmp")
_WEIGHTS = (".safetensors", ".gguf")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_MOST_SEARCHED, _MOST_NAMED = 20, 3


def why_absent(name: str, entry: FileStat | None, listing: Collection[str]) -> str | None:
    """None where the file is there. `entry` is what the name itself leads to."""
    if entry is None:
        return "it is a link to nothing" if name in listing else _why_unlisted(name, listing)
    if entry.is_folder:
        return "it is a folder, not a file"
    if f"{name}.aria2" in listing:  # aria2 gives a file its full size first, and fills it later.
        return f"its download is unfinished, as {name}.aria2 shows"
    return None


def _why_unlisted(name: str, listing: Collection[str]) -> str:
    if unfinished := [name + ending for ending in _UNFINISHED if name + ending in listing]:
        return f"it is missing, and {unfinished[0]} is an unfinished download"
    if other := next((each for each in listing if each.lower() == name.lower()), None):
        return f"it is missing, but {other} differs only in case: rename that"
    return "it is missing"


def no_weights(source: Source, names: list[str]) -> InputError:
    """`names` are the files that were named as weights, or else all of the folder's."""
    locate = source.folder.locate
    for name in (name for name in names if not name.startswith(".")):
        stem, dot, ending = name.rpartition(".")
        if dot + ending in _UNFINISHED and stem.endswith(_WEIGHTS):
            return InputError(f"{locate(name)} is an unfinished download. Finish it first.")
        if name.lower().endswith(_WEIGHTS[0]) and not name.endswith(_WEIGHTS[0]):
            return InputError(f"{locate(name)} must end in .safetensors, in lower case. Rename it.")
    if "zarr.json" in names:
        return InputError(
            f"{source.locate()} is a zarr store. `streamq export` writes its runtime's files."
        )
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        return InputError(
            f"{locate(pickles[0])} is a pickle, and reading one can run code. Get the model's "
            "safetensors, or load it in transformers and call save_pretrained()."
        )
    if inner := list(itertools.islice(_subfolders_with_weights(source), _MOST_NAMED)):
        return InputError(
            f"{source.locate()} has no weights of its own, but has some in {', '.join(inner)}. "
            f"Give the model's own folder, such as {locate(inner[0])}."
        )
    return InputError(
        f"{source.locate()} has no .safetensors or .gguf weights. Give a model's folder, or one "
        "such file."
    )


def _subfolders_with_weights(source: Source) -> Iterator[str]:
    """Two levels down, which reaches the snapshots of a model in the Hub's cache."""
    folder = source.folder
    if source.only_file or (isinstance(folder, RemoteFolder) and folder.is_http):
        return
    waiting = [""]
    for path in itertools.islice(waiting, _MOST_SEARCHED):  # It grows on the way.
        try:
            entries = {n: entry for n, entry in folder.list(path).items() if n[:1] != "."}
        except OSError:
            continue
        if path and any(name.endswith(_WEIGHTS) for name in entries):
            yield path
        elif "/" not in path:
            waiting += [f"{path}/{n}".lstrip("/") for n, each in entries.items() if each.is_folder]
