"""The Python call `summarise`, which reads its arguments and chooses among the three kinds of summary."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

import pandas as pd

from batchicl.app.summaries.checking.checks import Checks
from batchicl.app.summaries.class_summary import summarise_answers, summarise_model
from batchicl.app.summaries.grouping.groups import groups_of
from batchicl.app.summaries.summary import Summary
from batchicl.app.summaries.topic_summary import summarise_topics
from batchicl.prediction.model import Model, Texts
from batchicl.task.inputs import as_list, field_names, read_texts
from batchicl.task.template import Fields

if TYPE_CHECKING:
    from batchicl.lm_model import LMModel


def summarise(
    model: Model | pd.DataFrame | Iterable[Any],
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
    rows = _read_texts(model, texts)
    values = [None] * len(rows) if by is None else as_list(by, "by")
    if len(values) != len(rows):
        raise ValueError(f"by has {len(values):,} groups for {len(rows):,} texts.")
    groups = groups_of(values, period, date_order)
    checks = Checks({} if checked is None else dict(checked))

    if not isinstance(model, Model):
        return summarise_answers(model, lambda: rows, groups, checks)
    if model.is_fitted:
        return summarise_model(model, lambda: rows, groups, checks)
    if checks.labels:
        raise ValueError("Checked rows correct a model's answers, and this model has no examples. Call fit first.")
    return summarise_topics(cast("LMModel", model), lambda: rows, groups)


def _read_texts(model: object, texts: Texts) -> list[Fields]:
    """Read the texts by the fields of a fitted model's task, or else by the fields that they have."""
    texts = as_list(texts, "texts")
    if isinstance(model, Model) and model.is_fitted:
        return model.predictor_.task.read_texts(texts)
    return read_texts(texts, tuple(field_names(texts)))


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
