"""The steps from fitted models and labelled rows to a `Comparison`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchicl.app.scoring.comparison import Answering, ClassScore, Comparison, ModelScore, ScoredRow
from batchicl.prediction.gold import Candidate, GoldRows, Items
from batchicl.prediction.intervals import estimate_difference, estimate_score
from batchicl.prediction.marking import Marks
from batchicl.prediction.model import Model, Texts
from batchicl.task.inputs import WrongTypeError, format_list
from batchicl.task.template import Fields
from batchicl.utils.hashing import row_digest

_CountsByText = Mapping[int, Counter[str]]


class Attempt(NamedTuple):
    """An attempt is all that a comparison needs of one model, so that the model can leave memory."""

    marks: Marks
    answering: Answering | None
    notes: list[str]


def compare(models: Model | Mapping[str, Model], texts: Texts, labels: Iterable[Any]) -> Comparison:
    """Score fitted models as they are on the same labelled texts, and compare each with the first.

    No model is fitted again. A text that any of the models learned from is left out for all of them, and so is a text
    with no label.

    Args:
        models: A dict from a name to an `AutoBatchICL` or a `Student`, with the old model first. One model may be
            given by itself.
        texts: A random sample of the texts that the models will meet, in the form that `fit` took.
        labels: Their right labels, spans or answers.

    Returns:
        A `Comparison`, which prints as a table, and has `save(FILE)` for a page, JSON or a sheet of the rows.

    Example:
        >>> print(analysis.compare({"v1": model}, texts, labels))
    """
    named = _named_models(models)
    candidates = {name: Candidate(model.predictor_.task, model.known_rows()) for name, model in named.items()}
    gold = GoldRows.read(candidates, texts, labels)
    return compare_attempts(gold, {name: attempt(name, model, gold) for name, model in named.items()})


def attempt(name: str, model: Model, gold: GoldRows) -> Attempt:
    """Have a model answer every gold row. For a calibrated model, also measure the answers that it stands by."""
    predictor = model.predictor_
    notes = []
    try:
        threshold = predictor.abstention_threshold()
    except ValueError:  # a lost target does not keep the model's answers from being scored
        threshold = None
        notes.append(f"The precision target of {name} no longer holds, so it must be calibrated again.")
    marks = Marks.of(predictor, gold, abstain=threshold is not None)
    answering = None
    if threshold and predictor.calibration:
        calibrated_on = {row_digest(row.text) for row in predictor.calibration.rows}
        reused = sum(row_digest(text) in calibrated_on for text in gold.texts_for(predictor.task))
        answering = _measure_answering(marks, threshold.precision, reused)
    return Attempt(marks, answering, notes + marks.notes(name))


def compare_attempts(gold: GoldRows, attempts: Mapping[str, Attempt]) -> Comparison:
    """Work out each model's figures, and how they differ from the first model's."""
    marks = {name: each.marks for name, each in attempts.items()}
    first = next(iter(marks))
    class_scores = _score_classes(gold, marks)
    terms = {name: own.terms_by_text() for name, own in marks.items()}
    models = {
        name: ModelScore(
            score=estimate_score(terms[name]),
            difference=None if name == first else estimate_difference(terms[first], terms[name]),
            classes=class_scores[name],
            answering=attempts[name].answering,
        )
        for name in marks
    }
    notes = [*gold.notes(), *(note for each in attempts.values() for note in each.notes), *_coverage_notes(gold)]
    rows = [_scored_row(gold, marks, row) for row in range(len(gold))]
    return Comparison(gold.measure, models, rows, gold.left_out, notes)


def _named_models(models: Model | Mapping[str, Model]) -> dict[str, Model]:
    if isinstance(models, Model):
        return {"the model": models}
    if not isinstance(models, Mapping) or not all(isinstance(model, Model) for model in models.values()):
        raise WrongTypeError('models must be a loaded model, or a dict of them such as {"v1": old, "v2": new}.')
    named = {str(name): model for name, model in models.items()}
    if not named or len(named) < len(models):
        raise ValueError(f"Give at least one model, each with a name of its own, not {list(models)}.")
    return named


def _measure_answering(marks: Marks, target: float, calibration_rows: int) -> Answering:
    assert marks.abstained is not None
    is_answered = ~marks.abstained
    columns = (marks.is_right & is_answered, is_answered)
    terms = np.stack([np.bincount(marks.gold.copy_groups, column) for column in columns], 1)
    precision = estimate_score(terms) if is_answered.any() else None
    return Answering(target, int(is_answered.sum()), precision, calibration_rows)


def _score_classes(gold: GoldRows, marks: Mapping[str, Marks]) -> dict[str, list[ClassScore]]:
    """Score each class that a gold row has or that any model gave, for each model."""
    scores: dict[str, list[ClassScore]] = {name: [] for name in marks}
    if gold.kind.generates:
        return scores
    first = next(iter(marks))
    counts = {name: own.class_counts() for name, own in marks.items()}
    for label in sorted({label for own in counts.values() for label in own}):
        by_text = {name: own.get(label, {}) for name, own in counts.items()}
        groups = sorted({group for own in by_text.values() for group in own})
        tables = {name: _count_table(own, groups) for name, own in by_text.items()}
        terms = {name: _class_terms(table, gold.kind.single_label) for name, table in tables.items()}
        for name, table in tables.items():
            right, given, wanted = table.sum(0).tolist()
            score = estimate_score(terms[name]) if wanted else None
            difference = estimate_difference(terms[first], terms[name]) if wanted and name != first else None
            scores[name].append(ClassScore(label, wanted, given, right, score, difference))
    return scores


def _count_table(counts: _CountsByText, groups: Sequence[int]) -> np.ndarray:
    """Return how many of one class's items are right, given and wanted, as an array [distinct texts, 3]."""
    nothing = Counter[str]()
    return np.array([[counts.get(group, nothing)[role] for role in ("right", "given", "wanted")] for group in groups])


def _class_terms(table: np.ndarray, is_single_label: bool) -> np.ndarray:
    """Return the terms of a class's score. With one label it is recall, so that each mistake counts in one class."""
    right, given, wanted = table.T
    if is_single_label:
        return np.stack([right, wanted], 1)
    return np.stack([2 * right, given + wanted], 1)


def _coverage_notes(gold: GoldRows) -> list[str]:
    """Return sentences on what the gold rows cannot show: they may repeat texts, and lack classes."""
    notes = []
    distinct = int(gold.copy_groups.max()) + 1
    if distinct < len(gold):
        notes.append(f"Some rows are copies. Each counts, but the intervals rest on the {distinct:,} distinct texts.")
    classes = {name for candidate in gold.candidates.values() for name in gold.classes_of(candidate.task)}
    if absent := sorted(classes - gold.class_sizes().keys()):
        notes.append(f"No scored row has the class {format_list(list(map(repr, absent)))}.")
    return notes


def _scored_row(gold: GoldRows, marks: Mapping[str, Marks], row: int) -> ScoredRow:
    text = gold.texts[row]
    first = next(iter(marks.values()))
    answers = {name: own.given[row] for name, own in marks.items()}
    return ScoredRow(
        place=gold.places[row],
        text=" / ".join(text),
        label=_written(gold.wanted[row], text),
        answers={name: None if answer is None else _written(answer, text) for name, answer in answers.items()},
        right={name: bool(own.is_right[row]) for name, own in marks.items()},
        changes={name: _change(first, own, row) for name, own in marks.items() if own.given[row] != first.given[row]},
    )


def _change(old: Marks, new: Marks, row: int) -> str:
    """Tell whether a changed answer has fewer mistakes than the old one, more, or as many."""
    old_mistakes, new_mistakes = (marks.terms[row, 1] - marks.terms[row, 0] for marks in (old, new))
    if new_mistakes == old_mistakes:
        return "different"
    return "better" if new_mistakes < old_mistakes else "worse"


def _written(items: Items, text: Fields) -> str:
    """Write an answer for people to read. A span is shown by its words."""
    parts = []
    for *edges, name in sorted(items):
        parts.append(f"{name}: {text[0][slice(*edges)]}" if edges else name)
    return "; ".join(parts)
