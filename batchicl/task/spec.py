"""How a task is worded, as the caller gives it and as a save keeps it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PlainSerializer, TypeAdapter

Kind = Literal["classification", "multi_label", "generation", "spans"]


def _check_is_label(value: Any) -> Any:
    if not isinstance(value, str | int | float | np.generic):
        raise ValueError("not a label")
    return value


SavedLabel = Annotated[Any, AfterValidator(_check_is_label)]
"""A saved label is checked by a function, since a union of types would convert booleans, enums and NumPy's numbers."""

_PAIRS = TypeAdapter(list[tuple[SavedLabel | None, str]])
TextByLabel = Annotated[
    Mapping[Any, str] | None,
    BeforeValidator(lambda pairs: dict(_PAIRS.validate_python(pairs))),
    PlainSerializer(lambda texts: list((texts or {}).items())),
]
"""A mapping from labels to texts is saved as a list of pairs, since labels would lose their types as JSON keys."""


@dataclass(frozen=True)
class TaskSpec:
    """A spec is a task without its examples: the keywords of `fit`, which describes them.

    An option that is None is taken from a saved task, or else has its default.
    """

    kind: Kind | None = None
    instruction: str | None = None
    template: str | None = None
    label_names: TextByLabel = None
    list_labels: bool | None = None
    descriptions: TextByLabel = None
    schema: Annotated[Any, AfterValidator(TypeAdapter(dict[str, Any] | None).validate_python)] = None
    label_order: Sequence[SavedLabel] | None = None
    classes: Sequence[SavedLabel] | None = None
    """The classes are no keyword of `fit`. `Task.parse` finds them."""
    columns: Sequence[str] | None = None
    """The text columns have these titles in the user's files."""
    levels: Sequence[str] | None = None
    """If the classes are paths in a tree, its levels have these names, from the top. They come from the labels."""

    def given(self) -> dict[str, Any]:
        """Return the options that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}
