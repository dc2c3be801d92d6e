"""The predictor that scores with an LM and an aggregator. It is the outcome of one `fit`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.tagger.aggregator import TaggerAggregator
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.extraction import Extractor
from batchicl.prediction.predictions import Predictions, Scores
from batchicl.prediction.predictor import Predictor, Request, Result, Work
from batchicl.protocol import Query
from batchicl.task.inputs import refuse_errors, warn_of_empty
from batchicl.task.prior import Prior
from batchicl.task.structured import as_answer
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils import autocast, drawing
from batchicl.wrappers.binding import MIN_NEW_TOKENS, BoundTask
from batchicl.wrappers.decoding import decode
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.model.memory import in_smaller_batches

# If a text this short does not fit in memory, the text is not the cause.
MIN_CHARACTERS = 200


class LMPredictor(Predictor):
    """Get a model's with `auto.predictor_of`.

    Attributes:
        lm, examples: What the aggregator was given, as in `protocol`.
        places: Where each of the caller's examples is among those.
        aggregator, state: And what its `fit` returned.
    """

    lm: TaskLM

    @autocast.suspended()
    def __init__(
        self,
        engine: Engine,
        aggregator: Aggregator,
        task: Task,
        earlier: "LMPredictor | Mapping[str, Tensor] | None" = None,
    ) -> None:
        """An `earlier` fit, or its saved state, lends what it got from the LM."""
        super().__init__(task, passages=aggregator.uses_passages, exact_matches=aggregator.uses_exact_matches)
        self.support.prior = default_prior(task, aggregator)
        self.aggregator, self.progress = aggregator, engine.progress
        self.bound = BoundTask(engine, self.support, aggregator.reads_whole_texts)
        self.lm, self.examples, self.places = self.bound.lm, self.bound.examples, self.bound.places[: len(task)]
        with self.lm.fitting_after(earlier if isinstance(earlier, Mapping) or earlier is None else earlier.lm):
            self.state = aggregator.to(self.lm.device).fit(self.lm, self.examples)
            self.extractor = self._extractor()
            self.passages = aggregator.passage_selector(self.state) or self.passages
            self.label_threshold = aggregator.threshold(self.state)
            if "prior" in aggregator.extras:
                self.log_prior = np.zeros(len(task.classes))
            with self.lm.caching():  # the aggregator may have read the unlabelled texts already
                self.unlabelled_summary = self._summary()

    @torch.no_grad()
    @autocast.suspended()
    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        queries = list(map(Query, texts))
        if not details:
            return Scores(_array(self.logits(queries)))
        logits, scope, similarity = map(_array, self.aggregator.assess(self.lm, self.state, queries))
        return Scores(logits, scope, similarity[:, self.bound.places] if similarity.shape[1] else None)

    @autocast.suspended()
    def logits(self, queries: Sequence[Query]) -> Tensor:
        """The aggregator's own [queries, candidates], with gradients if those are enabled."""
        return _checked(self.aggregator(self.lm, self.state, queries))

    @torch.no_grad()
    @autocast.suspended()
    def answer(self, texts: Sequence[Fields], request: Request) -> Predictions:
        if self.task.kind.has_classes:
            return super().answer(texts, request)
        if self.extractor and self.task.kind.has_spans:
            return self.extractor.spans(texts)
        reserved, table = request.max_new_tokens or self.bound.room_to_answer, None
        if self._decodes:
            table = decode(self.lm, self.logits, reserved, request.max_new_tokens, texts)
        table = self.extractor.answers(texts, table) if self.extractor else table
        assert table is not None and table.answers is not None
        return replace(table, answers=np.fromiter(map(as_answer, table.answers), object))

    def reweighted(self, weights: Tensor) -> Callable[[Sequence[Query]], Tensor]:
        """Work for `collect`: logits [queries, weightings, classes], from `weights` [weightings, examples]."""
        refitted = self.aggregator.reweighted(self.lm, self.state, self.examples, weights)
        kept = weights.cpu().numpy()[:, self.bound.places] > 0

        def logits(queries: Sequence[Query]) -> Tensor:
            texts = [query.fields for query in queries]
            scores = self.by_passages(texts, lambda parts: Scores(_array(refitted(list(map(Query, parts))))))
            pairs = zip(np.moveaxis(scores.logits, 1, 0), kept, strict=True)
            ruled = [self.with_rules(Scores(values), texts, examples).logits for values, examples in pairs]
            return torch.from_numpy(np.stack(ruled, 1))

        return logits

    @torch.no_grad()
    @autocast.suspended()
    def collect(
        self,
        work: Callable[[Sequence[Query]], Tensor],
        texts: Any,
        description: str,
        passes: int = 0,
        empty: Sequence[int] = (),
    ) -> Tensor:
        """The work's results [texts, ...] on the CPU, in the caller's order. It refuses a text that it cannot read.

        Work that runs the LM by itself, and not through the aggregator, gives the `passes` that a query takes.
        With no texts, the other axes are `empty`, if that is given.
        """
        texts, results = self.task.read_texts(texts), torch.empty(0, *empty)
        if not texts and not empty:
            raise ValueError("There are no texts.")
        warn_of_empty(texts)
        refuse_errors(errors := self._past_the_window(texts) if passes else self.unreadable(texts, Request()))
        for rows, part in self.in_batches(
            lambda batch: work(list(map(Query, batch))), texts, errors, description, passes
        ):
            results = results if len(results) else torch.empty(len(texts), *part.shape[1:])
            results[rows] = part.float().cpu()
        refuse_errors(errors)
        return results

    def prompts(self, text: Any) -> dict[str, Any]:
        (query,), prompter = map(self.support.shared.without, self.task.read_texts([text])), self.lm.prompter
        return {"zero_shot": prompter.text((), query), "one_shot": [prompter.text((at,), query) for at in self.places]}

    def abstention_threshold(self, plot: drawing.Target = None) -> AbstentionThreshold | None:
        if self.calibration and self.lm.has_changed():
            raise ValueError("The LM has moved or changed since fit. Call fit again, which calibrates it again too.")
        return super().abstention_threshold(plot)

    def unreadable(self, texts: Sequence[Fields], request: Request) -> dict[int, str]:
        if self._decodes:
            return self._past_the_window(texts, min(request.max_new_tokens or MIN_NEW_TOKENS, MIN_NEW_TOKENS))
        return (
            super().unreadable(texts, request)
            if self.aggregator.reads_whole_texts or self.extractor
            else self._past_the_window(texts)
        )

    @property
    def passes_per_text(self) -> int:
        return self.aggregator.passes_per_query(self.state, len(self.examples))

    def run_batch(
        self, work: Work[Result], batch: dict[int, Fields], errors: dict[int, str]
    ) -> Iterator[tuple[list[int], Result]]:
        """Out of memory, it gives up the routes' batch size first, then its own, and last the one text."""
        result, items = (
            in_smaller_batches(self.lm.engine.backbone, lambda: work(list(batch.values()))),
            list(batch.items()),
        )
        if result is not None:
            yield list(batch), result
        elif half := len(items) // 2:
            yield from self.run_batch(work, dict(items[:half]), errors)
            yield from self.run_batch(work, dict(items[half:]), errors)
        elif sum(map(len, items[0][1])) > MIN_CHARACTERS:
            errors[items[0][0]] = "The text is too long for the memory."
        else:
            raise MemoryError("There is too little memory for one short text. Use a smaller model or fewer examples.")

    @property
    def _decodes(self) -> bool:
        return self.task.kind.generates and not (
            self.extractor and self.extractor.copied and self.extractor.copied.is_tagged
        )

    def _extractor(self) -> Extractor | None:
        if isinstance(self.aggregator, TaggerAggregator):
            return Extractor(self.task, partial(self.aggregator.extract, self.lm, self.state))
        if not self.aggregator.copies_fields or torch.is_grad_enabled() or not (copied := self.task.copied_fields):
            return None
        order, tagger = np.argsort(self.bound.places), TaggerAggregator.default().to(self.lm.device).eval()
        queries, spans = [Query(self.task.texts[at]) for at in order], [copied.spans[at] for at in order]
        return Extractor(
            self.task,
            partial(tagger.extract, self.lm, tagger.fit(self.lm, replace(self.examples, queries=queries, spans=spans))),
        )

    def _past_the_window(self, texts: Sequence[Fields], new_tokens: int = 0) -> dict[int, str]:
        prompter = self.lm.prompter
        rows = [row for row, text in enumerate(texts) if prompter.cut(text, new_tokens) != text]
        return dict.fromkeys(rows, f"The text is too long for the model's {prompter.window:,} positions.")

    def _summary(self) -> dict[str, Tensor]:
        """What a save keeps in place of the unlabelled texts."""
        summary, task = self.aggregator.summarise_unlabelled(self.state), self.support
        if not task.has_unlabelled or not (summary or self.aggregator.calibrated or task.prior == "unlabelled"):
            return {}
        log_prior = self.estimated_log_prior if task.kind.single_label else None
        return {"log_prior": torch.zeros(len(task.classes)) if log_prior is None else torch.tensor(log_prior)} | summary


def default_prior(task: Task, aggregator: Aggregator) -> Prior | None:
    """The task's own, if it has one."""
    if (
        task.prior is not None
        or not task.kind.single_label
        or not (aggregator.calibrated or "prior" in aggregator.extras)
    ):
        return task.prior
    # Where a class has no example, the LM's bias for or against its wording would pass for its share.
    return "unlabelled" if task.has_unlabelled and all(task.sizes().values()) else aggregator.prior or "balanced"


def _checked(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise FloatingPointError("The model's scores are not numbers. If it runs in float16, use another dtype.")
    return values


def _array(values: Tensor) -> np.ndarray:
    return _checked(values.float().cpu()).numpy()
