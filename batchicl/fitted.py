"""The outcome of one `fit`, and the loop that takes queries through it in bounded chunks."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators import Aggregator
from batchicl.inputs import TextCutWarning, warn_of_empty
from batchicl.progress import progress_bar
from batchicl.protocol import Query
from batchicl.task import Task
from batchicl.template import Fields
from batchicl.wrappers import autocast
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.memory import Result, attempt, in_smaller_batches
from batchicl.wrappers.prompter import Prompter

# Prompts in flight at once, which is what bounds memory. Decoding keeps keys and values for each of its prompts.
PROMPTS_PER_CHUNK = {"classification": 512, "generation": 128}
# If a text this short does not fit in memory, the text is not the cause.
MIN_CHARACTERS = 200

Work = Callable[[list[Query]], Result]


class Fitted:
    """Never changed once made, so a later `fit` that fails cannot damage it."""

    @autocast.suspended()
    def __init__(self, engine: Engine, aggregator: Aggregator, task: Task, earlier: "Fitted | None" = None) -> None:
        self.aggregator, self.task = aggregator, task
        order = task.canonical_order()
        self.places = torch.tensor(order).argsort().tolist()  # of the caller's examples, in `lm`
        prompter = Prompter(engine, task, order)
        self.lm: TaskLM = TaskLM(engine, prompter)
        # In half precision, a cache shows which batch it was made in, so the result would not be a fresh fit's.
        if earlier is not None and engine.backbone.dtype.itemsize >= 4:
            self.lm.reuse_caches(earlier.lm)
        texts = [text for text, _ in prompter.shots]
        self.examples = task.as_examples(order, texts, prompter.targets(), self.lm.device)
        self.state = aggregator.to(self.lm.device).fit(self.lm, self.examples)

    def queries(self, texts: Any, new_tokens: int = 0) -> list[Fields]:
        """The caller's texts, checked and cut to length."""
        return self.lm.prompter.cut_queries(self.task.read_texts(texts), new_tokens)

    def asked(self, texts: Any, new_tokens: int = 0) -> list[Fields]:
        """The `queries` of a caller who wants their answers."""
        warn_of_empty(queries := self.queries(texts, new_tokens))
        return queries

    @autocast.suspended()
    def collect(self, work: Work[Tensor], texts: Any, description: str, passes: int | None = None) -> Tensor:
        """The work's results [texts, ...] on the CPU, in the caller's order."""
        queries, results = self.asked(texts), None
        for rows, part in self.in_chunks(work, queries, description, passes):
            results = torch.empty(len(queries), *part.shape[1:]) if results is None else results
            results[rows] = part.float().cpu()
        if results is None:
            raise ValueError("There are no texts.")
        return results

    @autocast.suspended()
    def logits(self, queries: Sequence[Query]) -> Tensor:
        logits = self.aggregator(self.lm, self.state, queries)
        if logits.isnan().any():
            raise FloatingPointError("The model's scores are not numbers. If it runs in float16, use another dtype.")
        return logits

    def in_chunks(
        self, work: Work[Result], texts: Sequence[Fields], description: str, passes: int | None = None
    ) -> Iterator[tuple[list[int], Result]]:
        """Row numbers and the work's result for them, with texts of like length together."""
        passes = passes or self.aggregator.passes_per_query(self.state, len(self.task))
        size = max(1, PROMPTS_PER_CHUNK[self.task.kind] // passes)
        order = sorted(range(len(texts)), key=lambda row: -sum(map(len, texts[row])))
        with progress_bar(len(texts), description, "text", enabled=self.lm.engine.progress) as bar:
            for start in range(0, len(order), size):
                rows = order[start : start + size]
                yield from self._within_memory(work, rows, [texts[row] for row in rows])
                bar.update(len(rows))

    def _within_memory(
        self, work: Work[Result], rows: list[int], texts: list[Fields]
    ) -> Iterator[tuple[list[int], Result]]:
        """Gives up batch size first, then chunk size, and last the end of the one text that is too long."""
        result = in_smaller_batches(self.lm.engine.backbone, lambda: work([Query(text) for text in texts]))
        if result is not None:
            yield rows, result
        elif half := len(rows) // 2:
            yield from self._within_memory(work, rows[:half], texts[:half])
            yield from self._within_memory(work, rows[half:], texts[half:])
        else:
            length = max(map(len, texts[0]))
            while result is None and (length := length // 2) >= MIN_CHARACTERS:
                result = attempt(partial(work, [Query(tuple(value[:length] for value in texts[0]))]))
            if result is None:
                raise MemoryError(
                    "There is too little memory for one short text. Use a smaller model or fewer examples."
                )
            message = f"Cut a text to its first {length} characters, to fit in memory (index {rows[0]})."
            warnings.warn(TextCutWarning(message, rows), stacklevel=2)
            yield rows, result
