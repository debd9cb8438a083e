"""A source's tokenizer, and sequences that need no drawing: a text's first ones, or random."""

import io
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from streamq.containers.checksums import checksum
from streamq.containers.folder import FileStat, Folder, Span
from streamq.containers.local_folder import LocalFolder
from streamq.errors import InputError, explained_os_errors
from streamq.models.roles import Role
from streamq.models.weights import Model

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CHARACTERS_FOR_A_TOKEN = 6
_UNSETTLED = 64  # The last tokens of a part of a text may change with what follows.


class Sequences(NamedTuple):
    tokens: NDArray[np.int64]  # [sequences, length]
    warnings: list[str]

    @property
    def checksum(self) -> str:
        return checksum(self.tokens.astype("<i8").tobytes())


class NoTokenizerError(InputError):
    pass


def whole_sequences(count: int, context: int) -> int:
    """`count` tokens, rounded down."""
    return count - count % min(context, count)


def first_tokens(tokenizer: Any, stream: BinaryIO, count: int, context: int) -> NDArray[np.int64]:
    """The first `count` tokens of a plain text, in whole sequences, as llama.cpp cuts them."""
    ids = _first_ids(tokenizer, stream, whole_sequences(count, context))
    length = max(1, min(context, len(ids)))
    tokens = np.array(ids[: len(ids) - len(ids) % length], np.int64).reshape(-1, length)
    return with_start(tokenizer, tokens)


def random_sequences(model: Model, count: int, context: int) -> Sequences:
    length = min(context, count)
    shape, random = (count // length, length), np.random.default_rng(0)
    rows = min(weight.shape[0] for weight in model.weights if weight.spec.role is Role.EMBEDDING)
    try:
        tokenizer = load_tokenizer(model)
    except NoTokenizerError:
        warning = (
            "The tokenizer cannot be loaded, so the tokens are random, and may be unused ones."
        )
        return Sequences(random.integers(rows, size=shape), [warning])
    special = [*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder]
    ordinary = np.setdiff1d(np.arange(min(rows, len(tokenizer))), special)
    return Sequences(with_start(tokenizer, random.choice(ordinary, shape)), [])


def with_start(tokenizer: Any, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """A model that expects a start token goes astray in a sequence without one."""
    if (start := start_token(tokenizer)) is not None:
        tokens[:, 0] = start
    return tokens


def start_token(tokenizer: Any) -> int | None:
    start: int | None = tokenizer.bos_token_id
    return start if tokenizer.encode("")[:1] == [start] else None


def _first_ids(tokenizer: Any, stream: BinaryIO, count: int) -> list[int]:
    """Reads little more of the file than it needs."""
    start, text = start_token(tokenizer), ""
    with io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as decoded:
        while True:
            more = decoded.read(len(text) or _CHARACTERS_FOR_A_TOKEN * (count + _UNSETTLED))
            text += more
            ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if not more or len(ids) >= count + _UNSETTLED:
                return (ids if start is None else [start, *ids])[:count]


def load_tokenizer(model: Model) -> Any:
    folder, files = model.checkpoint.source.folder, model.checkpoint.side_files
    cure = "Put a tokenizer.json there; streamq never runs a checkpoint's own code."
    if not files.keys() & _VOCABULARIES:  # transformers would make up an empty one.
        raise NoTokenizerError(f"{folder.locate()} has no tokenizer that streamq can load. {cure}")
    with _on_this_machine(folder, files) as path:
        try:
            return AutoTokenizer.from_pretrained(
                path, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # tokenizers raises plain ones.
            raise NoTokenizerError(
                f"The tokenizer in {folder.locate()} does not load ({error!s:.200}). {cure}"
            ) from error


@contextmanager
def _on_this_machine(folder: Folder, files: Mapping[str, FileStat]) -> Iterator[Path]:
    """A kill would leave a temporary folder behind, so it exists only while it must."""
    if isinstance(folder, LocalFolder):
        yield folder.root
        return
    contents = {
        name: folder.read(Span(name, 0, entry.size))
        for name, entry in files.items()
        if entry.size and "/" not in name and not name.endswith(".py")
    }
    with (
        explained_os_errors(tempfile.gettempdir(), setting="TMPDIR"),
        tempfile.TemporaryDirectory() as copy,
    ):
        for name in list(contents):
            Path(copy, name).write_bytes(contents.pop(name).tobytes())
        yield Path(copy)
