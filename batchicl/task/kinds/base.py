"""All that differs between kinds of task, on the way in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from batchicl.task.inputs import Label


class EncodedLabels(NamedTuple):
    of_examples: list[str]
    """As they are written in prompts."""
    classes: tuple[Label, ...] = ()
    wordings: tuple[str, ...] = ()
    members: Sequence[tuple[int, ...]] = ()
    """For each example, the places of its labels among the classes."""


class TaskKind(NamedTuple):
    instruction: str
    answer_title: str
    """In the default template."""
    aggregator: str
    """What "auto" stands for."""
    method: str
    """The one of `AutoBatchICL` that answers."""
    prompt_cost: int
    """How many times the usual memory a prompt takes."""
    read_labels: Callable[[list[Any], Mapping[Any, str], Sequence[Any]], EncodedLabels]
    """From the labels, `label_names`, and the labels that have a description."""
