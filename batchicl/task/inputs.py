"""Checks that turn what callers pass into plain lists, or say what is wrong with it."""

import math
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from enum import Enum
from typing import Any, cast

import numpy as np

from batchicl.task.spelling import compose, tidy
from batchicl.task.template import Fields

# Of a field that is read whole: about 30 pages.
MAX_FIELD_CHARACTERS = 100_000

Label = str | int | float | bool | np.generic


class WrongTypeError(TypeError, ValueError):
    """The caller's mistake, and so also a ValueError. A bare TypeError is a bug."""


def as_text(value: Any) -> str:
    """Tokenizers reject half an emoji."""
    return str(value.value if isinstance(value, Enum) else value).encode(errors="replace").decode()


def format_list(items: Sequence[Any], most: int = 10) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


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
        raise WrongTypeError(f"{name} must be a list, not {type(values).__name__}. For a single one, pass [value].")
    return cast(Any, values).tolist() if hasattr(values, "requires_grad") else list(values)  # tensors hash by identity


def paired_lists(texts: Any, labels: Any) -> tuple[list[Any], list[Any]]:
    texts = as_list(texts, "texts")
    labels = as_list(labels, "labels")
    if len(texts) != len(labels):
        raise ValueError(f"There are {len(texts)} texts but {len(labels)} labels; the lengths must be equal.")
    return texts, labels


def class_label_names(labels: Any) -> dict[int, str] | None:
    """The wording that a `Dataset` column of `ClassLabel` numbers brings with it."""
    features = getattr(labels, "features", None)
    names = getattr(getattr(features, "feature", features), "names", None)  # a column of lists has one `feature`
    return dict(enumerate(names)) if names else None


def warn_of_empty(texts: Sequence[Fields]) -> None:
    if rows := [row for row, text in enumerate(texts) if not any(map(str.strip, text))]:
        message = (
            f"{len(rows)} of {len(texts)} texts are empty, so their answers mean nothing (index {format_list(rows)})."
        )
        warnings.warn(message, stacklevel=2)


def warn_of_errors(errors: Mapping[int, str], count: int) -> None:
    """One warning for each reason that some of `count` texts have no answer."""
    for reason in dict.fromkeys(errors.values()):
        rows = sorted(row for row, error in errors.items() if error == reason)
        warnings.warn(
            f"{len(rows)} of {count} texts have no answer (index {format_list(rows)}). {reason}", stacklevel=3
        )


def refuse_errors(errors: Mapping[int, str]) -> None:
    """For results that have no place for a missing answer."""
    if errors:
        raise ValueError(f"Leave out texts[{min(errors)}]. {errors[min(errors)]}")


def field_names(texts: list[Any]) -> list[str]:
    """The fields of texts that came without a template."""
    orders = {tuple(key for key in text if key != "label") for text in texts if isinstance(text, Mapping)}
    if not orders:
        count = max((len(text) for text in texts if _is_row(text)), default=1)
        return [f"text_{number + 1}" for number in range(count)] if count > 1 else ["text"]
    # Taking the first row's order would make the prompt depend on the order of the examples.
    return list(orders.pop()) if len(orders) == 1 else sorted(set().union(*orders))


def read_texts(texts: list[Any], fields: Fields, name: str = "texts", verbatim: bool = False) -> list[Fields]:
    read = [_read_text(text, fields, f"{name}[{row}]") for row, text in enumerate(texts)]
    return read if verbatim else [tuple(compose(tidy(value)) for value in text) for text in read]


def check_labels(labels: Sequence[Any], name: str = "labels") -> None:
    for row, label in enumerate(labels):
        if is_missing(label) or (isinstance(label, str) and not label.strip()):
            raise ValueError(f"{name}[{row}] is missing ({label!r}). Every example needs a label.")
        if type_name(label) is None:
            raise WrongTypeError(
                f"{name}[{row}] is a {type(label).__name__}. One label is a string, a number or a boolean."
            )


def _read_text(text: Any, fields: Fields, where: str) -> Fields:
    if isinstance(text, Mapping):
        for name in fields:
            if name not in text:
                raise ValueError(f"{where} lacks the template field {name!r}; it has {list(text)}.")
        return tuple(_as_string(text[name], f"{where}[{name!r}]") for name in fields)
    if _is_row(text) and len(text) == len(fields):
        return tuple(_as_string(value, f"{where}[{at}]") for at, value in enumerate(text))
    if len(fields) > 1:
        raise ValueError(f"{where} must be a dict with the template fields {list(fields)}, or a tuple of as many.")
    return (_as_string(text, where),)


def _is_row(text: Any) -> bool:
    return isinstance(text, tuple | list) or (isinstance(text, np.ndarray) and text.ndim == 1)


def _as_string(value: Any, where: str) -> str:
    if is_missing(value):
        raise ValueError(f"{where} is missing ({value!r}). Pass an empty string if there is no text.")
    if type_name(value) is None:
        raise WrongTypeError(f"{where} must be a string, not {type(value).__name__}.")
    return as_text(value)


def is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def type_name(value: Any) -> str | None:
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
            raise WrongTypeError("Examples are chosen by their positions, not by a boolean mask.")
        if not -count <= operator.index(index) < count:
            raise IndexError(f"There is no example {index}: the model has {count}.")
        positions.append(operator.index(index) % count)
    return positions


def is_several(label: Any) -> bool:
    return isinstance(label, list | tuple | Set) or (isinstance(label, np.ndarray) and label.ndim == 1)


def as_several(label: Any) -> list[Any]:
    return list(label) if is_several(label) else [label]


def warn_of_unfinished(finished: np.ndarray, errors: Collection[int], max_new_tokens: int | None) -> None:
    if rows := [row for row in np.flatnonzero(~finished).tolist() if row not in errors]:
        cause = "A larger max_new_tokens may let them finish." if max_new_tokens else "They showed no sign of ending."
        message = f"{len(rows)} of {len(finished)} answers ran out of tokens (index {format_list(rows)}). {cause}"
        warnings.warn(message, stacklevel=3)


MAX_EXAMPLES, MAX_CLASSES = 5_000, 200


def check_size(examples: int, classes: int) -> None:
    limits = f"The reader takes up to {MAX_EXAMPLES:,} examples in {MAX_CLASSES} classes"
    if examples > MAX_EXAMPLES:
        raise ValueError(f"{limits}, not {examples:,} examples. Use a sample; with this much data, try fine-tuning.")
    if classes > MAX_CLASSES:
        raise ValueError(f"{limits}, not {classes:,} classes. Check that these are the labels, or merge classes.")
