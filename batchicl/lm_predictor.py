"""The predictor that answers with an LM and an aggregator, and the fit that makes one."""

import copy
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.choice import resolve
from batchicl.aggregators.tagger.aggregator import TaggerAggregator, TaggerState
from batchicl.lm_setup import bind, default_prior, identify
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.extraction import Extractor, Tag
from batchicl.prediction.predictions import Predictions, Scores
from batchicl.prediction.predictor import HeldOutAnswers, Predictor, Request, Result, Work
from batchicl.protocol import Query
from batchicl.task.inputs import refuse_errors, warn_of_empty
from batchicl.task.prior import unequal_classes
from batchicl.task.structured import as_answer
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import count_for
from batchicl.utils import autocast, drawing
from batchicl.utils.feature_cache import FeatureCache
from batchicl.wrappers.binding import MIN_NEW_TOKENS, BoundTask
from batchicl.wrappers.decoding import decode
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.model.encoder import SentenceEncoder
from batchicl.wrappers.model.memory import in_smaller_batches

# A text of this length is a sentence or two. If even that does not fit in memory, the text is not the cause.
SHORT_TEXT_CHARACTERS = 200

Earlier = TaskLM | Mapping[str, Tensor] | None
"""What a fit may take features from: the LM of an earlier fit, or the tensors that a save kept of one."""


@torch.no_grad()
def fit_predictor(
    engine: Engine, choice: str | Aggregator, task: Task, earlier: Earlier = None, accepted: Container[Fields] = ()
) -> "LMPredictor":
    """Fit the chosen aggregator to a task, for answering. If memory runs out, try again with smaller batches."""
    aggregator = resolve(choice, task.kind, task.extras).eval()
    _check_trained(aggregator, engine)
    takes_classes_as_equal = task.prior is None and default_prior(task, aggregator) == "balanced"
    if takes_classes_as_equal and (remark := unequal_classes(task.sizes())):
        engine.warn_once(remark, topic="unequal classes")
    predictor = in_smaller_batches(engine.backbone, partial(run_fit, engine, aggregator, task, earlier, accepted))
    if predictor is None:
        raise MemoryError("The examples do not fit in memory. Use fewer or shorter ones, or a smaller model.")
    return predictor


@autocast.suspend()
def run_fit(
    engine: Engine, aggregator: Aggregator, task: Task, earlier: Earlier = None, accepted: Container[Fields] = ()
) -> "LMPredictor":
    """Run the steps of a fit. Training calls this with gradients enabled, so that it shares the path of inference."""
    # Word and tokenise the examples.
    bound = bind(engine, aggregator, task, accepted)
    with bound.lm.fitting_after(earlier):
        # Let the aggregator read them through the LM.
        state = aggregator.to(bound.lm.device).fit(bound.lm, bound.examples)
        tagger = _fit_tagger(aggregator, state, task, bound)
        # The predictor is complete once it is made, and can answer.
        predictor = LMPredictor(engine, aggregator, task, bound, state, tagger)
        # Its answers for the unlabelled texts tell the classes' shares. They are taken now, while the fit's cache has
        # those texts, and since the LM may have moved by the time of a save.
        if predictor.saves_class_shares and task.kind.single_label and not task.unlabelled_summary:
            predictor.unlabelled_logits = predictor.with_cache(bound.lm.fit_cache).unlabelled_logits
    return predictor


class FittedTagger(NamedTuple):
    """The tagger that finds a task's spans, or the values that its JSON answers copy from their texts."""

    aggregator: TaggerAggregator
    state: TaggerState

    def on(self, lm: TaskLM) -> Tag:
        """Return the function that tags texts by reading them through this LM."""
        return partial(self.aggregator.extract, lm, self.state)


class LMPredictor(Predictor):
    """An LM and an aggregator that have learned one task. `fit_predictor` makes one.

    Attributes:
        lm, examples: What the aggregator was given, as `batchicl.protocol` describes them.
        places: For each of the caller's examples, its index among those `examples`.
        aggregator, state: The aggregator, and what its `fit` returned.
    """

    def __init__(
        self,
        engine: Engine,
        aggregator: Aggregator,
        task: Task,
        bound: BoundTask,
        state: Any,
        tagger: FittedTagger | None,
    ) -> None:
        super().__init__(
            task, passages=aggregator.uses_passages, exact_matches=aggregator.uses_exact_matches, support=bound.task
        )
        self.base_engine = engine
        self.progress = engine.progress
        self.bound = bound
        self.lm = bound.lm
        self.examples = bound.examples
        self.places = bound.places[: len(task)]

        self.aggregator = aggregator
        self.state = state
        self.is_calibrated = aggregator.calibrated
        self.passages = aggregator.passage_selector(state) or self.passages
        self.label_threshold = aggregator.threshold(state)
        if "prior" in aggregator.extras:  # such an aggregator has applied the prior itself
            self.log_prior = np.zeros(len(task.classes))
        self._tagger = tagger
        self.extractor = Extractor(self.support, tagger.on(self.lm)) if tagger else None

    def refit(self, task: Task, aggregator: Aggregator | None = None) -> "LMPredictor":
        other = fit_predictor(self.base_engine, aggregator or self.aggregator, task, self.lm, set(self.task.texts))
        other.trained_rows = self.trained_rows
        other.languages.has_warned = self.languages.has_warned
        return other

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        bind(self.base_engine, self.aggregator, task, set(self.task.texts))  # which refuses an overlong example

    def check_has_scope(self, what: str) -> None:
        self.aggregator.check_has_scope(what)

    def identity(self) -> dict[str, Any]:
        return identify(self.base_engine, self.aggregator, self.task)

    @property
    def model_name(self) -> str:
        return self.lm.engine.backbone.base.config.name_or_path

    @property
    def choices(self) -> dict[str, Any]:
        """The aggregator's options that the fit settled by itself, such as the layer."""
        return self.aggregator.choices(self.state)

    @cached_property
    def exact_lm(self) -> TaskLM:
        """This is `lm` in the model's own dtype, for work that reads latents. The reader's `lm` may run in int8."""
        engine = self.lm.engine
        return self.lm if engine.backbone is engine.backbone.exact else TaskLM(engine.exact, self.lm.prompter)

    def new_cache(self) -> FeatureCache:
        """Return the cache that this predictor was given, or else a new one that knows what the fit has read."""
        return self.lm.cache or self.lm.fit_cache.fork()

    def with_cache(self, cache: FeatureCache) -> Self:
        other = copy.copy(self)
        other.lm = self.lm.with_cache(cache)
        if self.extractor and self._tagger:
            other.extractor = self.extractor.with_tagger(self._tagger.on(other.lm))
        return other

    @torch.no_grad()
    @autocast.suspend()
    def answer(self, texts: Sequence[Fields], request: Request) -> Predictions:
        if self.task.kind.has_classes:
            return super().answer(texts, request)
        if self.extractor and self.task.kind.has_spans:
            return self.extractor.spans(texts)
        table = None
        if self._decodes:
            reserved = request.max_new_tokens or self.bound.room_to_answer
            table = decode(self.lm, self.logits, reserved, request.max_new_tokens, texts)
        if self.extractor:
            table = self.extractor.answers(texts, table)
        assert table is not None and table.answers is not None
        return replace(table, answers=np.fromiter(map(as_answer, table.answers), object))

    @torch.no_grad()
    @autocast.suspend()
    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        queries = list(map(Query, texts))
        if not details:
            return Scores(_array(self.logits(queries)))
        found = self.aggregator.assess(self.lm, self.state, queries)
        similarity = _array(found.similarity)[:, self.bound.places] if found.similarity.shape[1] else None
        points = None if found.points is None else _array(found.points)
        return Scores(_array(found.logits), _array(found.scope), similarity, points)

    @autocast.suspend()
    def logits(self, queries: Sequence[Query]) -> Tensor:
        """Return the aggregator's own logits [queries, candidates], with gradients if those are enabled."""
        return _check_finite(self.aggregator(self.lm, self.state, queries))

    def sentence_encoder(self) -> SentenceEncoder | None:
        """Return the fit's own sentence encoder or the default one, if it knows the script of the examples."""
        return self.lm.engine.encoder_for([self.support.texts[at] for at in self.support.content_order()])

    def embed(self, texts: Sequence[Fields]) -> np.ndarray | None:
        try:
            encoder = self.sentence_encoder()
        except OSError:  # the answers need no encoder, so being offline without one must not end their job
            return None
        if encoder is None:
            return None
        return encoder.embed(["\n".join(self.support.shared.without(text)) for text in texts]).cpu().numpy()

    @torch.no_grad()
    @autocast.suspend()
    def quick_cross_validator(self, near_copies: Sequence[Sequence[int]]) -> HeldOutAnswers | None:
        groups = [[self.places[example] for example in group] for group in near_copies]
        validator = self.aggregator.cross_validator(self.lm, self.state, self.examples, groups)
        if validator is None:
            return None
        stand_ins = self.bound.places[len(self.task) :]  # the descriptions of classes are never held out

        @torch.no_grad()
        @autocast.suspend()
        def answer(kept: list[int], held: list[int]) -> Predictions:
            kept_places = [*(self.places[example] for example in kept), *stand_ins]
            found, threshold = validator(kept_places, [self.places[example] for example in held])
            logits = found.cpu().double().numpy()
            if self.task.kind.multilabel:
                return Predictions(expit(logits), threshold)
            return Predictions(softmax(logits + self.log_prior, 1))

        return answer

    def reweighted(self, weights: Tensor) -> Callable[[Sequence[Query]], Tensor]:
        """Return work for `collect` that gives logits [queries, weightings, classes].

        Each row of `weights` [weightings, examples] says how much each example counts in one of them.
        """
        cache = self.new_cache()
        refitted = self.aggregator.reweighted(self.lm.with_cache(cache), self.state, self.examples, weights)
        is_used = weights.cpu().numpy()[:, self.bound.places] > 0  # [weightings, examples], in the caller's order

        def score(parts: Sequence[Fields]) -> Scores:
            scores = Scores(_array(refitted(list(map(Query, parts)))))
            cache.clear()
            return scores

        def logits(queries: Sequence[Query]) -> Tensor:
            texts = [query.fields for query in queries]
            if self.passages is None:
                scores = score(texts)
            else:
                selections = (self.passages.select(splits, cache) for splits in self.passages.split(texts))
                scores = Scores.join(
                    [each.combined(score(each.parts), self.task.kind.multilabel) for each in selections]
                )
            by_weighting = zip(np.moveaxis(scores.logits, 1, 0), is_used, strict=True)
            ruled = [self.with_rules(Scores(values), texts, examples).logits for values, examples in by_weighting]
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
        """Run some work over the texts in batches, and return its results [texts, ...] on the CPU, in their order.

        A text that cannot be read whole is refused. Work that runs the LM by itself, and not through the aggregator,
        states how many `passes` a query takes. If there are no texts, `empty` gives the result's other axes.
        """
        texts = list(map(self.task.shown, self.task.read_texts(texts)))
        if not texts and not empty:
            raise ValueError("There are no texts.")
        warn_of_empty(texts)
        errors = self._past_the_window(texts) if passes else self.unreadable(texts, Request())
        refuse_errors(errors)

        results = torch.empty(0, *empty)
        batches = self.in_batches(lambda batch: work(list(map(Query, batch))), texts, errors, description, passes)
        for rows, part in batches:
            if not len(results):
                results = torch.empty(len(texts), *part.shape[1:])
            results[rows] = part.float().cpu()
        refuse_errors(errors)  # a text may have proved too long for the memory
        return results

    def prompts(self, text: Any, sequential: bool = False) -> dict[str, Any]:
        """Return a text's zero-shot prompt, its prompt after each example, and if asked, its prompt after them all."""
        (query,) = map(self.support.shared.without, self.task.read_texts([text]))
        prompter = self.lm.prompter
        prompts = {
            "zero_shot": prompter.text((), query),
            "one_shot": [prompter.text((at,), query) for at in self.places],
        }
        if sequential:
            prompts["sequential"] = prompter.text(tuple(self.lm.fitting(self.counted_places)), query)
        return prompts

    @property
    def counted_places(self) -> list[int]:
        """The `places` of the examples whose weight is above 0, in an order that depends only on their content."""
        weights = self.examples.weights.tolist()
        return sorted(place for place in self.places if weights[place] > 0)

    def abstention_threshold(self, plot: drawing.Target = None) -> AbstentionThreshold | None:
        if self.calibration and self.lm.has_changed():
            raise ValueError("The LM has moved or changed since fit. Call fit again, which calibrates it again too.")
        return super().abstention_threshold(plot)

    def unreadable(self, texts: Sequence[Fields], request: Request) -> dict[int, str]:
        if self._decodes:
            return self._past_the_window(texts, min(request.max_new_tokens or MIN_NEW_TOKENS, MIN_NEW_TOKENS))
        if self.aggregator.reads_whole_texts or self.extractor:
            return super().unreadable(texts, request)
        return self._past_the_window(texts)

    @property
    def passes_per_text(self) -> int:
        return self.aggregator.passes_per_query(self.state, len(self.examples))

    @property
    def weights_per_text(self) -> int:
        """About how many of the LM's weights each token of a text passes through, which measures its cost."""
        return self.lm.engine.backbone.block_weights * self.passes_per_text

    @property
    def unlabelled_texts(self) -> list[Fields]:
        queries = self.examples.unlabelled
        return [query.fields for query in queries[: count_for(len(queries), self.passes_per_text)]]

    @property
    def saves_class_shares(self) -> bool:
        """Whether a save keeps the shares that the unlabelled texts show, so that they can become the prior later."""
        return self.support.has_unlabelled and (self.is_calibrated or self.support.prior == "unlabelled")

    @torch.no_grad()
    @autocast.suspend()
    def summarise_unlabelled(self) -> dict[str, Tensor]:
        """Return what a save keeps in place of the unlabelled texts."""
        summary = self.aggregator.summarise_unlabelled(self.state) if self.support.has_unlabelled else {}
        if not (summary or self.saves_class_shares):
            return {}
        summary = {"log_prior": torch.zeros(len(self.task.classes))} | summary
        if self.task.kind.single_label and self.saves_class_shares:
            if self.estimated_log_prior is not None:
                summary["log_prior"] = torch.tensor(self.estimated_log_prior)
            if confidence := self.unlabelled_confidence:
                summary["confidence"] = torch.tensor([confidence, len(self.task)], dtype=torch.float32)
        return summary

    def run_batch(
        self, work: Work[Result], batch: dict[int, Fields], errors: dict[int, str]
    ) -> Iterator[tuple[list[int], Result]]:
        """Run the work on a batch. If memory runs out, shrink the LM's batches, then this one, and last skip a text."""
        result = in_smaller_batches(self.lm.engine.backbone.exact, lambda: work(list(batch.values())))
        if result is not None:
            yield list(batch), result
            return
        items = list(batch.items())
        if len(items) > 1:
            half = len(items) // 2
            yield from self.run_batch(work, dict(items[:half]), errors)
            yield from self.run_batch(work, dict(items[half:]), errors)
            return
        ((row, text),) = items
        if sum(map(len, text)) <= SHORT_TEXT_CHARACTERS:
            raise MemoryError("There is too little memory for one short text. Use a smaller model or fewer examples.")
        errors[row] = "The text is too long for the memory."

    @property
    def _decodes(self) -> bool:
        """Whether the LM writes the answers. It need not if the tagger finds every field of them."""
        copied = self.extractor.copied if self.extractor else None
        return self.task.kind.generates and not (copied and copied.is_tagged)

    def _past_the_window(self, texts: Sequence[Fields], new_tokens: int = 0) -> dict[int, str]:
        prompter = self.lm.prompter
        rows = [row for row, text in enumerate(texts) if prompter.cut(text, new_tokens) != text]
        return dict.fromkeys(rows, f"The text is too long for the model's {prompter.window:,} positions.")


def _check_trained(aggregator: Aggregator, engine: Engine) -> None:
    """Refuse an aggregator that has only its initial weights. A saved one only warns, since a save must open."""
    if aggregator.is_trained:
        return
    name = type(aggregator).__name__
    if not aggregator.was_saved:
        raise ValueError(
            f"This {name} has no trained weights. Train them with batchicl train and load the "
            "result, or choose an aggregator that needs none, such as 'auto' or 'mean'."
        )
    engine.warn_once(f"This {name} has its initial weights: training taught it nothing.")


def _fit_tagger(aggregator: Aggregator, state: Any, task: Task, bound: BoundTask) -> FittedTagger | None:
    """Return the tagger that the task needs, if any: the aggregator itself, or a new one for copied JSON fields."""
    if isinstance(aggregator, TaggerAggregator):
        return FittedTagger(aggregator, state)
    if not aggregator.copies_fields or torch.is_grad_enabled() or not (copied := task.copied_fields):
        return None
    order = np.argsort(bound.places)
    queries = [Query(bound.task.texts[at]) for at in order]
    examples = replace(bound.examples, queries=queries, spans=[copied.spans[at] for at in order])
    tagger = TaggerAggregator.default().to(bound.lm.device).eval()
    return FittedTagger(tagger, tagger.fit(bound.lm, examples))


def _check_finite(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise FloatingPointError("The model's scores are not numbers. If it runs in float16, use another dtype.")
    return values


def _array(values: Tensor) -> np.ndarray:
    return _check_finite(values.float().cpu()).numpy()
