"""The settings that show only in a GGUF file's header: the card, the imatrix's file, overrides."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from streamq import notices
from streamq.checkpoints.card import Card, base_name, read_card
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.front_matter import writable
from streamq.planning.settings import (
    DRAWN_TEXT,
    WITH_METADATA,
    Settings,
)
from streamq.planning.updates import without_idle_metadata
from streamq.targets.target import MOST_COUNTED, ImatrixFile

# An id, or a name with at most a root or a dot before it. A longer path names no model.
_SAVED_AS = re.compile(r"(?:\.{0,2}/)?([^/\\]{1,255})/?|(\w[\w.-]{0,254}/[\w.-]{1,255})")


def with_imatrix_file(
    settings: Settings, file: str, datasets: Sequence[str], entries: int, chunks: int
) -> Settings:
    if settings.to != "gguf":
        return settings
    names = tuple(filter(None, map(base_name, datasets[:1])))  # The header has room for one.
    name, chunks = base_name(file.partition("?")[0]), chunks if 0 < chunks <= MOST_COUNTED else 0
    return replace(settings, imatrix_file=ImatrixFile(name, entries, chunks, names))


def with_card(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """For a new job. A GGUF source has its own keys."""
    if settings.to != "gguf" or checkpoint.gguf_metadata:
        return replace(settings, card=None)
    if WITH_METADATA not in settings.updates:
        notices.tell(
            "The run that --recipe repeats wrote no name, licence or sampling defaults, so this "
            "one writes none. To get them, give that run's options in place of its manifest."
        )
        return settings
    return replace(settings, card=_card_of(checkpoint))


def refreshed(stored: Settings, given: Settings, checkpoint: Checkpoint) -> Settings:
    """A finished job's settings with the metadata of a fresh run.

    `given` are the command's settings before `as_begun`.
    """
    if stored.to != "gguf":
        return stored
    others = [name for name in stored.updates if name not in (WITH_METADATA, DRAWN_TEXT)]
    is_same_imatrix = given.imatrix == stored.imatrix
    settings = replace(
        stored,
        # In a fresh run's order, which shows in the header.
        updates=(*others, WITH_METADATA, *[DRAWN_TEXT] * (DRAWN_TEXT in stored.updates)),
        imatrix_file=(given.imatrix_file if is_same_imatrix else None) or stored.imatrix_file,
        overrides=given.overrides,
    )
    return without_idle_metadata(with_card(settings, checkpoint))


def _card_of(checkpoint: Checkpoint) -> Card:
    """Without the Hub id, so that a model gives the same file from the Hub and from a folder."""
    stated = (checkpoint.config or {}).get("_name_or_path")
    found = _SAVED_AS.fullmatch(stated) if isinstance(stated, str) else None
    saved_as = writable(found[1] or found[2]) if found and stated not in (".", "./") else None
    return replace(read_card(checkpoint.source), hub_id=None, saved_as=saved_as)
