"""`predict --agreement`: from the flags to a cascade, and what it saved."""

import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batchicl.cli.output import OutputColumns, OutputOptions
from batchicl.cli.traffic import Traffic
from batchicl.format.folder import Found
from batchicl.options import LoadOptions
from batchicl.student import cascade
from batchicl.student.predictor import StudentPredictor
from batchicl.student.student import Student
from batchicl.task.unlabelled import sample_of

# With fewer distinct texts than this, beside the sample, teaching would cost about as much as it saves.
MIN_TEXTS = 600


def hint_for(flags: Namespace) -> str | None:
    if flags.command != "predict" or flags.agreement is not None:
        return None
    return "With --agreement 0.97, a quick student answers the rows that it is sure of."


@dataclass(frozen=True)
class Cascading:
    agreement: float
    traffic: Traffic
    student: StudentPredictor | None
    progress: bool

    @classmethod
    def read(cls, flags: Namespace, inputs: Any) -> "Cascading":
        """Before the LM is loaded."""
        cascade.check_agreement(flags.agreement)
        if given := [name for name in ("explain", "uncertainty", "min_confidence") if getattr(flags, name)]:
            raise ValueError(f"--{given[0].replace('_', '-')} needs the LM for every row. Leave out it or --agreement.")
        if flags.calibration or (inputs.source.calibration() and not flags.no_promise):
            raise ValueError(
                "A promised precision holds for the LM alone. Leave out --agreement, or answer every row with "
                "--no-promise. A student can also keep a promise by itself: see batchicl distill."
            )
        if not flags.student:
            if "TORCHELASTIC_RUN_ID" in os.environ:
                raise ValueError("Under torchrun, first run batchicl distill, and then pass its result as --student.")
            return cls(flags.agreement, inputs.traffic, None, flags.progress)
        options = LoadOptions(cache_dir=flags.cache_dir, local_files_only=flags.local_files_only)
        student, task = StudentPredictor.load(Found.at(flags.student, options)), inputs.task
        if len({(each.kind.name, each.classes, len(each.template.fields)) for each in (student.task, task)}) > 1:
            raise ValueError(f"{flags.student} was taught another task than that of {flags.model}.")
        return cls(flags.agreement, inputs.traffic, student, flags.progress)

    def identity(self) -> Any:
        return [self.agreement, self.student and self.student.identity()]

    def output(self, loaded: Any, predictor: Any, options: OutputOptions) -> OutputColumns:
        from batchicl.student import distillation  # which imports torch

        teacher, size = distillation.teacher_of(loaded.learner, predictor), cascade.sample_size(self.agreement)
        student: Any = self.student
        if student is None:
            pool = sample_of(self.traffic.texts(), distillation.POOL_TEXTS)
            if len(pool) < size + MIN_TEXTS:
                return _Reporting(cascade.Cascade(None, teacher, [], self.agreement), options)
            assert self.traffic.table is not None
            answers = min(distillation.ANSWERS, max(self.traffic.table.count // 4, MIN_TEXTS // 2))
            student = distillation.distill(teacher, loaded.learner, pool, answers)
            if self.progress:
                print(Student(student), file=sys.stderr)
        assert self.traffic.table is not None
        sample = cascade.drawn(self.traffic.texts, size, self.traffic.table.digest)
        return _Reporting(cascade.Cascade(student, teacher, sample, self.agreement), options)


class _Reporting(OutputColumns):
    predictor: cascade.Cascade

    def summary(self, rows: Iterable[list[Any]]) -> str:
        at = [column.name for column in self.columns].index("answered_by")
        counts = Counter(values[at] for values in rows)
        share = counts["lm"] / max(counts["lm"] + counts["student"], 1)
        minutes = counts["student"] * self.predictor.teacher.seconds_per_text / 60
        return f"The LM answered {share:.1%} of them. The student saved about {minutes:,.0f} minutes."
