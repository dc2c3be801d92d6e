"""The task and the table that a command's flags describe, and the model that they give."""

import warnings
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from batchicl.aggregators.base import check_has_scope, resolve
from batchicl.cli.example_files import as_saved, blaming, task_from_file, with_marks, wording_of
from batchicl.cli.output import OutputOptions
from batchicl.cli.serving.corrections_file import CorrectionsFile, is_corrections_file
from batchicl.cli.traffic import Traffic
from batchicl.data import columns
from batchicl.data.answered import answered_rows
from batchicl.data.labelled import labelled_rows
from batchicl.data.reading import read_labelled
from batchicl.data.spans import span_rows
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.calibration import HOW_TO_CALIBRATE, CalibrationSet
from batchicl.saved.source import Source
from batchicl.task.inputs import listed
from batchicl.task.kinds import KINDS
from batchicl.task.limits import check_size
from batchicl.task.spelling import check_new_labels, shortened
from batchicl.task.structured import as_answer, as_objects, typed_fields
from batchicl.task.task import Task


@dataclass(frozen=True)
class Inputs:
    source: Source
    traffic: Traffic

    @property
    def task(self) -> Task:
        return self.traffic.task

    @property
    def summary(self) -> str:
        classes, reading = self.task.classes, self.traffic.reading
        learned = f"{len(classes)} {'labels' if self.task.kind.multilabel else 'classes'} ({listed(classes, 6)})"
        if not classes:
            sample = shortened(self.task.answers[0])
            form = f", as JSON with the fields {listed(typed_fields(self.task.schema), 12)}" if self.task.schema else ""
            if copied := self.task.copied_fields:
                form += f", of which {listed([field.name for field in copied.fields], 12)} are copied from the text"
            return f"Learned from {len(self.task)} examples, with answers such as {sample!r}{form}.{reading}"
        others = " and some unlabelled texts" * bool(self.task.unlabelled)
        if self.task.kind.has_spans:
            spans = sum(map(len, self.task.spans))
            return f"Learned {learned} from {spans:,} spans in {len(self.task)} examples.{reading}"
        return f"Learned {learned} from {len(self.task)} examples{others}.{reading}"

    @classmethod
    def read(cls, flags: Namespace, source: Source) -> "Inputs":
        name = source.saved_task.kind if source.saved_task else ""
        methods = {kind.method for kind in KINDS.values()}
        method = (
            flags.command
            if flags.command in methods
            else KINDS[flags.kind or name].method
            if flags.kind or name in KINDS
            else None
        )
        if name in KINDS and KINDS[name].method != method:
            remedy = "or give it another task with --no-saved-wording and --examples"
            raise ValueError(f"{flags.model} is saved for {name}. Use batchicl {KINDS[name].method}, {remedy}.")
        saved = source.task() if flags.add or not flags.examples else None
        if flags.add and not (saved and flags.examples):
            raise ValueError("--add needs --examples, and a --model that was saved with its own.")
        task, titles = (
            task_from_file(flags, source.saved_task, method)
            if flags.examples and not flags.add
            else _without_file(flags, source, saved)
        )
        task = _with_added(flags, task) if flags.add else task
        if method not in (None, task.kind.method):
            raise ValueError(f"{flags.model} is saved for {task.kind}. Use batchicl {task.kind.method}.")
        traffic = Traffic.read(flags, task, titles, source.training().rows)
        if source.calibration() and not (traffic.calibration or flags.no_promise):
            _check_same_question(traffic.task, saved or source.task(), flags.model)
        return cls(source, traffic)

    def check(self, flags: Namespace, options: OutputOptions) -> None:
        """Before the LM is loaded."""
        saved = self.source.aggregator() if flags.aggregator == "auto" else None
        options.check(
            self.task, partial(check_has_scope, resolve(saved or flags.aggregator, self.task.kind, self.task.extras))
        )

    def load(self, flags: Namespace, **options: Any) -> "Loaded":
        source = replace(self.source, options=replace(self.source.options, **options))
        learner = Learner.load(source, flags.aggregator)
        task = source.on_lm(self.task, learner.engine.backbone, flags.aggregator)
        calibration = self.traffic.calibration or (None if flags.no_promise else learner.calibration_for(task))
        if calibration and not calibration.threshold:
            calibration.usable(task, learner.training.rows)  # which refuses before the examples are read
        return Loaded(learner, task, calibration, is_saved=flags.add or not flags.examples)


class Loaded(NamedTuple):
    """An LM with its task, which is not fitted yet."""

    learner: Learner
    task: Task
    calibration: CalibrationSet | None
    is_saved: bool
    saved_labels: None = None
    """They are those of the task's examples."""

    def identity(self) -> dict[str, Any]:
        return self.learner.identity(self.task) | {"the saved choices": self.learner.saved_choices}

    def check(self, task: Task) -> None:
        """Refuses corrections that could not be served."""
        check_size(len(task), len(task.classes))
        self.learner.bind(task, False, resolve(self.learner.aggregator, task.kind).reads_whole_texts)  # if too long
        if self.calibration:
            self.calibration.usable(task, self.learner.training.rows)

    def with_task(self, task: Task) -> "Loaded":
        return self._replace(task=task, calibration=self.calibration and self.calibration.without_threshold())

    def refit(self, task: Task, earlier: Any) -> LMPredictor:
        calibration = earlier.calibration and earlier.calibration.without_threshold()
        return self.learner.calibrated(self.learner.fit(task, earlier.aggregator, earlier), calibration)

    def fit(self) -> LMPredictor:
        learner = self.learner
        return learner.calibrated(
            learner.fit_saved(self.task) if self.is_saved else learner.fit(self.task), self.calibration
        )


def _with_added(flags: Namespace, task: Task) -> Task:
    if is_corrections_file(Path(flags.examples)):
        return CorrectionsFile(Path(flags.examples), task).read()
    fields = list(task.template.fields)
    table = read_labelled(
        flags.examples, columns.likely_header(flags.text_column or fields, flags.label_column), flags.encoding
    )
    if task.kind.has_spans:
        found, (texts, labels, numbers) = span_rows(table, flags.text_column, flags.label_column)
    else:
        _, found, label = columns.example_columns(
            table, fields, flags.text_column, flags.label_column, task.kind.generates
        )
        if task.kind.generates:
            texts, labels, numbers = answered_rows(table, found, label, task.schema)
            labels = list(map(as_answer, as_objects(labels))) if task.schema else labels
        else:
            texts, labels, numbers = labelled_rows(
                table, found, label, separator=flags.label_separator, lists=task.kind.multilabel
            )
            labels = as_saved(labels, list(task.classes))
    with blaming(table.name, table.unit, numbers):
        return with_marks(task.corrected(texts, labels, flags.new_class), table, found)


def _check_same_question(task: Task, saved: Task | None, name: str) -> None:
    """Under another instruction or other classes, the labels of the saved calibration rows may mean nothing."""
    if saved is None or not task.is_like(saved):
        raise ValueError(
            f"{name} promises a precision for other classes or another wording, so that promise cannot be kept. "
            f"{HOW_TO_CALIBRATE} To answer every row with no promise, pass --no-promise."
        )


def _without_file(flags: Namespace, source: Source, saved: Task | None) -> tuple[Task, list[str]]:
    """From the saved examples, or from descriptions alone."""
    if saved is not None:
        given = {
            name: value
            for name, value in vars(wording_of(flags, saved.classes, saved.kind.generates)).items()
            if value is not None
        }
        check_new_labels(given.get("descriptions", ()), saved.classes, flags.new_class, "The key of descriptions")
        task = saved.changed(options=replace(saved.options, **given))
    elif flags.descriptions or (source.saved_task and source.saved_task.descriptions):
        options = wording_of(flags, source.saved_task.classes if source.saved_task else ())
        task = Task([], [], options, source.saved_task, warnings.warn)
    else:
        raise ValueError(f"Name a file of labelled rows with --examples, since {flags.model} holds none.")
    check_size(len(task), len(task.classes) if flags.descriptions else 0)
    return task, list(task.template.fields)
