"""Calls to the Hub's client that write: retried, quiet, and with each refusal explained."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from streamq.checkpoints.hub import avoids_xet
from streamq.containers.hub_replies import Attempts, ReplyError, is_on_hub
from streamq.errors import InputError, StreamqError

if TYPE_CHECKING:
    from huggingface_hub import HfApi

Result = TypeVar("Result")

_TIMEOUT = 300  # Seconds of silence. The client would wait for ever.
AGAIN = "run the same command again"
LOG_IN = "run `hf auth login --force`, or correct HF_TOKEN if it is set"


def ask_hub(
    subject: str, action: Callable[["HfApi"], Result], on_part: Callable[[int], None]
) -> Result:
    """Errors name `subject`. `on_part` hears the size of each part that is uploaded."""
    from huggingface_hub import HfApi, get_token

    def attempt() -> Result:
        with _quiet_client(), _watched_requests(on_part):
            return action(HfApi(token=get_token()))  # A token may be renewed in mid-run.

    return _Attempts(subject, None).run(attempt)


class _Attempts(Attempts):
    """A writer's refusals have other causes than a reader's."""

    def failed(self, error: Exception) -> None:
        if type(error) is RuntimeError and isinstance(error.__cause__, Exception):
            error = error.__cause__  # The client wraps whatever stops a transfer.
        response = getattr(error, "response", None)
        self._said = getattr(error, "server_message", None) or ""
        if response is not None and response.status_code == 413:  # Also from the storage host.
            raise self._refusal(response) from None
        if type(error) is ValueError:  # As the client reports a refused object or model card.
            raise self._explained(0, str(error)) from None
        super().failed(error)

    def _refusal(self, response: Any) -> StreamqError:
        said = self._said or response.headers.get("X-Error-Message", "")
        if response.url.path.endswith("/verify") and response.status_code not in (401, 403):
            return StreamqError(
                f"{self._model} did not reach the Hub intact. Check any proxy, and that nothing "
                f"changes the file, then {AGAIN}."
            )
        return self._explained(response.status_code, said)

    def _explained(self, status: int, said: str) -> StreamqError:
        from huggingface_hub import get_token

        if token := get_token():
            said = said.replace(token, "<token>")
        said = " ".join(said.split())
        quoted, words = f' It says: "{said[:400]}"' if said else "", said.lower()
        if status == 401:
            return InputError(f"{self._model}: the Hub does not accept your token, so {LOG_IN}.")
        if status == 402 or any(
            word in words for word in ("quota", "storage limit", "storage space")
        ):
            return StreamqError(
                f"{self._model}: the owner's storage on the Hub is used up. Free or buy some, "
                "or make the repository public there and use --public, since private ones get "
                f"far less. Then {AGAIN}.{quoted}"
            )
        if status == 413 or "file size" in words:
            return StreamqError(
                f"{self._model} is too large for the Hub, or for a proxy on the way. Use smaller "
                f"shards.{quoted}"
            )
        if status == 403:
            return InputError(
                f"{self._model}: the Hub forbids this (status 403). Check that your token and "
                f"your account may write there, then {AGAIN}.{quoted}"
            )
        return StreamqError(
            f"{self._model}: the Hub refuses this{f' (status {status})' * bool(status)}.{quoted} "
            f"Mend that, then {AGAIN}."
        )


@contextmanager
def _quiet_client() -> Iterator[None]:
    """Without Xet, bars or logs, which would show signed URLs."""
    from huggingface_hub import constants, utils

    bars: Any = utils
    logger = logging.getLogger("huggingface_hub")
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="huggingface_hub|httpx")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.callback(setattr, constants, "HF_HUB_DISABLE_XET", constants.HF_HUB_DISABLE_XET)
        constants.HF_HUB_DISABLE_XET = avoids_xet()
        if not bars.are_progress_bars_disabled():
            bars.disable_progress_bars()
            stack.callback(bars.enable_progress_bars)
        yield


@contextmanager
def _watched_requests(on_part: Callable[[int], None]) -> Iterator[None]:
    """Those of this thread. Others may be reading a source through the same session."""
    from huggingface_hub import get_session

    thread = threading.current_thread()

    def before(request: Any) -> None:
        if threading.current_thread() is thread:
            waits = ("connect", "read", "write", "pool")
            request.extensions["timeout"] = dict.fromkeys(waits, _TIMEOUT)

    def after(response: Any) -> None:
        if threading.current_thread() is not thread:
            return
        request = response.request
        if is_on_hub(request.url) and "Authorization" in request.headers:
            # The client would wait without a word. It does retry the requests of a transfer,
            # which have no token, since our own retry starts from the file's first byte.
            if response.status_code == 429 or response.is_server_error:
                raise ReplyError(response)
        elif request.method == "PUT" and response.is_success:
            on_part(int(request.headers.get("Content-Length", 0)))

    hooks = get_session().event_hooks
    hooks["request"].append(before)
    hooks["response"].append(after)
    try:
        yield
    finally:
        hooks["request"].remove(before)
        hooks["response"].remove(after)
