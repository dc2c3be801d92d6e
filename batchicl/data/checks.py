"""Checks: rows that are drawn at random, and labelled by a person who does not see the model's answer.

The order of drawing follows from the file's texts. So a file of checks can be shown to be a random sample of it.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from batchicl.data.examples import ColumnChoice, read_rows
from batchicl.data.labelled import texts_of
from batchicl.data.labels_sheet import CHECK, DRAWN, LABEL, NONE_FITS, ROW, STATUS, field_columns
from batchicl.data.reading import read_labelled
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import compose, plain
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of, text_digest

# With more of them unanswered, the others are no longer a random sample.
MAX_SKIPPED = 0.2
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
SKIPPED = object()


@dataclass(frozen=True)
class Checks:
    """The checks of one input, by the rows' indices."""

    labels: Mapping[int, Any] = field(default_factory=dict)
    """Each checked row's true label or labels, with None where no class fits."""
    added_since: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    """For a row of `labels` that was checked before some classes existed, and so may have one of them: those classes."""
    frames: np.ndarray | None = None
    """[rows] Each row's sampling frame, from 0, where parts of the input were checked at different rates."""
    notes: tuple[str, ...] = ()
    """What a reader of the summary should know about them, in whole sentences."""


def key_of(text: Fields) -> int:
    """It is unrelated to the order in which rows are offered for labelling."""
    return int(digest_of(CHECK, text_digest(map(compose, text)))[:16], 16) if any(text) else 0


def draw_order(keys: np.ndarray) -> np.ndarray:
    """The rows that have a text, shuffled by their `keys`. Each copy of a text is drawn by itself."""
    copies = pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64)
    order = np.argsort(keys + copies * _GOLDEN, kind="stable")
    return order[keys[order] != 0]


def read_checks(sources: Iterable[str], encoding: str | None = None) -> dict[int, Any]:
    """Each text's label by its key: None where no class fits, and `SKIPPED` where there is no answer."""
    answers: dict[int, Any] = {}
    for source in sources:
        table = read_labelled(source, [ROW, LABEL], encoding)
        if not table.kind or any(plain(record.get(DRAWN)) != CHECK for _, record in table.records()):
            raise ValueError(
                f"{table.name} has rows that were not drawn for checking, so it is no random sample. Make one with "
                "batchicl label --check, or suggest --check."
            )
        rows, found = read_rows(table, TaskSpec(), ColumnChoice(field_columns(table) or ["text"], LABEL))
        label_of = dict(zip(rows.numbers, rows.labels, strict=True))
        for row, (_, record) in zip(table.rows(), table.records(), strict=True):
            unlabelled = None if plain(record.get(STATUS)) == NONE_FITS else SKIPPED
            answers[key_of(tuple(texts_of(row, found.texts, table)))] = label_of.get(row.number, unlabelled)
    return answers


def match_checks(keys: np.ndarray, answers: Mapping[int, Any], name: str) -> dict[int, Any]:
    """Labels by row, for as far as the order of drawing has been followed."""
    drawn = []
    for row in draw_order(keys).tolist():
        if int(keys[row]) not in answers:
            break
        drawn.append((row, answers[int(keys[row])]))
    while drawn and drawn[-1][1] is SKIPPED:  # the end of a sheet that is still being filled in
        drawn.pop()
    checked = {row: label for row, label in drawn if label is not SKIPPED}
    given = {key for key in np.unique(keys).tolist() if answers.get(key, SKIPPED) is not SKIPPED}
    if unused := len(given - {int(keys[row]) for row in checked}):
        remedy = "If the file has changed, run the check again on it, with the same --output."
        warnings.warn(
            f"{unused} checks are not in the random sample of {name}, and do not count. {remedy}", stacklevel=2
        )
    if (skipped := len(drawn) - len(checked)) > MAX_SKIPPED * len(drawn):
        raise ValueError(f"{skipped} of the {len(drawn)} checks of {name} have no answer. Answer those first.")
    if skipped:
        warnings.warn(f"{skipped} checks of {name} have no answer, and are taken to be like the others.", stacklevel=2)
    return checked
