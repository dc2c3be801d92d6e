"""What a file holds: each class's share, how that changes, and the topics that no class fits."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from batchicl.analysis import shares
from batchicl.analysis.summary import Summary
from batchicl.data.checks import Checks
from batchicl.data.groups import Groups, find_groups, number_groups
from batchicl.data.labelled import as_known
from batchicl.data.writing import batched
from batchicl.prediction import topics
from batchicl.prediction.model import Model, Texts
from batchicl.prediction.predictions import Predictions
from batchicl.task.inputs import as_list, as_several, field_names, is_missing, is_several, read_texts
from batchicl.task.kinds import LABELLING, indicator_matrix
from batchicl.task.markup import without_markup
from batchicl.task.non_answers import has_no_content
from batchicl.task.template import Fields
from batchicl.task.unlabelled import sample_of
from batchicl.utils.hashing import row_digest
from batchicl.utils.progress import no_bars, progress_bar

PAGE_ROWS = 2_048
# For answers that come with no confidence.
USUAL_CONFIDENCE = 0.8
# In standard errors: a random sample is further than this from the file's confidence once in 16,000 times.
UNLIKE_FILE = 4.0

Rows = Callable[[], Iterable[Fields]]


def summarise(
    model: Any,
    texts: Texts,
    by: Iterable[Any] | None = None,
    checked: Mapping[int, Any] | None = None,
    *,
    period: Literal["week", "month"] | None = None,
) -> Summary:
    """Say what some texts hold, and how sure that is.

    Args:
        model: A fitted `AutoBatchICL` or a `Student`; or earlier answers, as labels or as a DataFrame with the columns
            `prediction` and `confidence`. An `AutoBatchICL` with no examples gives the texts' topics.
        texts: As in `fit`. Empty ones are left out, and so are those with no content that no class fits, as "n/a".
        by: Each text's group. Dates are grouped by week or month.
        checked: The true label of some texts, by index, with None where no class fits. They must be drawn at random,
            from all the texts or within each group. Without any, there are counts and no intervals.
        period: For dates. With it, strings are read as dates too.

    Returns:
        A `Summary`, which prints as a table.

    Example:
        >>> analysis.summarise(model, texts).shares
    """
    texts = as_list(texts, "texts")
    is_fitted = isinstance(model, Model) and model.is_fitted
    read = model.predictor_.task.read_texts(texts) if is_fitted else read_texts(texts, tuple(field_names(texts)))
    values = [None] * len(read) if by is None else as_list(by, "by")
    if len(values) != len(read):
        raise ValueError(f"by has {len(values):,} groups for {len(read):,} texts.")
    has_dates = period or any(isinstance(value, date | np.datetime64) for value in values)
    groups = find_groups(values, "by", period) if has_dates else number_groups(values)
    return summarise_rows(model, lambda: read, groups, Checks({} if checked is None else dict(checked)))


def summarise_rows(model: Any, rows: Rows, groups: Groups, given: Checks) -> Summary:
    """`summarise`, for rows that are streamed twice. `groups` has their names, and each row's number among those."""
    names, members, _ = groups
    checked = given.labels
    if not any(any(map(str.strip, without_markup(text))) for text in rows()):
        raise ValueError("There are no texts.")
    if outside := [row for row in checked if not 0 <= operator.index(row) < len(members)]:
        raise ValueError(f"checked has the index {outside[0]}, and there are {len(members):,} texts.")
    if isinstance(model, Model) and not model.is_fitted:
        return _discover(model, rows, checked)
    source = _ModelAnswers(model) if isinstance(model, Model) else _EarlierAnswers(model, len(members))
    labels, truth = _read_checks(checked, source.classes, source.multilabel)
    non_answers: set[int] = set()

    def with_content() -> Iterator[tuple[int, Fields]]:
        for at, text in enumerate(rows()):
            if any(text) and source.is_non_answer(at, text):
                non_answers.add(at)
            elif any(text):
                yield at, text

    sample = sample_of((without_markup(text) for _, text in with_content()), topics.SAMPLE_ROWS)
    if not sample:
        raise ValueError("None of the texts has any content.")
    found = source.find_topics(sample)

    tally = shares.Tally.empty(len(names), len(labels))
    pages = []
    with progress_bar(len(members), "Predicting", "row", enabled=source.progress) as bar:
        counted = ((at, text) for at, text in enumerate(rows()) if any(text) and at not in non_answers)
        for page in batched(counted, PAGE_ROWS):
            indices = np.array([at for at, _ in page])
            table = source.answer(indices, [text for _, text in page])
            topic = found.assign(table) if found else np.full(len(page), -1)
            right = _count(tally, members[indices], table, topic >= 0, [truth.get(at) for at in indices.tolist()])
            known = [row_digest(text) in source.known for _, text in page] if truth and source.known else False
            columns = {"topic": topic, "confidence": np.nan_to_num(table.confidence), "right": right, "known": known}
            pages.append(pd.DataFrame(columns | {"group": members[indices]}, indices))
            bar.update(len(page))
    answers = pd.concat(pages)

    checks = answers.dropna(subset="right")
    is_apart = _check_sample(answers, checks)
    counts = tally.counts
    table, changes = shares.estimate(
        tally if is_apart else tally.without_model(), counts, names, labels, not source.multilabel
    )
    widest = int((table["high"] - table["low"]).fillna(0).argmax()) // len(labels)
    in_topics = answers["topic"][answers["topic"] >= 0]
    notes = [] if is_apart else ["The model has learned from some checked rows, so the checks alone decide."]
    if non_answers:
        notes.append(f'Rows with no content, such as "n/a", are left out: {len(non_answers):,}.')
    return Summary(
        shares=table.drop(columns="group") if names == [None] else table,
        changes=changes,
        unfamiliar=found.describe(in_topics.to_dict(), lambda row: names[members[row]]) if found else [],
        rows=len(answers),
        checks=len(checks),
        accuracy=shares.proportion(checks["right"].sum(), len(checks)) if len(checks) and is_apart else None,
        more_checks=shares.checks_to_halve(tally, widest),
        notes=[*given.notes, *notes],
    )


def _count(
    tally: shares.Tally, groups: np.ndarray, table: Predictions, is_new: np.ndarray, truth: list[np.ndarray | None]
) -> np.ndarray:
    """Adds a page to the tally. Returns [rows] whether each answer is right, or NaN where that was not checked."""
    unknown = [(0, 0), (0, tally.rows.shape[1] - table.probabilities.shape[1])]  # labels that only the checks have
    probabilities = np.pad(np.nan_to_num(table.probabilities), unknown)
    probabilities[is_new] = 1 / probabilities.shape[1]
    chosen = np.pad(table.chosen, unknown)
    strata = shares.find_strata(probabilities, chosen, is_new)
    tally.add(groups, strata, probabilities)
    right = np.full(len(groups), np.nan)
    if rows := [row for row, labels in enumerate(truth) if labels is not None]:
        wanted = np.array([truth[row] for row in rows])
        tally.add_checks(groups[rows], strata[rows], wanted)
        right[rows] = (wanted == chosen[rows]).all(1)
    return right


def _read_checks(
    checked: Mapping[int, Any], classes: Sequence[Any], multilabel: bool
) -> tuple[list[Any], dict[int, np.ndarray]]:
    """The classes, and then any labels that only the checks have; and each check's labels [labels] as booleans."""
    if not multilabel and any(map(is_several, checked.values())):
        raise ValueError("A checked row has a list of labels, and the model gives one label.")
    given = [[None] * (not multilabel) if is_missing(label) else as_several(label) for label in checked.values()]
    given = [as_known(labels, classes) for labels in given]
    labels = [*classes, *sorted({label for row in given for label in row} - {*classes}, key=str)]
    return labels, dict(zip(checked, indicator_matrix(given, labels), strict=True))


def _check_sample(answers: pd.DataFrame, checks: pd.DataFrame) -> bool:
    """Refuses checks that were plainly not drawn at random. Returns whether the model has learned nothing from them."""
    if checks.empty:
        return True
    known = checks["known"].sum()
    by_chance = hypergeom.sf(known - 1, len(answers), answers["known"].sum(), len(checks))
    remedy = "Check rows that are drawn at random, as by batchicl label --check."
    if by_chance < 1e-3 and known > len(checks) / 2:
        raise ValueError(f"The model has learned from {known} of the checked rows, or chose them. {remedy}")
    confidence = answers.groupby("group")["confidence"]
    ranks = ((confidence.rank() - 0.5) / confidence.transform("size"))[checks.index]
    if by_chance >= 0.05 and abs(lead := (ranks.mean() - 0.5) * (12 * len(ranks)) ** 0.5) > UNLIKE_FILE:
        raise ValueError(f"The checked rows are far {'easier' if lead > 0 else 'harder'} than the others. {remedy}")
    return bool(by_chance >= 0.05)


def _discover(model: Any, rows: Rows, checked: Mapping[int, Any]) -> Summary:
    if checked:
        raise ValueError("Checked rows correct a model's answers, and this model has no examples. Call fit first.")
    found = topics.discover(list(rows()), model.embed_sample)
    table = pd.DataFrame(columns=["label", "count", "share", "low", "high"])
    return Summary(table, pd.DataFrame(), found, sum(topic.size for topic in found))


class _ModelAnswers:
    def __init__(self, model: Model) -> None:
        self.predictor = model.require(*LABELLING).predictor_
        self.classes = self.predictor.task.class_array().tolist()
        self.multilabel = self.predictor.task.kind.multilabel
        self.progress = self.predictor.progress
        self.known = model.known_rows()
        self._sample: dict[Fields, int] = {}

    def is_non_answer(self, row: int, text: Fields) -> bool:
        return self.predictor.is_non_answer(text)

    def find_topics(self, sample: list[Fields]) -> topics.Topics | None:
        self._sample = {text: row for row, text in enumerate(sample)}
        self._table = self.predictor.predict(sample, points=True)
        return topics.find_unfamiliar(sample, self._table)

    def answer(self, indices: np.ndarray, texts: list[Fields]) -> Predictions:
        """The sample's answers are not computed again."""
        texts = list(map(without_markup, texts))
        old, new = ([row for row, text in enumerate(texts) if (text in self._sample) is side] for side in (True, False))
        parts = [(old, self._table.take([self._sample[texts[row]] for row in old]))]
        with no_bars():
            parts += [(new, self.predictor.predict([texts[row] for row in new], points=True))] if new else []
        return self._table.scattered(parts, len(texts))


class _EarlierAnswers:
    progress = False
    known = frozenset[str]()

    def __init__(self, output: Any, count: int) -> None:
        table = output if isinstance(output, pd.DataFrame) else pd.DataFrame({"prediction": as_list(output, "model")})
        if "prediction" not in table or len(table) != count:
            raise ValueError(f"Pass a model, or a prediction for each of the {count:,} texts.")
        self.multilabel = any(map(is_several, table["prediction"]))
        self._labels = [() if is_missing(label) else tuple(as_several(label)) for label in table["prediction"]]
        self.classes = sorted({label for row in set(self._labels) for label in row})
        self._confidence = np.nan_to_num(
            np.array(table.get("confidence", [np.nan] * count), float), nan=USUAL_CONFIDENCE
        )
        if not self.classes:
            raise ValueError("No row has a prediction.")

    def is_non_answer(self, row: int, text: Fields) -> bool:
        """Only the model knew whether such texts have a class. Where they have none, its confidence is 0."""
        return self._confidence[row] == 0 and has_no_content(text)

    def find_topics(self, sample: list[Fields]) -> None:
        return None

    def answer(self, indices: np.ndarray, texts: list[Fields]) -> Predictions:
        """With made-up probabilities, which only sort the rows into strata."""
        chosen = indicator_matrix([self._labels[at] for at in indices], self.classes)
        sure = self._confidence[indices, None].clip(0.501, 1)
        table = Predictions(np.where(chosen, sure, (1 - sure) / max(len(self.classes) - 1, 1)), 0.5)
        return replace(table, likelihood=self._confidence[indices])
