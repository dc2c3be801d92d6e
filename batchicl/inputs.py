"""Checks that turn what callers pass into plain lists, or say what is wrong with it."""

import math
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from torch import Tensor

from batchicl.template import Fields

Label = str | int | float | bool | np.generic


class TextCutWarning(UserWarning):
    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rows = rows


def as_list(values: Any, name: str) -> list[Any]:
    if hasattr(values, "iloc") and values.ndim == 2:  # iterating a DataFrame gives its column names
        if name == "labels" or not all(isinstance(title, str) for title in values.columns):
            return as_list(values.to_numpy(), name)
        return values.to_dict("records")
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        return list(values[:, 0])
    if hasattr(values, "to_pylist"):  # Arrow's own scalars are not strings
        return values.to_pylist()
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}. For a single one, pass [value].")
    return values.tolist() if isinstance(values, Tensor) else list(values)  # tensors hash by identity


def class_label_names(labels: Any) -> dict[int, str] | None:
    """The wording that a `Dataset` column of `ClassLabel` numbers brings with it."""
    names = getattr(getattr(labels, "features", None), "names", None)
    return dict(enumerate(names)) if names else None


def warn_of_spellings(wordings: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for wording in wordings:
        if (other := seen.setdefault(wording.casefold(), wording)) != wording:
            warnings.warn(
                f"The labels {other!r} and {wording!r} differ only in case, yet are two classes.", stacklevel=4
            )


def field_names(texts: list[Any]) -> list[str]:
    """The fields of texts that came without a template."""
    orders = {tuple(key for key in text if key != "label") for text in texts if isinstance(text, Mapping)}
    if not orders:
        return ["text"]
    # Taking the first row's order would make the prompt depend on the order of the examples.
    return list(orders.pop()) if len(orders) == 1 else sorted(set().union(*orders))


def read_texts(texts: list[Any], fields: Fields) -> list[Fields]:
    return [_read_text(text, fields, f"texts[{row}]") for row, text in enumerate(texts)]


def check_labels(labels: list[Any]) -> None:
    for row, label in enumerate(labels):
        if _is_missing(label) or (isinstance(label, str) and not label.strip()):
            raise ValueError(f"labels[{row}] is missing ({label!r}). Every example needs a label.")
        if _type_name(label) is None:
            raise TypeError(
                f"labels[{row}] is a {type(label).__name__}. Each example takes one label: "
                "a string, a number or a boolean."
            )


def sorted_classes(labels: list[Any]) -> tuple[Label, ...]:
    types = sorted({str(_type_name(label)) for label in labels})
    if len(types) > 1:
        raise TypeError(f"The labels mix {' and '.join(types)}. Use one type.")
    classes = tuple(sorted(set(labels)))
    if len(classes) < 2:
        raise ValueError(f"Classification needs at least two classes, but every example is labelled {classes[0]!r}.")
    return classes


def _read_text(text: Any, fields: Fields, where: str) -> Fields:
    if isinstance(text, Mapping):
        for name in fields:
            if name not in text:
                raise ValueError(f"{where} lacks the template field {name!r}; it has {list(text)}.")
        return tuple(_as_string(text[name], f"{where}[{name!r}]") for name in fields)
    if len(fields) > 1:
        raise ValueError(f"{where} must be a dict with the template fields {list(fields)}.")
    return (_as_string(text, where),)


def _as_string(value: Any, where: str) -> str:
    if _is_missing(value):
        raise ValueError(f"{where} is missing ({value!r}). Pass an empty string if there is no text.")
    if _type_name(value) is None:
        raise TypeError(f"{where} must be a string, not {type(value).__name__}.")
    return str(value).encode(errors="replace").decode()  # tokenizers reject half an emoji


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _type_name(value: Any) -> str | None:
    if isinstance(value, bool | np.bool_):
        return "booleans"
    if isinstance(value, int | float | np.integer | np.floating):
        return "numbers"
    return "strings" if isinstance(value, str) else None


def example_positions(indices: Iterable[int], count: int) -> list[int]:
    """Counted from 0, of `count` examples."""
    positions = []
    for index in indices:
        if isinstance(index, bool | np.bool_):
            raise TypeError("Examples are chosen by their positions, not by a boolean mask.")
        if not -count <= operator.index(index) < count:
            raise IndexError(f"There is no example {index}: the model has {count}.")
        positions.append(operator.index(index) % count)
    return positions
