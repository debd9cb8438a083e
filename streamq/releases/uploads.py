"""Sends a release's folders to the Hub, each as a repository."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from streamq.checkpoints.source import find_source
from streamq.containers.folder import Folder
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.audit.damage import find_damage
from streamq.engine.runners.runner import Meter, Runner
from streamq.engine.state.manifest import MANIFEST, decode_headline
from streamq.engine.stores.finished import Finished
from streamq.errors import InputError, StreamqError, bulleted
from streamq.releases.folder import Entry, ReleaseFolder
from streamq.releases.hub_repo import Digest, HubFile, HubRepo
from streamq.results import Progress

_WEIGHTS = (".safetensors", ".gguf")


class Uploads:
    def __init__(
        self, release: ReleaseFolder, owner: str, public: bool, progress: Progress | None
    ) -> None:
        self._release, self._owner, self._public, self._progress = release, owner, public, progress

    def repository(self, name: str, size: int = 0) -> HubRepo:
        meter = Meter(self._progress, f"uploading to {name}", size)
        return HubRepo(f"{self._owner}/{name}", self._public, meter.advance)

    def check(self, entries: Sequence[Entry]) -> None:
        """Refuses what would stop the upload, or would mix its files with a stranger's."""
        for name in dict.fromkeys(entry.repository for entry in entries):
            (repository := self.repository(name)).check()
            there = repository.files()
            for entry in (entry for entry in entries if entry.repository == name):
                output = self._release.output(entry)
                stem = Path(entry.path).stem if output.is_named_as_file else ""
                own = (n for n in there if n.startswith((f"{stem}.", f"{stem}-0")) or not stem)
                taken = [file for file in own if file.endswith(_WEIGHTS)]
                if taken and output.shown(MANIFEST) not in there:
                    raise InputError(
                        f"{repository.url} holds weights that streamq did not make, such as "
                        f"{taken[0]}. Delete them there, or give another --name or --upload."
                    )

    def forget_lost(self) -> None:
        """Takes the files off the record that the Hub now lacks, or has otherwise."""
        sent = self._release.record.sent
        for name in dict.fromkeys(path.partition("/")[0] for path in sent):
            places = [self.repository(name).files(staged) for staged in (False, True)]
            for path in (path for path in sent if path.startswith(f"{name}/")):
                sent[path] = {
                    checksum: digest
                    for checksum, digest in sent[path].items()
                    if any(_has(place, path, digest) for place in places)
                }

    def stage(self, files: Mapping[str, tuple[Path, str]]) -> None:
        """From their paths in the release to where they lie and their checksums.

        Once it returns, the Hub has confirmed them and the record says so. They may then go.
        """
        for name in dict.fromkeys(path.partition("/")[0] for path in files):
            own = {p.partition("/")[2]: files[p][0] for p in files if p.startswith(f"{name}/")}
            digests = self.repository(name, size=_size(own.values())).stage(own)
            for file, digest in digests.items():
                path = f"{name}/{file}"
                self._release.record.sent.setdefault(path, {})[files[path][1]] = digest
            self._release.save()

    def unsent(
        self, entry: Entry, finished: Finished, runner: Runner
    ) -> dict[str, tuple[Path, str]]:
        """For `stage`. It rehashes them first, so that no damaged file is published."""
        release, output = self._release, self._release.output(entry)
        sums = finished.file_checksums()
        sent = {name for name, own in sums.items() if release.is_sent(entry, name, own)}
        if damage := find_damage(finished, runner, skipped=sent).as_damage(finished):
            raise StreamqError(
                f"{output.locate()} is not uploaded, since it has changed:"
                f"{bulleted([f'{each.file}: {each.problem}' for each in damage], 5)}"
                "Mend it with `streamq verify OUT --source SRC --repair`, or add --restart."
            )
        return {
            release.path_of(entry, name): (output.path(name), own)
            for name, own in sums.items()
            if name not in sent
        }

    def publish(self, entries: Sequence[Entry], pages: Iterable[str], runner: Runner) -> None:
        """All the finished outputs of one repository, with these other files, in one commit."""
        release, name = self._release, entries[0].repository
        local = {page: release.folder.path(f"{name}/{page}") for page in pages}
        weights: dict[str, str] = {}  # From each one's name to its checksum.
        stale: list[str] = []
        for entry in entries:
            finished, output = release.finished(entry), release.output(entry)
            unsent = self.unsent(entry, finished, runner)
            local |= {path.partition("/")[2]: file for path, (file, _) in unsent.items()}
            local |= {output.shown(n): output.path(n) for n in (*finished.store.files, MANIFEST)}
            weights |= {output.shown(n): own for n, own in finished.file_checksums().items()}
            stale += map(output.shown, self._earlier_files(entry))
        record, repository = release.record, self.repository(name, _size(local.values()))
        sent = {f: record.sent[f"{name}/{f}"][own] for f, own in weights.items() if f not in local}
        repository.publish(local, sent, stale)
        there = repository.files()
        record.sent |= {f"{name}/{file}": {} for file in stale}
        record.sent |= {f"{name}/{f}": {own: _digest(there[f])} for f, own in weights.items()}
        ours = ((path, own) for path, own in record.sent.items() if path.startswith(f"{name}/"))
        # Those of an unfinished output lie only on the branch.
        if all(_has(there, path, digest) for path, own in ours for digest in own.values()):
            repository.drop_staging()
        release.save()

    def _earlier_files(self, entry: Entry) -> list[str]:
        """Those of the output that this one replaces on the Hub."""
        name = self._release.output(entry).shown(MANIFEST)
        with suppress(*JSON_ERRORS):
            data = self.repository(entry.repository).read(name)
            return [file.name for file in decode_headline(data).files] if data else []
        return []

    def location(self, entry: Entry, first_file: str) -> str:
        """For a published output. Its URL names the commit."""
        repository, output = self.repository(entry.repository), self._release.output(entry)
        root = f"hf://{repository.repo_id}@{repository.head()}"
        return f"{root}/{output.shown(first_file)}" if output.is_named_as_file else root

    def folder(self, entry: Entry, away: Mapping[str, Digest]) -> Folder:
        """The repository, for an update to copy from."""
        repository = self.repository(entry.repository)
        there = repository.files()
        if not all(_has(there, self._release.path_of(entry, n), own) for n, own in away.items()):
            raise InputError(
                f"its upload to {repository.url} is unfinished. Finish it first, with the source "
                "as it was (--revision) and no --update, or give --restart."
            )
        return find_source(f"hf://{repository.repo_id}").folder


def _has(files: Mapping[str, HubFile], path: str, digest: Digest) -> bool:
    return (file := files.get(path.partition("/")[2])) is not None and file.is_same(digest)


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _digest(file: HubFile) -> Digest:
    return Digest(file.size, file.sha256 or "", () if file.sha256 else (file.blob_id,))
