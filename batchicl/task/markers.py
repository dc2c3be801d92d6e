"""Telling a label that likely means "no label", such as -1, from a class."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

from batchicl.task.spelling import plain

# scikit-learn writes -1, PyTorch -100, and surveys a row of nines.
_NUMBERS = re.compile(r"-1|-100|-9+|99+")
# These words are nearly always markers.
_RARELY_CLASSES = {"?", "??", "???", "--", "unlabelled", "unlabeled", "no label", "tbd", "#n/a", "<na>", "\\n"}
# These are as often classes, such as North America or "not applicable".
_OFTEN_CLASSES = {"-", "na", "n/a", "nan", "null", "todo"}
_DECIMAL = re.compile(r"[+-]?\d+(\.\d+)?")
# A number such as 99 is a class if another class is from this many times its size, as 50 is. It is a rough choice.
_MIN_RATIO_ON_SCALE = 0.5
# That other class may be up to this many times its size. It is a rough choice too.
_MAX_RATIO_ON_SCALE = 10


def warn_of_markers(labels: Iterable[Any], meant: Iterable[Any]) -> None:
    """Warn of each of a caller's labels that is likely a marker, unless it is among those that are `meant`."""
    counts = Counter(map(marker_key, labels))
    for key in sorted(counts.keys() - set(map(marker_key, meant))):
        if judge_marker(key, counts):
            warnings.warn(
                f"The label {key} is learned as a class. If it means that a text has no label, pass those texts as "
                "unlabelled= instead. If it is a class, name it in new_classes=.",
                stacklevel=3,
            )


def judge_marker(key: str, counts: Counter[str]) -> bool | None:
    """Return True for a likely marker, False for a possible marker, and None for a plain class.

    `key` is a label's `marker_key`, and `counts` has the number of rows with each key.
    """
    others = counts.keys() - {key}
    if len(others) < 2:  # The task needs this label as its second class.
        return None
    if key in _RARELY_CLASSES:
        return True
    if key == "-" and "+" in others:
        return None
    if key in _OFTEN_CLASSES:
        return False
    if not _NUMBERS.fullmatch(key):
        return None
    numbers = [float(other) for other in others if _DECIMAL.fullmatch(other)]
    if key == "-1" and sorted(numbers) == [0, 1] and len(others) == 2:
        # This is negative, neutral and positive as often as it is two classes. Unlabelled rows tend to be the most.
        return 2 * counts[key] >= counts.total()
    is_on_their_scale = any(_MIN_RATIO_ON_SCALE <= number / int(key) <= _MAX_RATIO_ON_SCALE for number in numbers)
    return None if is_on_their_scale else True


def marker_key(label: Any) -> str:
    """Normalise a label for comparison with markers. pandas may give -1 as a float, so "-1.0" becomes "-1"."""
    key = plain(label).replace("\N{MINUS SIGN}", "-")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key)
