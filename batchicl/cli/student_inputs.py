"""`Inputs` and `Loaded`, where --model is a student. Nothing here imports torch."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from batchicl.cli.output import OutputOptions
from batchicl.cli.traffic import Traffic
from batchicl.format.folder import Found
from batchicl.prediction.calibration import CalibrationSet
from batchicl.student.predictor import StudentPredictor
from batchicl.task.inputs import listed
from batchicl.task.task import Task
from batchicl.task.template import Fields

_FOR_AN_LM = (
    *("examples", "instruction", "template", "descriptions", "list_labels", "label_order", "off_topic", "encoder"),
    *("explain", "uncertainty", "agreement"),
)


@dataclass(frozen=True)
class StudentInputs:
    student: StudentPredictor
    traffic: Traffic

    @classmethod
    def read(cls, flags: Namespace, found: Found) -> "StudentInputs":
        if given := [name for name in _FOR_AN_LM if getattr(flags, name, None) not in (None, False)]:
            raise ValueError(
                f"{flags.model} is a student, and --{given[0].replace('_', '-')} needs its teacher as --model."
            )
        student = StudentPredictor.load(found)
        traffic = Traffic.read(flags, student.task, list(student.task.template.fields), student.trained_rows)
        if flags.unlabelled and not flags.prior and traffic.task.kind.single_label:
            traffic = traffic._replace(task=traffic.task.with_prior("unlabelled"))
        return cls(student, traffic)

    @property
    def task(self) -> Task:
        return self.traffic.task

    @property
    def summary(self) -> str:
        classes, agreement = self.task.classes, self.student.record.agreement
        return f"A student for {listed(classes, 6)}, which agreed with its LM on {agreement:.0%}.{self.traffic.reading}"

    def check(self, flags: Namespace, options: OutputOptions) -> None:
        options.check(self.task, lambda flag: None)

    def load(self, flags: Namespace, **options: Any) -> "LoadedStudent":
        student = self.student.with_task(self.task)
        calibration = None if flags.no_promise else self.traffic.calibration or student.calibration
        return LoadedStudent(student.with_calibration(calibration, student.trained_rows))


@dataclass(frozen=True)
class LoadedStudent:
    student: StudentPredictor

    @property
    def task(self) -> Task:
        return self.student.task

    @property
    def calibration(self) -> CalibrationSet | None:
        return self.student.calibration

    def identity(self) -> dict[str, Any]:
        return self.student.identity()

    def saved_labels(self, text: Fields) -> Any:
        return self.student.saved_labels(text)

    def check(self, task: Task) -> None:
        self.student.check(task)

    def with_task(self, task: Task) -> "LoadedStudent":
        return LoadedStudent(self.student.with_task(task))

    def refit(self, task: Task, earlier: Any) -> StudentPredictor:
        return self.student.with_task(task)

    def fit(self) -> StudentPredictor:
        return self.student
