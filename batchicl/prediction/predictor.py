"""`Predictor`, which takes texts to `Predictions` through any model that gives logits."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy.special import expit, softmax

from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Predictions, Scores
from batchicl.prediction.rules import ExactMatches, estimate_log_prior
from batchicl.task.inputs import check_size, warn_of_empty
from batchicl.task.languages import LanguageWatch, languages_of
from batchicl.task.marked_up_examples import spans_in_source
from batchicl.task.non_answers import has_no_content
from batchicl.task.prior import stated_shares
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import MIN_READ, to_read
from batchicl.utils import drawing
from batchicl.utils.chunks import chunks
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.progress import progress_bar

Result = TypeVar("Result")
Work = Callable[[list[Fields]], Result]
HeldOutAnswers = Callable[[list[int], list[int]], Predictions]
"""A function from the examples to learn from, and those to hold out, to the answers for the latter."""


class Request(NamedTuple):
    """A request says what the caller wants beside the answers. `Predictor.predict` describes its fields."""

    scope: bool = False
    neighbours: int = 0
    max_new_tokens: int | None = None
    points: bool = False


class Predictor(ABC):
    """A predictor is one fitted model, with the rules around it: passages, the prior, exact matches and abstention.

    A subclass learns from `support`, and implements `score`. A predictor's answers never change, so a later `fit` that
    fails cannot damage it.
    """

    progress = False
    label_threshold = 0.5
    """For multi-label tasks, the probability from which a label is given."""
    is_calibrated = True
    """Whether the model's probabilities are calibrated well enough to judge its accuracy by."""

    def __init__(
        self, task: Task, *, passages: bool = True, exact_matches: bool = True, support: Task | None = None
    ) -> None:
        self.task = task
        """The task as the caller gave it."""
        self.support = task.as_support(without_shared=passages) if support is None else support
        """The task as the model sees it: with descriptions as examples, and without markup or shared sentences."""
        self.passages: PassageSelector | None = None
        if passages:
            self.passages = PassageSelector([self.support.texts[at] for at in self.support.content_order()])
        known_answers = zip(self.support.texts, self.support.members, strict=True)
        # Only a person's label settles a text's answer. A teacher's may be wrong.
        origins = enumerate(self.support.stated_origins)
        taught = {position for position, origin in origins if origin.is_taught}
        self.exact_matches = ExactMatches(
            known_answers if exact_matches and task.kind.has_classes else (), skipped=taught
        )
        self.uses_exact_matches = exact_matches
        self.non_answers = task.non_answers
        self.languages = LanguageWatch(partial(languages_of, self.support.texts))
        self.calibration: CalibrationSet | None = None
        self.trained_rows: frozenset[str] = frozenset()
        """The digests of the texts that the model's weights were trained on."""

    @abstractmethod
    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        """Return the model's own scores for one or more texts. With `details`, add any scope, similarity and points."""

    def refit(self, task: Task) -> "Predictor":
        """Return a predictor for a changed task, reusing what still holds. The new one has no calibration yet."""
        return type(self)(task)

    def check_task(self, task: Task) -> None:
        """Raise an error, before any long work, if `refit` could not learn this task."""
        check_size(len(task), len(task.classes))
        if self.calibration:
            self.calibration.usable(task, self.trained_rows)

    def check_has_scope(self, what: str) -> None:
        """Raise an error that names `what`, if the model cannot tell whether any class fits a text."""
        return

    def embed(self, texts: Sequence[Fields]) -> np.ndarray | None:
        """Return unit embeddings [texts, width], if the model has a sentence encoder for the task's script."""
        return None

    def quick_cross_validator(self, near_copies: Sequence[Sequence[int]]) -> HeldOutAnswers | None:
        """Return a way to answer for held-out examples that is quicker than `refit`, if the model has one."""
        return None

    def new_cache(self) -> FeatureCache:
        """Return a cache for the features of some texts that are about to be read."""
        return FeatureCache()

    def with_cache(self, cache: FeatureCache) -> Self:
        """Return this predictor with a cache, so that it reads no text twice. A fast model has no use for one."""
        return self

    @property
    def model_name(self) -> str:
        """The name of the model, for reports."""
        return type(self).__name__

    def identity(self) -> dict[str, Any]:
        """Return all that the answers depend on, under names that the user knows."""
        return self.task.identity() | {"the model": type(self).__qualname__}

    def predict(
        self,
        texts: Any,
        *,
        scope: bool = False,
        neighbours: int = 0,
        abstain: bool = False,
        max_new_tokens: int | None = None,
        points: bool = False,
    ) -> Predictions:
        """Answer the texts, and return a table with all that is known of each.

        `scope` adds the probability that any class fits, which the confidence then takes into account. `neighbours`
        adds that many of the most similar examples, `points` adds the model's embeddings, and `abstain` blanks the
        answers under the calibrated threshold. Each of these three implies `scope`.
        """
        check_new_tokens(max_new_tokens)
        texts = self.task.read_texts(texts)
        scope = scope or abstain or points or neighbours > 0
        request = Request(scope, min(neighbours, len(self.task)), max_new_tokens, points)
        threshold = self._required_threshold() if abstain else None

        # The model reads what a person would see of each text, such as HTML without its tags.
        shown = list(map(self.task.shown, texts))
        warn_of_empty(shown)
        self.languages.check(shown)

        # Each distinct text is answered once.
        place_of: dict[Fields, int] = {}
        places = [place_of.setdefault(text, len(place_of)) for text in shown]
        predictions = self.of_distinct(list(place_of), request)
        if len(place_of) < len(shown):
            predictions = predictions.take(places)

        if predictions.scope is not None:
            predictions.scope[[self.is_non_answer(text) for text in shown]] = 0
        if predictions.spans is not None:
            for row, spans in enumerate(predictions.spans):
                if spans and shown[row] != texts[row]:
                    predictions.spans[row] = spans_in_source(texts[row], spans)
        return threshold.applied(predictions, texts) if threshold else predictions

    def is_non_answer(self, text: Fields) -> bool:
        """Tell whether a text has no content, such as "n/a", while the examples give no class to such texts."""
        return has_no_content(text, self.non_answers)

    def of_distinct(self, texts: Sequence[Fields], request: Request) -> Predictions:
        """Answer distinct texts in batches. A text that cannot be read gets an error in place of an answer."""
        errors = self.unreadable(texts, request)
        description = "Generating" if self.task.kind.generates else "Predicting"
        parts = self.in_batches(partial(self.answer, request=request), texts, errors, description)
        predictions = self.answer([], request).scattered(parts, len(texts))
        return replace(predictions, errors=predictions.errors | errors)

    def answer(self, texts: Sequence[Fields], request: Request) -> Predictions:
        """Answer one batch of texts. With no texts, return an empty table that has the requested columns."""
        if not texts:
            no_scores = Scores(np.zeros((0, len(self.task.classes))), similarity=np.zeros((0, len(self.task))))
            return self._table(no_scores, request)
        scores = self.score_by_passages(texts, details=request.scope)
        return self._table(self.with_rules(scores, texts), request)

    def with_rules(self, scores: Scores, texts: Sequence[Fields], examples: np.ndarray | None = None) -> Scores:
        """Apply the class prior, and then exact matches. The boolean `examples` marks the only ones that may match."""
        scores = scores._replace(logits=scores.logits + self.log_prior)
        return self.exact_matches.applied(scores, texts, self.task.kind.multilabel, examples)

    def score_by_passages(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        """Score whole texts by the passages that bear on the task, in three steps: split, read and score."""
        if self.passages is None:
            return self.with_cache(self.new_cache()).score(texts, details=details)
        groups = []
        # Split each text into passages, such as its lines and sentences.
        for splits in self.passages.split(texts):
            # Read them, to find the message among greetings and footers. What is read stays in the cache.
            cache = self.new_cache()
            selection = self.passages.select(splits, cache)
            # Score the parts that were selected, most of which are in the cache by now.
            scores = self.with_cache(cache).score(selection.parts, details=details)
            groups.append(selection.combined(scores, self.task.kind.multilabel))
        return Scores.join(groups)

    def deciding_parts(self, texts: Sequence[Fields]) -> list[Fields]:
        """Return the one part of each text that counts most for its answer."""
        if self.passages is None:
            return list(texts)
        parts = []
        for splits in self.passages.split(texts):
            cache = self.new_cache()
            parts += self.passages.select(splits, cache).best(self.with_cache(cache).score)
        return parts

    def balanced_logits(self, texts: Sequence[Fields], description: str) -> np.ndarray:
        """Return logits [texts, classes] before the prior and exact matches. A text that cannot be read has NaN."""
        logits = np.full((len(texts), len(self.task.classes)), np.nan)
        texts = list(map(self.task.shown, texts))
        errors = self.unreadable(texts, Request())
        for rows, scores in self.in_batches(self.score_by_passages, texts, errors, description):
            logits[rows] = scores.logits
        return logits

    @cached_property
    def log_prior(self) -> np.ndarray:
        """The logarithm of the class prior [classes], up to a constant."""
        prior = self.support.prior if self.task.kind.single_label else None
        if prior == "unlabelled" and self.estimated_log_prior is not None:
            return self.estimated_log_prior
        return np.log(stated_shares(prior, self.support.sizes()) or np.ones(len(self.task.classes)))

    @cached_property
    def estimated_log_prior(self) -> np.ndarray | None:
        """The log prior [classes] as estimated from the unlabelled texts, or as a save kept it."""
        task = self.support
        if task.unlabelled_summary:
            return task.unlabelled_summary.for_classes(task.wordings)["log_prior"]
        # A few blank rows in a file of examples are no ground for an estimate, unless the user asks for one.
        enough = 1 if self.task.prior else MIN_READ
        logits = self.unlabelled_logits
        return estimate_log_prior(logits) if len(logits) >= enough else None

    @cached_property
    def unlabelled_logits(self) -> np.ndarray:
        """The logits [texts, classes] of a sample of the unlabelled texts, before the prior."""
        logits = self.balanced_logits(self.unlabelled_texts, "Estimating the classes' shares")
        return logits[~np.isnan(logits).any(1)]

    @property
    def unlabelled_texts(self) -> list[Fields]:
        """The unlabelled texts that the model reads: a bounded sample, which leaves out the examples."""
        return to_read(self.support.unlabelled, self.support.texts)

    @property
    def unlabelled_confidence(self) -> float | None:
        """The mean probability of the answers to the unlabelled texts, if there are enough."""
        if summary := self.support.unlabelled_summary:
            # With other examples, the model would be more or less sure of those texts than the save says.
            confidence, examples = summary.for_classes(self.support.wordings).get("confidence", (None, None))
            return float(confidence) if confidence and examples == len(self.task) else None
        if len(self.unlabelled_logits) < MIN_READ:
            return None
        return float(softmax(self.unlabelled_logits + self.log_prior, 1).max(1).mean())

    def with_calibration(self, calibration: CalibrationSet | None) -> Self:
        """Return a copy of this predictor with these calibration rows, or with none."""
        other = copy.copy(self)
        other.calibration = calibration
        return other

    def abstention_threshold(self, plot: drawing.Target = None) -> AbstentionThreshold | None:
        """Return the calibrated threshold, if any. It is set when first needed, so that corrections stay quick."""
        if self.calibration and not self.calibration.threshold:
            predict = partial(self.predict, scope=True)
            self.calibration = self.calibration.with_threshold(self.task, self.trained_rows, predict, plot)
        return self.calibration.threshold if self.calibration else None

    def unreadable(self, texts: Sequence[Fields], request: Request) -> dict[int, str]:
        """Return the reason for each text that cannot be read whole, by its row."""
        limit = self.task.kind.max_characters
        suspects = np.flatnonzero(_lengths(texts) > limit).tolist()
        rows = [row for row in suspects if max(map(len, texts[row])) > limit]
        return dict.fromkeys(rows, f"The text is too long: it has over {limit:,} characters.")

    def in_batches(
        self, work: Work[Result], texts: Sequence[Fields], errors: dict[int, str], description: str, passes: int = 0
    ) -> Iterator[tuple[list[int], Result]]:
        """Run some work over batches of texts of like length, and yield each batch's rows with its result.

        Rows that have `errors` are skipped, and further errors may be added. `passes` is the number of LM passes that
        the work takes for a text, if that is not the usual number.
        """
        readable = np.delete(np.arange(len(texts)), list(errors))
        longest_first = readable[np.argsort(-_lengths(texts)[readable], kind="stable")].tolist()
        without_shared = self.support.shared.without
        cost = (passes or self.passes_per_text) * self.task.kind.prompt_cost
        with progress_bar(len(readable), description, "text", enabled=self.progress) as bar:
            for chunk in chunks(len(readable), cost):
                batch = {row: without_shared(texts[row]) for row in longest_first[chunk]}
                yield from self.run_batch(work, batch, errors)
                bar.update(len(batch))

    @property
    def passes_per_text(self) -> int:
        """About how many passes of the model one text takes, which bounds the size of a batch."""
        return 1

    def run_batch(
        self, work: Work[Result], batch: dict[int, Fields], errors: dict[int, str]
    ) -> Iterator[tuple[list[int], Result]]:
        """Run the work on one batch, whose texts are keyed by their rows. A subclass may split the batch."""
        yield list(batch), work(list(batch.values()))

    def _required_threshold(self) -> AbstentionThreshold:
        if (threshold := self.abstention_threshold()) is None:
            raise ValueError("abstain=True needs a threshold for the present examples. Call calibrate first.")
        return threshold

    def _table(self, scores: Scores, request: Request) -> Predictions:
        """Turn scores into probabilities, and add the columns that the request asks for."""
        logits = scores.logits.astype(np.float64)
        if self.task.kind.multilabel:
            table = Predictions(expit(logits), self.label_threshold)
            scope = 1 - expit(-logits).prod(1)
        else:
            table = Predictions(softmax(logits, 1))
            scope = np.ones(len(logits)) if scores.scope is None else scores.scope
        if request.scope:
            table = replace(table, scope=scope.astype(np.float64))
        if request.points:
            table = replace(table, points=scores.points)
        if not request.neighbours:
            return table
        if scores.similarity is None:
            raise ValueError(f"{type(self).__name__} does not tell which examples are the nearest.")
        similarity = scores.similarity[:, : len(self.task)].astype(np.float64)  # stand-ins come last
        nearest = np.argsort(-similarity, 1, kind="stable")[:, : request.neighbours]
        return replace(table, neighbours=nearest, similarity=np.take_along_axis(similarity, nearest, 1))


def _lengths(texts: Sequence[Fields]) -> np.ndarray:
    """Return the number of characters [texts] in all the fields of each text."""
    return np.fromiter(map(len, map("".join, texts)), int, len(texts))


def check_new_tokens(count: int | None) -> None:
    """Refuse a value of `max_new_tokens` that leaves no room for an answer."""
    if count is not None and count < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {count}.")
