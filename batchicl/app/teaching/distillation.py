"""Distillation in rounds: the LM answers the texts that the student is least sure of, until agreement levels off."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchicl.app.teaching.fitting import StudentFitter
from batchicl.app.teaching.labelled_texts import LabelledTexts
from batchicl.app.teaching.lm_teacher import LMTeacher, agrees
from batchicl.app.teaching.notes import with_notes
from batchicl.app.teaching.regression import TrainingRows
from batchicl.app.teaching.student import Student
from batchicl.app.teaching.student_predictor import StudentPredictor
from batchicl.app.teaching.teacher_rows import answer_rows, example_rows, record_of
from batchicl.prediction.model import Texts
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.prediction.splitting import Splitter
from batchicl.task.template import Fields
from batchicl.task.unlabelled import sample_of
from batchicl.utils.hashing import row_digest

if TYPE_CHECKING:
    from batchicl.lm_model import LMModel

# These constants are rough choices, not tuned. docs/results.md has the figures of the students that they give.

# By default the LM gives at most this many answers. A caller may choose another number within the two bounds.
ANSWERS = 1_500
MIN_ANSWERS = 20
MAX_ANSWERS = 10_000
# The texts to ask about are chosen from a sample of this size.
POOL_TEXTS = 20_000
# In each round the student reads this many characters of that sample, to find the texts that it is unsure of.
POOL_CHARACTERS = 20_000_000
# This share of the answers is held out to measure the agreement. Where that gives fewer than `USUAL_HELD_OUT` texts, up
# to a quarter of the answers are held out.
HELD_OUT_SHARE = 0.1
USUAL_HELD_OUT = 100
# A round asks for this share of the answers, and for at least so many. Half of a round is drawn at random.
ROUND_SHARE = 0.15
MIN_ROUND_TEXTS = 100
# The rounds stop once the agreement is this high.
ENOUGH_AGREEMENT = 0.99
# They also stop once a round has brought the student's probabilities less than this much closer to the teacher's.
MIN_GAIN = 0.003
# An encoder is about a hundred times as slow as the tables. So it is tried only under this agreement, and from this
# many answers on.
FAR_BEHIND = 0.95
ENCODER_ANSWERS = 500
# The encoder labels the rest of the pool for the tables, up to this many characters, which bounds its time.
ENCODER_CHARACTERS = 3_000_000
# This many further rows teach neither part of the student, and show which texts need the encoder.
SPARE_ROWS = 700


def check_answers(answers: int) -> None:
    """Refuse a number of LM answers that is out of bounds."""
    if not MIN_ANSWERS <= answers <= MAX_ANSWERS:
        raise ValueError(
            f"A student learns from {MIN_ANSWERS} to {MAX_ANSWERS:,} of the LM's answers, not {answers:,}."
        )


def sample_for_pool(texts: Iterable[Fields]) -> list[Fields]:
    """Return a bounded sample of texts that differ in more than case and spacing, in random order.

    Texts without numbers are drawn as `sample_unlabelled` draws them, so a fit on the same file has read the first.
    """
    return sample_of(texts, POOL_TEXTS, key=lambda text: tuple(" ".join(value.casefold().split()) for value in text))


def pool_of(texts: Iterable[Fields]) -> list[Fields]:
    """Return the bounded sample of distinct texts from which the LM's questions are chosen."""
    sample = sample_for_pool(texts)
    if len(sample) < MIN_ANSWERS:
        raise ValueError(f"Distilling needs at least {MIN_ANSWERS} distinct texts, and works best with thousands.")
    return sample


def teach_student(
    model: "LMModel",
    texts: Texts,
    answers: int = ANSWERS,
    fine_tune: bool = True,
    labelled: LabelledTexts | None = None,
    frees_lm: bool = False,
) -> Student:
    """Teach a student on a sample of the texts, and on a few `labelled` ones. `AutoBatchICL.distill` has the rest."""
    teacher = LMTeacher(model)
    predictor = teacher.predictor
    student = distill(teacher, pool_of(askable(predictor, texts)), answers, fine_tune, labelled, frees_lm)
    return Student(with_notes(student, predictor, labelled))


def askable(teacher: Predictor, texts: Texts) -> list[Fields]:
    """Return a caller's texts as they are shown, without the calibration rows.

    Those must stay new to the student, since its own threshold is set on them.
    """
    task = teacher.task
    calibration_rows = teacher.calibration.rows if teacher.calibration else ()
    held_back = {row_digest(task.shown(row.text)) for row in calibration_rows}
    shown = map(task.shown, task.read_texts(texts))
    return [text for text in shown if not (held_back and row_digest(text) in held_back)]


def distill(
    teacher: LMTeacher,
    pool: Sequence[Fields],
    answers: int = ANSWERS,
    fine_tune: bool = True,
    labelled: LabelledTexts | None = None,
    frees_lm: bool = False,
) -> StudentPredictor:
    """Teach a student with at most so many of the LM's `answers`, on a `pool` of texts that are in random order.

    A caller that has no further use for the teacher sets `frees_lm`, and the LM then makes room for the encoder.
    """
    check_answers(answers)
    model = teacher.predictor
    pool = new_texts(pool, model, labelled)
    answers = min(answers, len(pool))
    if answers < MIN_ANSWERS:
        raise ValueError(f"Distilling needs at least {MIN_ANSWERS} texts beside the examples and calibration rows.")

    # The held-out and spare texts are never taught. The LM is not asked about the spare ones, so they come from the end
    # of the pool, and leave it the start, which a fit on the same file has read already.
    held_out = pool[: count_held_out(answers)]
    teachable = pool[len(held_out) : max(answers, len(pool) - SPARE_ROWS)]
    spare = held_out + pool[len(held_out) + len(teachable) :]

    # The encoder is loaded before the long work, so that a failure to load it shows at once.
    may_fine_tune = fine_tune and answers > ENCODER_ANSWERS and teacher.model.has_default_encoder
    encoder = teacher.model.sentence_encoder(pool) if may_fine_tune else None
    passages = PassageSelector([], Splitter.like(pool))
    fitter = StudentFitter(teacher.model, model.task, record_of(model), passages)
    from_labels = labelled.training_rows(passages) if labelled else None
    known = example_rows(model, labelled)
    if from_labels:
        known = known.followed_by(from_labels)
    truth = teacher(held_out)

    def rows_with(taught: list[Fields]) -> TrainingRows:
        return answer_rows(teacher, taught, passages).followed_by(known)

    def judge(student: StudentPredictor) -> Judged:
        guesses = student.predict(held_out)
        return Judged(student, float(agrees(guesses, truth).mean()), _distance(guesses, truth))

    def learn(taught: list[Fields]) -> Judged:
        return judge(fitter.fit_linear(rows_with(taught)))

    best, taught, untaught = teach_in_rounds(learn, teachable, answers - len(held_out), size_of_round(answers))
    if encoder and best.agreement < FAR_BEHIND and len(taught) >= ENCODER_ANSWERS:
        rows = rows_with(taught)
        if frees_lm:
            teacher.model.free_lm()
        others = untaught[: _count_within(untaught, ENCODER_CHARACTERS)]
        tuned = judge(fitter.with_encoder(best.student, rows, others, spare, encoder.parts()))
        if tuned.distance < best.distance:
            best = tuned

    student = best.student
    student.record = student.record.with_changes(
        agreement=best.agreement,
        held_out=len(held_out),
        teacher_answers=len(held_out) + len(taught),
        labelled_texts=len(from_labels.texts) if from_labels else 0,
    )
    student.progress = model.progress
    return student.with_calibration(model.calibration and model.calibration.without_threshold())


class Judged(NamedTuple):
    """A student, with the share of held-out texts that it answers as it should, and its distance from those answers."""

    student: StudentPredictor
    agreement: float
    distance: float


def count_held_out(rows: int) -> int:
    """Return how many of so many answers or labels are held out."""
    return max(round(HELD_OUT_SHARE * rows), min(rows // 4, USUAL_HELD_OUT))


def size_of_round(answers: int) -> int:
    """Return how many texts a round asks about, out of so many in all."""
    return max(round(ROUND_SHARE * answers), MIN_ROUND_TEXTS)


def new_texts(pool: Sequence[Fields], teacher: Predictor, labelled: LabelledTexts | None) -> list[Fields]:
    """Return one copy of each text in the pool that is no example, no calibration row, and not `labelled`."""
    taken = set(map(row_digest, teacher.task.texts))
    if teacher.calibration:
        taken.update(row_digest(row.text) for row in teacher.calibration.rows)
    if labelled:
        pool = list(compress(pool, ~labelled.has(pool)))
    # Copies that differ in case or spacing would flatter the held-out rows.
    by_digest = {row_digest(text): text for text in pool}
    return [text for digest, text in by_digest.items() if digest not in taken]


def teach_in_rounds(
    learn: Callable[[list[Fields]], Judged],
    untaught: list[Fields],
    budget: int,
    round_size: int,
    start: Judged | None = None,
) -> tuple[Judged, list[Fields], list[Fields]]:
    """Teach at most `budget` texts. Return the last round's student, the texts that were taught, and the others.

    `learn` fits a student to the LM's answers for some texts, and judges it. `start` is a student that needed none.
    """
    taught: list[Fields] = []
    last = start
    while len(taught) < budget:
        count = min(round_size, budget - len(taught))
        places = _choose_round(last.student if last else None, untaught, count)
        chosen = dict.fromkeys(untaught[at] for at in places)
        taught = [*taught, *chosen]
        untaught = [text for text in untaught if text not in chosen]
        judged = learn(taught)
        if judged.agreement >= ENOUGH_AGREEMENT or (last and judged.distance > last.distance - MIN_GAIN):
            break
        last = judged
    return judged, taught, untaught


def _choose_round(student: StudentPredictor | None, texts: list[Fields], count: int) -> list[int]:
    """Return the indices of the texts to ask about: half at random, and half where the student is least sure.

    The `texts` are in random order, so their start is a random sample. With no student yet, all are drawn at random.
    """
    if student is None:
        return list(range(count))
    random_count = count // 2
    end = max(_count_within(texts, POOL_CHARACTERS), count)
    margins = student.predict(texts[random_count:end]).margins
    least_sure = np.argsort(margins, kind="stable")[: count - random_count] + random_count
    return [*range(random_count), *least_sure.tolist()]


def _count_within(texts: Sequence[Fields], characters: int) -> int:
    """Return how many of the first texts have fewer than so many characters in all."""
    return int(np.searchsorted(np.cumsum([sum(map(len, text)) for text in texts]), characters))


def _distance(first: Predictions, second: Predictions) -> float:
    """Return the mean total variation distance, which on a few hundred rows is far steadier than the agreement."""
    return float(np.nanmean(np.abs(first.probabilities - second.probabilities).sum(1)) / 2)
