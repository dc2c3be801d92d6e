"""The summary of a file by its classes: each class's share, how that changes, and the topics that no class fits."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from batchicl.app.summaries import counting
from batchicl.app.summaries.answers import ModelAnswers, TableAnswers
from batchicl.app.summaries.changes import list_contrasts, tabulate_changes
from batchicl.app.summaries.checking.checks import Checks
from batchicl.app.summaries.grouping.groups import BLANK, Groups
from batchicl.app.summaries.shares import Shares, count_shares, estimate_shares
from batchicl.app.summaries.summary import NO_ANSWER, Summary
from batchicl.app.summaries.tables import Rows, check_has_texts, count_by_group, note_empty_rows, tabulate_groups
from batchicl.app.summaries.tally import Tally
from batchicl.app.summaries.topics import new_topics, topic_sample
from batchicl.data.writing import batched
from batchicl.prediction.model import Model
from batchicl.task.inputs import format_list
from batchicl.utils.hashing import row_digest, text_number
from batchicl.utils.progress import progress_bar

# Rows are answered and tallied in pages of this size, which bounds memory. The size is a rough choice.
PAGE_ROWS = 2_048
# At most this many checked rows join the sample in which topics are looked for, since its cost grows with its square.
MOST_SAMPLED_CHECKS = 1_000

Source = ModelAnswers | TableAnswers


def summarise_model(model: Model, rows: Rows, groups: Groups, checks: Checks) -> Summary:
    """Summarise the answers that a fitted model or a student gives for the rows, and look for new topics."""
    _check_rows(rows, len(groups.members), checks)
    return _summarise_classes(ModelAnswers(model), rows, groups, checks)


def summarise_answers(answers: pd.DataFrame | Iterable[Any], rows: Rows, groups: Groups, checks: Checks) -> Summary:
    """Summarise earlier answers for the rows, which are labels or the output of `predict`. This needs no model."""
    _check_rows(rows, len(groups.members), checks)
    return _summarise_classes(TableAnswers(answers, len(groups.members)), rows, groups, checks)


def _check_rows(rows: Rows, count: int, checks: Checks) -> None:
    check_has_texts(rows)
    for row in checks.labels:
        if not 0 <= operator.index(row) < count:
            raise ValueError(f"checked has the index {row}, and there are {count:,} texts.")


def _summarise_classes(source: Source, rows: Rows, groups: Groups, checks: Checks) -> Summary:
    truth = counting.Truth.read(checks, source.classes, source.multilabel).with_copies(rows, source.earlier_answer)
    is_counted, non_answers = _find_counted_rows(source, rows)
    periods = _number_periods(groups)
    source.find_topics(lambda: _sample_rows(rows, is_counted, periods, truth))

    frames = np.zeros_like(groups.members) if checks.frames is None else checks.frames
    cell_groups, cells = _number_cells(groups, frames)
    tally = Tally.empty(len(cell_groups), len(truth.labels))
    answered = _tally_rows(source, rows, is_counted, cells, periods, truth, tally)
    is_independent = counting.check_randomness(answered)

    # The line for no class is left out where neither the model nor a check has put a row there.
    is_no_class = np.arange(len(truth.labels)) == truth.classes
    has_rows = (tally.counts + tally.known_hits.sum(2)).any(0)
    lines = np.flatnonzero(~is_no_class | has_rows)
    labels = [truth.labels[line] for line in lines]
    tally = tally.take_classes(lines)
    by_group = tally.by_group(cell_groups)
    contrasts = list_contrasts(groups, by_group.sizes)
    if by_group.checked.any():
        believed = tally if is_independent else tally.without_model()
        shares = estimate_shares(believed, cell_groups, lines < truth.classes, not source.multilabel, contrasts)
    else:
        shares = count_shares(by_group)
    changes, trends = tabulate_changes(contrasts, shares.share, by_group.sizes, groups.names, labels)

    assigned = np.full(len(cells), -1)
    assigned[answered.index] = answered["topic"]
    found = source.topics.describe(assigned) if source.topics else []
    accuracy = None
    if is_independent:
        accuracy = counting.estimate_accuracy(answered.assign(frame=frames[answered.index]))
    return Summary(
        shares=_tabulate_shares(shares, by_group, groups.names, labels),
        changes=changes,
        unfamiliar=[count_by_group(topic, groups, by_group.sizes) for topic in found],
        rows=len(answered),
        checks=int(by_group.checked.sum()),
        accuracy=accuracy,
        more_checks=shares.more_checks,
        notes=[
            *_write_notes(checks, truth, is_independent, non_answers),
            *note_empty_rows(len(cells) - len(answered) - non_answers),
        ],
        groups=tabulate_groups(groups, by_group.sizes, by_group.checked),
        group_kind=groups.kind,
        trends=trends,
    )


def _find_counted_rows(source: Source, rows: Rows) -> tuple[np.ndarray, int]:
    """Mark the rows [rows] that have content, and count those that are not blank and still have none."""
    is_counted = []
    non_answers = 0
    for row, text in enumerate(rows()):
        is_non_answer = any(text) and source.is_non_answer(row, text)
        is_counted.append(any(text) and not is_non_answer)
        non_answers += is_non_answer
    if not any(is_counted):
        raise ValueError("None of the texts has any content.")
    return np.array(is_counted), non_answers


def _number_periods(groups: Groups) -> np.ndarray:
    """Return each row's period [rows]. Categories have no order, so they are all one period."""
    if groups.kind == "categories":
        return np.full(len(groups.members), topic_sample.FIRST_PERIOD)
    is_blank = np.array([name == BLANK for name in groups.names])
    return np.where(is_blank[groups.members], topic_sample.UNDATED, topic_sample.FIRST_PERIOD + groups.members)


def _number_cells(groups: Groups, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the groups by sampling frame. Give each cell's group [cells], and each row's cell [rows]."""
    frame_count = frames.max() + 1
    pairs, cells = np.unique(groups.members * frame_count + frames, return_inverse=True)
    return pairs // frame_count, cells


def _sample_rows(
    rows: Rows, is_counted: np.ndarray, periods: np.ndarray, truth: counting.Truth
) -> Iterator[topic_sample.SampledRow]:
    """Draw the rows in which topics are looked for. The checked ones are among them, as far as there is room."""
    counted = np.flatnonzero(is_counted)
    keys = np.fromiter(map(text_number, rows()), np.uint64)[counted]
    drawn = counted[topic_sample.choose_rows(keys, periods[counted], new_topics.SAMPLE_ROWS)]
    checked = np.flatnonzero(np.isin(counted, list(truth.by_row)))
    chosen = topic_sample.choose_rows(keys[checked], periods[counted[checked]], MOST_SAMPLED_CHECKS)
    wanted = {*drawn.tolist(), *counted[checked[chosen]].tolist()}
    for row, text in enumerate(rows()):
        if row in wanted:
            yield topic_sample.SampledRow(row, text, int(periods[row]), truth.has_class(row))


def _tally_rows(
    source: Source,
    rows: Rows,
    is_counted: np.ndarray,
    cells: np.ndarray,
    periods: np.ndarray,
    truth: counting.Truth,
    tally: Tally,
) -> pd.DataFrame:
    """Answer the counted rows a page at a time, and add them to the `tally`. Return a few figures for each."""
    pages = []
    may_know_checks = bool(truth.by_row and (source.known or source.taught))
    counted = ((row, text) for row, text in enumerate(rows()) if is_counted[row])
    with progress_bar(int(is_counted.sum()), "Counting", "row", enabled=source.progress) as bar:
        for page in batched(counted, PAGE_ROWS):
            indices = np.array([row for row, _ in page])
            texts = [text for _, text in page]
            answers = source.answer(indices, texts, periods[indices])
            digests = [row_digest(text) if may_know_checks else None for text in texts]
            columns = {
                "cell": cells[indices],
                "topic": answers.topics,
                "confidence": answers.confidence,
                "is_right": counting.add_page(tally, cells[indices], indices, answers, truth),
                "is_checked": [row in truth.by_row for row, _ in page],
                "is_known": [digest in source.known for digest in digests],
                "is_taught": [digest in source.taught for digest in digests],
            }
            pages.append(pd.DataFrame(columns, indices))
            bar.update(len(page))
    return pd.concat(pages)


def _tabulate_shares(shares: Shares, tally: Tally, names: list[Any], labels: list[Any]) -> pd.DataFrame:
    """Give a line for each group and label. `tally` is by group."""
    figures = {"count": tally.counts.astype(int), "share": shares.share, "low": shares.low, "high": shares.high}
    if tally.unanswered.any():
        unknown = np.full(len(names), np.nan)
        counted_share = tally.unanswered / np.where(tally.sizes, tally.sizes, np.nan)
        share = unknown if tally.checked.any() else counted_share  # checks share these rows out among the classes
        line = {"count": tally.unanswered.astype(int), "share": share, "low": unknown, "high": unknown}
        figures = {title: np.column_stack([values, line[title]]) for title, values in figures.items()}
        labels = [*labels, NO_ANSWER]
    table = pd.DataFrame({title: values.ravel() for title, values in figures.items()})
    table.insert(0, "label", pd.Series(labels * len(names), dtype=object))
    if names != [None]:
        table.insert(0, "group", pd.Series([name for name in names for _ in labels], dtype=object))
    return table


def _write_notes(checks: Checks, truth: counting.Truth, is_independent: bool, non_answers: int) -> list[str]:
    notes = list(checks.notes)
    # A command's notes may have named these labels already.
    untaught = [repr(label) for label in truth.labels[truth.classes + 1 :] if repr(label) not in " ".join(notes)]
    if untaught:
        notes.append(f"The model lacks {format_list(untaught)}, so only the checks give such a label's share.")
    if not is_independent:
        notes.append("The model has learned from some checked rows, so the checks alone decide.")
    if non_answers:
        notes.append(f'Rows with no content, such as "n/a", are left out: {non_answers:,}.')
    return notes
