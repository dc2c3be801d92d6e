"""`Model`, the interface that commands, jobs, the server and analyses use. It needs no LM."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import logit

from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.cross_validation import CrossValidation
from batchicl.prediction.gold import Candidate, GoldRows
from batchicl.prediction.levels import answers_by_level
from batchicl.prediction.marking import Marks
from batchicl.prediction.pipeline import TopK, check_top_k, results_for, texts_of
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.task.inputs import as_list, warn_of_errors
from batchicl.task.kinds import LABELLING
from batchicl.task.spec import Kind
from batchicl.task.task import Task
from batchicl.utils import drawing
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.hashing import row_digest

if TYPE_CHECKING:
    import pandas as pd

Texts = Iterable[str | Mapping[str, Any] | Sequence[str]]


class Model:
    """A model holds its current `Predictor`, and replaces that when it is corrected or calibrated.

    `AutoBatchICL` and `Student` are such models.
    """

    def __init__(self, predictor: Predictor | None = None) -> None:
        self._predictor = predictor
        self._picked: frozenset[str] = frozenset()  # see `Task.picked`

    @property
    def predictor_(self) -> Predictor:
        """The current fit, which never changes. Its `predict` gives all that is known of each text."""
        if self._predictor is None:
            from sklearn.exceptions import NotFittedError  # which takes a second

            raise NotFittedError("This model has no examples yet. Call fit(texts, labels) first.")
        return self._predictor

    @property
    def is_fitted(self) -> bool:
        """Whether the model has learned a task."""
        return self._predictor is not None

    def known_rows(self) -> frozenset[str]:
        """Return the digests of the texts that cannot judge the model, since it learned from them or picked them."""
        fit = self.predictor_
        return fit.trained_rows | self._picked | {*map(row_digest, [*fit.task.texts, *fit.task.off_topic])}

    @property
    def classes_(self) -> np.ndarray:
        """The caller's own label values, sorted."""
        return self.require(*LABELLING, "spans").predictor_.task.class_array()

    def require(self, *kinds: Kind) -> Self:
        """Return this model if it is fitted for one of these kinds of task, and otherwise raise an error."""
        kind = self.predictor_.task.kind
        if kind.name in kinds:
            return self
        from sklearn.exceptions import NotFittedError

        if kind.multilabel and "classification" in kinds:
            raise NotFittedError("This needs a task with one label for each text, and the model's has several.")
        raise NotFittedError(f"This model is fitted for {kind}. Call {kind.method}, or fit with kind={kinds[0]!r}.")

    def fit_task(self, task: Task, cache: FeatureCache | None = None) -> Self:
        """Learn a changed `Task`, and reuse what still holds. A calibration stays, and its threshold is set again.

        A `cache` holds further texts that the present predictor has read, which need not be read again.
        """
        calibration = self.predictor_.calibration
        if calibration:
            calibration = calibration.without_threshold()
        predictor = self.predictor_.with_cache(cache) if cache else self.predictor_
        self._predictor = predictor.refit(task).with_calibration(calibration)
        return self

    def set_calibration(self, calibration: CalibrationSet | None) -> Self:
        """Calibrate the model on rows that are read already, or with None, drop its calibration."""
        self._predictor = self.predictor_.with_calibration(calibration)
        return self

    def identity(self, task: Task | None = None) -> dict[str, Any]:
        """Return all that the model's answers depend on, for its own task or once it has learned the given one."""
        return (self.predictor_.refit(task) if task is not None else self.predictor_).identity()

    def add_examples(self, texts: Texts, labels: Iterable[Any], *, new_classes: Collection[Any] = ()) -> Self:
        """Append examples. A text that is an example already keeps its place, and takes the new label.

        The LM reads only what has changed, which with a new class is everything. A student learns nothing, and
        gives just these texts their labels.

        Args:
            texts: The new examples' texts, in the form that `fit` took.
            labels: Their labels. A label that differs from a class only by case, spacing or a likely typo is refused.
            new_classes: Labels that are meant as classes of their own, although they look like others.

        Returns:
            This model.

        Example:
            >>> model.add_examples(["My voucher was not taken off."], ["billing"])
        """
        earlier = self.predictor_.task
        task = earlier.corrected(texts, labels, as_list(new_classes, "new_classes")).with_picked(self._picked)
        task.warn_of_contradictions(start=len(earlier))
        return self.fit_task(task)

    def predict(self, texts: Texts, *, abstain: bool = False) -> Any:
        """Label each text.

        Args:
            texts: The texts to answer, in the form that `fit` took.
            abstain: Whether to give None where the confidence is under the threshold of `calibrate`.

        Returns:
            An array of labels; for a multi-label task, a list of lists. A text that is too long to be read whole
            gets None, and a warning says so.

        Example:
            >>> model.predict(["My card was declined."])
        """
        return self._predictions(texts, abstain=abstain).labels(self.classes_)

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Give each class's probability, assuming that some class fits.

        Args:
            texts: The texts to answer, in the form that `fit` took.

        Returns:
            An array [texts, classes], in the order of `classes_`. In a multi-label task, each label has a probability
            of its own. A text that is too long to be read whole has NaN.

        Example:
            >>> model.predict_proba(["My card was declined."])
        """
        return self._predictions(texts).probabilities

    def __call__(self, inputs: str | Mapping[str, Any] | Texts, *, top_k: TopK = "best") -> Any:
        """Label texts as a text-classification pipeline of transformers does, by calling the model itself.

        Args:
            inputs: One text, or a list of texts in the form that `fit` took. A text of two fields may also be a dict
                with the keys "text" and "text_pair".
            top_k: How many classes to list for each text, with the likeliest first. None lists them all. By default
                a text gets only its likeliest class, also in a multi-label task, and not in a list of its own.

        Returns:
            A list with each text's dict of `label` and `score`, or with `top_k`, each text's list of such dicts. The
            score is that of `predict_proba`. As in transformers, the outer list is dropped for one dict, and for one
            string with `top_k`. A text that is too long to be read whole has the label None and the score NaN.

        Example:
            >>> model(["My card was declined."], top_k=2)
        """
        check_top_k(top_k)
        fields = self.require(*LABELLING).predictor_.task.template.fields
        predictions = self._predictions(texts_of(inputs, fields))
        return results_for(inputs, predictions, self.classes_, top_k)

    def score(self, texts: Texts, labels: Iterable[Any]) -> float:
        """Measure the model as it is on labelled texts. It is not fitted again, and it does not abstain.

        Texts that the model learned from are left out, and so are texts with no label. A label that the model has no
        class for counts as a mistake, as does a text that it cannot read. A warning says how many there are of each.

        Args:
            texts: A random sample of the texts that the model will meet, in the form that `fit` took.
            labels: Their right labels, spans or answers.

        Returns:
            A fraction: the accuracy, or micro-F1 for several labels and for spans, or the share of exact matches for
            generation. For an interval, the classes and the mistakes, use `analysis.compare`.

        Example:
            >>> model.score(texts, labels)
        """
        name = "the model"
        gold = GoldRows.read({name: Candidate(self.predictor_.task, self.known_rows())}, texts, labels)
        marks = Marks.of(self.predictor_, gold)
        for note in [*gold.notes(), *marks.notes(name)]:
            warnings.warn(note, stacklevel=2)
        return marks.score

    def predict_levels(self, texts: Texts, *, min_confidence: float = 0.0, abstain: bool = False) -> "pd.DataFrame":
        """Give the answer and its confidence at each level, for a model that was fitted on a column for each level.

        Args:
            texts: The texts to answer, in the form that `fit` took.
            min_confidence: A level whose confidence is under this gets None, while the surer levels above it stay.
            abstain: Whether to give None at every level where `predict` would abstain.

        Returns:
            A DataFrame with two columns for each level, such as `team_prediction` and `team_confidence`. The answers
            lie on the path that `predict` gives, and a level's confidence is the sum over the classes below it.

        Example:
            >>> model.fit(texts[:3], pd.DataFrame({"team": list("aab"), "reason": list("cde")})).predict_levels(texts)
        """
        import pandas as pd

        task = self.require("classification").predictor_.task
        if not task.spec.levels:
            raise ValueError("This model's classes have no levels. Fit it on a DataFrame with a column for each.")
        if not 0 <= min_confidence <= 1:
            raise ValueError(f"min_confidence is a probability from 0 to 1, not {min_confidence!r}.")
        table = self._predictions(texts, scope=True, abstain=abstain)
        columns = {}
        for answers in answers_by_level(task, table, min_confidence, table.abstained):
            name_title, confidence_title = answers.titles
            columns[name_title] = pd.Series(answers.names, dtype=object)
            columns[confidence_title] = pd.Series(answers.confidence)
        return pd.DataFrame(columns)

    def cross_validated_logits(self) -> np.ndarray:
        """Score each example with a model that was fitted without it.

        Returns:
            An array [examples, classes], in the order of `examples_` and `classes_`. It holds log-probabilities, or for
            a multi-label task, each label's log-odds. The only example of a class has NaN, and so have all but one of
            several near copies.

        Example:
            >>> model.cross_validated_logits().argmax(1)
        """
        predictor = self.require(*LABELLING).predictor_
        task = predictor.task
        probabilities = np.full((len(task), len(task.classes)), np.nan)
        answers = CrossValidation(predictor).run()
        if task.has_taught_examples:
            answers += CrossValidation(predictor, of_taught=True).run()
        for answer in answers:
            for (label,), probability in answer.scores.items():
                probabilities[answer.example, label] = probability
        with np.errstate(divide="ignore"):  # a probability of 0 is a logit of minus infinity
            return logit(probabilities) if task.kind.multilabel else np.log(probabilities)

    def in_scope(self, texts: Texts) -> np.ndarray:
        """Detect out-of-distribution texts.

        Args:
            texts: The texts to answer, in the form that `fit` took.

        Returns:
            For each text, the probability that any class fits. It is 0 for a text with no content, such as "n/a",
            unless the examples give such texts a class.

        Example:
            >>> model.in_scope(["Will it rain tomorrow?"])
        """
        self.require(*LABELLING).predictor_.check_has_scope("in_scope")
        return np.asarray(self._predictions(texts, scope=True).scope)

    def calibrate(
        self, texts: Texts, labels: Iterable[Any], precision: float = 0.95, *, plot: drawing.Target = None
    ) -> float:
        """Set the threshold of `predict(abstain=True)`.

        With 90% confidence, at least `precision` of those answers are right. The rows are kept with the examples; a
        student's save keeps only the threshold.

        Args:
            texts: A random sample of the texts that the model will meet, apart from the examples.
            labels: Their labels, with None where no class fits.
            precision: The share of the answers that must be right.
            plot: A picture file in which to draw the precision against the share of texts that are answered.

        Returns:
            The share of texts that will be answered.

        Example:
            >>> model.calibrate(texts, labels, precision=0.9)
        """
        fit = self.require(*LABELLING).predictor_
        rows = CalibrationSet.read(fit.task, texts, labels, precision, fit.trained_rows | self._picked)
        drawing.check(plot)
        fit = fit.with_calibration(rows)
        threshold = fit.abstention_threshold(plot)
        assert threshold is not None
        self._predictor = fit
        return threshold.answered

    def _predictions(self, texts: Any, **wanted: Any) -> Predictions:
        predictions = self.require(*LABELLING).predictor_.predict(texts, **wanted)
        warn_of_errors(predictions.errors, len(predictions))
        return predictions
