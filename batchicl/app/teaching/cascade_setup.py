"""How a cascade is set up for one file: a student is taught if none is given, and a sample is drawn to test it."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from batchicl.app.teaching.cascade import Cascade, draw_sample, sample_size
from batchicl.app.teaching.distillation import ANSWERS, distill, sample_for_pool
from batchicl.app.teaching.lm_teacher import LMTeacher
from batchicl.app.teaching.student import Student
from batchicl.prediction.model import Model
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of

if TYPE_CHECKING:
    from batchicl.lm_model import LMModel

# With fewer distinct texts than this, beside the cascade's sample, teaching would cost about as much as it saves.
MIN_CASCADE_TEXTS = 600
# To teach a student, the LM answers one in this many of the file's rows, but no fewer than the minimum. Both are rough
# choices.
ROWS_PER_ANSWER = 4
MIN_CASCADE_ANSWERS = 300


def cascade_model(
    model: "LMModel", rows: Callable[[], Iterable[Fields]], agreement: float, student: Student | None = None
) -> Model:
    """Return a model for a file's `rows`, in which a student answers where it is sure, and the LM elsewhere.

    If no `student` is given, one is taught on those rows. In a file that is too small for that, the LM answers all.
    """
    teacher = LMTeacher(model)
    task = teacher.predictor.task

    def texts() -> Iterable[Fields]:
        return map(task.shown, rows())

    size = sample_size(agreement)
    if student:
        predictor = student.predictor_
    else:
        pool = sample_for_pool(texts())
        if len(pool) < size + MIN_CASCADE_TEXTS:
            return Model(Cascade(None, teacher, [], agreement))
        row_count = sum(1 for _ in rows())
        answers = max(row_count // ROWS_PER_ANSWER, MIN_CASCADE_ANSWERS)
        predictor = distill(teacher, pool, min(answers, ANSWERS))
    sample = draw_sample(texts, size, seed=digest_of(task.identity()))
    return Model(Cascade(predictor, teacher, sample, agreement))
