"""The samples in tests/stored, which releases wrote."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


def copy_of_samples(folder):
    return shutil.copytree(Path(__file__).parents[1] / "stored/version-1", folder / "stored")


@contextmanager
def never_moved(file):
    """Gives `file` the times and inode that it had when the sample was written."""
    real = os.stat

    def stat(path, **options):
        found = real(path, **options)
        if str(path) != str(file):
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_mtime_ns": 1, "st_ctime_ns": 2, "st_ino": 3})

    with mock.patch("os.stat", stat):
        yield
