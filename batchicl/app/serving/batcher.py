"""The server's queue. Requests that wait at the same time share a batch, and short ones go first."""

import asyncio
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from batchicl.app.answering.columns import ERROR, OutputColumns
from batchicl.data.writing import unused_names
from batchicl.task.template import Fields

# These constants are rough choices, not tuned.

# A batch holds this many tokens, which bounds how long a short request waits. A longer text is a batch of its own.
BATCH_TOKENS = 1_024
# No request is accepted that would bring the waiting texts over this many tokens.
MAX_WAITING_TOKENS = 2_500_000
# Tokens are estimated from bytes, since tokenising a large body would hold up every other request.
BYTES_PER_TOKEN = 4
# The template adds about this many tokens to each text.
TOKENS_PER_PROMPT = 8
# After this many batches without any of its texts, the oldest request gets one in, so that none waits for ever.
MAX_PASSED_OVER = 8
# Clients that were answered together come back together. This lets the first of them wait for the rest.
GATHERING_SECONDS = 0.005

Answers = list[dict[str, Any]]


class QueueFullError(Exception):
    """A request was refused, since too many texts or tokens are waiting."""


@dataclass(eq=False)
class _Request:
    texts: deque[Fields]
    """The texts that are in no batch yet."""
    tokens: int
    """The estimated number of tokens in those texts."""
    count: int
    """The number of texts that the request came with."""
    result: asyncio.Future[Answers]
    answers: Answers = field(default_factory=list)
    passed_over: int = 0

    def take(self) -> Fields:
        """Remove the next text for a batch, and return it."""
        self.tokens = self.tokens - _tokens(self.texts[0])
        self.passed_over = 0
        return self.texts.popleft()


class Batcher:
    """A batcher answers concurrent requests in shared batches. At most `capacity` texts may wait."""

    def __init__(self, output: OutputColumns, capacity: int) -> None:
        self.output = output
        self.capacity = capacity
        self._requests: list[_Request] = []
        self._thread = ThreadPoolExecutor(1)  # one lasting thread, since torch keeps caches for each
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        """The number of accepted texts that have no answer yet."""
        return sum(request.count - len(request.answers) for request in self._requests)

    async def __call__(self, texts: list[Fields]) -> Answers:
        """Wait for the answers to some texts.

        If the caller is cancelled, its texts that are in no batch yet are dropped.
        """
        if not texts:
            return []
        request = _Request(deque(texts), sum(map(_tokens, texts)), len(texts), asyncio.Future())
        tokens = sum(other.tokens for other in (*self._requests, request))
        if self.waiting + len(texts) > self.capacity or tokens > MAX_WAITING_TOKENS:
            raise QueueFullError
        self._requests.append(request)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await request.result
        finally:
            self._requests.remove(request)

    async def _work(self) -> None:
        while self._requests:
            await asyncio.sleep(GATHERING_SECONDS)
            batch = self._next_batch()
            if batch:
                await self._settle(batch)

    def _next_batch(self) -> dict[_Request, list[Fields]]:
        """Fill a batch from the requests with the fewest tokens left.

        A request that has waited too long adds a text.
        """
        batch: dict[_Request, list[Fields]] = {}
        waiting = [request for request in self._requests if not request.result.done()]
        room = BATCH_TOKENS
        for request in sorted(waiting, key=lambda request: request.tokens):
            request.passed_over += 1
            while request.texts and (not batch or _tokens(request.texts[0]) <= room):
                room -= _tokens(request.texts[0])
                batch.setdefault(request, []).append(request.take())
        starved = next((request for request in waiting if request.passed_over > MAX_PASSED_OVER), None)
        if starved:
            batch[starved] = [starved.take()]
        return batch

    async def _settle(self, batch: dict[_Request, list[Fields]]) -> None:
        """Answer a batch, and finish each request that then has all its answers.

        A batch that fails is tried by request.
        """
        try:
            joined = [text for texts in batch.values() for text in texts]
            answers = iter(await asyncio.get_running_loop().run_in_executor(self._thread, self._answer, joined))
        except Exception as error:  # whatever it is, it must fail only the request that causes it
            for request, texts in batch.items():
                if len(batch) > 1:
                    await self._settle({request: texts})
                elif not request.result.done():
                    # The error's message is left out, since it may quote a text.
                    print(f"A request failed with {type(error).__name__}.", file=sys.stderr)
                    request.result.set_exception(RuntimeError(type(error).__name__))
            return
        for request, texts in batch.items():
            request.answers += [next(answers) for _ in texts]
            if len(request.answers) == request.count and not request.result.done():
                request.result.set_result(request.answers)

    def _answer(self, texts: list[Fields]) -> Answers:
        output = self.output  # which a correction may replace at any time
        *names, error_key = unused_names([*(column.name for column in output.columns), ERROR])
        answers = []
        for values, _, error in output(texts):
            answer = dict(zip(names, values, strict=True))
            if error:
                answer[error_key] = error
            answers.append(answer)
        return answers


def _tokens(text: Fields) -> int:
    """Estimate the number of tokens in a text's prompt."""
    return TOKENS_PER_PROMPT + sum(len(value.encode()) for value in text) // BYTES_PER_TOKEN
