"""Requests to an OpenAI-compatible server: a few at a time, in a form that it takes, and tried again if that helps."""

import json
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx2
import openai

from batchicl.app.teaching.chat_address import ChatAddress
from batchicl.app.teaching.chat_failures import MAX_PAUSE_SECONDS, Cause, Failure, failure_of
from batchicl.app.teaching.chat_prompt import Message

# A server that takes longer than this to accept a connection is not there. It is the default of the client too.
CONNECT_SECONDS = 5.0
# A request is repeated this often for each cause. The pauses for a rate limit then outlast a limit for each minute.
# A request that timed out may have been paid for, so it is repeated only once.
RETRIES = {Cause.RATE_LIMIT: 7, Cause.SERVER_ERROR: 3, Cause.UNREACHABLE: 2, Cause.TIME_OUT: 1}
# The first pause lasts this long unless the server names a time, and each later one twice as long as the last.
FIRST_PAUSE_SECONDS = 0.5
# The work ends once this many texts in a row got no reply, or fewer if the server never gave one. Both are rough
# choices.
MAX_FAILURES_IN_A_ROW = 12
MAX_FAILURES_AT_FIRST = 4
# Some servers reject these parts of a request, and name them in these words. If a server names none, they are left
# out in this order.
_OPTIONAL_PARTS = {
    "schema": re.compile(r"(?i)response.format|schema|grammar|structured"),
    "temperature": re.compile(r"(?i)temperature"),
    "system": re.compile(r"(?i)system\W{1,3}(?:role|message|prompt)|role.{0,40}system|roles must alternate"),
}


@dataclass
class ChatEndpoint:
    """An endpoint is one model on one server, with what is known of it. It holds no key and no connection."""

    address: ChatAddress
    model: str
    timeout: float
    concurrency: int
    request_options: Mapping[str, Any]
    has_worked: bool = False
    """The model has replied in this run or an earlier one. So if a request is rejected, that is for its text."""
    has_replied: bool = False
    """The model has replied in this run, so the form of request that the server takes is known."""
    left_out: frozenset[str] = frozenset()
    """The server replies only to requests without these `_OPTIONAL_PARTS`."""

    def check(self) -> None:
        """Raise an error if nothing listens at the address, or the key is plainly wrong. No text is sent.

        This asks for the list of models. Any other trouble is ignored, since some servers and keys allow only chats.
        """
        failure = None
        with self.open_client() as client:
            try:
                client.get("/models", cast_to=httpx2.Response, options={"timeout": CONNECT_SECONDS})
            except openai.AuthenticationError as error:
                if error.code == "invalid_api_key" or not self.address.read_key():
                    failure = failure_of(error)
            except openai.APIError as error:
                if failure_of(error).cause is Cause.UNREACHABLE:
                    failure = failure_of(error)
        if failure:
            raise self.error_for(failure)

    def ask(
        self,
        conversations: Iterable[tuple[str, list[Message]]],
        schema: Mapping[str, Any],
        receive: Callable[[str, str | Failure], None],
    ) -> None:
        """Send each named conversation, and call `receive` with its name and its reply as soon as that arrives.

        If the work must end, the requests that are under way are still received before the error is raised.
        """
        with self.open_client() as client:
            _Session(self, client, schema, receive).run(conversations)

    def open_client(self) -> openai.OpenAI:
        """Return a client that reaches only the address, and sends nothing from the environment but the key."""
        key = self.address.read_key()

        def set_headers(request: httpx2.Request) -> None:
            # The client adds OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and more, whatever the address. So none of its
            # headers is kept.
            headers = {"Host": request.url.netloc.decode(), "Accept": "application/json", "User-Agent": "batchicl"}
            if request.content:
                headers |= {"Content-Type": "application/json", "Content-Length": str(len(request.content))}
            if key:
                headers["Authorization"] = f"Bearer {key}"
            request.headers = httpx2.Headers(headers)

        # A client that is given a transport takes no proxy from the environment.
        transport = None if self.address.allows_proxy else httpx2.HTTPTransport()
        return openai.OpenAI(
            base_url=self.address.url,
            api_key="unused",
            timeout=httpx2.Timeout(self.timeout, connect=CONNECT_SECONDS),
            max_retries=0,  # The client's own pauses hold up only one thread, and cannot be cut short.
            http_client=httpx2.Client(
                transport=transport, follow_redirects=False, event_hooks={"request": [set_headers]}
            ),
        )

    def error_for(self, failure: Failure) -> OSError | ValueError:
        """Return the error that ends the work because of this failure."""
        teacher = f"The teacher at {self.address.url}"
        detail = self.address.quote(failure.detail)
        if failure.cause is Cause.UNREACHABLE:
            return ConnectionError(
                f"{teacher} cannot be reached ({detail}). Check the address, and that it is running."
            )
        if failure.cause is Cause.WRONG_KEY:  # The server's words are left out, since they tend to show the key's end.
            variable = self.address.key_variable
            if self.address.read_key():
                return PermissionError(f"{teacher} refused the key in {variable} for the model {self.model!r}.")
            return PermissionError(
                f"{teacher} needs a key. Put it in the environment variable {variable}, or name another variable, "
                "such as OPENAI_API_KEY, with api_key_env or --teacher-key-env."
            )
        if failure.cause is Cause.NOT_FOUND:
            return ValueError(
                f"{teacher} has no model {self.model!r}, or the address is wrong. Most addresses end in /v1. ({detail})"
            )
        if failure.cause is Cause.REDIRECT:
            return ValueError(f"{teacher} redirects, but texts go only to the address that you name. Name the new one.")
        if failure.retry_after > MAX_PAUSE_SECONDS:
            return OSError(f"{teacher} asks for a pause of {failure.retry_after / 60:,.0f} minutes ({detail}).")
        if failure.cause in (Cause.NO_QUOTA, Cause.RATE_LIMIT):
            return OSError(f"{teacher} {failure.cause.value} ({detail}).")
        return OSError(f"{teacher} {'has stopped answering' if self.has_worked else 'does not answer'} ({detail}).")


class _Session:
    """A session sends a list of conversations through one client. Its threads pause together, and end together."""

    def __init__(
        self,
        endpoint: ChatEndpoint,
        client: openai.OpenAI,
        schema: Mapping[str, Any],
        receive: Callable[[str, str | Failure], None],
    ) -> None:
        self._endpoint = endpoint
        self._client = client
        self._schema = schema
        self._receive = receive
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._error: Exception | None = None
        self._paused_until = 0.0
        self._failures_in_a_row: list[Failure] = []

    def run(self, conversations: Iterable[tuple[str, list[Message]]]) -> None:
        """Send the conversations. They go one by one until the server has replied, so that a mistake sends little."""
        remaining = iter(conversations)

        def send_next() -> bool:
            with self._lock:
                item = None if self._ended.is_set() else next(remaining, None)
            if item:
                self._send(*item)
            return bool(item)

        def work() -> None:
            try:
                while send_next():
                    pass
            except Exception as error:
                self._end(error)

        # As daemons, the threads do not keep a program waiting for their replies after Ctrl-C.
        threads = [threading.Thread(target=work, daemon=True) for _ in range(self._endpoint.concurrency)]
        try:
            while not self._endpoint.has_replied and send_next():
                pass
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            self._ended.set()
        if self._error:
            raise self._error
        if self._failures_in_a_row and not self._endpoint.has_worked:
            raise self._endpoint.error_for(self._failures_in_a_row[-1])

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self._ended.set()

    def _send(self, name: str, messages: list[Message]) -> None:
        """Get one conversation's outcome and hand it on, or end the work if it shows that no text can be answered."""
        outcome = self._try_until_done(messages)
        if outcome is None:
            return
        with self._lock:
            if isinstance(outcome, str) or outcome.is_reply:
                self._failures_in_a_row.clear()
            elif not (outcome.cause is Cause.REJECTED and self._endpoint.has_worked):
                self._failures_in_a_row.append(outcome)
                most = MAX_FAILURES_IN_A_ROW if self._endpoint.has_worked else MAX_FAILURES_AT_FIRST
                if outcome.is_final or len(self._failures_in_a_row) >= most:
                    return self._end(self._endpoint.error_for(outcome))
            self._receive(name, outcome)

    def _try_until_done(self, messages: list[Message]) -> str | Failure | None:
        """Return the reply, or the failure that no further try can mend, or None if the work has ended meanwhile."""
        left_out = self._endpoint.left_out
        retries: Counter[Cause] = Counter()
        while self._wait_for_pause():
            outcome = self._request(messages, left_out)
            if isinstance(outcome, str) or outcome.is_reply:
                self._endpoint.has_replied = self._endpoint.has_worked = True
                self._endpoint.left_out |= left_out
                return outcome
            if part := self._part_to_blame(outcome, left_out):
                left_out |= {part}
                continue
            pause = outcome.retry_after or FIRST_PAUSE_SECONDS * 2 ** retries[outcome.cause]
            if retries[outcome.cause] >= RETRIES.get(outcome.cause, 0) or pause > MAX_PAUSE_SECONDS:
                return outcome
            retries[outcome.cause] += 1
            with self._lock:
                self._paused_until = max(self._paused_until, time.monotonic() + pause)
        return None

    def _wait_for_pause(self) -> bool:
        """Wait until any pause is over, and tell whether the work goes on."""
        while (seconds := self._paused_until - time.monotonic()) > 0 and not self._ended.is_set():
            self._ended.wait(seconds)
        return not self._ended.is_set()

    def _part_to_blame(self, failure: Failure, left_out: frozenset[str]) -> str | None:
        """Return the part of the request that the server may have failed on, and that the next try should lack."""
        if failure.cause not in (Cause.REJECTED, Cause.SERVER_ERROR):
            return None
        parts = [part for part in _OPTIONAL_PARTS if part not in left_out]
        suspects = [part for part in parts if _OPTIONAL_PARTS[part].search(failure.detail)]
        if failure.cause is Cause.REJECTED and not self._endpoint.has_replied:
            suspects += parts
        return suspects[0] if suspects else None

    def _request(self, messages: list[Message], left_out: frozenset[str]) -> str | Failure:
        """Make one request. The client's errors go no further, since they hold the server's words as they came."""
        if "system" in left_out:
            system, first, *rest = messages
            messages = [{"role": "user", "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        body: dict[str, Any] = {"model": self._endpoint.model, "messages": messages}
        if "temperature" not in left_out:
            body["temperature"] = 0
        if "schema" not in left_out:
            described = {"name": "answer", "strict": True, "schema": self._schema}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        try:
            completion = self._client.chat.completions.create(**body, extra_body=self._endpoint.request_options)
        except openai.APIError as error:
            return failure_of(error, self._endpoint.has_worked)
        except (json.JSONDecodeError, UnicodeDecodeError):
            completion = None
        return _reply_in(completion)


def _reply_in(completion: Any) -> str | Failure:
    """Return a completion's text. The client checks nothing, so the completion may have any shape."""
    try:
        choice = completion.choices[0]
        ending, refusal, content = choice.finish_reason, choice.message.refusal, choice.message.content
    except (AttributeError, LookupError, TypeError):
        return Failure(Cause.SERVER_ERROR, "Its reply is no chat completion.")
    if refusal or ending == "content_filter":
        return Failure(Cause.REFUSED)
    if ending == "length":  # Even a class's name may be the start of another.
        return Failure(Cause.TRUNCATED)
    return content if isinstance(content, str) else ""
