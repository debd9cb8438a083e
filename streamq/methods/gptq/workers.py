"""Carries a task that needs torch through a scheduler, which may have none."""

import pickle
from dataclasses import dataclass
from typing import Any

from streamq.errors import InputError
from streamq.extras import require_quality


@dataclass(frozen=True)
class TorchTask:
    pickled: bytes  # By the driver, as Dask itself would.

    def __call__(self) -> Any:
        try:
            require_quality()
        except InputError as error:
            raise InputError(f"A worker of the cluster cannot run experts. {error}") from None
        return pickle.loads(self.pickled)()
