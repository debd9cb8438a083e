"""A source, with all that several jobs on it need to read or find only once."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from streamq import notices
from streamq.checkpoints.card import README
from streamq.checkpoints.checkpoint import Checkpoint, read_checkpoint
from streamq.checkpoints.source import download, find_source, streamed_if_too_large
from streamq.containers.folder import Folder, Span
from streamq.importance.imatrix import Imatrix, read_imatrix
from streamq.models.weights import Model
from streamq.planning.decisions import read_model
from streamq.planning.options import Options
from streamq.planning.settings import Settings

if TYPE_CHECKING:
    from streamq.importance.estimate import Estimate


class SharedSource:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.hashes: dict[Span, str | None] = {}
        self._models: dict[Settings, Model] = {}
        self._estimates: dict[str, dict[str, Estimate]] = {}

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return read_checkpoint(find_source(self._options.source, self._options.revision))

    @cached_property
    def imatrix(self) -> Imatrix | None:
        return None if self._options.imatrix is None else read_imatrix(self._options.imatrix)

    def model(self, checkpoint: Checkpoint, settings: Settings) -> Model:
        """GGUF outputs share one, since it holds a parsed tokenizer and no type bears on it."""
        if settings.to != "gguf" or checkpoint is not self.checkpoint:
            return read_model(checkpoint, settings)
        key = replace(settings, recipes=(), bits=0, shard_size=0, repack=False)
        if key not in self._models:
            self._models[key] = read_model(checkpoint, settings)
        return self._models[key]

    def estimates_named(self, name: str) -> "dict[str, Estimate]":
        """New jobs have no name for theirs. An update names the one that its job stored."""
        return self._estimates.setdefault(name, {})

    def fetch(self, output: Folder, output_bytes: int, streams: bool) -> bool:
        """Downloads a Hub id, or decides to stream it. Whether plans must then be made again."""
        checkpoint = self.checkpoint
        if not checkpoint.source.needs_download:
            return False
        names = [*checkpoint.needed_files, README]
        if streams:
            source = dataclasses.replace(checkpoint.source, needs_download=False)
        else:
            source = streamed_if_too_large(checkpoint.source, names, output, output_bytes)
        for note in source.notes:
            notices.tell(note)
        if source.needs_download:
            self.checkpoint = read_checkpoint(download(source, self._options.revision, names))
        else:
            self.checkpoint = dataclasses.replace(checkpoint, source=source)
        self.forget_plans()
        return True

    def forget_plans(self) -> None:
        self._models.clear()
        self._estimates.clear()
