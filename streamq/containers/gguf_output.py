"""An output that is named as one GGUF file, seen as a folder of its own.

Inside, the weights are always model.gguf, so that the name given to them changes no byte. On disk,
the manifest and the work folder lie beside the file, under names that start with its own.
"""

import os
import re
from pathlib import Path

from streamq.containers.folder import FileStat
from streamq.containers.local_folder import LocalFolder

SUFFIX = ".gguf"
STEM = "model"
# Never listed, since one that the user made may lie beside an output that has none.
MMPROJ = f"mmproj-{STEM}{SUFFIX}"
SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_COMPANIONS = ("streamq-manifest.json", ".streamq-work")


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def split_name(stem: str, number: int, count: int, suffix: str = SUFFIX) -> str:
    return f"{stem}-{number:05}-of-{count:05}{suffix}"


class GgufOutput(LocalFolder):
    is_named_as_file = True

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent)
        split = SPLIT.fullmatch(file.name)  # Any part of a split output names the whole.
        self._file = split[1] + split[4] if split else file.name
        self._stem = self._file[: -len(SUFFIX)]

    def path(self, name: str) -> Path:
        first, _, rest = name.partition("/")
        return self.root / self.shown(first) / rest if first else self.root

    def shown(self, name: str) -> str:
        if name == STEM + SUFFIX:
            return self._file
        if name == MMPROJ:
            return f"mmproj-{self._file}"
        if (split := SPLIT.fullmatch(name)) and split[1] == STEM:
            return self._stem + name.removeprefix(STEM)
        return f"{self._file}.{name.removeprefix('.')}"

    def locate(self, name: str = "") -> str:
        return str(self.path(name) if name else self.root / self._file)

    def list(self, subfolder: str = "") -> dict[str, FileStat]:
        if subfolder:
            return super().list(subfolder)
        neighbours = {path.name for path in self.root.iterdir()} if self.root.is_dir() else set()
        splits = {f"{STEM}-{m[2]}-of-{m[3]}{m[4]}" for m in map(SPLIT.fullmatch, neighbours) if m}
        names = (STEM + SUFFIX, *sorted(splits), *_COMPANIONS)
        # A volume that ignores case or accents' encoding lists a name as it was first spelled.
        return {n: self.stat(n) or FileStat(0) for n in names if os.path.lexists(self.path(n))}
