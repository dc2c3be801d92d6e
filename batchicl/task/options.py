"""How a task is worded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["classification", "multi_label", "generation", "spans"]


@dataclass(frozen=True)
class TaskOptions:
    """The keyword arguments of `fit`. None leaves one to a saved task, or else to its default."""

    kind: Kind | None = None
    instruction: str | None = None
    template: str | None = None
    label_names: Mapping[Any, str] | None = None
    list_labels: bool | None = None
    descriptions: Mapping[Any, str] | None = None
    schema: Any = None
    label_order: Sequence[Any] | None = None
