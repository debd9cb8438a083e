"""A release's folder, and streamq-release.json there, which lists its outputs.

The record holds no path, time or host, so equal releases give equal bytes.
"""

import re

import msgspec

from streamq.checkpoints.card import read_card
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.folder import Folder, is_safe_name
from streamq.containers.gguf_output import SUFFIX
from streamq.containers.limits import JSON_ERRORS
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, output_at
from streamq.engine.ownership import refuse_foreign_files
from streamq.engine.state.job_record import WORK, Owned
from streamq.engine.stores.finished import Finished, open_finished
from streamq.errors import InputError
from streamq.releases.hub_repo import Digest
from streamq.releases.items import hub_name

RECORD = "streamq-release.json"
VERSION = 1


class Score(msgspec.Struct, frozen=True, omit_defaults=True):
    weights: str  # A checksum of those that were scored.
    kl_divergence: float | None = None
    kl_standard_error: float | None = None
    top1_agreement: float | None = None
    notes: list[str] = []


class Entry(msgspec.Struct, omit_defaults=True):
    label: str
    path: str
    flags: list[str]  # Of the `streamq quantize` that makes it.
    shard_size: int | None = None  # Where the release has chosen one.
    score: Score | None = None

    def __post_init__(self) -> None:
        if not is_safe_name(self.path) or self.path.startswith(".") or self.path.count("/") > 1:
            raise ValueError("it names an output outside the release")

    @property
    def repository(self) -> str:
        return self.path.partition("/")[0]

    def has(self, path: str) -> bool:
        """Whether a weight file of this path in the release would be one of this output's."""
        name = self.path.partition("/")[2].removesuffix(SUFFIX)
        own = (
            rf"(mmproj-)?{re.escape(name)}(-\d{{5}}-of-\d{{5}})?\.gguf"
            if name
            else r"[^/]*\.safetensors"
        )
        return bool(re.fullmatch(f"{re.escape(self.repository)}/{own}", path))


class ScoredText(msgspec.Struct, frozen=True):
    name: str
    checksum: str  # Of the files and the count that were asked for.
    tokens: int
    ids: str  # A checksum of the tokens.


class Record(msgspec.Struct, kw_only=True):
    format: str = "streamq-release"
    version: int = VERSION
    name: str
    source: str = ""  # Its Hub id, or the name of its folder.
    base_model: str | None = None
    front_matter: dict[str, str | list[str]] = {}
    licences: dict[str, str] = {}  # The checksums of the source's that were copied beside GGUF.
    source_bytes: int = 0
    outputs: list[Entry] = []
    text: ScoredText | None = None
    unscored: str | None = None  # Why outputs lack scores.
    owner: str | None = None
    # The weight files that the Hub has confirmed, by path, and then by `file_checksums`, which
    # ties each to a manifest or a journal. During an update, a path has an old one and a new one.
    sent: dict[str, dict[str, Digest]] = {}
    published: dict[str, str] = {}  # The other files that were uploaded, and a card's checksum.
    is_finished: bool = False


class _Versioned(msgspec.Struct):
    version: int


def is_release(folder: Folder) -> bool:
    return type(folder) is LocalFolder and bool(folder.stat(RECORD))


def read_record(folder: LocalFolder) -> Record | None:
    if not (data := folder.read_whole(RECORD)):
        return None
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise InputError(
                f"{folder.locate(RECORD)} has format version {version}, from a newer streamq. "
                "Upgrade streamq."
            )
        return msgspec.json.decode(data, type=Record)
    except JSON_ERRORS as error:
        raise InputError(
            f"{folder.locate(RECORD)} is damaged ({error}). Empty that file, and run `streamq "
            "release` with the whole list again; finished outputs on this disk are kept."
        ) from None


def release_folder(location: Location) -> LocalFolder:
    folder = output_at(location)
    if type(folder) is not LocalFolder or folder.locate().lower().endswith(".zarr"):
        raise InputError(
            f"{folder.locate()}: a release is a folder on a disk, with a subfolder for each "
            "repository. Name one; --upload then sends it to the Hub."
        )
    if not is_release(folder):
        refuse_foreign_files(folder, Owned(), Owned(), is_ours=False)
    return folder


def begun_record(
    folder: LocalFolder,
    checkpoint: Checkpoint,
    name: str | None,
    base_model: str | None,
    may_change: bool,
) -> Record:
    """The folder's record, or a new one. It takes up the source's card if that `may_change`."""
    if name is not None and (not name or hub_name(name) != name):
        raise InputError(
            f"--name {name!r} cannot be part of a name on the Hub. Use letters, digits and `-_.`"
            + (f", as in {hub_name(name)}." if hub_name(name) else ".")
        )
    steps = (base_model or "").split("/")
    if base_model is not None and not (
        len(steps) == 2 and all(s and hub_name(s) == s for s in steps)
    ):
        raise InputError(f"--base-model {base_model!r} is not a Hub id. Write OWNER/NAME.")
    card = read_card(checkpoint.source)
    own = hub_name(steps[1] if base_model else card.name).removesuffix("-GGUF") or "model"
    record = (earlier := read_record(folder)) or Record(name=name or own)
    if name not in (None, record.name):
        raise InputError(
            f"{folder.locate()} holds a release named {record.name}. Leave out --name, or choose "
            "another folder."
        )
    if earlier and not may_change:
        record.base_model = base_model or record.base_model or card.hub_id
        return record
    if earlier and record.source != (card.hub_id or card.name):
        if not name:
            raise InputError(
                f"{folder.locate()} holds a release of {record.source}, and the source is "
                f"{card.hub_id or card.name}. Choose another folder, or give --name {record.name} "
                "to publish this source under that name."
            )
        record.base_model = None
    record.source = card.hub_id or card.name
    record.base_model = base_model or record.base_model or card.hub_id
    record.source_bytes = sum(entry.size for entry in checkpoint.weight_files.values())
    stated: dict[str, str | list[str] | None] = {
        "license": card.license,
        "license_name": card.license_name,
        "license_link": card.license_link,
        "language": list(card.languages),
        "pipeline_tag": card.pipeline_tag,
        "tags": list(card.tags),
    }
    is_offline = checkpoint.source.hub_commit and not checkpoint.source.on_hub  # It may lack one.
    if (found := {key: value for key, value in stated.items() if value}) or not is_offline:
        record.front_matter = found
    return record


class ReleaseFolder:
    def __init__(self, folder: LocalFolder, record: Record) -> None:
        self.folder, self.record = folder, record

    def save(self) -> None:
        """Call it with the folder locked."""
        self.record.sent = {path: own for path, own in sorted(self.record.sent.items()) if own}
        self.record.published = dict(sorted(self.record.published.items()))
        data = msgspec.json.format(msgspec.json.encode(self.record)) + b"\n"
        if self.folder.read_whole(RECORD) != data:
            self.folder.replace(RECORD, data, WORK)
            self.folder.sync([RECORD])

    def output(self, entry: Entry) -> LocalFolder:
        if self.folder.path(entry.repository).is_symlink():
            raise InputError(
                f"{self.folder.locate(entry.repository)} is a link, and streamq neither writes "
                "nor deletes through one. Put the folder itself there."
            )
        found = output_at(self.folder.path(entry.path))
        assert isinstance(found, LocalFolder)
        return found

    def finished(self, entry: Entry) -> Finished:
        return open_finished(self.output(entry))

    def path_of(self, entry: Entry, file: str) -> str:
        """In the release, of a file by its name in the output's manifest."""
        return f"{entry.repository}/{self.output(entry).shown(file)}"

    def is_sent(self, entry: Entry, file: str, checksum: str) -> bool:
        return checksum in self.record.sent.get(self.path_of(entry, file), ())

    def away(self, entry: Entry, finished: Finished) -> dict[str, Digest]:
        """Its weight files that are only on the Hub."""
        if not self.record.sent:
            return {}
        sums, output = finished.file_checksums(), finished.store.folder
        return {
            name: self.record.sent[self.path_of(entry, name)][own]
            for name, own in sums.items()
            if not output.stat(name) and self.is_sent(entry, name, own)
        }


def open_release(folder: Folder) -> ReleaseFolder:
    assert isinstance(folder, LocalFolder)
    return ReleaseFolder(folder, read_record(folder) or Record(name=""))
