"""What the Hub's failures mean: wait, try again, or stop with the cure."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from streamq.containers import remote_folder
from streamq.containers.retries import wait_out_limit
from streamq.errors import InputError, StreamqError

Result = TypeVar("Result")


class UnreachableError(StreamqError):
    pass


class ReplyError(Exception):
    """A reply that is not the one we asked for, in the form of the client's own errors."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"status {response.status_code}")
        self.response = response


def is_on_hub(url: object) -> bool:
    """Only there may the token go. Weights come from other hosts, by signed URLs."""
    from huggingface_hub import constants

    return _origin(str(url)) == _origin(constants.ENDPOINT)


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


class Attempts:
    """Those of one request about a model."""

    def __init__(
        self, model: str, revision: str | None, pauses: Sequence[float] | None = None
    ) -> None:
        self._model, self._revision = model, revision
        self._pauses = remote_folder.RETRY_PAUSES if pauses is None else pauses
        self.made_progress()

    def made_progress(self) -> None:
        self._failures = self._limits = self._expiries = 0

    def run(self, action: Callable[[], Result]) -> Result:
        while True:
            try:
                return action()
            except Exception as error:  # The client's transport errors share no base class.
                self.failed(error)

    def failed(self, error: Exception) -> None:
        """Returns when it is time to try again."""
        from huggingface_hub import errors, get_token

        if isinstance(error, StreamqError) or (isinstance(error, OSError) and error.errno):
            raise error  # The cache's disk, since the client wraps the network's errors.
        if isinstance(error, errors.HFValidationError):
            raise InputError(f"{self._model} is neither a local path nor a Hub id. Check it.")
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", 0)
        if response is not None and 400 <= status < 500 and status != 408:
            if status == 429 and response.headers.get("X-Error-Code") != "EgressLimitReached":
                cure = "" if get_token() else " `hf auth login` raises the limit."
                wait_out_limit("The Hub", response.headers, self._limits, cure)
                self._limits += 1
            elif is_on_hub(response.url) or "X-Error-Code" in response.headers:
                raise self._refusal(response) from None
            elif (expiries := self._expiries + 1) > 2:
                raise StreamqError(
                    f"{self._model}: the Hub sends us to {response.url.host} for its files, which "
                    f"refuses new links too (status {status}). Check any proxy or firewall, then "
                    "run the same command again."
                ) from None
            else:
                self._expiries = expiries
        elif self._failures == len(self._pauses) or isinstance(cause, errors.OfflineModeIsEnabled):
            detail = f"status {status}" if status else str(cause or error).partition("?")[0]
            raise UnreachableError(
                f"The Hub cannot be reached for {self._model} ({detail}). Check the connection, "
                "then run the same command again."
            ) from None
        else:
            time.sleep(self._pauses[self._failures])
            self._failures += 1

    def _refusal(self, response: Any) -> StreamqError:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        model, status = self._model, response.status_code
        code, said = (response.headers.get(f"X-Error-{key}", "") for key in ("Code", "Message"))
        page, has_token = f"{constants.ENDPOINT}/{model}", "authorization" in build_hf_headers()
        quoted = f' It says: "{said[:300]}"' if said else ""
        if code == "RevisionNotFound":
            return InputError(f"{model} has no revision {self._revision}. See those at {page}.")
        if status == 401 and has_token and code != "RepoNotFound":
            return InputError(
                f"{model}: the Hub does not accept your token. Run `hf auth login --force`, or "
                "correct HF_TOKEN if it is set."
            )
        if code == "GatedRepo" and not has_token:
            return InputError(
                f"{model} is gated, and you are not logged in. Accept its terms at {page}, then "
                "run `hf auth login` or set HF_TOKEN."
            )
        if code == "GatedRepo":
            return InputError(
                f"{model} is gated, and your token's account has no access yet. Accept its terms "
                f"at {page}, and wait for its owner's approval if that is needed.{quoted}"
            )
        if not code and status == 404 and self._revision:  # A mirror may not say which it lacks.
            return InputError(f"The Hub has no {model} at revision {self._revision}. See {page}.")
        if code == "RepoNotFound" or (not code and status in (401, 404)):
            way_in = "use a token that may read it" if has_token else "run `hf auth login`"
            return InputError(
                f"{model} is neither a local path nor a model on the Hub that you may read. "
                f"Check the spelling. If it is private, {way_in}."
            )
        cure = "Check your token's permissions, and" if status == 403 and has_token else "Check"
        return InputError(f"The Hub refuses {model} (status {status}). {cure} {page}.{quoted}")
