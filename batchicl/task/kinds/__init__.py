"""One module for each kind of task. A new one is listed here and in `protocol.Kind`."""

from batchicl.task.kinds.base import TaskKind
from batchicl.task.kinds.classification import CLASSIFICATION
from batchicl.task.kinds.generation import GENERATION

KINDS: dict[str, TaskKind] = {"classification": CLASSIFICATION, "generation": GENERATION}
