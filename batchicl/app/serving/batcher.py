"""Requests that wait at the same time share a batch, and short ones go first."""

import asyncio
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from batchicl.app.answering.columns import ERROR, OutputColumns
from batchicl.data.writing import unused_names
from batchicl.task.template import Fields

# A longer text is a batch of its own.
BATCH_TOKENS = 1_024
MAX_WAITING_TOKENS = 2_500_000
# Tokens are estimated, since tokenising a large body would hold up every other request.
BYTES_PER_TOKEN, TOKENS_PER_PROMPT = 4, 8
# After this many batches without any of its texts, the oldest request gets one in, so that none waits for ever.
MAX_PASSED_OVER = 8
# Clients that were answered together come back together. This lets the first of them wait for the rest.
GATHERING_SECONDS = 0.005

Answers = list[dict[str, Any]]


class QueueFullError(Exception):
    pass


@dataclass(eq=False)
class _Request:
    texts: deque[Fields]
    """Those that are in no batch yet."""
    tokens: int
    count: int
    result: asyncio.Future[Answers]
    answers: Answers = field(default_factory=list)
    passed_over: int = 0

    def take(self) -> Fields:
        self.tokens = self.tokens - _tokens(self.texts[0])
        self.passed_over = 0
        return self.texts.popleft()


class Batcher:
    def __init__(self, output: OutputColumns, capacity: int) -> None:
        self.output = output
        self.capacity = capacity
        self._requests: list[_Request] = []
        self._thread = ThreadPoolExecutor(1)  # always the same, since torch keeps caches for each thread
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return sum(request.count - len(request.answers) for request in self._requests)

    async def __call__(self, texts: list[Fields]) -> Answers:
        """If the caller is cancelled, its texts that are in no batch yet are dropped."""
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
            if batch := self._next_batch():
                await self._settle(batch)

    def _next_batch(self) -> dict[_Request, list[Fields]]:
        batch: dict[_Request, list[Fields]] = {}
        waiting = [request for request in self._requests if not request.result.done()]
        room = BATCH_TOKENS
        for request in sorted(waiting, key=lambda request: request.tokens):
            request.passed_over += 1
            while request.texts and (not batch or _tokens(request.texts[0]) <= room):
                room -= _tokens(request.texts[0])
                batch.setdefault(request, []).append(request.take())
        if starved := next((request for request in waiting if request.passed_over > MAX_PASSED_OVER), None):
            batch[starved] = [starved.take()]
        return batch

    async def _settle(self, batch: dict[_Request, list[Fields]]) -> None:
        try:
            joined = [text for texts in batch.values() for text in texts]
            answers = iter(await asyncio.get_running_loop().run_in_executor(self._thread, self._answer, joined))
        except Exception as error:  # whatever it is, it must fail only the request that causes it
            for request, texts in batch.items():
                if len(batch) > 1:
                    await self._settle({request: texts})
                elif not request.result.done():
                    print(
                        f"A request failed with {type(error).__name__}.", file=sys.stderr
                    )  # its message may quote a text
                    request.result.set_exception(RuntimeError(type(error).__name__))
            return
        for request, texts in batch.items():
            request.answers += [next(answers) for _ in texts]
            if len(request.answers) == request.count and not request.result.done():
                request.result.set_result(request.answers)

    def _answer(self, texts: list[Fields]) -> Answers:
        output = self.output  # which a correction may replace at any time
        *names, reason = unused_names([*(column.name for column in output.columns), ERROR])
        return [
            dict(zip(names, values, strict=True)) | ({reason: error} if error else {})
            for values, _, error in output(texts)
        ]


def _tokens(text: Fields) -> int:
    return TOKENS_PER_PROMPT + sum(len(value.encode()) for value in text) // BYTES_PER_TOKEN
