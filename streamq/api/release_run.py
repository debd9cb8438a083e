"""One run of `release`: survey, make, score, write the cards, upload."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from streamq.api.planner import Planner
from streamq.api.release_jobs import Order, ReleaseJobs
from streamq.api.release_scores import NOT_ASKED, Scoring
from streamq.api.shared_source import SharedSource
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location
from streamq.engine.ownership import refuse_overlap
from streamq.engine.resume import read_earlier
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.runner import Runner
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stage import KeptWorkspace
from streamq.engine.state.job_record import EARLY
from streamq.engine.state.lock import Fence, locked
from streamq.engine.stores.finished import Finished, is_output
from streamq.engine.swap import settle, tidy
from streamq.errors import InputError, StreamqError
from streamq.methods.method import NeedsImportanceError
from streamq.planning.layout import Layout
from streamq.planning.memory import memory_needs
from streamq.planning.options import Options
from streamq.planning.summary import totals
from streamq.releases import pages
from streamq.releases.folder import RECORD, Entry, ReleaseFolder, begun_record
from streamq.releases.item_options import flags_of, options_for, with_kept
from streamq.releases.items import Item
from streamq.releases.uploads import Uploads
from streamq.releases.writing import FOR_PAGES, too_small
from streamq.results import ReleasedOutput, ReleaseResult
from streamq.sizes import format_size

# The Hub's client fetches no more than 50 GB of a file without Xet, and llama.cpp has no Xet.
LARGEST_FILE = 48 * 10**9
_FILES_OPEN_AT_ONCE = 3  # For each output, as its files' ends fall between those of others.


class Destination(NamedTuple):
    owner: str | None
    is_public: bool
    disk: int | None


class ReleaseRun:
    def __init__(
        self,
        folder: LocalFolder,
        common: Options,
        resources: Resources,
        scoring: Scoring | None,
        destination: Destination,
        update: bool,
        restart: bool,
    ) -> None:
        self._started, self._folder, self._common = time.monotonic(), folder, common
        self._resources, self._scoring, self._to = resources, scoring, destination
        self._update, self._restart = update, restart
        self._may_change = update or restart  # Whether the source may be another than before.
        self._orders: list[Order] = []
        self._warnings: list[str] = []

    def survey(
        self, items: Sequence[Item], name: str | None, base_model: str | None, is_dry: bool
    ) -> None:
        """Plans every output and refuses all that it can, before any work."""
        common, owner = self._common, self._to.owner
        self._source = source = SharedSource(common)
        for item in items:  # What is wrong with the options alone.
            self._planner(item, None)
        if self._scoring and (obstacle := self._scoring.obstacle()) and is_dry:
            self._warnings.append(f"Nothing will be scored. {obstacle}")
        checkpoint = source.checkpoint
        is_whole = checkpoint.source.only_file is None
        refuse_overlap(self._folder, checkpoint.source.folder, checkpoint.weight_files, is_whole)
        self._record_seen = self._folder.read_whole(RECORD)
        record = begun_record(self._folder, checkpoint, name, base_model, self._may_change)
        self._release = release = ReleaseFolder(self._folder, record)
        self._take_owner(owner)
        self._uploads = None
        if owner:
            self._uploads = Uploads(release, owner, self._to.is_public, self._resources.progress)
        if self._uploads and not is_dry:
            self._uploads.forget_lost()
        self._jobs = ReleaseJobs(
            release, source, self._resources, self._uploads, self._update, self._restart
        )
        self._largest = _largest_file(self._to.disk, len(items), self._resources.is_cluster)
        for entry in () if is_dry else record.outputs:
            settle(release.output(entry))
        for item in items:
            self._order(item, is_dry)
        listed = {order.entry.path for order in self._orders}
        for entry in [entry for entry in record.outputs if entry.path not in listed]:
            self._survey(Order(entry, None), is_dry)
        for group in self._jobs.groups(self._orders):
            self._resources.allot(self._jobs.needs(group))
        self._refuse_small_disk()
        if self._uploads and not is_dry:
            self._uploads.check(record.outputs)

    def _take_owner(self, owner: str | None) -> None:
        release, record = self._release, self._release.record
        there = [entry for entry in record.outputs if is_output(release.output(entry))]
        record.sent = {p: own for p, own in record.sent.items() if any(e.has(p) for e in there)}
        if record.owner not in (None, owner) and any(not self._folder.stat(p) for p in record.sent):
            raise InputError(
                f"{self._folder.locate()} has files that lie only on the Hub, under "
                f"{record.owner}. Give --upload {record.owner}, or choose another folder."
            )
        if owner and owner != record.owner:
            record.owner, record.sent, record.published = owner, {}, {}

    def _planner(self, item: Item, shard_size: int | None) -> Planner:
        options = options_for(item, self._common, shard_size)
        try:
            return Planner(options, self._resources, self._source)
        except InputError as error:
            raise error.about(item.label) from None

    def _order(self, item: Item, is_dry: bool) -> None:
        record = self._release.record
        path = item.path(record.name)
        if any(order.entry.path == path for order in self._orders):
            return
        known = next((e for e in record.outputs if e.path.casefold() == path.casefold()), None)
        entry = known or Entry(item.label, path, [])
        is_new = self._restart or not read_earlier(self._release.output(entry))
        entry.shard_size = None if is_new else entry.shard_size
        order = Order(entry, self._planner(item, entry.shard_size))
        try:
            self._survey(order, is_dry)
        except NeedsImportanceError as error:
            if not item.stand_in:
                raise
            self._warnings.append(f"The ladder has {item.stand_in.label} in place of {error}")
            self._order(item.stand_in, is_dry)
            return
        is_large = order.footprint and order.footprint.largest_file > self._largest
        if is_large and is_new and self._common.shard_size is None:
            entry.shard_size = self._largest
            self._orders.remove(order)
            self._survey(order := Order(entry, self._planner(item, entry.shard_size)), is_dry)
        flags = list(flags_of(options_for(item, self._common, entry.shard_size)))
        entry.flags = flags if is_new else with_kept(flags, entry.flags)
        if not known:
            record.outputs.append(entry)

    def _survey(self, order: Order, is_dry: bool) -> None:
        try:
            self._jobs.survey(order, is_dry)
        except InputError as error:
            raise error.about(order.entry.label) from None
        self._orders.append(order)
        self._jobs.forget_plans_beyond_cap(self._orders)

    def _disk_bytes(self) -> int:
        """What this run adds to the folder at the most."""
        needed = 0
        for order in self._orders:
            if order.footprint:  # What a new output has on disk is either kept or removed.
                begun = 0 if order.old_checksum else self._release.output(order.entry).used_bytes()
                needed += max(0, order.footprint.disk_bytes - begun)
        return needed if self._to.disk is None else min(needed, self._to.disk)

    def _refuse_small_disk(self) -> None:
        own = [order.footprint for order in self._orders if order.footprint]
        needed, free = self._disk_bytes(), self._folder.free_bytes()
        if self._to.disk is not None:
            needed = min(needed, self._to.disk - self._folder.used_bytes())
            others = sum(each.disk_bytes - each.weight_bytes + FOR_PAGES for each in own)
            others += sum(e.stored_bytes() for e in {each.estimate for each in own} if e)
            largest = max((each.largest_file for each in own), default=0)
            if others + (largest := largest * (1 + self._resources.is_cluster)) > self._to.disk:
                raise too_small(self._release, self._to.disk, others, largest)
        self._shortage = None
        if needed > free:
            self._shortage = (
                f"{self._folder.locate()} needs {needed:,} bytes of disk ({format_size(needed)}), "
                f"and {free:,} are free ({format_size(free)}). Free some, list fewer outputs, or "
                "give --upload with a --disk that is free."
            )

    def planned(self) -> ReleaseResult:
        self._warnings += filter(None, [self._shortage])
        return self._result(self._disk_bytes(), is_dry=True)

    def make(self) -> ReleaseResult:
        if self._shortage:
            raise StreamqError(self._shortage)
        release, jobs, disk_bytes = self._release, self._jobs, self._disk_bytes()
        with locked(self._folder) as fence:
            if self._folder.read_whole(RECORD) != self._record_seen:
                raise StreamqError(
                    f"Another run has changed {self._folder.locate()} meanwhile. Run the same "
                    "command again."
                )
            release.record.is_finished = False
            release.save()
            for order in (
                each for each in self._orders if each.old_checksum and not each.footprint
            ):
                tidy(release.output(order.entry))
                self._free_disk(order.entry)
            if any(order.footprint and not order.old_checksum for order in self._orders):
                self._fetch(disk_bytes)
                self._estimate(fence)
            for group in jobs.groups(self._orders):
                self._warnings += jobs.make(group, self._to.disk)
            self._source.forget_plans()
            self._folder.remove_tree(EARLY)
            self._give_evidence()
            release.record.is_finished = True
            release.save()
        return self._result(disk_bytes, is_dry=False)

    def _local_runner(self) -> Runner:
        needs = memory_needs(Layout([]), 0, 0, remote=False)
        own = self._resources
        return ThreadRunner(Resources(own.memory, own.workers).allot(needs).workers, own.progress)

    def _free_disk(self, entry: Entry) -> None:
        """Of an output that was finished without --disk."""
        if self._to.disk is not None and self._uploads:
            finished = self._release.finished(entry)
            self._uploads.stage(self._uploads.unsent(entry, finished, self._local_runner()))
            finished.store.folder.remove(finished.store.weight_files)

    def _fetch(self, disk_bytes: int) -> None:
        """A Hub id is downloaded if there is room for it, but never under --disk."""
        if self._source.fetch(self._folder, disk_bytes, streams=self._to.disk is not None):
            orders, self._orders = self._orders, []
            for order in orders:
                order.planned = None
            for order in orders:
                self._survey(order, is_dry=False)

    def _estimate(self, fence: Fence) -> None:
        """Once for all outputs, and before budgets are spent, since those go by it."""
        group = next(iter(self._jobs.groups(self._orders)))
        new = (order.footprint for order in self._orders if not order.old_checksum)
        estimates = dict.fromkeys(each.estimate for each in new if each and each.estimate)
        checkpoint = self._source.checkpoint
        with self._resources.runner(self._jobs.needs(group)) as runner:
            runner.admit(checkpoint.source.folder, checkpoint.weight_files, fence)
            for number, estimate in enumerate(estimates):
                estimate.recall(estimate.origin)
                estimate.run(
                    KeptWorkspace(
                        runner,
                        checkpoint.source.folder,
                        checkpoint.weight_files,
                        fence=fence,
                        subfolder=f"{EARLY}/{estimate.name}-{number}",
                    )
                )

    def _finished(self) -> list[Entry]:
        found = []
        for entry in self._release.record.outputs:
            output = self._release.output(entry)
            earlier = read_earlier(output)
            if isinstance(earlier, Finished) and not self._jobs.is_deleted(entry, earlier):
                found.append(entry)
            elif earlier and not isinstance(earlier, Finished):
                self._warnings.append(
                    f"{output.locate()} is unfinished, and is left out of the cards. Add it to "
                    "--make to finish it, or delete it."
                )
            else:
                self._release.record.outputs = [
                    e for e in self._release.record.outputs if e != entry
                ]
        return found

    def _give_evidence(self) -> None:
        release, scoring, entries = self._release, self._scoring, self._finished()
        pages.copy_licences(release, entries, self._source.checkpoint, self._may_change)
        release.record.unscored = None if scoring else NOT_ASKED
        if scoring:
            away: list[Entry] = []
            if is_due := scoring.is_due(release, entries):
                self._source.fetch(self._folder, 0, streams=self._to.disk is not None)
                away = [entry for entry in entries if release.away(entry, release.finished(entry))]
            if away:  # They are scored from the Hub, which also shows that it serves them whole.
                release.record.unscored = "Scoring had not finished."
                self._publish(entries)

            def location(entry: Entry) -> Location:
                if entry in away and self._uploads:
                    first = release.finished(entry).store.weight_files[0]
                    return self._uploads.location(entry, first)
                return self._folder.path(entry.path)

            source = self._source.checkpoint.source
            self._warnings += scoring.score(release, entries if is_due else [], source, location)
        self._publish(entries)

    def _publish(self, entries: Sequence[Entry]) -> None:
        release = self._release
        self._warnings += pages.write_pages(release, pages.listing_of(release, entries))
        if not self._uploads:
            return
        for name in dict.fromkeys(entry.repository for entry in entries):
            own = [entry for entry in entries if entry.repository == name]
            files = pages.files_in(release, name)
            self._warnings += self._uploads.publish(own, files, self._local_runner())

    def _result(self, disk_bytes: int, is_dry: bool) -> ReleaseResult:
        outputs = [o for order in self._orders if (o := self._released(order, is_dry))]
        groups = self._jobs.groups(self._orders)
        peaks = [self._resources.allot(self._jobs.needs(group)).peak for group in groups]
        notes = _by_text((order.entry.label, order.notes) for order in self._orders)
        if len(groups) > 1:
            notes.append(
                f"The source is read {len(groups)} times: jobs that run the model go alone, and "
                "others share a read as far as their plans fit in --memory."
            )
        warnings = _by_text((order.entry.label, order.warnings) for order in self._orders)
        if not self._release.record.base_model:
            warnings.append(
                "The cards name no base model, since the source is not a Hub id. Give "
                "--base-model OWNER/NAME."
            )
        if "license" not in self._release.record.front_matter:
            warnings.append(
                "The cards name no licence, since the source's README.md has none. Check that you "
                "may publish this model, and add its licence to them."
            )
        return ReleaseResult(
            self._folder.locate(),
            is_dry,
            sorted(outputs, key=lambda output: -output.output_bytes),
            sum(output.output_bytes for output in outputs),
            disk_bytes,
            max(peaks, default=0),
            time.monotonic() - self._started,
            [*dict.fromkeys([*warnings, *self._warnings])],
            notes,
        )

    def _released(self, order: Order, is_dry: bool) -> ReleasedOutput | None:
        if (is_dry and order.result) or not (order.result or order.old_checksum):
            return order.result
        entry, finished = order.entry, self._release.finished(order.entry)
        manifest, layout = finished.manifest, finished.store.layout
        score = pages.score_of(entry, finished)
        return ReleasedOutput(
            entry.label,
            manifest.settings.to,
            entry.path,
            order.result.state if order.result else "kept",
            manifest.settings.method,
            manifest.output_bytes,
            totals(layout).bits_per_weight,
            layout.piece_count,
            order.result.pieces_resumed if order.result else layout.piece_count,
            manifest.error.relative,
            score.kl_divergence if score else None,
            score.top1_agreement if score else None,
            self._uploads.repository(entry.repository).url
            if self._uploads and not is_dry
            else None,
        )


def _largest_file(disk: int | None, outputs: int, is_cluster: bool) -> int:
    """So that every output can have its files open at once, and the source is read once."""
    if disk is None:
        return LARGEST_FILE
    share = max(1, disk // (outputs * _FILES_OPEN_AT_ONCE * (1 + is_cluster)))
    unit: int = 10 ** max(0, len(str(share)) - 2)
    return min(LARGEST_FILE, share // unit * unit)


def _by_text(said: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
    """Each once, with the outputs that it is about."""
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for label, texts in said:
        for text in texts:
            labels[text][label] = None
    return [f"{', '.join(own)}: {text}" for text, own in labels.items()]
