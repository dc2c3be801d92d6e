"""One pass over a file's answers, which tallies them beside the checks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom, hypergeom

from batchicl.app.summaries.answers import Answers
from batchicl.app.summaries.checking.checks import Checks
from batchicl.app.summaries.shares import proportion
from batchicl.app.summaries.tally import Tally, find_strata
from batchicl.data.labelled import as_known
from batchicl.task.indicators import indicator_matrix
from batchicl.task.inputs import as_several, is_missing, is_several
from batchicl.task.template import Fields

# The prior chance that a row of a new topic truly has no class. On tuning tasks, most such rows have none.
TOPIC_PURITY = 0.9
# A random sample is more than this many standard errors from the file's confidence once in 16,000 times.
UNLIKE_FILE = 4.0
# If the model knows more of the checked rows than chance would give with this probability, the checks alone decide. It
# is the usual level of significance.
SUSPICIOUS_OVERLAP = 0.05
# Under this probability, checks are refused if the model mostly knows them, or if a teacher labelled too many of them.
# It is a rough choice.
IMPOSSIBLE_OVERLAP = 1e-3


@dataclass(frozen=True)
class Truth:
    """What the checks say, in the terms of a summary's lines."""

    labels: list[Any]
    """The model's classes, then None for no class, and then any labels that only the checks have."""
    classes: int
    """The number of the model's classes, which is also the place of None among the labels."""
    by_row: Mapping[int, np.ndarray]
    """Each checked row's labels, as booleans [labels]."""
    unknown_then: Mapping[int, np.ndarray]
    """The classes that did not exist yet when a row was checked, as booleans [labels], for each row that has such."""
    originals: Mapping[int, int] = field(default_factory=dict)
    """The first checked row with the same text, for each further row whose text was checked."""

    @classmethod
    def read(cls, checks: Checks, classes: Sequence[Any], multilabel: bool) -> "Truth":
        """Match the checks' labels to the model's classes."""
        if not multilabel and any(map(is_several, checks.labels.values())):
            raise ValueError("A checked row has a list of labels, and the model gives one label.")
        given = [[] if is_missing(label) else as_several(label) for label in checks.labels.values()]
        given = [as_known(labels, classes) or [None] for labels in given]
        labels = [*classes, None, *sorted({label for row in given for label in row} - {*classes, None}, key=str)]
        added = {row: np.array([label in own for label in labels]) for row, own in checks.added_since.items()}
        return cls(labels, len(classes), dict(zip(checks.labels, indicator_matrix(given, labels), strict=True)), added)

    def with_copies(self, rows: Callable[[], Iterable[Fields]], answer_of: Callable[[int], Any]) -> "Truth":
        """Let a check speak for every copy of its text, unless their checks or their earlier answers differ."""
        if not self.by_row:
            return self
        copies: dict[Fields, list[int]] = {text: [] for row, text in enumerate(rows()) if row in self.by_row}
        for row, text in enumerate(rows()):
            if text in copies:
                copies[text].append(row)
        originals: dict[int, int] = {}
        for own in copies.values():
            checked = [row for row in own if row in self.by_row]
            if len({self.by_row[row].tobytes() for row in checked}) == len(set(map(answer_of, own))) == 1:
                originals |= {row: checked[0] for row in own if row != checked[0]}
        return replace(self, originals=originals)

    def has_class(self, row: int) -> bool | None:
        """Tell whether a check gave the row one of the model's classes, or None if no check can say."""
        if row not in self.by_row:
            return None
        has_class = bool(self.by_row[row][: self.classes].any())
        return has_class if has_class or row not in self.unknown_then else None

    def of(self, row: int, chosen: np.ndarray) -> np.ndarray:
        """Return a checked row's labels as booleans [labels].

        For a class that came after the check, the model's answer stands.
        """
        row = self.originals.get(row, row)
        truth = self.by_row[row].copy()
        if row not in self.unknown_then:
            return truth
        gained = chosen & self.unknown_then[row]
        if gained.any():
            truth |= gained
            truth[self.classes] = False
        return truth


def add_page(tally: Tally, cells: np.ndarray, rows: np.ndarray, answers: Answers, truth: Truth) -> np.ndarray:
    """Tally the answers for these `rows` of the file. Return [rows] whether each is right, or NaN if unknown."""
    is_new = answers.topics >= 0
    chosen = answers.chosen & ~is_new[:, None]
    has_no_class = answers.is_answered & ~chosen.any(1)
    of_classes = answers.probabilities * np.where(is_new, 1 - TOPIC_PURITY, 1)[:, None]
    of_none = np.where(is_new, TOPIC_PURITY, 1 - answers.scope)
    # A label that only the checks have is as likely as no class is, but is never the model's answer.
    others = len(truth.labels) - truth.classes - 1
    probabilities = np.column_stack([of_classes, of_none, *[of_none / 2] * others])
    chosen = np.pad(np.column_stack([chosen, has_no_class]), [(0, 0), (0, others)])
    strata = find_strata(probabilities, chosen, answers.is_answered)
    tally.add(cells, strata, probabilities)

    is_right = np.full(len(rows), np.nan)
    places = [place for place, row in enumerate(rows.tolist()) if row in truth.by_row or row in truth.originals]
    if places:
        wanted = np.array([truth.of(rows[place], chosen[place]) for place in places])
        is_copy = np.array([rows[place] in truth.originals for place in places])
        tally.add_checks(cells[places], strata[places], wanted, is_copy)
        # The model itself gives a class to the rows of a new topic too.
        is_known = ~wanted[:, truth.classes + 1 :].any(1)
        is_same = (wanted[:, : truth.classes] == answers.chosen[places]).all(1) & is_known
        was_drawn = np.array([rows[place] in truth.by_row for place in places])
        is_right[places] = np.where(was_drawn & answers.is_answered[places], is_same, np.nan)
    return is_right


def check_randomness(rows: pd.DataFrame) -> bool:
    """Refuse checks that were plainly not drawn at random, and tell whether the model has learned nothing from them.

    `rows` has each row's `cell` and `confidence`, and whether it `is_checked`, `is_known` to the model, and
    `is_taught` to it by a teacher.
    """
    checks = rows[rows["is_checked"]]
    if checks.empty:
        return True
    known = checks["is_known"].sum()
    by_chance = hypergeom.sf(known - 1, len(rows), rows["is_known"].sum(), len(checks))
    remedy = "Check rows that are drawn at random, as by batchicl label --check."
    if by_chance < IMPOSSIBLE_OVERLAP and known > len(checks) / 2:
        raise ValueError(f"The model has learned from {known} of the checked rows, or chose them. {remedy}")
    # Cells may be checked at different rates, so each check is compared with its own cell.
    taught = checks["is_taught"].sum()
    taught_share = rows.groupby("cell")["is_taught"].transform("mean")[checks.index].mean()
    if binom.sf(taught - 1, len(checks), taught_share) < IMPOSSIBLE_OVERLAP:
        raise ValueError(
            f"A teacher labelled {taught} of the {len(checks)} checked rows, which is far more than chance would draw. "
            f"Neither a teacher's labels nor your review of them count as checks. {remedy}"
        )
    confidence = rows.groupby("cell")["confidence"]
    ranks = ((confidence.rank() - 0.5) / confidence.transform("size"))[checks.index]
    lead = (ranks.mean() - 0.5) * (12 * len(ranks)) ** 0.5  # a uniform rank has a variance of 1/12
    if by_chance >= SUSPICIOUS_OVERLAP and abs(lead) > UNLIKE_FILE:
        raise ValueError(f"The checked rows are far {'easier' if lead > 0 else 'harder'} than the others. {remedy}")
    return bool(by_chance >= SUSPICIOUS_OVERLAP)


def estimate_accuracy(rows: pd.DataFrame) -> tuple[float, float, float] | None:
    """Give the share of right answers with its interval. `rows` has each row's `frame`, and `is_right` or NaN."""
    by_frame = rows.groupby("frame")["is_right"]
    weights = (by_frame.transform("size") / by_frame.transform("count"))[rows["is_right"].notna()]
    if weights.empty:
        return None
    accuracy = np.average(rows["is_right"].dropna(), weights=weights)
    effective_checks = weights.sum() ** 2 / (weights**2).sum()
    return float(accuracy), *proportion(accuracy * effective_checks, effective_checks)[1:]
