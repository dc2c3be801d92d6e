"""One module for each kind of task. A new one is listed here and in `protocol.Kind`."""

from batchicl.protocol import Kind
from batchicl.task.kinds.base import TaskKind
from batchicl.task.kinds.classification import CLASSIFICATION
from batchicl.task.kinds.generation import GENERATION
from batchicl.task.kinds.multi_label import MULTI_LABEL

KINDS: dict[str, TaskKind] = {"classification": CLASSIFICATION, "multi_label": MULTI_LABEL, "generation": GENERATION}
LABELLING: tuple[Kind, ...] = ("classification", "multi_label")
