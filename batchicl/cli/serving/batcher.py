"""Requests that wait at the same time share a batch."""

import asyncio
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from batchicl.cli.output import ERROR, OutputColumns
from batchicl.data.writing import unused_names
from batchicl.task.template import Fields

MAX_BATCH = 128
# Clients that were answered together come back together. This lets the first of them wait for the rest.
GATHERING_SECONDS = 0.005

Answers = list[dict[str, Any]]


class QueueFullError(Exception):
    pass


class Batcher:
    def __init__(self, output: OutputColumns, capacity: int) -> None:
        self.output, self.capacity, self.waiting = output, capacity, 0
        *self._names, self._error = unused_names([*(column.name for column in output.columns), ERROR])
        self._queue: deque[tuple[list[Fields], asyncio.Future[Answers]]] = deque()
        self._thread = ThreadPoolExecutor(1)  # always the same, since torch keeps caches for each thread
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, texts: list[Fields]) -> Answers:
        if self.waiting + len(texts) > self.capacity:
            raise QueueFullError
        result = asyncio.get_running_loop().create_future()
        self._queue.append((texts, result))
        self.waiting += len(texts)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await asyncio.shield(result)

    async def _work(self) -> None:
        while self._queue:
            await asyncio.sleep(GATHERING_SECONDS)
            batch = [self._queue.popleft()]
            while self._queue and sum(len(texts) for texts, _ in (*batch, self._queue[0])) <= MAX_BATCH:
                batch.append(self._queue.popleft())
            await self._settle(batch)
            self.waiting -= sum(len(texts) for texts, _ in batch)

    async def _settle(self, batch: list[tuple[list[Fields], asyncio.Future[Answers]]]) -> None:
        try:
            joined = [text for texts, _ in batch for text in texts]
            answers = iter(await asyncio.get_running_loop().run_in_executor(self._thread, self._answer, joined))
        except Exception as error:  # whatever it is, it must fail only the request that causes it
            if len(batch) == 1:
                print(f"A request failed with {type(error).__name__}.", file=sys.stderr)  # its message may quote a text
                batch[0][1].set_exception(RuntimeError(type(error).__name__))
            for request in batch if len(batch) > 1 else ():
                await self._settle([request])
            return
        for texts, result in batch:
            result.set_result([next(answers) for _ in texts])

    def _answer(self, texts: list[Fields]) -> Answers:
        return [
            dict(zip(self._names, values, strict=True)) | ({self._error: error} if error else {})
            for values, _, error in self.output(texts)
        ]
