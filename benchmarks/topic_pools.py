"""The rows from which the benchmarks of summaries draw their files, for one task and one left-out class."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData

SHOTS, MOST_CLASSES = 4, 8
KNOWN_ROWS, NEW_ROWS, FOREIGN_ROWS = 1_000, 80, 50


@dataclass(frozen=True)
class Pool:
    examples: Rows
    known: Rows
    """Rows of the examples' classes."""
    new: Rows
    """Rows of the class that the examples leave out."""
    foreign: dict[str, list[str]]
    """Texts of other tasks, by the task's name."""


def load_task(data: Path, name: str) -> TaskData:
    """Load a task from whichever of the data's folders has it."""
    return TaskData.load(next(data.glob(f"*/{name}/task.json")).parent)


def as_string(text: dict[str, str]) -> str:
    return "\n".join(text.values())


def all_rows(task: TaskData) -> Rows:
    """Give the task's distinct rows, with each text as one string."""
    rows = Rows.join([task.test, task.train])
    label_of = {as_string(text): label for text, label in zip(rows.texts, rows.labels, strict=True)}
    return Rows(list(label_of), list(label_of.values()))


def classes_to_leave_out(task: TaskData) -> list:
    """List the classes that have enough rows, among the task's largest."""
    counts = Counter(all_rows(task).labels).most_common(MOST_CLASSES)
    classes = sorted(label for label, count in counts if count >= NEW_ROWS + SHOTS)
    random.Random(0).shuffle(classes)
    return classes if len(counts) > 2 else []


def make_pool(
    task: TaskData, draw: int | None, others: list[TaskData], known_rows: int, most_classes: int = MOST_CLASSES
) -> Pool:
    """Leave out the class with the number `draw`, or with None no class. A task keeps only its largest classes."""
    rows = all_rows(task)
    left_out = None if draw is None else classes_to_leave_out(task)[draw]
    kept = {label for label, _ in Counter(rows.labels).most_common(most_classes)} - {left_out}
    drawn = task.draw(SHOTS, draw or 0)
    examples = drawn.take(at for at, label in enumerate(drawn.labels) if label in kept)
    taken = set(map(as_string, examples.texts))
    rows = rows.take(at for at, text in enumerate(rows.texts) if text not in taken)
    known = rows.take(at for at, label in enumerate(rows.labels) if label in kept).first(known_rows)
    new = rows.take(at for at, label in enumerate(rows.labels) if label == left_out).first(NEW_ROWS)
    foreign = {other.name: all_rows(other).first(FOREIGN_ROWS).texts for other in others}
    return Pool(examples, known, new, foreign)
