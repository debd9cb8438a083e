"""`verify`: rehash, compare with the source, and repair."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace

from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.containers.zarr_store import LIBRARY_BYTES
from streamq.engine.audit.comparison import Comparison, compare
from streamq.engine.audit.damage import find_damage, read_with_safetensors
from streamq.engine.audit.repair import remake_manifest, repair, stored_settings
from streamq.engine.conversion import Conversion
from streamq.engine.ownership import refuse_overlap
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.runner import Runner
from streamq.engine.state.job_record import WORK
from streamq.engine.state.lock import Fence, locked
from streamq.engine.state.manifest import MANIFEST, DamagedManifestError, Manifest, decode_manifest
from streamq.engine.stores.finished import (
    Finished,
    is_output,
    not_an_output,
    open_finished,
    store_kind,
    with_manifest,
)
from streamq.errors import InputError, StreamqError, bulleted
from streamq.planning.settings import Settings
from streamq.results import Damage, Verification


@dataclass(frozen=True)
class Verifier:
    output: Folder
    # The work that made the output, from its settings and, unless that is lost, its manifest.
    work_from: Callable[[Settings, Manifest | None], Conversion] | None
    resources: Resources
    skipped: Collection[str] = ()  # Weight files that are not here to be checked.

    def verify(self) -> Verification:
        found = self._open()
        if isinstance(found, Damage):
            return Verification(False, 0, [found], [], False, [], None)
        with ExitStack() as stack:
            return self._check(found, stack, fence=None, repaired=[])

    def verify_and_repair(self) -> Verification:
        if (
            not isinstance(self.output, LocalFolder)
            and not store_kind(self.output).has_file_per_part
        ):
            raise InputError(f"{self.output.locate()} cannot be repaired in place. Download it.")
        self._open()  # Lock no folder that is not ours.
        with ExitStack() as stack:
            fence = stack.enter_context(locked(self.output))
            found = self._open()
            if isinstance(found, Damage):
                return self._check(self._restore_manifest(stack), stack, fence, [found])
            return self._check(found, stack, fence, [])

    def _open(self) -> Finished | Damage:
        if not is_output(self.output):
            if stored_settings(self.output) is None:
                raise not_an_output(self.output)
            return Damage(
                self.output.shown(MANIFEST), None, "it is missing, so nothing can be checked"
            )
        try:
            return open_finished(self.output)
        except DamagedManifestError as error:
            return Damage(self.output.shown(MANIFEST), None, error.problem)

    def _runner(self, found: Finished | None, work: Conversion | None, stack: ExitStack) -> Runner:
        folders = [self.output, *([work.source] if work else [])]
        remote = not all(isinstance(folder, LocalFolder) for folder in folders)
        if found:
            needs = found.memory_needs(remote)
            needs = needs.with_rounding(work.plan.rounding) if work else needs
        else:
            assert work
            needs = work.plan.memory_needs(remote)
        if (found.store if found else store_kind(self.output)).has_file_per_part:
            needs = replace(needs, program=needs.program + LIBRARY_BYTES)
        return stack.enter_context(self.resources.runner(needs))

    def _check(
        self, found: Finished, stack: ExitStack, fence: Fence | None, repaired: list[Damage]
    ) -> Verification:
        manifest = found.manifest
        work = self.work_from(manifest.settings, manifest) if self.work_from else None
        runner = self._runner(found, work, stack)
        findings = find_damage(found, runner, self.skipped)
        comparison = Comparison([], [], None)
        if work:
            by_file = found.store.layout.pieces_by_file()
            away = {
                n for file in self.skipped for numbers in by_file.get(file, ()) for n in numbers
            }
            comparison = compare(found, work, {*findings.pieces, *away}, runner)
        damaged = findings.as_damage(found)
        if fence and work and (findings.files or findings.pieces):
            refuse_overlap(self.output, work.source, work.source_files, work.source_is_whole_folder)
            if not comparison.source_differences:
                repair(found, findings, work, fence, runner)
                remaining = find_damage(found, runner, self.skipped).as_damage(found)
                repaired = repaired + [damage for damage in damaged if damage not in remaining]
                damaged = remaining
        unread = {*self.skipped, *(each.file for each in damaged if not each.tensor)}
        damaged += read_with_safetensors(found, unread)
        files = {
            output.name: self.output.shown(output.parts[0].file) for output in manifest.outputs
        }
        damaged += [
            Damage(files[name], name, "it does not decode to the error that the manifest records")
            for name in comparison.wrong_tensors
        ]
        return Verification(
            ok=not damaged and not comparison.source_differences,
            tensors=len(manifest.outputs),
            damaged=damaged,
            repaired=repaired,
            compared_with_source=work is not None,
            source_differences=comparison.source_differences,
            relative_error=None if findings.pieces else comparison.relative_error,
        )

    def _restore_manifest(self, stack: ExitStack) -> Finished:
        assert self.work_from
        if settings := stored_settings(self.output):
            work = self.work_from(settings, None)
            runner = self._runner(None, work, stack)
            data = remake_manifest(work, runner)
            found = with_manifest(self.output, decode_manifest(data, self.output))
            # With no manifest, only the weights can show that this is the right source.
            if not find_damage(found, runner).pieces:
                _refuse_disputed_files(found)
                self.output.replace(MANIFEST, data, WORK)
                self.output.sync([MANIFEST])
                return found
        raise StreamqError(
            f"{self.output.locate(MANIFEST)} cannot be made again: the weights are damaged too, "
            "come from another source, or were rewritten by another tool. For an output that can "
            "be checked, quantize again."
        )


def _refuse_disputed_files(found: Finished) -> None:
    """With no manifest to judge, a file unlike the source's may be the better of the two."""
    folder = found.store.folder
    disputed = [
        place
        for file in found.manifest.files
        if not file.header_size
        and folder.stat(place := found.store.place_of(file.name))
        and found.intact_bytes(file) is None
    ]
    if disputed:
        raise StreamqError(
            f"{folder.locate(MANIFEST)} cannot be made again: these files differ from what this "
            f"source gives, and nothing shows which is right:{bulleted(disputed)}Give the source "
            "as it was quantized, or move them away to have them made from this one."
        )
