"""What a pass keeps after each layer: its hidden states, and what it has found so far."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from streamq.containers.checksums import checksum
from streamq.containers.folder import MissingBytesError, Span
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.stage import KeptWorkspace

if TYPE_CHECKING:
    from streamq.forward.states import States

VERSION = 1
_RECORD, _STATES = "progress", "states"


class Progress(msgspec.Struct):
    version: int = VERSION
    layer: int = 0  # The next to run.
    is_finished: bool = False
    below: str = ""  # The checksum of the last record of chosen parts.
    streams: list[list[str]] = []  # The checksum of each batch.
    peaks: dict[str, float] = {}
    tokens: dict[int, list[int]] = {}  # Of each expert, by layer.
    unseen: list[str] = []


def load_progress(workspace: KeptWorkspace) -> Progress:
    """That of a new pass, if none is sound."""
    expected, _, text = workspace.load(_RECORD).partition(b" ")
    try:
        found = msgspec.json.decode(text, type=Progress)
    except JSON_ERRORS:
        return Progress()
    return found if (expected, found.version) == (checksum(text).encode(), VERSION) else Progress()


def save_progress(
    workspace: KeptWorkspace, progress: Progress, streams: Sequence["States"]
) -> None:
    """The older states go only once the record names these."""
    output, folder = workspace.fence.folder, workspace.path(_STATES)
    output.remove_tree(f"{folder}/{progress.layer}")
    progress.streams, names = [[] for _ in streams], []
    for number, states in enumerate(streams):
        for batch, hidden in enumerate(states):
            data = hidden.numpy().reshape(-1).view(np.uint8)
            names.append(workspace.path(_name(progress.layer, number, batch)))
            output.create(names[-1], data)
            progress.streams[number].append(checksum(data))
    output.sync(names)
    workspace.check()
    text = msgspec.json.encode(progress)
    workspace.store(_RECORD, b"%b %b" % (checksum(text).encode(), text))
    for name in output.list(folder).keys() - {str(progress.layer)}:
        output.remove_tree(f"{folder}/{name}")


def restore_streams(
    workspace: KeptWorkspace, progress: Progress, streams: Sequence["States"]
) -> bool:
    """The first comes with the states that enter the model, and keeps them if any file is bad."""
    shapes = [(hidden.shape, hidden.nbytes) for hidden in streams[0]]
    if not progress.streams or any(len(own) != len(shapes) for own in progress.streams):
        return False
    places = list(itertools.product(range(len(progress.streams)), range(len(shapes))))

    def read(number: int, batch: int) -> np.ndarray:
        return workspace.read(Span(_name(progress.layer, number, batch), 0, shapes[batch][1]))

    try:
        if any(checksum(read(n, batch)) != progress.streams[n][batch] for n, batch in places):
            return False
    except MissingBytesError:
        return False
    from streamq.forward.parameters import as_tensor

    for number, batch in places:
        hidden = as_tensor(read(number, batch).view(np.float32))
        streams[number][batch] = hidden.view(shapes[batch][0])
    return True


def _name(layer: int, stream: int, batch: int) -> str:
    return f"{_STATES}/{layer}/{stream}-{batch}"
