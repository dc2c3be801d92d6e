"""The ways in which a request to a chat model fails, and which of them are worth another try."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum
from http import HTTPStatus
from typing import NamedTuple

import httpx2
import openai

# If a server asks for a longer pause than this, the work ends, since it would seem to hang. It is a rough choice.
MAX_PAUSE_SECONDS = 300
# This finds the usual ways to say that there is no such model, which some servers do with the status 400 or 500.
_NO_SUCH_MODEL = re.compile(
    r"(?i)model_not_found|(?:unknown|invalid|no such) model|not a valid model"
    r"|\bmodel\b.{0,200}(?:not found|not exist)"
)


class Cause(Enum):
    """A cause says why a text got no answer. Its value follows a count in the warning."""

    MALFORMED = "got a reply that is not one of the allowed answers"
    TRUNCATED = "got a reply that was cut off"
    REFUSED = "got a refusal"
    REJECTED = "got a rejection from the server"
    TIME_OUT = "timed out"
    SERVER_ERROR = "met an error of the server"
    # The rest concern every text, and so end the work. Their values follow the teacher in a sentence.
    RATE_LIMIT = "is still over its rate limit"
    UNREACHABLE = "cannot be reached"
    WRONG_KEY = "refused the key"
    NOT_FOUND = "was not found"
    REDIRECT = "redirects"
    NO_QUOTA = "has no quota left"


class Failure(NamedTuple):
    """A failure is the outcome of a request that gave no reply to read."""

    cause: Cause
    detail: str = ""
    """These are the server's own words, which may hold the key. Only `ChatAddress.quote` may show them."""
    retry_after: float = 0.0
    """The server asked for a pause of this many seconds."""

    @property
    def is_reply(self) -> bool:
        """This is true if the model is there and replied, although with no answer."""
        return self.cause in (Cause.MALFORMED, Cause.TRUNCATED, Cause.REFUSED)

    @property
    def is_final(self) -> bool:
        """This is true if every other text would fail in the same way, once no retry is left."""
        concerns_one_text = self.is_reply or self.cause in (Cause.REJECTED, Cause.TIME_OUT, Cause.SERVER_ERROR)
        return not concerns_one_text or self.retry_after > MAX_PAUSE_SECONDS


def failure_of(error: openai.APIError, has_worked: bool = False) -> Failure:
    """Return the failure that an error of the client stands for, from a server that `has_worked` or has not."""
    if isinstance(error, openai.APIStatusError):
        detail = f"Status {error.status_code}: {_message_in(error.body)}"
        return Failure(_cause_of_status(error, detail, has_worked), detail, _read_retry_after(error.response.headers))
    if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return Failure(Cause.UNREACHABLE, str(error.__cause__))
    if isinstance(error, openai.APITimeoutError):
        return Failure(Cause.TIME_OUT, "No reply came within the time-out.")
    return Failure(Cause.SERVER_ERROR, "The connection was lost.")


def _cause_of_status(error: openai.APIStatusError, detail: str, has_worked: bool) -> Cause:
    status = error.status_code
    if status < HTTPStatus.BAD_REQUEST:
        return Cause.REDIRECT
    if status == HTTPStatus.FORBIDDEN and has_worked:  # A firewall or a moderator has stopped this one text.
        return Cause.REJECTED
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return Cause.WRONG_KEY
    if status == HTTPStatus.PAYMENT_REQUIRED or error.code == "insufficient_quota":
        return Cause.NO_QUOTA
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return Cause.RATE_LIMIT
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        return Cause.NOT_FOUND
    if _NO_SUCH_MODEL.search(f"{error.code} {detail}"):
        return Cause.NOT_FOUND
    if status == HTTPStatus.REQUEST_TIMEOUT:
        return Cause.TIME_OUT
    return Cause.SERVER_ERROR if status >= HTTPStatus.INTERNAL_SERVER_ERROR else Cause.REJECTED


def _message_in(body: object) -> str:
    if isinstance(body, dict):
        return str(body.get("message") or body.get("detail") or body)
    return str(body or "no message")


def _read_retry_after(headers: httpx2.Headers) -> float:
    """Return the seconds that Retry-After asks for, as a number or as a date, or else 0."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
