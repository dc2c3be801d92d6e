"""One module for each kind of task. A new one is listed here and in `options.Kind`."""

from batchicl.task.kinds.base import TaskKind
from batchicl.task.kinds.classification import Classification
from batchicl.task.kinds.generation import Generation
from batchicl.task.kinds.multi_label import MultiLabel
from batchicl.task.kinds.spans import Spans

# Labels of no stated kind are of the first that recognises them.
KINDS: dict[str, TaskKind] = {kind.name: kind for kind in (Spans(), Generation(), MultiLabel(), Classification())}
LABELLING = tuple(sorted(kind.name for kind in KINDS.values() if kind.has_classes))


def kind_named(name: str) -> TaskKind:
    if name not in KINDS:
        raise ValueError(f"kind must be {' or '.join(map(repr, sorted(KINDS)))}, not {name!r}.")
    return KINDS[name]
