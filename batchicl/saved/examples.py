"""Between a task's examples and their file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchicl.format.schema import CalibrationRecord, ExamplesFile, SummaryRecord, TaskRecord
from batchicl.task.kinds import kind_named
from batchicl.task.saved_wording import options_of
from batchicl.task.task import Task
from batchicl.task.unlabelled import UnlabelledSummary

# From this many classes on, format 2 gave its unlabelled texts pseudo-labels.
SELF_TRAINING_CLASSES = 8


def examples_file(task: Task, summarised: bool, calibration: CalibrationRecord | None) -> ExamplesFile:
    """If the unlabelled texts are not `summarised`, the save knows nothing of them."""
    numeric = task.kind.has_classes and all(isinstance(label, np.number | np.bool_) for label in task.classes)
    digest = task.unlabelled_summary.digest if task.unlabelled_summary else task.unlabelled_digest()
    prior = None if task.prior == "unlabelled" and not summarised else task.prior
    texts, off_topic = (
        [dict(zip(task.template.fields, text, strict=True)) for text in part] for part in (task.texts, task.off_topic)
    )
    return ExamplesFile(
        texts=texts,
        off_topic=off_topic,
        labels=task.plain_labels() if task.classes or task.schema is not None else task.answers,
        label_dtype=task.class_array().dtype.name if task.classes and numeric else None,
        prior=list(prior.items()) if isinstance(prior, Mapping) else prior,
        unlabelled_summary=SummaryRecord(digest=digest, wordings=list(task.wordings)) if summarised else None,
        calibration=calibration,
        picked=sorted(task.picked),
    )


def restore_task(record: TaskRecord | None, file: ExamplesFile, summary: UnlabelledSummary | None) -> Task:
    if record is None:
        raise ValueError("there are examples, but no task")
    kind, labels = kind_named(record.kind), file.labels
    if file.label_dtype:
        labels = [np.array(label, file.label_dtype)[()] for label in labels]
    prior: Any = dict(file.prior) if isinstance(file.prior, list) else file.prior
    if file.promise and file.unlabelled and kind.single_label:
        prior = prior or "balanced"  # the default with which format 2 set that threshold
    traffic: dict[str, Any] = {"unlabelled": summary or file.unlabelled, "off_topic": file.off_topic, "prior": prior}
    task = Task(file.texts, list(map(kind.kept_form, labels)), options_of(record), **traffic, new_classes=None)
    task.saved_texts = frozenset(task.texts)
    task.self_training = bool(task.unlabelled) and kind.single_label and len(task.classes) >= SELF_TRAINING_CLASSES
    return task.with_picked(set(file.picked))
