"""The outcome of one `fit`, and the one loop that takes queries through it."""

import copy
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators import Aggregator
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.predictions import Predictions
from batchicl.protocol import Query
from batchicl.task.inputs import listed, refuse_errors, warn_of_empty
from batchicl.task.kinds import KINDS
from batchicl.task.sentences import SharedSentences
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils import autocast, drawing
from batchicl.utils.chunks import chunks
from batchicl.utils.progress import progress_bar
from batchicl.wrappers.decoding import Decoded, decode
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.model.memory import Result, in_smaller_batches
from batchicl.wrappers.text.prompter import Prompter

# If a text this short does not fit in memory, the text is not the cause.
MIN_CHARACTERS = 200
# Of a field that is read whole: about 30 pages.
MAX_CHARACTERS = 100_000

MIN_NEW_TOKENS = 32

Work = Callable[[list[Query]], Result]


class LMPredictor:
    """Get a model's with `auto.fit_of`. It never changes, so a later `fit` that fails cannot damage it.

    The layers above use its methods and these:
        task: The examples, in the caller's order.
        lm, examples: What the aggregator was given, as in `protocol`.
        shared: The sentences that it is not given, in examples or in queries.
        places: Where each of the caller's examples is among those.
        aggregator, state: And what its `fit` returned.
        calibration: The rows and precision of any promise.
    """

    @autocast.suspended()
    def __init__(
        self,
        engine: Engine,
        aggregator: Aggregator,
        task: Task,
        earlier: "LMPredictor | Mapping[str, Tensor] | None" = None,
    ) -> None:
        self.aggregator, self.task = aggregator, task
        self.calibration: CalibrationSet | None = None
        self.trained_rows: Collection[str] = ()
        self.shared = task.shared_sentences() if aggregator.skips_shared_sentences else SharedSentences()
        task = with_default_prior(task, aggregator).with_stand_ins().without(self.shared)
        order = task.canonical_order()
        self.places = torch.tensor(order).argsort().tolist()[: len(self.task)]
        prompter = Prompter(engine.tokenizer, engine.backbone.window, engine.chat, task, order)
        self.lm: TaskLM = TaskLM(engine, prompter)
        self._check_lengths(task)
        texts = [text for text, _ in prompter.shots]
        if aggregator.reads_whole_texts:
            texts = [tuple(value[:MAX_CHARACTERS] for value in task.texts[index]) for index in order]
        self.examples = task.as_examples(order, texts, prompter.targets(order), self.lm.device)
        answers = [] if task.classes else prompter.answers.ended([answer for _, answer in prompter.shots])
        self.room_to_answer = max(MIN_NEW_TOKENS, 3 * max(map(len, answers), default=0) // 2)  # in tokens
        with self.lm.fitting_after(earlier if isinstance(earlier, Mapping) or earlier is None else earlier.lm):
            self.state = aggregator.to(self.lm.device).fit(self.lm, self.examples)

    def promising(self, calibration: CalibrationSet | None, trained: Collection[str] = ()) -> "LMPredictor":
        """`trained` has the digests of the texts that the weights were trained on."""
        other = copy.copy(self)
        other.calibration, other.trained_rows = calibration, trained
        return other

    def promise(self, plot: drawing.Target = None) -> AbstentionThreshold | None:
        """None if there never was one. Its threshold is set when it is first needed, so that corrections stay quick."""
        if self.calibration and self.lm.has_changed():
            raise ValueError("The LM has moved or changed since fit. Call fit again, which calibrates it again too.")
        if self.calibration and not self.calibration.promise:
            answer = partial(self.predictions, assessed=True)
            self.calibration = self.calibration.settled(self.task, self.trained_rows, answer, plot)
        return self.calibration.promise if self.calibration else None

    def excerpts(self, texts: Any, new_tokens: int = 0) -> list[Query]:
        """As much of each text as fits the window. They are for training on, and never for answering."""
        return [
            Query(self.lm.prompter.cut(self.shared.without(text), new_tokens)) for text in self.task.read_texts(texts)
        ]

    def prompts(self, text: Any) -> dict[str, Any]:
        (query,), prompter = map(self.shared.without, self.task.read_texts([text])), self.lm.prompter
        return {"zero_shot": prompter.text((), query), "one_shot": [prompter.text((at,), query) for at in self.places]}

    def predictions(self, texts: Any, assessed: bool = False, nearest: int = 0) -> Predictions:
        """If `assessed`, with their scope and their `nearest` examples, from the same pass."""
        texts, classes = self.task.read_texts(texts), len(self.task.classes)
        nearest = min(nearest, len(self.task))

        def assess(queries: Sequence[Query]) -> Tensor:
            logits, scope, similarity = self.aggregator.assess(self.lm, self.state, queries)
            similarity = similarity[:, self.places] if nearest else similarity
            closest = [part[:, :nearest] for part in similarity.sort(descending=True, stable=True)]
            return torch.cat([_checked(logits), scope[:, None], *closest], 1)

        widths = [classes, 1, nearest, nearest] if assessed else [classes]
        errors = self._overlong(texts, self.aggregator.reads_whole_texts)
        table = self._collected(assess if assessed else self.logits, texts, errors, "Predicting", empty=[sum(widths)])
        logits, *others = table.double().split(widths, 1)
        several = self.task.kind == "multi_label"
        probabilities = (logits.sigmoid() if several else logits.softmax(-1)).numpy()
        predictions = Predictions(
            probabilities, self.aggregator.threshold(self.state) if several else None, errors=errors
        )
        if not assessed:
            return predictions
        scope, similarity, examples = (part.numpy() for part in others)
        return replace(
            predictions, scope=scope[:, 0], nearest=np.nan_to_num(examples).astype(int), similarity=similarity
        )

    @torch.no_grad()
    def generate(self, texts: Any, max_new_tokens: int | None = None) -> list[Decoded]:
        check_new_tokens(max_new_tokens)
        texts, reserved = self.task.read_texts(texts), max_new_tokens or self.room_to_answer
        work, answers = partial(decode, self.lm, self.logits, reserved, max_new_tokens), dict[int, Decoded]()
        errors = self._overlong(texts, False, min(reserved, MIN_NEW_TOKENS))
        for rows, part in self._in_chunks(work, texts, errors, "Generating"):
            answers.update(zip(rows, part, strict=True))
        answers |= {row: Decoded("", False, math.nan, None, error) for row, error in errors.items()}
        return [answers[row] for row in range(len(texts))]

    def collect(
        self, work: Work[Tensor], texts: Any, description: str, passes: int | None = None, empty: Sequence[int] = ()
    ) -> Tensor:
        """The work's results [texts, ...] on the CPU, in the caller's order. It refuses a text that it cannot read.

        Work that runs the LM by itself, and not through the aggregator, gives the `passes` that a query takes.
        With no texts, the other axes are `empty`, if that is given.
        """
        texts = self.task.read_texts(texts)
        if not texts and not empty:
            raise ValueError("There are no texts.")
        refuse_errors(errors := self._overlong(texts, self.aggregator.reads_whole_texts and passes is None))
        results = self._collected(work, texts, errors, description, passes, empty)
        refuse_errors(errors)
        return results

    @autocast.suspended()
    def logits(self, queries: Sequence[Query]) -> Tensor:
        return _checked(self.aggregator(self.lm, self.state, queries))

    def _check_lengths(self, task: Task) -> None:
        rows, limit = self.lm.prompter.overlong, f"half of the model's {self.lm.prompter.window:,} positions"
        if self.aggregator.reads_whole_texts:
            rows = [row for row, text in enumerate(task.texts) if max(map(len, text)) > MAX_CHARACTERS]
            limit = f"{MAX_CHARACTERS:,} characters"
        if new := [row for row in rows if task.texts[row] not in task.saved_texts]:
            raise ValueError(f"An example may take {limit}, and some are longer (index {listed(new)}). Leave them out.")
        if rows:
            warnings.warn(f"Some saved examples are cut to {limit} (index {listed(rows)}).", stacklevel=2)

    def _overlong(self, texts: Sequence[Fields], in_pieces: bool, new_tokens: int = 0) -> dict[int, str]:
        """For each text that cannot be read whole, the reason."""
        prompter = self.lm.prompter
        if in_pieces:
            rows = [row for row, text in enumerate(texts) if max(map(len, text)) > MAX_CHARACTERS]
            return dict.fromkeys(rows, f"The text is too long: it has over {MAX_CHARACTERS:,} characters.")
        rows = [row for row, text in enumerate(texts) if prompter.cut(text, new_tokens) != text]
        return dict.fromkeys(rows, f"The text is too long for the model's {prompter.window:,} positions.")

    @torch.no_grad()
    @autocast.suspended()
    def _collected(
        self,
        work: Work[Tensor],
        texts: Sequence[Fields],
        errors: dict[int, str],
        description: str,
        passes: int | None = None,
        empty: Sequence[int] = (),
    ) -> Tensor:
        """Rows with `errors` are NaN."""
        results = None
        for rows, part in self._in_chunks(work, texts, errors, description, passes):
            results = torch.full((len(texts), *part.shape[1:]), math.nan) if results is None else results
            results[rows] = part.float().cpu()
        return torch.full((len(texts), *empty), math.nan) if results is None else results

    def _in_chunks(
        self,
        work: Work[Result],
        texts: Sequence[Fields],
        errors: dict[int, str],
        description: str,
        passes: int | None = None,
    ) -> Iterator[tuple[list[int], Result]]:
        """Row numbers and the work's result for them, with texts of like length together.

        It skips the rows that have `errors`, and adds to those any that is too long for the memory.
        """
        passes = passes or self.aggregator.passes_per_query(self.state, len(self.examples))
        warn_of_empty(texts)
        order = sorted((row for row in range(len(texts)) if row not in errors), key=lambda row: -_length(texts[row]))
        with progress_bar(len(order), description, "text", enabled=self.lm.engine.progress) as bar:
            for chunk in chunks(len(order), passes * KINDS[self.task.kind].prompt_cost):
                yield from self._within_memory(work, texts, order[chunk], errors)
                bar.update(len(order[chunk]))

    def _within_memory(
        self, work: Work[Result], texts: Sequence[Fields], rows: list[int], errors: dict[int, str]
    ) -> Iterator[tuple[list[int], Result]]:
        """Gives up batch size first, then chunk size, and last the one text that is too long."""
        result = in_smaller_batches(
            self.lm.engine.backbone, lambda: work([Query(self.shared.without(texts[row])) for row in rows])
        )
        if result is not None:
            yield rows, result
        elif half := len(rows) // 2:
            yield from self._within_memory(work, texts, rows[:half], errors)
            yield from self._within_memory(work, texts, rows[half:], errors)
        elif _length(texts[rows[0]]) > MIN_CHARACTERS:
            errors[rows[0]] = "The text is too long for the memory."
        else:
            raise MemoryError("There is too little memory for one short text. Use a smaller model or fewer examples.")


def with_default_prior(task: Task, aggregator: Aggregator) -> Task:
    if task.prior is not None or task.kind != "classification" or "prior" not in aggregator.extras:
        return task
    # Where a class has no example, the LM's bias for or against its wording would pass for its share.
    if task.has_unlabelled and all(task.sizes().values()):
        return task.with_prior("unlabelled")
    return task.with_prior(aggregator.prior or "balanced")


def check_new_tokens(count: int | None) -> None:
    if count is not None and count < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {count}.")


def _checked(logits: Tensor) -> Tensor:
    if logits.isnan().any():
        raise FloatingPointError("The model's scores are not numbers. If it runs in float16, use another dtype.")
    return logits


def _length(text: Fields) -> int:
    return sum(map(len, text))
