"""The class prior: how common each class is taken to be among real texts."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

from batchicl.task.inputs import Label, format_list

Prior = Literal["balanced", "examples", "unlabelled"] | Mapping[Any, float]
# The examples suggest unequal classes if the largest class has this many times the examples of the smallest.
# It is a rough choice, not tuned.
UNEQUAL_RATIO = 5
# The largest class must also have this many examples, since fewer show little. It is a rough choice too.
UNEQUAL_SIZE = 10


def checked_prior(prior: Prior | None, classes: Sequence[Label], has_unlabelled: bool) -> Prior | None:
    """Check a caller's prior against the classes, and return it with any shares as floats."""
    if isinstance(prior, Mapping):
        missing = [label for label in classes if label not in prior]
        if missing:
            raise ValueError(f"prior has no share for the labels {format_list(list(map(repr, missing)))}.")
        for label, share in prior.items():
            if not isinstance(share, Real) or not 0 < float(share) < math.inf:
                raise ValueError(f"In prior, the share of {label!r} must be a number above 0, not {share!r}.")
        return {label: float(share) for label, share in prior.items()}
    if not isinstance(prior, str | None) or prior not in (None, "balanced", "examples", "unlabelled"):
        raise ValueError(f"prior must be 'balanced', 'examples', 'unlabelled' or a dict of shares, not {prior!r:.60}.")
    if prior == "unlabelled" and not has_unlabelled:
        raise ValueError(
            "prior='unlabelled' needs unlabelled texts like the real ones, as unlabelled= or --unlabelled FILE."
        )
    return prior


def stated_shares(prior: Prior | None, sizes: Mapping[Label, int]) -> list[float] | None:
    """Return the classes' shares under a prior, or None if they are equal or yet to be estimated.

    `sizes` has each class's number of examples.
    """
    given = sizes if prior == "examples" else prior
    if not isinstance(given, Mapping):
        return None
    total = sum(given[label] for label in sizes)
    if total == 0:  # The classes have only names or descriptions, so no example makes one commoner than another.
        return None
    return [given[label] / total for label in sizes]


def unequal_classes(sizes: Mapping[Label, int]) -> str | None:
    """Return a remark for the user if the classes' sizes suggest that equal shares are wrong, and otherwise None."""
    most = max(sizes, key=sizes.__getitem__)
    fewest = min(sizes, key=sizes.__getitem__)
    if sizes[most] < max(UNEQUAL_SIZE, UNEQUAL_RATIO * sizes[fewest]):
        return None
    return (
        f"There are {sizes[most]} examples of {most!r} and {sizes[fewest]} of {fewest!r}, yet all classes are taken to "
        "be equally common. If real texts are as unequal, pass prior='examples' (--prior examples); if not, 'balanced'."
    )
