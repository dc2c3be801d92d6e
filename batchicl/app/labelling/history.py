"""The one history of the labelling page. Whatever the user does to a mark, an answer, a class or a topic is a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from batchicl.app.common.class_list import Classes
from batchicl.app.labelling.labels_file import Record

# A text with many spans takes a step for each, so this must hold a few dozen such texts.
MAX_STEPS = 2_000

Mark = dict[str, Any]
"""A mark has a `label`, and the mark of a span also has its `start` and `end`."""
View = Literal["label", "topics"]


@dataclass(frozen=True)
class Desk:
    """All that a step may change, apart from the labels file. Rows are named by the digests of their texts."""

    classes: Classes
    shown: str | None = None
    drafts: Mapping[str, list[Mark]] = field(default_factory=dict)
    """The marks of each row whose marks differ from those in the file."""
    unticked: frozenset[str] = frozenset()
    """The typical rows of topics that are not to get the topic's name."""
    named_topics: frozenset[int] = frozenset()

    def with_draft(self, key: str, marks: list[Mark] | None) -> "Desk":
        """Set a row's draft, or with None drop it."""
        others = {row: draft for row, draft in self.drafts.items() if row != key}
        return replace(self, drafts=others if marks is None else others | {key: marks})


@dataclass(frozen=True)
class Step:
    """One action. The file's part is kept by row, so that undoing it leaves changes from outside alone."""

    number: int
    description: str
    before: Desk
    after: Desk
    rows: Mapping[str, tuple[Record | None, Record | None]]
    """Each row's record before and after."""
    view: View | None
    """Where the page shows what the step did. A rename shows anywhere."""

    def reverse(self) -> "Step":
        """Return the step that takes this one back."""
        rows = {key: (after, before) for key, (before, after) in self.rows.items()}
        return replace(self, before=self.after, after=self.before, rows=rows)


@dataclass
class History:
    """The steps that can be undone and redone.

    A history lasts only as long as the command, since a labels file cannot tell what was done to it last.
    """

    done: list[Step] = field(default_factory=list)
    undone: list[Step] = field(default_factory=list)
    """The undone steps, of which the next to redo comes last."""
    count: int = 0
    """How many steps have been made, whether or not they were undone."""

    def add(self, step: Step) -> None:
        """Record a new step, after which nothing can be redone."""
        self.done = [*self.done[-MAX_STEPS:], step]
        self.undone = []
        self.count = step.number
