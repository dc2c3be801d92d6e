"""The files that a command's flags name, and the model that they give. torch is imported only for one with an LM."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchicl.app.answering.columns import OutputOptions
from batchicl.app.cli.flags import load_options, model_options
from batchicl.app.cli.reading_task import read_calibration_file, read_task
from batchicl.app.cli.reading_texts import read_input, stream_texts, with_domain, with_texts_of_file
from batchicl.app.cli.renaming import rename_classes
from batchicl.app.teaching.student import Student
from batchicl.data.table import Table
from batchicl.options import DEFAULT_MODEL, LoadOptions
from batchicl.prediction.calibration import HOW_TO_CALIBRATE, CalibrationSet
from batchicl.prediction.model import Model
from batchicl.saved.folder import SavedFolder, locate
from batchicl.task.inputs import format_list
from batchicl.task.levels import SEPARATOR
from batchicl.task.spelling import shorten
from batchicl.task.structured import typed_fields
from batchicl.task.task import Task
from batchicl.task.template import Fields

# The line that announces a model lists this many classes, or this many fields of its answers.
SHOWN_CLASSES = 6
SHOWN_FIELDS = 12
# A student has no LM, so it refuses these flags.
_FOR_AN_LM = (
    "examples",
    "instruction",
    "template",
    "descriptions",
    "list_labels",
    "label_order",
    "rename_class",
    "retire_class",
    "off_topic",
    "encoder",
    "explain",
    "uncertainty",
    "agreement",
)


@dataclass(frozen=True)
class InputFiles:
    """All that a command's flags name, which is read and checked before a model is loaded."""

    flags: Namespace
    saved: SavedFolder | None
    task: Task
    """The task, with any unlabelled texts, off-topic texts and prior."""
    table: Table | None
    """The rows to answer, for a command that has some."""
    columns: list[int]
    """The places of the table's text columns, with one for each of the template's fields."""
    calibration: CalibrationSet | None
    """The rows of --calibration. For a saved model's own rows, see `saved_calibration`."""

    @classmethod
    def read(
        cls, flags: Namespace, method: str | None = None, takes_student: bool = False, learns_from_file: bool = False
    ) -> "InputFiles":
        """Read the files that the flags name. `method` is the one that the command serves, or None for any.

        With `learns_from_file`, the input's texts, or those that the examples were chosen from, become unlabelled
        texts. Only a command that makes a model sets it, so that no row's answer depends on the rows beside it.
        """
        if flags.calibration and flags.no_promise:
            raise ValueError("Pass --calibration or --no-promise, not both.")
        if flags.precision is not None and not flags.calibration:
            raise ValueError("--precision needs labelled rows of real texts, as --calibration FILE.")
        saved = find_saved(flags)
        is_student = bool(saved and saved.is_student)
        if is_student:
            _check_student_flags(flags, takes_student)
        task, saved, renaming = rename_classes(flags, read_task(flags, saved, method), saved)
        table, found = read_input(flags, task) if flags.input else (None, [])
        if learns_from_file and not flags.unlabelled:
            task = with_texts_of_file(task, flags, table, found)
        task = with_domain(task, flags, is_student, table, found)
        calibration = read_calibration_file(flags, task, saved, renaming) if flags.calibration else None
        inputs = cls(flags, saved, task, table, found, calibration)
        if inputs.saved_calibration and saved and saved.task is not None and not task.is_like(saved.task):
            # Under another instruction or other classes, the labels of the saved rows may mean nothing.
            raise ValueError(
                f"{flags.model} guarantees a precision for other classes or another wording, and that guarantee "
                f"cannot be kept. {HOW_TO_CALIBRATE} To answer every row with no guarantee, pass --no-promise. If "
                "classes were only renamed, merged or retired, say so with --rename-class or --retire-class."
            )
        return inputs

    @property
    def is_student(self) -> bool:
        """Whether --model names a student."""
        return bool(self.saved and self.saved.is_student)

    @property
    def saved_calibration(self) -> CalibrationSet | None:
        """The calibration that --model was saved with, unless a flag replaces or drops it."""
        if not self.saved or self.calibration or self.flags.no_promise:
            return None
        return self.saved.calibration()

    def check(self, options: OutputOptions) -> None:
        """Refuse a task or options that the aggregator cannot serve."""
        if self.is_student:
            return options.check(self.task, lambda flag: None)
        from batchicl.lm_model import aggregator_for

        aggregator = aggregator_for(self.task, self.flags.aggregator, self.saved, self.flags.trust_remote_code)
        options.check(self.task, aggregator.check_has_scope)

    def load_model(self, **options: Any) -> Any:
        """Load a `Student`, or an `LMModel` that is not fitted yet, from the very save that gave the task."""
        if self.saved and self.is_student:
            return Student.from_pretrained(self.saved)
        return load_lm_model(self.flags, self.flags.aggregator, self.saved, **options)

    def fit(self, model: Model) -> Any:
        """Fit the model to the task and return it, with any calibration applied and its threshold set."""
        model.fit_task(self.task)
        if self.calibration or self.flags.no_promise:
            model.set_calibration(self.calibration)
        model.predictor_.abstention_threshold()
        return model

    def fit_and_announce(self) -> Any:
        """Load and fit the model, say what it has learned, and return it."""
        model = self.fit(self.load_model())
        self.announce(model)
        return model

    def texts(self) -> Iterator[Fields]:
        """Yield the table's texts, as a predictor reads them."""
        assert self.table is not None
        return stream_texts(self.table, self.columns)

    def announce(self, model: Model) -> None:
        """Print what the fitted model has learned, and its threshold for abstaining if it has one."""
        threshold = model.predictor_.abstention_threshold()
        description = self.describe()
        print(f"{description} {threshold}" if threshold else description, file=sys.stderr)

    def describe(self) -> str:
        """Say what the model learns from, and which columns are read, so that a wrong guess is seen at once."""
        reading = f" Reading {[self.table.columns[at] for at in self.columns]}." if self.table else ""
        student = self.saved.config.student if self.saved else None
        if student:
            classes = format_list(self.task.classes, SHOWN_CLASSES)
            return f"A student for {classes}. {student.describe_figure()}{reading}"
        if self.task.classes:
            return _describe_classes(self.task) + reading
        return _describe_answers(self.task) + reading


def _describe_classes(task: Task) -> str:
    noun = "labels" if task.kind.multilabel else "classes"
    learned = f"{len(task.classes)} {noun} ({format_list(task.classes, SHOWN_CLASSES)})"
    if task.spec.levels:
        learned += f" with the levels {SEPARATOR.join(task.spec.levels)}"
    if task.kind.has_spans:
        spans = sum(map(len, task.spans))
        return f"Learned {learned} from {spans:,} spans in {len(task)} examples."
    others = " and some unlabelled texts" if task.has_unlabelled else ""
    return f"Learned {learned} from {len(task)} examples{others}."


def _describe_answers(task: Task) -> str:
    sentence = f"Learned from {len(task)} examples, with answers such as {shorten(task.answers[0])!r}"
    if task.schema:
        sentence += f", as JSON with the fields {format_list(typed_fields(task.schema), SHOWN_FIELDS)}"
    if task.copied_fields:
        copied = [field.name for field in task.copied_fields.fields]
        sentence += f", of which {format_list(copied, SHOWN_FIELDS)} are copied from the text"
    return f"{sentence}."


def find_saved(flags: Namespace) -> SavedFolder | None:
    """Return the save that --model names, or None if it names a plain LM."""
    return SavedFolder.find(locate(flags.model, LoadOptions(**load_options(flags))))


def find_saved_task(flags: Namespace) -> Task | None:
    """Return the task that --model was saved with, if any, for labels that are to check the model or to add to it."""
    saved = None if flags.model == DEFAULT_MODEL else find_saved(flags)
    return saved.task if saved else None


def load_lm_model(flags: Namespace, aggregator: str = "auto", saved: SavedFolder | None = None, **options: Any) -> Any:
    """Load --model as an `LMModel` that is not fitted. `options` override the flags."""
    from batchicl.lm_model import LMModel

    options = model_options(flags) | options | {"saved_examples": False}
    return LMModel.from_pretrained(saved or flags.model, aggregator, **options)


def load_student(name: str, flags: Namespace) -> Student:
    """Load a student from a folder or the Hub, with the flags' cache settings."""
    return Student.from_pretrained(name, cache_dir=flags.cache_dir, local_files_only=flags.local_files_only)


def _check_student_flags(flags: Namespace, takes_student: bool) -> None:
    if not takes_student:
        raise ValueError(f"{flags.model} is a student, which has no LM. Use it with batchicl predict, score or serve.")
    for name in _FOR_AN_LM:
        if getattr(flags, name, None) not in (None, False):
            raise ValueError(
                f"{flags.model} is a student, and --{name.replace('_', '-')} needs its teacher as --model."
            )
