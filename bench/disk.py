"""What the disk alone takes, and giving each job the same start, warm or cold."""

import os
from pathlib import Path

import numpy as np
import psutil

COPY = "`cp` and `sync`"
READ = "Reading the source"
CAN_EVICT = hasattr(os, "posix_fadvise")
_TOUCHED = 6 * 2**30


def copy_command(source: Path | str, output: Path) -> list[Path | str]:
    return ["sh", "-c", 'cp -RL "$0" "$1" && sync', source, output]


def read_command(source: Path | str) -> list[Path | str]:
    return ["sh", "-c", 'cat "$0"/*.safetensors > /dev/null', source]


def settle() -> None:
    """Syncs, and touches free memory, which a virtual machine may have handed back to its host.

    Getting it again can take 2 s a gigabyte, which only the jobs after a small one would pay.
    """
    os.sync()
    np.ones(min(_TOUCHED, psutil.virtual_memory().free * 3 // 4), np.uint8)


def evict(model: Path | str) -> None:
    os.sync()
    for file in Path(model).glob("*.safetensors"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    settle()
