"""Where a summary's answers come from: a model that is asked now, or the output of an earlier `predict`."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from batchicl.app.summaries.topics import new_topics
from batchicl.app.summaries.topics.topic_sample import SampledRow
from batchicl.prediction.model import Model
from batchicl.prediction.predictor import Predictor
from batchicl.task.indicators import indicator_matrix
from batchicl.task.inputs import as_list, as_several, is_missing, is_several
from batchicl.task.kinds import LABELLING
from batchicl.task.non_answers import has_no_content
from batchicl.task.template import Fields
from batchicl.utils.hashing import row_digest

# An answer that comes with no confidence is given this one, which is a rough choice.
USUAL_CONFIDENCE = 0.8


class Answers(NamedTuple):
    """The answers for one page of rows. A row with no answer has probabilities of 0."""

    probabilities: np.ndarray  # [rows, classes]
    chosen: np.ndarray  # [rows, classes]
    is_answered: np.ndarray
    confidence: np.ndarray
    scope: np.ndarray
    topics: np.ndarray
    """Each row's new topic, or -1 for none."""


class ModelAnswers:
    """This source of answers asks a fitted model, which also finds the new topics."""

    def __init__(self, model: Model) -> None:
        self.predictor = model.require(*LABELLING).predictor_
        self.classes = self.predictor.task.class_array().tolist()
        self.multilabel = self.predictor.task.kind.multilabel
        self.progress = self.predictor.progress
        self.taught = _find_taught_rows(self.predictor)
        # A teacher's label tells the model nothing of what a check says, so a check of such a row is as good as any.
        self.known = model.known_rows() - self.taught
        self.topics: new_topics.NewTopics | None = None

    def is_non_answer(self, row: int, text: Fields) -> bool:
        """Tell whether a text has no content that any class fits, as "n/a" has none."""
        return self.predictor.is_non_answer(text)

    def earlier_answer(self, row: int) -> None:
        """Return None, since the model has not answered yet. It will give all copies of a text the same answer."""

    def find_topics(self, sample_rows: Callable[[], Iterable[SampledRow]]) -> None:
        """Answer a sample of the rows, and look for new topics in it. This must be called before `answer`."""
        sample = new_topics.make_sample(self.predictor, sample_rows())
        table = self.predictor.predict(sample.texts, points=True)
        self._predict = new_topics.KnownAnswers(self.predictor, sample.texts, table)
        self.topics = new_topics.find_new_topics(self.predictor, sample, table)

    def answer(self, indices: np.ndarray, texts: list[Fields], periods: np.ndarray) -> Answers:
        """Answer one page of rows. The sample's answers are not computed again."""
        texts = list(map(self.predictor.task.shown, texts))
        table = self._predict(texts)
        assert table.scope is not None
        return Answers(
            np.nan_to_num(table.probabilities),
            table.chosen,
            is_answered=~np.isnan(table.confidence),
            confidence=np.nan_to_num(table.confidence),
            scope=np.nan_to_num(table.scope, nan=1.0),
            topics=self.topics.assign(texts, table, periods) if self.topics else np.full(len(texts), -1),
        )


class TableAnswers:
    """This source of answers reads labels, or a DataFrame with `prediction` and perhaps `confidence` and `in_scope`."""

    progress = False
    known = frozenset[str]()
    taught = frozenset[str]()
    topics = None

    def __init__(self, output: pd.DataFrame | Iterable[Any], count: int) -> None:
        if not isinstance(output, pd.DataFrame):
            output = pd.DataFrame({"prediction": pd.Series(as_list(output, "model"), dtype=object)})
        if "prediction" not in output or len(output) != count:
            raise ValueError(f"Pass a model, or a prediction for each of the {count:,} texts.")
        if newer := [title for title in output if re.fullmatch(r"prediction_\d+", str(title))]:
            raise ValueError(
                f"These answers have the columns 'prediction' and {newer[-1]!r}. Pass only the ones to count, with the "
                "titles 'prediction' and 'confidence'."
            )
        predictions = output["prediction"]
        self.multilabel = any(map(is_several, predictions))
        self._is_answered = ~np.fromiter(map(is_missing, predictions), bool)
        self._labels = [() if is_missing(label) else tuple(as_several(label)) for label in predictions]
        self.classes = sorted({label for row in set(self._labels) for label in row})
        self._confidence = _read_numbers(output, "confidence", USUAL_CONFIDENCE)
        self._scope = _read_numbers(output, "in_scope", 1.0)
        if not self.classes:
            raise ValueError("No row has a prediction.")

    def is_non_answer(self, row: int, text: Fields) -> bool:
        """Tell whether a text has no content that any class fits.

        Only the model knew whether such texts have a class. Where they have none, its confidence is 0.
        """
        return self._confidence[row] == 0 and has_no_content(text)

    def earlier_answer(self, row: int) -> tuple[Any, ...]:
        """Return the labels that the row was given."""
        return self._labels[row]

    def find_topics(self, sample_rows: Callable[[], Iterable[SampledRow]]) -> None:
        """Do nothing, since topics are found in a model's latents, which its output lacks."""

    def answer(self, indices: np.ndarray, texts: list[Fields], periods: np.ndarray) -> Answers:
        """Look up one page of rows. The doubt about an answer is spread evenly over the other classes."""
        chosen = indicator_matrix([self._labels[at] for at in indices], self.classes)
        confidence, is_answered = self._confidence[indices], self._is_answered[indices]
        least = 0.5 if self.multilabel else 1 / len(self.classes)
        sure = confidence[:, None].clip(least, 1)
        probabilities = np.where(chosen, sure, (1 - sure) / max(len(self.classes) - 1, 1)) * is_answered[:, None]
        return Answers(probabilities, chosen, is_answered, confidence, self._scope[indices], np.full(len(texts), -1))


def _find_taught_rows(predictor: Predictor) -> frozenset[str]:
    """Return the digests of the texts that the model knows only by a teacher's label."""
    task = predictor.task
    examples = list(zip(map(row_digest, task.texts), task.origins, strict=True))
    taught = frozenset(digest for digest, origin in examples if origin.is_taught)
    own = {digest for digest, origin in examples if not origin.is_taught}
    return taught.difference(own, map(row_digest, task.off_topic), predictor.trained_rows)


def _read_numbers(output: pd.DataFrame, title: str, default: float) -> np.ndarray:
    """Return a column's numbers [rows], with the default where a cell or the whole column is missing."""
    cells = output.get(title, [np.nan] * len(output))
    return np.nan_to_num(np.array(cells, float), nan=default)
