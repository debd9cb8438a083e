"""What the disk alone takes, and emptying the page cache so that a job meets the disk."""

import os
from pathlib import Path

COPY = "`cp` and `sync`"
READ = "Reading the source"
CAN_EVICT = hasattr(os, "posix_fadvise")


def copy_command(source: Path | str, output: Path) -> list[Path | str]:
    return ["sh", "-c", 'cp -RL "$0" "$1" && sync', source, output]


def read_command(source: Path | str) -> list[Path | str]:
    return ["sh", "-c", 'cat "$0"/*.safetensors > /dev/null', source]


def evict(model: Path | str) -> None:
    os.sync()
    for file in Path(model).glob("*.safetensors"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
