"""Puts an update, once it is whole, in the place of the output in whose work folder it was made."""

from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.state.job_record import EARLY, UPDATE, WORK
from streamq.engine.state.lock import locked
from streamq.engine.state.manifest import MANIFEST, read_manifest
from streamq.engine.stores.finished import Finished, is_being_replaced, with_manifest

_CLEARED = f"{UPDATE}/.cleared"  # From then on, a file in the output may be a new one.


def settle(output: Folder) -> None:
    """Finishes a swap that was killed."""
    if isinstance(output, LocalFolder) and (is_being_replaced(output) or output.stat(_CLEARED)):
        with locked(output):
            swap_in(output)


def tidy(output: Folder) -> None:
    """For a finished output that needs no work: removes what a killed run has left in it."""
    if output.list(WORK):
        with locked(output):
            output.remove_tree(EARLY)
            output.remove_tree(UPDATE)
    output.remove_if_empty(WORK)


def update_folder(output: LocalFolder) -> LocalFolder:
    return LocalFolder(output.path(UPDATE))


def swap_in(output: LocalFolder) -> None:
    """Call it with the output locked. If it is killed, calling it again finishes it.

    What a loader opens first is away while other files change, so no mix of old and new loads.
    """
    if not is_being_replaced(output):
        if output.stat(_CLEARED):
            output.remove_tree(UPDATE)
        return
    inner = update_folder(output)
    new_manifest, old_manifest = read_manifest(inner), read_manifest(output)
    if not (old_manifest and new_manifest):  # The user has deleted what it was to join.
        output.remove_tree(UPDATE)
        return
    new = with_manifest(inner, new_manifest)
    *others, _, last = new.store.owned().files
    if not output.stat(_CLEARED):
        stale = _stale(with_manifest(output, old_manifest), new)
        if stale or any(map(inner.stat, others)):
            if last not in stale and not inner.stat(last) and output.stat(last):
                output.move(last, f"{UPDATE}/{last}")
                output.sync([f"{UPDATE}/{last}"])
            output.remove([last, *reversed(stale)])
        output.sync([])
        output.create(_CLEARED, b"")
        output.sync([_CLEARED])
    for names in (others, [last], [MANIFEST]):
        for name in filter(inner.stat, names):
            output.move(f"{UPDATE}/{name}", name)
        output.sync(names)
    output.remove_tree(UPDATE)


def _stale(old: Finished, new: Finished) -> list[str]:
    """Old files that no new one will overwrite, as that one is not needed or is on the Hub."""
    before, after, names = old.file_checksums(), new.file_checksums(), new.store.owned().files
    return [
        name
        for name in old.store.owned().files
        if name not in names
        or (before.get(name) != after.get(name) and not new.store.folder.stat(name))
    ]
