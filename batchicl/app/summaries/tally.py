"""Counts of a file's rows and checks, by group, class and stratum. They are all that the shares are estimated from."""

from dataclasses import dataclass

import numpy as np

# A row's stratum for one class depends on whether the model gave it that class, and on the class's probability.
WITHHELD_EDGES = (0.005, 0.02, 0.06, 0.15, 0.3)
GIVEN_EDGES = (0.5, 0.7, 0.85, 0.95)
FIRST_GIVEN = len(WITHHELD_EDGES) + 1
UNANSWERED = FIRST_GIVEN + len(GIVEN_EDGES) + 1
STRATA = UNANSWERED + 1


def find_strata(probabilities: np.ndarray, chosen: np.ndarray, is_answered: np.ndarray) -> np.ndarray:
    """Sort the rows into strata, for each class by itself. All but `is_answered` [rows] are [rows, classes]."""
    withheld = np.digitize(probabilities, WITHHELD_EDGES)
    given = FIRST_GIVEN + np.digitize(probabilities, GIVEN_EDGES)
    return np.where(is_answered[:, None], np.where(chosen, given, withheld), UNANSWERED)


@dataclass(frozen=True)
class Tally:
    """Sums over rows, each [cells, classes, strata]. A cell is the rows of one group that were sampled at one rate."""

    rows: np.ndarray
    expected: np.ndarray
    """The sum of the model's probabilities."""
    checks: np.ndarray
    hits: np.ndarray
    """The checks that have the class."""
    known: np.ndarray
    """The rows whose labels are known, which are the checked ones and their copies."""
    known_hits: np.ndarray

    @classmethod
    def empty(cls, cells: int, classes: int) -> "Tally":
        """Return a tally of no rows."""
        return cls(*np.zeros((6, cells, classes, STRATA)))

    def add(self, cells: np.ndarray, strata: np.ndarray, probabilities: np.ndarray) -> None:
        """Count some rows. `cells` is [rows], and the other arguments are [rows, classes]."""
        places = self._places(cells, strata)
        np.add.at(self.rows, places, 1)
        np.add.at(self.expected, places, probabilities)

    def add_checks(self, cells: np.ndarray, strata: np.ndarray, truth: np.ndarray, is_copy: np.ndarray) -> None:
        """Count the known labels of some rows that `add` counts too. A copy tells nothing more of the other rows."""
        places = self._places(cells, strata)
        np.add.at(self.known, places, 1)
        np.add.at(self.known_hits, places, truth)
        np.add.at(self.checks, places, ~is_copy[:, None])
        np.add.at(self.hits, places, truth & ~is_copy[:, None])

    def by_group(self, cell_groups: np.ndarray) -> "Tally":
        """Join the cells of each group. `cell_groups` [cells] has their groups' numbers."""
        joined = Tally.empty(cell_groups.max() + 1, self.rows.shape[1])
        for name, part in vars(self).items():
            np.add.at(getattr(joined, name), cell_groups, part)
        return joined

    def take_classes(self, classes: np.ndarray) -> "Tally":
        """Return the tally of only these classes, by their indices."""
        return Tally(*(part[:, classes] for part in vars(self).values()))

    def without_model(self) -> "Tally":
        """Treat every row as unanswered, so that the checks alone decide."""
        other = Tally.empty(*self.rows.shape[:2])
        for name in ("rows", "checks", "hits", "known", "known_hits"):
            getattr(other, name)[..., UNANSWERED] = getattr(self, name).sum(2)
        return other

    @property
    def counts(self) -> np.ndarray:
        """The number of rows [cells, classes] that the model gave each class."""
        return self.rows[..., FIRST_GIVEN:UNANSWERED].sum(2)

    @property
    def sizes(self) -> np.ndarray:
        """The number of rows in each cell [cells]."""
        return self.rows[:, 0].sum(1)

    @property
    def unanswered(self) -> np.ndarray:
        """The number of rows [cells] that the model did not answer."""
        return self.rows[:, 0, UNANSWERED]

    @property
    def checked(self) -> np.ndarray:
        """The number of checks in each cell [cells]."""
        return self.checks[:, 0].sum(1)

    @property
    def in_doubt(self) -> np.ndarray:
        """The number of rows [cells] whose labels are not known."""
        return self.sizes - self.known[:, 0].sum(1)

    @staticmethod
    def _places(cells: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return cells[:, None], np.arange(strata.shape[1]), strata
