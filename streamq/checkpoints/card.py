"""What a model is called, and what the front matter of its README says about it."""

import os
import re
from urllib.parse import unquote, urlsplit

import msgspec

from streamq import notices
from streamq.checkpoints.front_matter import LARGEST, FrontMatter, Pairs, writable
from streamq.checkpoints.source import Source
from streamq.containers.folder import Folder, Span
from streamq.containers.gguf_output import is_gguf_name
from streamq.containers.hub_replies import UnreachableError
from streamq.containers.limits import BadFileError
from streamq.containers.local_folder import LocalFolder
from streamq.containers.remote_folder import RefusedError, RemoteFolder

README = "README.md"
_UNNAMED = "model"
_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+")
_RESOLVE = re.compile(r"/resolve/[^/]+$")  # How the Hub and its mirrors serve a model's files.
_ENDING = re.compile(r"(-[0-9]+-of-[0-9]+)?\.(safetensors|gguf)$", re.IGNORECASE)
_PATH = re.compile(r"[/~]|\.\.?/|[A-Za-z]:[/\\]|\\\\|file://")
# llama.cpp's own additions to the Hub's keys. Each may also begin with `model_`.
_STATED = (
    "name",
    "author",
    "version",
    "organization",
    "finetune",
    "basename",
    "description",
    "size_label",
    "url",
    "doi",
    "uuid",
    "repo_url",
)
_OTHER_SPELLINGS = {"author": ("model_creator",), "basename": ("model_type",)}


class Card(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str  # As in the Hub id, folder, URL or file.
    hub_id: str | None = None
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    pipeline_tag: str | None = None
    languages: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    base_models: tuple[str | Pairs, ...] = ()  # Each is an id, a URL or a table.
    datasets: tuple[str | Pairs, ...] = ()
    stated: Pairs = ()  # Such as its author and version.
    saved_as: str | None = None  # The config's `_name_or_path`, which `read_card` does not read.


def read_card(source: Source) -> Card:
    """What cannot be read is left out, and told."""
    name, hub_id = _names(source)
    matter, place = _front_matter(source)
    stated = (
        (key, matter.text(key, f"model_{key}", *_OTHER_SPELLINGS.get(key, ()))) for key in _STATED
    )
    card = Card(
        writable(name),
        hub_id and writable(hub_id),
        matter.text("license"),
        matter.text("license_name"),
        matter.text("license_link"),
        matter.text("pipeline_tag"),
        matter.texts("languages") + matter.texts("language"),
        matter.texts("tags"),
        _references(matter, "base_model", "base_models", "base_model_sources"),
        _references(matter, "datasets", "dataset", "dataset_sources"),
        tuple((key, without_path(text)) for key, text in stated if text),
    )
    if matter.left_out:
        notices.tell(
            f"{place}: some of {', '.join(matter.left_out)} is too long or is not text, and is "
            "left out. Mend it there to keep it."
        )
    return card


def base_name(path: str) -> str:
    """Also of a path from Windows, and of a URL."""
    path = re.sub(r"(?s)^\w+://[^/?#]*([^?#]*).*", r"\1", path)
    return writable(re.split(r"[/\\]", path.rstrip("/\\"))[-1])


def without_path(text: str) -> str:
    """Trainers put their machine's paths where names belong."""
    return base_name(text) if _PATH.match(text) else text


def _references(matter: FrontMatter, *keys: str) -> tuple[str | Pairs, ...]:
    entries = next(filter(None, map(matter.entries, keys)), ())
    return tuple(without_path(each) if isinstance(each, str) else each for each in entries)


def _names(source: Source) -> tuple[str, str | None]:
    folder, hub_id = source.folder, source.hub_commit.model if source.hub_commit else None
    if isinstance(folder, LocalFolder):
        path = os.path.abspath(folder.root)  # noqa: PTH100 (a link's own name counts)
        if not hub_id and (cached := _SNAPSHOT.search(os.path.realpath(path))):
            hub_id = f"{cached[1]}/{cached[2]}"
    elif isinstance(folder, RemoteFolder) and folder.is_http:
        path = unquote(_RESOLVE.sub("", urlsplit(folder.url).path))
    else:
        path = folder.locate().partition("://")[2].partition("/")[2]
    stem = _ENDING.sub("", (source.only_file or "").rpartition("/")[2])
    own = (hub_id or path).rpartition("/")[2]
    return (stem if stem not in ("", _UNNAMED) else own) or _UNNAMED, hub_id


def _front_matter(source: Source) -> tuple[FrontMatter, str]:
    """With where it is."""
    if is_gguf_name(source.only_file or "") and not source.hub_commit:
        return FrontMatter(), ""  # Such a file often lies among other models.
    is_offline = source.hub_commit and not source.on_hub
    for folder in filter(None, (source.folder, source.on_hub)):
        place = folder.locate(README)
        try:
            if (start := _start_of_readme(folder)) is not None:
                return FrontMatter(start), place
        except UnreachableError:
            if not isinstance(source.folder, LocalFolder):
                raise
            is_offline = True
        except (BadFileError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            notices.tell(
                f"{place} cannot be read: {cause}. The model's licence and tags are left out. "
                "Mend that file to keep them."
            )
            break
    else:
        if is_offline:
            notices.tell(
                f"The cache has no {README} of {source.locate()}, and the Hub cannot be reached. "
                "The model's licence and tags are left out. Run this online to keep them."
            )
    return FrontMatter(), ""


def _start_of_readme(folder: Folder) -> bytes | None:
    try:
        entry = folder.stat(README)
    except RefusedError:  # Buckets and signed URLs forbid what is not there.
        return None
    if entry is None or entry.is_folder:
        return None
    return folder.read(Span(README, 0, min(entry.size, LARGEST))).tobytes() if entry.size else b""
