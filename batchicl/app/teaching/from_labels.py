"""Teaching a student from labelled texts. Held-out labels judge it, and judge whether any LM's answers help it."""

import os
from collections.abc import Sequence
from typing import Literal

import numpy as np

from batchicl.app.teaching import distillation
from batchicl.app.teaching.distillation import Judged
from batchicl.app.teaching.fitting import StudentFitter
from batchicl.app.teaching.labelled_texts import MIN_ROWS, LabelledTexts, check_enough
from batchicl.app.teaching.lm_teacher import LMTeacher
from batchicl.app.teaching.notes import with_notes
from batchicl.app.teaching.regression import NEGLIGIBLE_SHARE, TrainingRows, shares_of
from batchicl.app.teaching.student import Student
from batchicl.app.teaching.student_predictor import StudentPredictor
from batchicl.app.teaching.teacher_rows import answer_rows, example_rows, record_of
from batchicl.lm_model import LMModel
from batchicl.prediction.model import Texts
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.splitting import Splitter
from batchicl.saved.schema import StudentRecord
from batchicl.task.inputs import WrongTypeError
from batchicl.task.template import Fields

# These constants are rough choices, not tuned.

# At most this many labels are held out, which gives an accuracy to about two points.
MAX_HELD_OUT = 2_000
# Beside an LM, the labels judge the student from this many on. Fewer would spare too few to tell two students apart.
JUDGING_LABELS = 400
# The encoder learns from at most this many rows, which bounds its time.
MAX_ENCODER_ROWS = 10_000


def load_base_model(base_model: object, fine_tune: bool, progress: bool) -> LMModel:
    """Return the LM that lends a student its tokens, which is loaded unless it is a model already."""
    if isinstance(base_model, LMModel):
        return base_model
    if not isinstance(base_model, str | os.PathLike):
        raise WrongTypeError(f"base_model is a name, a folder or an AutoBatchICL, not a {type(base_model).__name__}.")
    encoder: Literal[False] | None = None if fine_tune else False
    return LMModel.from_pretrained(base_model, encoder=encoder, saved_examples=False, progress=progress)


def teach_with_labels(
    model: LMModel, labelled: LabelledTexts, texts: Texts, answers: int, fine_tune: bool = True, frees_lm: bool = False
) -> Student:
    """Teach a student from `labelled` texts, from a fitted model's examples, and from its answers for other `texts`."""
    distillation.check_answers(answers)
    teacher = LMTeacher(model)
    predictor = teacher.predictor
    task = predictor.task
    # A person's example keeps its own label, and the calibration rows must stay new to the student.
    settled = [text for text, origin in zip(task.texts, task.origins, strict=True) if not origin.is_taught]
    calibration = predictor.calibration
    labelled = labelled.without([*settled, *(row.text for row in (calibration.rows if calibration else ()))])

    sample = distillation.sample_for_pool(distillation.askable(predictor, texts))
    pool = distillation.new_texts(sample, predictor, labelled)
    labels_needed = JUDGING_LABELS if len(pool) >= distillation.MIN_ANSWERS else MIN_ROWS
    if labelled.distinct < labels_needed:
        few_labels = labelled if labelled.texts else None
        return distillation.teach_student(model, sample, answers, fine_tune, few_labels, frees_lm)
    student = learn_labels(model, labelled, fine_tune, teacher, pool, answers, frees_lm)
    return Student(student.with_calibration(calibration and calibration.without_threshold()))


def learn_labels(
    model: LMModel,
    labelled: LabelledTexts,
    fine_tune: bool = True,
    teacher: LMTeacher | None = None,
    pool: Sequence[Fields] = (),
    answers: int = 0,
    frees_lm: bool = False,
) -> StudentPredictor:
    """Teach a student from the `labelled` texts, with the tokens of the `model`.

    A `teacher` adds its examples, and at most so many `answers` for the `pool` of other texts, if those help. With
    `frees_lm`, the model's LM makes room for the encoder, and cannot be used again.
    """
    passages = PassageSelector([], Splitter.like(labelled.texts))
    rows = labelled.training_rows(passages)
    count = len(rows.texts)
    check_enough(count)  # texts that differ only in their footers have become one
    held_out = rows.take(slice(min(distillation.count_held_out(count), MAX_HELD_OUT)))
    known = rows.take(slice(len(held_out.texts), None))
    if teacher:
        known = example_rows(teacher.predictor, labelled).followed_by(known)

    # The encoder is loaded before the long work, so that a failure to load it shows at once.
    answers = min(answers, len(pool))
    may_fine_tune = fine_tune and count + answers > distillation.ENCODER_ANSWERS and model.has_default_encoder
    encoder = model.sentence_encoder(rows.texts) if may_fine_tune else None
    fitter = StudentFitter(model, labelled.task, _record_for(rows, labelled, teacher), passages)

    def rows_with(taught: list[Fields]) -> TrainingRows:
        return answer_rows(teacher, taught, passages).followed_by(known) if teacher and taught else known

    def learn(taught: list[Fields]) -> Judged:
        return _judge(fitter.fit_linear(rows_with(taught)), held_out)

    best = learn([])
    taught: list[Fields] = []
    if answers and best.agreement < distillation.ENOUGH_AGREEMENT:
        round_size = distillation.size_of_round(answers)
        helped, asked, _ = distillation.teach_in_rounds(learn, list(pool), answers, round_size, start=best)
        if helped.distance < best.distance:
            best, taught = helped, asked
    learned = rows_with(taught)
    if encoder and best.agreement < distillation.FAR_BEHIND:
        if frees_lm:
            model.free_lm()
        encoder_rows = learned.take(slice(MAX_ENCODER_ROWS))
        tuned = _judge(fitter.with_encoder(best.student, encoder_rows, [], held_out.texts, encoder.parts()), held_out)
        if tuned.distance < best.distance:
            best = tuned

    # Now that they have judged the student, the held-out labels teach it too.
    student = best.student
    if len(held_out.texts) > NEGLIGIBLE_SHARE * count:
        student = fitter.with_new_tables(student, learned.followed_by(held_out))
    student.record = student.record.with_changes(
        agreement=best.agreement, held_out=len(held_out.texts), teacher_answers=len(taught)
    )
    student.progress = model.progress
    return with_notes(student, teacher.predictor if teacher else None, labelled)


def _record_for(rows: TrainingRows, labelled: LabelledTexts, teacher: LMTeacher | None) -> StudentRecord:
    """Return the record of a student whose prior is that of the labelled rows. It has no figures yet."""
    record = StudentRecord.blank(len(labelled.task.classes))
    if teacher:
        of_teacher = record_of(teacher.predictor)
        record = record.with_changes(exact_matches=of_teacher.exact_matches, trained_rows=of_teacher.trained_rows)
    if labelled.task.kind.single_label:
        record = record.with_changes(log_prior=np.log(shares_of(rows, multilabel=False)).tolist())
    sizes = rows.probabilities.sum(0, dtype=float).round().astype(int).tolist()
    return record.with_changes(class_sizes=sizes, labelled_texts=len(rows.texts), judged_by_labels=True)


def _judge(student: StudentPredictor, held_out: TrainingRows) -> Judged:
    """Measure a student against held-out labels. Its distance is half the Brier score, which false certainty raises."""
    guesses = student.predict(held_out.texts)
    # Where the copies of a text disagree, an answer is right for the share of them that have it.
    is_right = np.where(guesses.chosen, held_out.probabilities, 1 - held_out.probabilities).min(1)
    is_right[list(guesses.errors)] = 0
    squared_errors = np.square(guesses.probabilities - held_out.probabilities).sum(1)
    return Judged(student, float(is_right.mean(dtype=float)), float(np.nanmean(squared_errors) / 2))
