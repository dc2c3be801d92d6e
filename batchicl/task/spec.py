"""How a task is worded, as the caller gives it and as a save keeps it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PlainSerializer, TypeAdapter

Kind = Literal["classification", "multi_label", "generation", "spans"]


def _scalar(value: Any) -> Any:
    if not isinstance(value, str | int | float | np.generic):
        raise ValueError("not a label")
    return value


SavedLabel = Annotated[Any, AfterValidator(_scalar)]
"""A union of types would convert booleans, enums and NumPy's numbers."""
# In JSON, labels are values in pairs and never keys, so that they keep their types.
_PAIRS = TypeAdapter(list[tuple[SavedLabel | None, str]])
TextByLabel = Annotated[
    Mapping[Any, str] | None,
    BeforeValidator(lambda pairs: dict(_PAIRS.validate_python(pairs))),
    PlainSerializer(lambda texts: list((texts or {}).items())),
]


@dataclass(frozen=True)
class TaskSpec:
    """A task without its examples: the keywords of `fit`. None leaves one to a saved task, or else to its default."""

    kind: Kind | None = None
    instruction: str | None = None
    template: str | None = None
    label_names: TextByLabel = None
    list_labels: bool | None = None
    descriptions: TextByLabel = None
    schema: Annotated[Any, AfterValidator(TypeAdapter(dict[str, Any] | None).validate_python)] = None
    label_order: Sequence[SavedLabel] | None = None
    classes: Sequence[SavedLabel] | None = None
    """Found by `Task.parse`."""
    columns: Sequence[str] | None = None
    """The titles of the text columns in the user's files."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}
