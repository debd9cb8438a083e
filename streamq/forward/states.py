"""A tensor for each batch, in memory or in a temporary file."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from streamq.containers.local_folder import read_some, write_fully
from streamq.errors import explained_os_errors


class States:
    """Set each batch before reading it. A batch may be replaced by one that is no larger."""

    def __init__(self, spilled: bool, folder: Path | None = None) -> None:
        self._held: dict[int, Tensor] = {}
        self._places: dict[int, tuple[int, torch.Size]] = {}
        self._end = 0
        self._folder = str(folder or tempfile.gettempdir())
        # A folder that is given is an output's, whose command knows what work is kept.
        self._explained: Callable[[], AbstractContextManager[None]] = (
            nullcontext if folder else partial(explained_os_errors, self._folder, setting="TMPDIR")
        )
        self._file = None
        if spilled:
            with self._explained():
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._places or self._held)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[batch] for batch in range(len(self)))

    def __getitem__(self, batch: int) -> Tensor:
        """Do not change it in place."""
        if self._file is None:
            return self._held[batch]
        offset, shape = self._places[batch]
        tensor = torch.empty(shape)
        view = tensor.numpy().data.cast("B")
        while view:  # One read may stop short at 2 GiB.
            count = read_some(self._file.fileno(), view, offset)
            assert count
            view, offset = view[count:], offset + count
        return tensor

    def __setitem__(self, batch: int, tensor: Tensor) -> None:
        tensor = tensor.detach().contiguous()
        if self._file is None:
            self._held[batch] = tensor
            return
        offset, shape = self._places.get(batch, (self._end, tensor.shape))
        assert tensor.numel() <= shape.numel() and tensor.dtype == torch.float32
        with self._explained():
            write_fully(self._file.fileno(), offset, tensor.numpy().reshape(-1).view("u1"))
        self._places[batch] = offset, tensor.shape
        self._end = max(self._end, offset + tensor.nbytes)
