"""What a file holds: each class's share, how that changes, and the topics that no class fits."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from batchicl.app.summaries import counting
from batchicl.app.summaries.answers import EarlierAnswers, ModelAnswers
from batchicl.app.summaries.changes import list_contrasts, tabulate_changes
from batchicl.app.summaries.checking.checks import Checks
from batchicl.app.summaries.grouping.groups import BLANK, Groups, groups_of
from batchicl.app.summaries.shares import Shares, count_shares, estimate_shares
from batchicl.app.summaries.summary import NO_ANSWER, Summary
from batchicl.app.summaries.tally import Tally
from batchicl.app.summaries.topics import clusters, new_topics, topic_sample
from batchicl.data.writing import batched
from batchicl.prediction.model import Model, Texts
from batchicl.task.inputs import as_list, field_names, format_list, read_texts
from batchicl.task.markup import without_markup
from batchicl.task.template import Fields
from batchicl.utils.hashing import row_digest, text_number
from batchicl.utils.progress import progress_bar

PAGE_ROWS = 2_048
MOST_SAMPLED_CHECKS = 1_000

Rows = Callable[[], Iterable[Fields]]
Source = ModelAnswers | EarlierAnswers


def summarise(
    model: Any,
    texts: Texts,
    by: Iterable[Any] | None = None,
    checked: Mapping[int, Any] | None = None,
    *,
    period: Literal["day", "week", "month", "quarter", "year", "none"] | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
) -> Summary:
    """Say what some texts hold, and how sure that is.

    Args:
        model: A fitted `AutoBatchICL` or a `Student`; or earlier answers, as labels or as a DataFrame with the columns
            `prediction` and `confidence`. An `AutoBatchICL` with no examples gives the texts' topics.
        texts: As in `fit`. Empty ones are left out, and so are those with no content that no class fits, as "n/a".
        by: Each text's group. Dates are grouped by period. Later periods are compared with earlier ones to find new
            topics, and so are groups whose texts follow one another, such as two months' lists joined.
        checked: The true label of some texts, by position, with None where no class fits. They must be drawn at random,
            from all the texts or within each group. Without any, there are counts and no intervals.
        period: For dates. The default goes by their span, and "none" keeps each value as a group.
        date_order: Where a date such as 01/02/26 could be read in several ways.

    Returns:
        A `Summary`, which prints as a table.

    Example:
        >>> analysis.summarise(model, texts).shares
    """
    _check_positions(texts, checked)
    texts = as_list(texts, "texts")
    is_fitted = isinstance(model, Model) and model.is_fitted
    read = model.predictor_.task.read_texts(texts) if is_fitted else read_texts(texts, tuple(field_names(texts)))
    values = [None] * len(read) if by is None else as_list(by, "by")
    if len(values) != len(read):
        raise ValueError(f"by has {len(values):,} groups for {len(read):,} texts.")
    checks = Checks({} if checked is None else dict(checked))
    return summarise_rows(model, lambda: read, groups_of(values, period, date_order), checks)


def _check_positions(texts: Any, checked: Mapping[int, Any] | None) -> None:
    """Refuse checks whose keys may be the labels of a pandas index, where those are not the rows' positions."""
    if checked is None or not isinstance(texts, pd.Series | pd.DataFrame):
        return
    position_of = {label: position for position, label in enumerate(texts.index)}
    keys = list(dict(checked))
    if all(key in position_of for key in keys) and any(position_of[key] != key for key in keys):
        raise ValueError(
            "The keys of checked are positions, and the index of the texts has other numbers. Call "
            "reset_index(drop=True) before you draw the checks. If the keys are positions already, pass list(texts)."
        )


def summarise_rows(model: Any, rows: Rows, groups: Groups, checks: Checks) -> Summary:
    """Do what `summarise` does, for rows that are streamed several times."""
    count = len(groups.members)
    if not any(any(map(str.strip, without_markup(text))) for text in rows()):
        raise ValueError("There are no texts.")
    if outside := [row for row in checks.labels if not 0 <= operator.index(row) < count]:
        raise ValueError(f"checked has the index {outside[0]}, and there are {count:,} texts.")
    if not isinstance(model, Model):
        return _summarise_answers(EarlierAnswers(model, count), rows, groups, checks)
    if model.is_fitted:
        return _summarise_answers(ModelAnswers(model), rows, groups, checks)
    if checks.labels:
        raise ValueError("Checked rows correct a model's answers, and this model has no examples. Call fit first.")
    return _discover_topics(model, rows, groups)


def _summarise_answers(source: Source, rows: Rows, groups: Groups, checks: Checks) -> Summary:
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
    lines = np.flatnonzero(
        (np.arange(len(truth.labels)) != truth.classes) | (tally.counts + tally.known_hits.sum(2)).any(0)
    )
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
    return Summary(
        shares=_tabulate_shares(shares, by_group, groups.names, labels),
        changes=changes,
        unfamiliar=[_with_groups(topic, groups, by_group.sizes) for topic in found],
        rows=len(answered),
        checks=int(by_group.checked.sum()),
        accuracy=counting.estimate_accuracy(answered.assign(frame=frames[answered.index])) if is_independent else None,
        more_checks=shares.more_checks,
        notes=[
            *_write_notes(checks, truth, is_independent, non_answers),
            *_note_empty(len(cells) - len(answered) - non_answers),
        ],
        groups=_tabulate_groups(groups, by_group.sizes, by_group.checked),
        group_kind=groups.kind,
        trends=trends,
    )


def _discover_topics(model: Any, rows: Rows, groups: Groups) -> Summary:
    from batchicl.app.common import sample_latents  # which needs torch

    found = clusters.discover(list(rows()), lambda texts: sample_latents.embed(model, texts))
    in_topics = [row for topic in found for row in topic.rows]
    sizes = np.bincount(groups.members[in_topics], minlength=len(groups.names))
    return Summary(
        shares=pd.DataFrame(columns=["label", "count", "share", "low", "high"]),
        changes=pd.DataFrame(),
        unfamiliar=[_with_groups(topic, groups, sizes) for topic in found],
        rows=len(in_topics),
        notes=_note_empty(len(groups.members) - len(in_topics)),
        groups=_tabulate_groups(groups, sizes, np.zeros_like(sizes)),
        group_kind=groups.kind,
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
    """[rows] Give each row's period. Categories have no order, so they are all one."""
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
    checked = counted[checked[topic_sample.choose_rows(keys[checked], periods[counted[checked]], MOST_SAMPLED_CHECKS)]]
    wanted = {*drawn.tolist(), *checked.tolist()}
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
    counted = ((row, text) for row, text in enumerate(rows()) if is_counted[row])
    with progress_bar(int(is_counted.sum()), "Counting", "row", enabled=source.progress) as bar:
        for page in batched(counted, PAGE_ROWS):
            indices, texts = np.array([row for row, _ in page]), [text for _, text in page]
            answers = source.answer(indices, texts, periods[indices])
            columns = {
                "cell": cells[indices],
                "topic": answers.topics,
                "confidence": answers.confidence,
                "is_right": counting.add_page(tally, cells[indices], indices, answers, truth),
                "is_checked": [row in truth.by_row for row, _ in page],
                "is_known": [
                    bool(truth.by_row and source.known) and row_digest(text) in source.known for text in texts
                ],
            }
            pages.append(pd.DataFrame(columns, indices))
            bar.update(len(page))
    return pd.concat(pages)


def _tabulate_shares(shares: Shares, tally: Tally, names: list[Any], labels: list[Any]) -> pd.DataFrame:
    """Give a line for each group and label. `tally` is by group."""
    figures = {"count": tally.counts.astype(int), "share": shares.share, "low": shares.low, "high": shares.high}
    if tally.unanswered.any():
        unknown = np.full(len(names), np.nan)
        share = unknown if tally.checked.any() else tally.unanswered / np.where(tally.sizes, tally.sizes, np.nan)
        line = {"count": tally.unanswered.astype(int), "share": share, "low": unknown, "high": unknown}
        figures = {title: np.column_stack([values, line[title]]) for title, values in figures.items()}
        labels = [*labels, NO_ANSWER]
    table = pd.DataFrame({title: values.ravel() for title, values in figures.items()})
    table.insert(0, "label", pd.Series(labels * len(names), dtype=object))
    if names != [None]:
        table.insert(0, "group", pd.Series([name for name in names for _ in labels], dtype=object))
    return table


def _tabulate_groups(groups: Groups, sizes: np.ndarray, checks: np.ndarray) -> pd.DataFrame:
    names = pd.Series(groups.names, dtype=object)
    return pd.DataFrame({"group": names, "rows": sizes.astype(int), "checks": checks.astype(int)})


def _with_groups(topic: clusters.Topic, groups: Groups, sizes: np.ndarray) -> clusters.Topic:
    if groups.names == [None]:
        return topic
    counts = np.bincount(groups.members[topic.rows], minlength=len(groups.names))
    by_group = {name: int(count) for name, count in zip(groups.names, counts, strict=True) if count}
    return replace(
        topic, by_group=by_group, shares=dict(zip(groups.names, (counts / sizes.clip(1)).tolist(), strict=True))
    )


def _note_empty(rows: int) -> list[str]:
    return [f"Rows with no text are left out: {rows:,}."] if rows else []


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
