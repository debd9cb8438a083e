"""How much disk a job needs."""

from streamq.containers.local_folder import LocalFolder
from streamq.engine.stores.store import Store
from streamq.engine.work import Work
from streamq.errors import StreamqError
from streamq.sizes import format_size

_BOOKKEEPING_PER_PIECE = 700  # Bytes of journal and manifest, generously.
_BOOKKEEPING_PER_TENSOR = 1500


def disk_needed(work: Work, store: Store, on_cluster: bool) -> int:
    stages = sum(stage.disk_bytes for stage in work.stages)
    return store.disk_bytes(work.output_bytes, on_cluster) + stages + bookkeeping_bytes(work)


def bookkeeping_bytes(work: Work) -> int:
    layout = work.layout
    pieces, tensors = layout.piece_count, len(layout.tensors)
    return pieces * _BOOKKEEPING_PER_PIECE + tensors * _BOOKKEEPING_PER_TENSOR


def refuse_small_disk(work: Work, store: Store, on_cluster: bool) -> None:
    if not isinstance(output := store.folder, LocalFolder):
        return
    needed, free = disk_needed(work, store, on_cluster), output.free_bytes()
    # All that the folder holds is ours, and is either kept or removed.
    if needed > free and (needed := needed - output.used_bytes()) > free:
        raise StreamqError(
            f"{output.locate()} needs {needed:,} bytes of disk ({format_size(needed)}), "
            f"and {free:,} are free ({format_size(free)}). Free some, or choose another disk."
        )
