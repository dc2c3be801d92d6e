"""Where each example's label came from, and how much the example counts."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

from batchicl.task.inputs import as_list

PERSON = "person"
"""This is the source of every label that the user gave. Any other source is the name of a teacher."""


class Origin(NamedTuple):
    """An origin says who gave an example its label, and how much the example counts beside one of weight 1."""

    source: str = PERSON
    weight: float = 1.0

    @property
    def is_taught(self) -> bool:
        """This is true if a teacher gave the label, which may therefore be wrong."""
        return self.source != PERSON


def origins_of_weights(sample_weight: Any, examples: int) -> list[Origin]:
    """Check a caller's `sample_weight`, and return the origins of a person's examples with those weights."""
    weights = as_list(sample_weight, "sample_weight")
    if len(weights) != examples:
        raise ValueError(f"There are {examples} examples, but sample_weight has {len(weights)} values.")
    check_weights(weights)
    return [Origin(PERSON, float(weight)) for weight in weights]


def check_weights(weights: Iterable[Any]) -> None:
    """Refuse any weight that is not a finite number of at least 0."""
    for row, weight in enumerate(weights):
        if not (isinstance(weight, Real) and math.isfinite(weight) and float(weight) >= 0):
            raise ValueError(f"sample_weight[{row}] is {weight!r}. A weight is a finite number of at least 0.")
