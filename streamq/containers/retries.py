"""How long to wait before a request is tried again."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from streamq import notices
from streamq.errors import StreamqError

_PAUSES_IF_UNSAID = (5, 10, 20, 40, 80, 160, 300, 300)  # The Hub counts in windows of 5 minutes.
_LONGEST_WAIT = 3600
MARGIN_SECONDS = 1.0  # Servers round their figure down.

_told_until: dict[str, float] = {}


def wait_out_limit(server: str, headers: Mapping[str, str], earlier: int, cure: str = "") -> None:
    """For a reply of 429, which follows `earlier` others."""
    if earlier >= len(_PAUSES_IF_UNSAID):
        raise StreamqError(
            f"{server} still limits requests after {earlier} waits. Run the same command again "
            f"later.{cure}"
        )
    said = _seconds_in(headers)
    seconds = _PAUSES_IF_UNSAID[earlier] if said is None else said + MARGIN_SECONDS
    if seconds > _LONGEST_WAIT:
        raise StreamqError(
            f"{server} takes no more requests for {seconds / 3600:,.1f} hours. Run the same "
            f"command again then.{cure}"
        )
    if time.monotonic() >= _told_until.get(server, 0):  # Once for all threads.
        _told_until[server] = time.monotonic() + seconds
        notices.tell(f"{server} limits requests; waiting {seconds:.0f} s.{cure}")
    time.sleep(seconds)


def _seconds_in(headers: Mapping[str, str]) -> float | None:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    # Every reply of the Hub has this header, so it may not be the limit that was met.
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    after = next((value for key, value in headers.items() if key.lower() == "retry-after"), "")
    with suppress(ValueError):
        if after.isdecimal():
            return min(int(after), 10**9)
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    return None
