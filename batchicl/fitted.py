"""The outcome of one `fit`, and the loop that takes queries through it in bounded chunks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from batchicl.aggregators import Aggregator
from batchicl.progress import progress_bar
from batchicl.protocol import Query
from batchicl.task import Task
from batchicl.template import Fields
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.prompter import Prompter

# Prompts in flight at once, which is what bounds memory. Decoding keeps keys and values for each of its prompts.
PROMPTS_PER_CHUNK = {"classification": 512, "generation": 128}


class Fitted:
    """Never changed once made, so a later `fit` that fails cannot damage it."""

    def __init__(self, engine: Engine, aggregator: Aggregator, task: Task, earlier: "Fitted | None" = None) -> None:
        self.aggregator, self.task = aggregator, task
        order = task.canonical_order()
        self.places = torch.tensor(order).argsort().tolist()  # of the caller's examples, in `lm`
        prompter = Prompter(engine, task, order)
        self.lm: TaskLM = TaskLM(engine, prompter)
        if earlier is not None:
            self.lm.reuse_caches(earlier.lm)
        texts = [text for text, _ in prompter.shots]
        self.examples = task.as_examples(order, texts, prompter.targets(), self.lm.device)
        self.state = aggregator.to(self.lm.device).fit(self.lm, self.examples)

    def logits(self, queries: Sequence[Query]) -> Tensor:
        logits = self.aggregator(self.lm, self.state, queries)
        if logits.isnan().any():
            raise FloatingPointError("The model's scores are not numbers. If it runs in float16, use another dtype.")
        return logits

    def chunks(
        self, texts: Sequence[Fields], description: str, passes: int | None = None
    ) -> Iterator[tuple[list[int], list[Fields]]]:
        """Row numbers and their texts, with texts of like length together."""
        passes = passes or self.aggregator.passes_per_query(self.state, len(self.task))
        size = max(1, PROMPTS_PER_CHUNK[self.task.kind] // passes)
        order = sorted(range(len(texts)), key=lambda row: -sum(map(len, texts[row])))
        with progress_bar(len(texts), description, "text", enabled=self.lm.engine.progress) as bar:
            for start in range(0, len(order), size):
                rows = order[start : start + size]
                yield rows, [texts[row] for row in rows]
                bar.update(len(rows))
