"""How much memory and how many cores this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: where it is mounted, and the file that holds the limit.
_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def default_memory_cap(root: Path = Path("/")) -> int:
    """Three quarters of what is there, which leaves room for the page cache."""
    return min([psutil.virtual_memory().available, *_cgroup_limits(root)]) * 3 // 4


def _cgroup_limits(root: Path) -> Iterator[int]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        for controller in _LIMITS.keys() & controllers.split(","):
            mount, file = _LIMITS[controller]
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):  # Any ancestor may hold the tightest limit.
                with suppress(OSError, ValueError):
                    yield int((root / "sys/fs/cgroup" / mount / level / file).read_text())


def usable_cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)
