"""All that a user asks of a job's bytes: its settings, and the data that they only refer to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.containers.locations import Location
from streamq.errors import InputError
from streamq.importance.imatrix import Imatrix, read_imatrix
from streamq.planning.given_options import Options
from streamq.planning.options import settings_from
from streamq.planning.settings import AUTO, RTN, Settings


class Order(NamedTuple):
    settings: Settings
    imatrix: Imatrix | None
    why_rtn: str | None = None  # Where that takes the place of the default method.
    text: Location | None = None  # To tune on,
    tokens: NDArray[np.int64] | None = None  # and its sequences, once the tokenizer has been read.
    warnings: tuple[str, ...] = ()

    def continuing(self, earlier_method: str | None) -> "Order":
        """The default may have changed since a job began, and its command must still serve."""
        settings = self.settings
        if (settings.method, earlier_method) != (AUTO, RTN) or (
            settings.imatrix and settings.to != "gguf"
        ):
            return self
        return self._replace(why_rtn="the output's job began with it. To search, add --restart")


def order_from(arguments: Mapping[str, Any]) -> Order:
    """From the arguments of `quantize`, of which it takes those that are `Options`."""
    given = Options.among(arguments)
    imatrix = None if given.imatrix is None else read_imatrix(given.imatrix)
    settings, warnings = settings_from(given, imatrix.checksum if imatrix else None)
    if settings.imatrix and not imatrix:
        raise _needs_imatrix()
    return Order(settings, imatrix, text=given.text, warnings=tuple(warnings))


def repeated_order(settings: Settings, path: Location | None, encodes: bool) -> Order:
    """That of a finished job. Only encoding needs its importance data again."""
    imatrix = None if path is None else read_imatrix(path)
    if imatrix and imatrix.checksum != settings.imatrix:
        raise InputError(
            f"{imatrix.path} is not the importance data that this output was made with. "
            + ("Give that file." if settings.imatrix else "It had none: leave out --imatrix.")
        )
    if encodes and settings.imatrix and not imatrix:
        raise _needs_imatrix()
    return Order(settings, imatrix)


def _needs_imatrix() -> InputError:
    return InputError(
        "That run used an importance matrix, of which its manifest holds only a checksum. "
        "Give the file with --imatrix."
    )
