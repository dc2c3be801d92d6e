"""Checks that turn what callers pass into plain lists, or say what is wrong with it."""

import math
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from enum import Enum
from itertools import filterfalse
from typing import Any, cast

import numpy as np

from batchicl.task.spelling import compose, tidy
from batchicl.task.template import Fields

# A field that is read whole may have this many characters, which is about 30 pages. It is a rough choice, not tuned.
MAX_FIELD_CHARACTERS = 100_000
# The reader takes at most this many examples. With more, fine-tuning is the better tool. It is a rough choice.
MAX_EXAMPLES = 5_000
# The reader takes at most this many classes. More suggest that the labels are the wrong column. It is a rough choice.
MAX_CLASSES = 200
# A message lists at most this many items, so that it stays readable.
MAX_LISTED = 10

Label = str | int | float | bool | np.generic


class WrongTypeError(TypeError, ValueError):
    """The caller passed a value of the wrong type. It is also a ValueError, since a bare TypeError means a bug."""


def as_text(value: Any) -> str:
    """Convert a value to a string that a tokenizer accepts. Half an emoji, a lone surrogate, becomes "?"."""
    if isinstance(value, Enum):
        value = value.value
    return str(value).encode(errors="replace").decode()


def format_list(items: Sequence[Any], most: int = MAX_LISTED) -> str:
    """Join the first `most` items for a message, and end with "..." if there are more."""
    listed = ", ".join(map(str, items[:most]))
    return f"{listed}, ..." if len(items) > most else listed


def as_list(values: Any, name: str) -> list[Any]:
    """Convert a DataFrame, an array, a tensor or any other iterable to a list of its rows. Errors call it by `name`."""
    is_data_frame = hasattr(values, "iloc") and values.ndim == 2
    if is_data_frame:  # Iterating over it would give its columns' names.
        if name == "labels" or not all(isinstance(title, str) for title in values.columns):
            return as_list(values.to_numpy(), name)
        return values.to_dict("records")
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        return list(values[:, 0])
    if hasattr(values, "to_pylist"):  # Arrow's own scalars are not strings.
        return values.to_pylist()
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise WrongTypeError(f"{name} must be a list, not {type(values).__name__}. For a single one, pass [value].")
    if hasattr(values, "requires_grad"):  # A tensor's items are tensors, which hash by identity.
        return cast(Any, values).tolist()
    return list(values)


def paired_lists(texts: Any, labels: Any) -> tuple[list[Any], list[Any]]:
    """Convert texts and labels to lists, and check that they are equally long."""
    texts = as_list(texts, "texts")
    labels = as_list(labels, "labels")
    if len(texts) != len(labels):
        raise ValueError(f"There are {len(texts)} texts but {len(labels)} labels; the lengths must be equal.")
    return texts, labels


def class_label_names(labels: Any) -> dict[int, str] | None:
    """Return the names that a `Dataset` column of `ClassLabel` numbers brings with it, or None for other labels."""
    features = getattr(labels, "features", None)
    feature = getattr(features, "feature", features)  # A column of lists has one `feature` for their items.
    names = getattr(feature, "names", None)
    return dict(enumerate(names)) if names else None


def warn_of_empty(texts: Sequence[Fields]) -> None:
    """Warn if some texts have nothing but white space."""
    rows = [row for row, joined in enumerate(map("".join, texts)) if not joined.strip()]
    if rows:
        warnings.warn(
            f"{len(rows)} of {len(texts)} texts are empty, so their answers mean nothing (index {format_list(rows)}).",
            stacklevel=2,
        )


def warn_of_errors(errors: Mapping[int, str], count: int) -> None:
    """Warn once for each reason that some of `count` texts have no answer. `errors` has the reasons by row."""
    for reason in dict.fromkeys(errors.values()):
        rows = sorted(row for row, error in errors.items() if error == reason)
        warnings.warn(
            f"{len(rows)} of {count} texts have no answer (index {format_list(rows)}). {reason}", stacklevel=3
        )


def warn_of_unfinished(finished: np.ndarray, errors: Collection[int], max_new_tokens: int | None) -> None:
    """Warn of generated answers that ran out of tokens, apart from the rows in `errors`."""
    rows = [row for row in np.flatnonzero(~finished).tolist() if row not in errors]
    if rows:
        cause = "A larger max_new_tokens may let them finish." if max_new_tokens else "They showed no sign of ending."
        message = f"{len(rows)} of {len(finished)} answers ran out of tokens (index {format_list(rows)}). {cause}"
        warnings.warn(message, stacklevel=3)


def refuse_errors(errors: Mapping[int, str]) -> None:
    """Raise an error for the first text that has no answer. It serves results with no place for a missing answer."""
    if errors:
        first = min(errors)
        raise ValueError(f"Leave out texts[{first}]. {errors[first]}")


def field_names(texts: list[Any]) -> list[str]:
    """Name the fields of texts that came without a template: by their keys, or else "text", or "text_1" and so on."""
    key_orders = {tuple(key for key in text if key != "label") for text in texts if isinstance(text, Mapping)}
    if len(key_orders) == 1:
        return list(key_orders.pop())
    if key_orders:
        # Taking the first row's order would make the prompt depend on the order of the examples.
        return sorted(set().union(*key_orders))
    count = max((len(text) for text in texts if _is_row(text)), default=1)
    return [f"text_{number + 1}" for number in range(count)] if count > 1 else ["text"]


def read_texts(texts: list[Any], fields: Fields, name: str = "texts", verbatim: bool = False) -> list[Fields]:
    """Convert strings, dicts or rows to tuples of these fields. Spaces and accents are normalised unless `verbatim`."""
    columns = _plain_columns(texts, len(fields))
    if columns is None:
        read = [_read_text(text, fields, f"{name}[{row}]") for row, text in enumerate(texts)]
        columns = list(zip(*read, strict=True))
    return list(zip(*(column if verbatim else map(compose, map(tidy, column)) for column in columns), strict=True))


def _plain_columns(texts: list[Any], width: int) -> list[Sequence[str]] | None:
    """Return each field's values if the texts are valid strings, or tuples of them, which need no work one by one."""
    columns: list[Sequence[Any]] = [texts]
    if set(map(type, texts)) == {tuple} and set(map(len, texts)) == {width}:
        columns = list(zip(*texts, strict=True))
    if len(columns) != width or any(set(map(type, column)) != {str} for column in columns):
        return None
    beyond_ascii = (value for column in columns for value in filterfalse(str.isascii, column))
    return columns if all(as_text(value) == value for value in beyond_ascii) else None


def check_labels(labels: Sequence[Any], name: str = "labels") -> None:
    """Refuse a label that is missing, or is not a string, a number or a boolean. Errors call the labels by `name`."""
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
    """Tell whether a value is None, NaN, or one of pandas' own missing values."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def type_name(value: Any) -> str | None:
    """Return "booleans", "numbers" or "strings" for a value that can be a label, and None for any other."""
    if isinstance(value, bool | np.bool_):
        return "booleans"
    if isinstance(value, int | float | np.integer | np.floating):
        return "numbers"
    return "strings" if isinstance(value, str) else None


def example_positions(indices: Iterable[int], count: int) -> list[int]:
    """Check indices into `count` examples, and return them with negative indices counted from the end."""
    positions = []
    for index in indices:
        if isinstance(index, str):
            raise WrongTypeError(
                "Examples are chosen by their positions in examples_, not by a text or a label. To retire a whole "
                "class, call rename_classes({label: None})."
            )
        if isinstance(index, bool | np.bool_):
            raise WrongTypeError("Examples are chosen by their positions, not by a boolean mask.")
        if not -count <= operator.index(index) < count:
            raise IndexError(f"There is no example {index}: the model has {count}.")
        positions.append(operator.index(index) % count)
    return positions


def is_several(label: Any) -> bool:
    """Tell whether a label is a collection of labels."""
    return isinstance(label, list | tuple | Set) or (isinstance(label, np.ndarray) and label.ndim == 1)


def as_several(label: Any) -> list[Any]:
    """Return a collection of labels as a list, and a single label as a list of one."""
    return list(label) if is_several(label) else [label]


def check_size(examples: int, classes: int) -> None:
    """Refuse a task with more examples or classes than the reader takes."""
    limits = f"The reader takes up to {MAX_EXAMPLES:,} examples in {MAX_CLASSES} classes"
    if examples > MAX_EXAMPLES:
        raise ValueError(f"{limits}, not {examples:,} examples. Use a sample; with this much data, try fine-tuning.")
    if classes > MAX_CLASSES:
        raise ValueError(f"{limits}, not {classes:,} classes. Check that these are the labels, or merge classes.")
