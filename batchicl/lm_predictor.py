"""The predictor that scores with an LM and an aggregator. It is the outcome of one `fit`."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, check_has_scope, identity_of, resolve
from batchicl.aggregators.tagger.aggregator import TaggerAggregator
from batchicl.options import MULTILINGUAL_ENCODER, MULTILINGUAL_SHARE, takes_default_encoder
from batchicl.prediction.calibration import AbstentionThreshold
from batchicl.prediction.extraction import Extractor
from batchicl.prediction.predictions import Predictions, Scores
from batchicl.prediction.predictor import Predictor, Request, Result, Work
from batchicl.protocol import Query
from batchicl.task.inputs import refuse_errors, warn_of_empty
from batchicl.task.prior import Prior, unequal_classes
from batchicl.task.structured import as_answer
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import count_for
from batchicl.utils import autocast, drawing
from batchicl.utils.hashing import package_digest
from batchicl.wrappers.binding import MIN_NEW_TOKENS, BoundTask
from batchicl.wrappers.decoding import decode
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.model.memory import in_smaller_batches

# If a text this short does not fit in memory, the text is not the cause.
MIN_CHARACTERS = 200


class LMPredictor(Predictor):
    """An LM and an aggregator on one task. Making one runs no example through the LM; `fit` does.

    Attributes:
        lm, examples: What the aggregator was given, as in `protocol`.
        places: Where each of the caller's examples is among those.
        aggregator, state: And what its `fit` returned.
    """

    lm: TaskLM

    def __init__(self, engine: Engine, aggregator: Aggregator, task: Task, accepted: Container[Fields] = ()) -> None:
        """Examples that were `accepted` before are never refused for their length."""
        super().__init__(task, passages=aggregator.uses_passages, exact_matches=aggregator.uses_exact_matches)
        self.support = replace(self.support, prior=default_prior(task, aggregator))
        self.base_engine = engine
        self.aggregator = aggregator
        self.progress = engine.progress
        rows = {row for row, text in enumerate(task.texts) if text in accepted}
        self.bound = BoundTask(
            choose_engine(engine, aggregator, task), self.support, aggregator.reads_whole_texts, rows
        )
        self.lm = self.bound.lm
        self.examples = self.bound.examples
        self.places = self.bound.places[: len(task)]

    @autocast.suspend()
    def fit(self, earlier: TaskLM | Mapping[str, Tensor] | None = None) -> Self:
        """An `earlier` fit, or its saved state, lends what it got from the LM."""
        with self.lm.fitting_after(earlier):
            self.state = self.aggregator.to(self.lm.device).fit(self.lm, self.examples)
            self.extractor = self._extractor()
            self.passages = self.aggregator.passage_selector(self.state) or self.passages
            self.label_threshold = self.aggregator.threshold(self.state)
            if "prior" in self.aggregator.extras:
                self.log_prior = np.zeros(len(self.task.classes))
            if self._saves_unlabelled and self.task.kind.single_label:
                with self.lm.caching():  # the aggregator may have read the unlabelled texts already
                    _ = self.estimated_log_prior  # now, since the LM may have moved by the time of a save
        return self

    def refit(self, task: Task, aggregator: Aggregator | None = None) -> "LMPredictor":
        other = fit_predictor(self.base_engine, aggregator or self.aggregator, task, self.lm, set(self.task.texts))
        other.trained_rows = self.trained_rows
        other.languages.has_warned = self.languages.has_warned
        return other

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        LMPredictor(self.base_engine, self.aggregator, task, set(self.task.texts))  # which refuses an overlong example

    def check_has_scope(self, what: str) -> None:
        check_has_scope(self.aggregator, what)

    def embed(self, texts: Sequence[Fields]) -> np.ndarray | None:
        try:
            encoder = self.lm.engine.encoder_for([self.support.texts[at] for at in self.support.content_order()])
        except OSError:  # the answers need no encoder, so being offline without one must not end their job
            return None
        if encoder is None:
            return None
        return encoder.embed(["\n".join(self.support.shared.without(text)) for text in texts]).cpu().numpy()

    def identity(self) -> dict[str, Any]:
        return identify(self.base_engine, self.aggregator, self.task)

    @torch.no_grad()
    @autocast.suspend()
    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        queries = list(map(Query, texts))
        with self.lm.reusing_fit() if self.examples.unlabelled else nullcontext():
            if not details:
                return Scores(_array(self.logits(queries)))
            found = self.aggregator.assess(self.lm, self.state, queries)
        similarity = _array(found.similarity)[:, self.bound.places] if found.similarity.shape[1] else None
        points = None if found.points is None else _array(found.points)
        return Scores(_array(found.logits), _array(found.scope), similarity, points)

    @autocast.suspend()
    def logits(self, queries: Sequence[Query]) -> Tensor:
        """The aggregator's own [queries, candidates], with gradients if those are enabled."""
        return _check_finite(self.aggregator(self.lm, self.state, queries))

    @torch.no_grad()
    @autocast.suspend()
    def answer(self, texts: Sequence[Fields], request: Request) -> Predictions:
        if self.task.kind.has_classes:
            return super().answer(texts, request)
        if self.extractor and self.task.kind.has_spans:
            return self.extractor.spans(texts)
        reserved = request.max_new_tokens or self.bound.room_to_answer
        table = None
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
    @autocast.suspend()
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
        texts = list(map(self.task.shown, self.task.read_texts(texts)))
        results = torch.empty(0, *empty)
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
        (query,) = map(self.support.shared.without, self.task.read_texts([text]))
        prompter = self.lm.prompter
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

    @property
    def unlabelled_texts(self) -> list[Fields]:
        queries = self.examples.unlabelled
        return [query.fields for query in queries[: count_for(len(queries), self.passes_per_text)]]

    @torch.no_grad()
    @autocast.suspend()
    def summarise_unlabelled(self) -> dict[str, Tensor]:
        """Give what a save keeps in place of the unlabelled texts."""
        summary = self.aggregator.summarise_unlabelled(self.state) if self.support.has_unlabelled else {}
        if not (summary or self._saves_unlabelled):
            return {}
        summary = {"log_prior": torch.zeros(len(self.task.classes))} | summary
        if self.task.kind.single_label and self._saves_unlabelled:
            if self.estimated_log_prior is not None:
                summary["log_prior"] = torch.tensor(self.estimated_log_prior)
            if confidence := self.unlabelled_confidence:
                summary["confidence"] = torch.tensor([confidence, len(self.task)], dtype=torch.float32)
        return summary

    def run_batch(
        self, work: Work[Result], batch: dict[int, Fields], errors: dict[int, str]
    ) -> Iterator[tuple[list[int], Result]]:
        """Out of memory, it gives up the routes' batch size first, then its own, and last the one text."""
        result = in_smaller_batches(self.lm.engine.backbone, lambda: work(list(batch.values())))
        items = list(batch.items())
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
            return Extractor(self.support, partial(self.aggregator.extract, self.lm, self.state))
        if not self.aggregator.copies_fields or torch.is_grad_enabled() or not (copied := self.task.copied_fields):
            return None
        order = np.argsort(self.bound.places)
        tagger = TaggerAggregator.default().to(self.lm.device).eval()
        queries = [Query(self.support.texts[at]) for at in order]
        spans = [copied.spans[at] for at in order]
        return Extractor(
            self.support,
            partial(tagger.extract, self.lm, tagger.fit(self.lm, replace(self.examples, queries=queries, spans=spans))),
        )

    def _past_the_window(self, texts: Sequence[Fields], new_tokens: int = 0) -> dict[int, str]:
        prompter = self.lm.prompter
        rows = [row for row, text in enumerate(texts) if prompter.cut(text, new_tokens) != text]
        return dict.fromkeys(rows, f"The text is too long for the model's {prompter.window:,} positions.")

    @property
    def _saves_unlabelled(self) -> bool:
        """Whether a save keeps the estimated shares. It does so unasked too, so they can become the prior later."""
        task = self.support
        return task.has_unlabelled and (self.aggregator.calibrated or task.prior == "unlabelled")


@torch.no_grad()
def fit_predictor(
    engine: Engine,
    choice: str | Aggregator,
    task: Task,
    earlier: TaskLM | Mapping[str, Tensor] | None = None,
    accepted: Container[Fields] = (),
) -> LMPredictor:
    """For answering. Training calls `LMPredictor.fit` itself, with gradients."""
    aggregator = resolve(choice, task.kind, task.extras).eval()
    if not aggregator.is_trained:
        if not aggregator.was_saved:
            raise ValueError(
                f"This {type(aggregator).__name__} has no trained weights. Train them with batchicl train and load the "
                "result, or choose an aggregator that needs none, such as 'auto' or 'mean'."
            )
        engine.warn_once(f"This {type(aggregator).__name__} has its initial weights: training taught it nothing.")
    is_undecided = task.prior is None and default_prior(task, aggregator) == "balanced"
    if is_undecided and (remark := unequal_classes(task.sizes())):
        engine.warn_once(remark, topic="unequal classes")
    predictor = in_smaller_batches(
        engine.backbone, lambda: LMPredictor(engine, aggregator, task, accepted).fit(earlier)
    )
    if predictor is None:
        raise MemoryError("The examples do not fit in memory. Use fewer or shorter ones, or a smaller model.")
    return predictor


def choose_engine(engine: Engine, aggregator: Aggregator, task: Task) -> Engine:
    """With the prompts and the encoder that suit the aggregator and the task."""
    if aggregator.prefers_plain_prompts:
        engine = engine.with_plain_prompts
    if not aggregator.uses_encoder:
        return engine
    if engine.default_encoder and task.foreign_share >= MULTILINGUAL_SHARE:
        engine = engine.for_other_languages
    if engine.is_multilingual or takes_default_encoder(len(task.classes), len(task.template.fields)):
        engine = engine.with_default_encoder
    shown = task.as_shown
    if engine.encoder and not engine.encoder.can_read([shown.texts[at] for at in shown.content_order()]):
        engine.warn_once(
            f"The encoder {engine.encoder.origin} is not used, since it does not know the examples' script. For "
            f"a better in_scope, pass encoder={MULTILINGUAL_ENCODER!r} (--encoder)."
        )
        return engine.without_encoder
    return engine


def identify(engine: Engine, aggregator: Aggregator, task: Task) -> dict[str, Any]:
    """All that answers depend on. A threshold, cached answers and an unfinished job hold only while it is the same."""
    of_task = replace(task, prior=default_prior(task, aggregator)).identity()
    of_code = {"the aggregator": identity_of(aggregator), "the version of batchicl": package_digest()}
    return choose_engine(engine, aggregator, task).identity() | of_task | of_code


def default_prior(task: Task, aggregator: Aggregator) -> Prior | None:
    """Give the task's own prior, or else the aggregator's.

    Shares are never estimated unasked: that buys accuracy with the recall of rare classes, and next month's differ.
    """
    takes_prior = task.kind.single_label and (aggregator.calibrated or "prior" in aggregator.extras)
    if task.prior is not None or not takes_prior:
        return task.prior
    return aggregator.prior or "balanced"


def _check_finite(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise FloatingPointError("The model's scores are not numbers. If it runs in float16, use another dtype.")
    return values


def _array(values: Tensor) -> np.ndarray:
    return _check_finite(values.float().cpu()).numpy()
