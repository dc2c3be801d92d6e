"""The outcome of one `fit`, and the one loop that takes queries through it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batchicl import autocast
from batchicl.aggregators import Aggregator
from batchicl.chunks import chunks
from batchicl.decisions.promise import Promise
from batchicl.decisions.verdicts import Verdicts
from batchicl.progress import progress_bar
from batchicl.protocol import Query
from batchicl.task.inputs import TextCutWarning, listed, warn_of_empty
from batchicl.task.kinds import KINDS
from batchicl.task.kinds.classification import warn_of_spellings
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.traffic import UNLIKE_EXAMPLES, Boilerplate, sample_of
from batchicl.wrappers.decoding import Decoded, decode
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.model.memory import Result, attempt, in_smaller_batches
from batchicl.wrappers.text.prompter import Prompter

# If a text this short does not fit in memory, the text is not the cause.
MIN_CHARACTERS = 200
# Of a field that is read whole: about 30 pages.
MAX_CHARACTERS = 100_000
# Of a call's texts, this many are searched for boilerplate.
MAX_WATCHED = 128

MIN_NEW_TOKENS = 32

Work = Callable[[list[Query]], Result]


class Fitted:
    """Get a model's with `auto.fit_of`. It never changes, so a later `fit` that fails cannot damage it.

    The layers above use its methods and these:
        task: The examples, in the caller's order.
        lm, examples: What the aggregator was given, as in `protocol`.
        places: Where each of the caller's examples is among those.
        aggregator, state: And what its `fit` returned.
        promise: What calibration found, if there was one.
    """

    @autocast.suspended()
    def __init__(
        self, engine: Engine, aggregator: Aggregator, task: Task, earlier: "Fitted | Mapping[str, Tensor] | None" = None
    ) -> None:
        warn_of_spellings(task.wordings)
        self.aggregator, self.task = aggregator, task
        self.promise: Promise | None = None
        task, whole = task.with_stand_ins(), aggregator.reads_whole_texts
        order = task.canonical_order()
        self.places = torch.tensor(order).argsort().tolist()[: len(self.task)]
        prompter = Prompter(engine.tokenizer, engine.backbone.window, engine.chat, task, order, whole)
        self.lm: TaskLM = TaskLM(engine, prompter)
        texts = [text for text, _ in prompter.shots]
        if whole:
            uncut = _bounded(task.cleaned(task.texts), "examples")
            texts = [uncut[index] for index in order]
        with warnings.catch_warnings(action="ignore", category=TextCutWarning):  # they are only a sample
            unlabelled, off_topic = (
                sample_of(self.queries(own, 0, whole)) for own in (task.unlabelled, task.off_topic)
            )
        self.examples = task.as_examples(order, texts, prompter.targets(order), unlabelled, off_topic, self.lm.device)
        answers = [] if task.classes else prompter.answers.ended([answer for _, answer in prompter.shots])
        self.room_to_answer = max(MIN_NEW_TOKENS, 3 * max(map(len, answers), default=0) // 2)  # in tokens
        with self.lm.fitting_after(earlier if isinstance(earlier, Mapping) or earlier is None else earlier.lm):
            self.state = aggregator.to(self.lm.device).fit(self.lm, self.examples)

    def promising(self, promise: Promise | None) -> "Fitted":
        other = copy.copy(self)
        other.promise = promise
        return other

    def queries(self, texts: Any, new_tokens: int = 0, whole: bool = False) -> list[Fields]:
        """The caller's texts, checked and cleaned. They are cut to fit the window, unless they are to stay `whole`."""
        cleaned = self.task.cleaned(self.task.read_texts(texts))
        return _bounded(cleaned, "texts") if whole else self.lm.prompter.cut_queries(cleaned, new_tokens)

    def prompts(self, text: Any) -> dict[str, Any]:
        (query,), prompter = self.queries([text]), self.lm.prompter
        return {"zero_shot": prompter.text((), query), "one_shot": [prompter.text((at,), query) for at in self.places]}

    def verdicts(self, texts: Any, assessed: bool = False, nearest: int = 0) -> Verdicts:
        """If `assessed`, with their scope and their `nearest` examples, from the same pass."""
        texts, classes = self.task.read_texts(texts), len(self.task.classes)
        watched = [] if self.task.unlabelled else texts[:MAX_WATCHED]
        if Boilerplate.find(watched, self.task.texts, self.task.answers).is_common(watched):
            self.lm.warn_once(UNLIKE_EXAMPLES)
        nearest = min(nearest, len(self.task))

        def assess(queries: Sequence[Query]) -> Tensor:
            logits, scope, similarity = self.aggregator.assess(self.lm, self.state, queries)
            similarity = similarity[:, self.places] if nearest else similarity
            closest = [part[:, :nearest] for part in similarity.sort(descending=True, stable=True)]
            return torch.cat([_checked(logits), scope[:, None], *closest], 1)

        widths = [classes, 1, nearest, nearest] if assessed else [classes]
        table = self.collect(assess if assessed else self.logits, texts, "Predicting", empty=[sum(widths)])
        logits, *others = table.double().split(widths, 1)
        several = self.task.kind == "multi_label"
        probabilities = (logits.sigmoid() if several else logits.softmax(-1)).numpy()
        verdicts = Verdicts(probabilities, self.aggregator.threshold(self.state) if several else None)
        if not assessed:
            return verdicts
        scope, similarity, examples = (part.numpy() for part in others)
        return replace(verdicts, scope=scope[:, 0], nearest=examples.astype(int), similarity=similarity)

    @torch.no_grad()
    def generate(self, texts: Any, max_new_tokens: int | None = None) -> list[Decoded]:
        check_new_tokens(max_new_tokens)
        max_new_tokens = max_new_tokens or self.room_to_answer
        work, answers = partial(decode, self.lm, self.logits, max_new_tokens), dict[int, Decoded]()
        for rows, part in self._in_chunks(work, self.queries(texts, max_new_tokens), "Generating"):
            answers.update(zip(rows, part, strict=True))
        return [answers[row] for row in range(len(answers))]

    @torch.no_grad()
    @autocast.suspended()
    def collect(
        self, work: Work[Tensor], texts: Any, description: str, passes: int | None = None, empty: Sequence[int] = ()
    ) -> Tensor:
        """The work's results [texts, ...] on the CPU, in the caller's order.

        Work that runs the LM by itself, and not through the aggregator, gives the `passes` that a query takes.
        With no texts, the other axes are `empty`, if that is given.
        """
        queries = self.queries(texts, whole=self.aggregator.reads_whole_texts and passes is None)
        results = torch.empty(0, *empty)
        if not queries and not empty:
            raise ValueError("There are no texts.")
        for rows, part in self._in_chunks(work, queries, description, passes):
            results = results if len(results) else torch.empty(len(queries), *part.shape[1:])
            results[rows] = part.float().cpu()
        return results

    @autocast.suspended()
    def logits(self, queries: Sequence[Query]) -> Tensor:
        return _checked(self.aggregator(self.lm, self.state, queries))

    def _in_chunks(
        self, work: Work[Result], texts: Sequence[Fields], description: str, passes: int | None = None
    ) -> Iterator[tuple[list[int], Result]]:
        """Row numbers and the work's result for them, with texts of like length together."""
        passes = passes or self.aggregator.passes_per_query(self.state, len(self.examples))
        warn_of_empty(texts)
        order = sorted(range(len(texts)), key=lambda row: -sum(map(len, texts[row])))
        with progress_bar(len(texts), description, "text", enabled=self.lm.engine.progress) as bar:
            for chunk in chunks(len(order), passes * KINDS[self.task.kind].prompt_cost):
                rows = order[chunk]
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


def check_new_tokens(count: int | None) -> None:
    if count is not None and count < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {count}.")


def _checked(logits: Tensor) -> Tensor:
    if logits.isnan().any():
        raise FloatingPointError("The model's scores are not numbers. If it runs in float16, use another dtype.")
    return logits


def _bounded(texts: list[Fields], what: str) -> list[Fields]:
    if rows := [row for row, text in enumerate(texts) if max(map(len, text)) > MAX_CHARACTERS]:
        message = f"Cut {len(rows)} of {len(texts)} {what} to their first {MAX_CHARACTERS:,} characters"
        warnings.warn(TextCutWarning(f"{message} (index {listed(rows)}).", rows), stacklevel=2)
    return [tuple(value[:MAX_CHARACTERS] for value in text) for text in texts]
