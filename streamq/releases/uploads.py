"""Sends a release's folders to the Hub, each as a repository."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from streamq.checkpoints.source import find_source
from streamq.containers.checksums import checksum
from streamq.containers.folder import Folder
from streamq.engine.audit.damage import find_damage
from streamq.engine.runners.runner import Meter, Runner
from streamq.engine.state.manifest import MANIFEST
from streamq.engine.stores.finished import Finished
from streamq.errors import InputError, StreamqError, bulleted
from streamq.releases.folder import Entry, ReleaseFolder
from streamq.releases.hub_repo import STAGING, Digest, HubFile, HubRepo
from streamq.releases.pages import README, is_edited
from streamq.results import Progress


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
                taken = [file for file in there if entry.has(f"{name}/{file}")]
                if taken and self._release.output(entry).shown(MANIFEST) not in there:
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
                    own: digest
                    for own, digest in sent[path].items()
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

    def publish(self, entries: Sequence[Entry], pages: Iterable[str], runner: Runner) -> list[str]:
        """All the finished outputs of one repository, with these other files, in one commit.

        It returns warnings.
        """
        release, name = self._release, entries[0].repository
        local = {page: release.folder.path(f"{name}/{page}") for page in pages}
        weights: dict[str, str] = {}  # From each one's name to its checksum.
        for entry in entries:
            finished, output = release.finished(entry), release.output(entry)
            unsent = self.unsent(entry, finished, runner)
            local |= {path.partition("/")[2]: file for path, (file, _) in unsent.items()}
            local |= {output.shown(n): output.path(n) for n in (*finished.store.files, MANIFEST)}
            weights |= {output.shown(n): own for n, own in finished.file_checksums().items()}
        record, repository = release.record, self.repository(name, _size(local.values()))
        before, warnings = repository.files(), list[str]()
        card = checksum(local[README].read_bytes()) if README in local else ""
        if self._has_other_card(name, card):
            del local[README]
            card = record.published.get(f"{name}/{README}", "")
            warnings.append(
                f"The card of {repository.url} was written or edited there, so it stays, and may "
                "be out of date. To get this one, delete it there and run the same command again."
            )
        others = [n for n in before if n.endswith(f".{MANIFEST}") and n not in local]
        warnings += (
            f"{repository.url} also has {n.removesuffix(f'.{MANIFEST}')}, which is not a finished "
            "output of this release. It is not updated, and is not on the card."
            for n in others
        )
        own = (n for n in before if any(entry.has(f"{name}/{n}") for entry in entries))
        stale = {*own, *(n for n in before if f"{name}/{n}" in record.published)} - {
            *others,
            README,
        }
        sent = {f: record.sent[f"{name}/{f}"][own] for f, own in weights.items() if f not in local}
        repository.publish(local, sent, stale)
        self._note_published(repository, weights, stale, local, card)
        return warnings

    def _has_other_card(self, name: str, ours: str) -> bool:
        data, record = self.repository(name).read(README), self._release.record
        known = ours, record.published.get(f"{name}/{README}")
        return bool(ours and data and is_edited(data) and checksum(data) not in known)

    def _note_published(
        self,
        repository: HubRepo,
        weights: Mapping[str, str],
        stale: Iterable[str],
        local: Iterable[str],
        card: str,
    ) -> None:
        record, there = self._release.record, repository.files()
        name = repository.repo_id.partition("/")[2]
        for path in (f"{name}/{file}" for file in stale):
            record.sent.pop(path, None)
            record.published.pop(path, None)
        record.sent |= {f"{name}/{f}": {own: _digest(there[f])} for f, own in weights.items()}
        record.published |= {f"{name}/{file}": "" for file in local if file not in weights}
        record.published[f"{name}/{README}"] = card
        ours = ((path, own) for path, own in record.sent.items() if path.startswith(f"{name}/"))
        # Those of an unfinished output lie only on the branch.
        if all(_has(there, path, digest) for path, own in ours for digest in own.values()):
            repository.drop_staging()
        self._release.save()

    def location(self, entry: Entry, first_file: str) -> str:
        """For a published output. Its URL names the commit."""
        repository, output = self.repository(entry.repository), self._release.output(entry)
        root = f"hf://{repository.repo_id}@{repository.head()}"
        return f"{root}/{output.shown(first_file)}" if output.is_named_as_file else root

    def folder(self, entry: Entry, away: Mapping[str, Digest]) -> Folder:
        """The repository, for an update to copy from."""
        repository = self.repository(entry.repository)
        for branch in ("main", STAGING):
            there = repository.files(staged=branch == STAGING)
            if all(_has(there, self._release.path_of(entry, n), own) for n, own in away.items()):
                return find_source(f"hf://{repository.repo_id}@{branch}").folder
        raise InputError(
            f"{repository.url} has its files on no one branch, so it cannot be updated. Make it "
            "anew: list it in --make, and add --restart."
        )


def _has(files: Mapping[str, HubFile], path: str, digest: Digest) -> bool:
    return (file := files.get(path.partition("/")[2])) is not None and file.is_same(digest)


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _digest(file: HubFile) -> Digest:
    return Digest(file.size, file.sha256 or "", () if file.sha256 else (file.blob_id,))
