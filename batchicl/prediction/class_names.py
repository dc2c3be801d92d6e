"""One name for each class, however a file of gold labels and several models spell it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from batchicl.task.classes import default_wording
from batchicl.task.inputs import as_text, type_name
from batchicl.task.spelling import flag_of, label_key

# This matches a whole number that was written as a float, as pandas does in a column that has blanks.
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0+$")


class ClassNames:
    """This mapping gives the same name to labels that differ only in type, case, spacing or underscores.

    The name is the last model's spelling. Where one model tells such labels apart, each stays a class of its own.
    """

    def __init__(self, classes_of_models: Sequence[Sequence[Any]], gold_labels: Iterable[Any]) -> None:
        classes = list(chain.from_iterable(reversed(classes_of_models)))
        self._has_booleans = any(type_name(label) == "booleans" for label in classes)
        self._told_apart: set[str] = set()
        for own_classes in classes_of_models:
            counts = Counter(map(self._loose_key, own_classes))
            self._told_apart.update(key for key, count in counts.items() if count > 1)
        self._names: dict[tuple[str, str], str] = {}
        for label in [*classes, *sorted(gold_labels, key=as_text)]:
            self._names.setdefault(self._key(label), as_text(label))

    def __getitem__(self, label: Any) -> str:
        return self._names[self._key(label)]

    def _key(self, label: Any) -> tuple[str, str]:
        key = self._loose_key(label)
        return key, as_text(label) if key in self._told_apart else ""

    def _loose_key(self, label: Any) -> str:
        if self._has_booleans and flag_of(label) is not None:
            return label_key(flag_of(label))
        return _WHOLE_NUMBER.sub(r"\1", label_key(default_wording(label)))
