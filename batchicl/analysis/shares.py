"""Classes' shares of a file, from a model's answers and a random sample of checked rows.

It is stratified prediction-powered inference (Fisch et al., 2024), with a beta posterior in each stratum, since a
normal interval is far too narrow for a stratum with few checks. Each class and each group stands by itself.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv
from scipy.stats import false_discovery_control

LEVELS = (0.05, 0.95)
DRAWS = 4_000
# A row's stratum for a class: it is ruled out, possible, given or surely given; or the row is of an unfamiliar topic.
RULED_OUT, POSSIBLE, GIVEN, SURE, UNFAMILIAR = STRATA = range(5)
POSSIBLE_FROM, SURE_FROM = 0.05, 0.85
# The prior, in rows: at the model's own mean probability, and on each side. Chosen for coverage on tuning tasks.
MODEL_ROWS, EVEN_ROWS = 0.3, 0.25
FALSE_DISCOVERIES = 0.1


@dataclass(frozen=True)
class Tally:
    """Sums over rows, each [groups, classes, strata]."""

    rows: np.ndarray
    expected: np.ndarray
    """Of the model's probabilities."""
    checks: np.ndarray
    hits: np.ndarray
    """The checks that have the class."""

    @classmethod
    def empty(cls, groups: int, classes: int) -> "Tally":
        return cls(*np.zeros((4, groups, classes, len(STRATA))))

    def add(self, groups: np.ndarray, strata: np.ndarray, probabilities: np.ndarray) -> None:
        """`groups` is [rows], and the others are [rows, classes]."""
        self.rows[...] += self._sum(groups, strata)
        self.expected[...] += self._sum(groups, strata, probabilities)

    def add_checks(self, groups: np.ndarray, strata: np.ndarray, truth: np.ndarray) -> None:
        self.checks[...] += self._sum(groups, strata)
        self.hits[...] += self._sum(groups, strata, truth)

    def without_model(self) -> "Tally":
        """With one stratum, so that the checks alone decide."""
        rows, checks, hits = (part.sum(2, keepdims=True) for part in (self.rows, self.checks, self.hits))
        return Tally(rows, rows / 2, checks, hits)

    @property
    def counts(self) -> np.ndarray:
        """[groups, classes] Of the model's answers."""
        return self.rows[..., [GIVEN, SURE]].sum(2).astype(int)

    def draw_shares(self, group: int) -> np.ndarray:
        """[draws, classes] From the posterior. Only the rows that were not checked are in doubt."""
        rows, expected, checks, hits = (part[group] for part in (self.rows, self.expected, self.checks, self.hits))
        mean = expected / rows.clip(1)
        chance = np.random.default_rng(group)
        first = hits + MODEL_ROWS * mean + EVEN_ROWS
        second = checks - hits + MODEL_ROWS * (1 - mean) + EVEN_ROWS
        others = chance.binomial((rows - checks).astype(int), chance.beta(first, second, (DRAWS, *rows.shape)))
        return (hits + others).sum(2) / rows.sum(1).clip(1)

    def _sum(self, groups: np.ndarray, strata: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        cells = np.ravel_multi_index((groups[:, None], np.arange(strata.shape[1]), strata), self.rows.shape)
        weights = None if values is None else values.ravel()
        return np.bincount(cells.ravel(), weights, self.rows.size).reshape(self.rows.shape)


def find_strata(probabilities: np.ndarray, chosen: np.ndarray, is_unfamiliar: np.ndarray) -> np.ndarray:
    """[rows, classes]"""
    strata = np.where(chosen, GIVEN + (probabilities >= SURE_FROM), RULED_OUT + (probabilities >= POSSIBLE_FROM))
    return np.where(is_unfamiliar[:, None], UNFAMILIAR, strata)


def estimate(
    tally: Tally, counts: np.ndarray, groups: Sequence[Hashable], labels: Sequence[Any], single_label: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The shares, and their changes from each group to the next. Without checks, they are the `counts`' shares."""
    shares, changes = [], []
    earlier = None
    for at, group in enumerate(groups):
        if tally.checks.any():
            draws = tally.draw_shares(at)
            low, high = np.quantile(draws, LEVELS, 0)
            share = draws.mean(0)
            share = (share / share.sum().clip(1e-9) if single_label else share).clip(low, high)
        else:
            draws = np.full((1, len(labels)), np.nan)
            low = high = draws[0]
            share = counts[at] / tally.rows[at].sum(1).clip(1)
        names = {"group": [group] * len(labels), "label": pd.Series(labels, dtype=object)}
        shares.append(pd.DataFrame(names | {"count": counts[at], "share": share, "low": low, "high": high}))
        if earlier:
            steps = draws - earlier[1]
            low, high = np.quantile(steps, LEVELS, 0)
            doubt = np.minimum(2 * np.minimum(1 - (steps > 0).mean(0), 1 - (steps < 0).mean(0)), 1)
            figures = {"change": share - earlier[0], "low": low, "high": high, "is_real": doubt}
            changes.append(pd.DataFrame({"before": [groups[at - 1]] * len(labels)} | names | figures))
        earlier = share, draws
    if not changes:
        return shares[0], pd.DataFrame(columns=["before", "group", "label", "change", "low", "high", "is_real"])
    table = pd.concat(changes, ignore_index=True)
    # Among many changes, some intervals miss 0 by chance.
    table["is_real"] = false_discovery_control(table["is_real"]) < FALSE_DISCOVERIES
    return pd.concat(shares, ignore_index=True), table


def checks_to_halve(tally: Tally, group: int) -> int:
    """How many more, from the whole file, would halve the group's intervals."""
    rows, checks = (part[:, 0].sum(1) for part in (tally.rows, tally.checks))
    wanted = 1 / ((1 / (checks[group] + 1) - 1 / (rows[group] + 1)) / 4 + 1 / (rows[group] + 1)) - 1
    return min(
        math.ceil((wanted - checks[group]) * rows.sum() / max(rows[group], 1) - 1e-6), int((rows - checks).sum())
    )


def proportion(hits: float, rows: float) -> tuple[float, float, float]:
    """With Jeffreys' interval."""
    low, high = betaincinv(hits + 0.5, rows - hits + 0.5, LEVELS)
    return hits / rows, float(low) * (hits > 0), float(high) if hits < rows else 1.0
