"""The sequences that a model is run on: cut from a text as llama.cpp cuts them, or random."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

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


def text_sequences(model: Model, path: Path, count: int, context: int) -> Sequences:
    """The first `count` tokens, in whole sequences."""
    tokenizer = _load_tokenizer(model)
    length = min(context, count)
    wanted = count - count % length
    ids = _first_tokens(tokenizer, path, wanted)
    if len(ids) < 2:
        raise InputError(f"{path} holds no text to speak of. Give a file of a few pages or more.")
    length = min(length, len(ids))
    tokens = np.array(ids[: len(ids) - len(ids) % length], np.int64).reshape(-1, length)
    short = [f"{path} gives only {tokens.size:,} of the {wanted:,} tokens."] * (len(ids) < wanted)
    return Sequences(_with_start(tokenizer, tokens), short)


def random_sequences(model: Model, count: int, context: int) -> Sequences:
    length = min(context, count)
    shape, random = (count // length, length), np.random.default_rng(0)
    rows = min(weight.shape[0] for weight in model.weights if weight.spec.role is Role.EMBEDDING)
    try:
        tokenizer = _load_tokenizer(model)
    except InputError:
        warning = "The tokenizer cannot be loaded, so the random tokens may include unused ones."
        return Sequences(random.integers(rows, size=shape), [warning])
    special = [*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder]
    ordinary = np.setdiff1d(np.arange(min(rows, len(tokenizer))), special)
    return Sequences(_with_start(tokenizer, random.choice(ordinary, shape)), [])


def _with_start(tokenizer: Any, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """A model that expects a start token goes astray in a sequence without one."""
    if (start := _start_token(tokenizer)) is not None:
        tokens[:, 0] = start
    return tokens


def _start_token(tokenizer: Any) -> int | None:
    start: int | None = tokenizer.bos_token_id
    return start if tokenizer.encode("")[:1] == [start] else None


def _first_tokens(tokenizer: Any, path: Path, count: int) -> list[int]:
    """Reads little more of the file than it needs."""
    start, text = _start_token(tokenizer), ""
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            while True:
                more = stream.read(len(text) or _CHARACTERS_FOR_A_TOKEN * (count + _UNSETTLED))
                text += more
                ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
                if not more or len(ids) >= count + _UNSETTLED:
                    return (ids if start is None else [start, *ids])[:count]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Give a plain text file.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give --text a plain text file.") from None


def _load_tokenizer(model: Model) -> Any:
    folder, files = model.checkpoint.source.folder, model.checkpoint.side_files
    cure = "Put a tokenizer.json there; streamq never runs a checkpoint's own code."
    if not files.keys() & _VOCABULARIES:  # transformers would make up an empty one.
        raise InputError(f"{folder.locate()} has no tokenizer that streamq can load. {cure}")
    with _on_this_machine(folder, files) as path:
        try:
            return AutoTokenizer.from_pretrained(
                path, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # tokenizers raises plain ones.
            raise InputError(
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
