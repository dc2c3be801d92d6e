"""Distillation in rounds: the LM answers the texts that the student is least sure of, until agreement levels off."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from batchicl.app.teaching.cascade import Cascade, drawn, sample_size
from batchicl.app.teaching.fine_tuning import fine_tuned
from batchicl.app.teaching.linear import MAX_CHARACTERS, LinearModel
from batchicl.app.teaching.regression import Regression
from batchicl.app.teaching.student import Student, StudentPredictor, bare_spec, match_key
from batchicl.app.teaching.teacher import Teacher, agrees
from batchicl.prediction.model import Model, Texts
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.prediction.splitting import Splitter
from batchicl.saved.folder import bare_task
from batchicl.saved.schema import StudentRecord
from batchicl.task.kinds import indicator_matrix
from batchicl.task.template import Fields
from batchicl.task.unlabelled import sample_of
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.hashing import digest_of, row_digest
from batchicl.utils.location import ModelRecord, is_hub_name

if TYPE_CHECKING:
    from batchicl.lm_model import LMModel

ANSWERS, MIN_ANSWERS, MAX_ANSWERS = 1_500, 20, 10_000
POOL_TEXTS, POOL_CHARACTERS = 20_000, 20_000_000
# Of the answers: the share that is held out, and the share of a round. Half of a round is drawn at random.
HELD_OUT, ROUND = 0.1, 0.15
# It stops once the agreement is this high, or a round has brought the probabilities less than this much closer.
ENOUGH, MIN_GAIN = 0.99, 0.003
# An encoder is some fifty times as slow as the tables. So it is tried only under this agreement, and from this many
# answers on. It labels more rows for the tables, and then reads only the texts that those are least sure of: so few
# that it would change this share of all answers by reading the others too. That is measured on some spare rows.
FAR_BEHIND, ENCODER_ANSWERS, ENCODER_ROWS, TIER_LOSS, SPARE_ROWS = 0.95, 500, 4_000, 0.015, 700
ENCODER_SHARE = 0.5
# With fewer distinct texts than this, beside a cascade's sample, teaching would cost about as much as it saves.
MIN_CASCADE_TEXTS = 600


def check_answers(answers: int) -> None:
    if not MIN_ANSWERS <= answers <= MAX_ANSWERS:
        raise ValueError(
            f"A student learns from {MIN_ANSWERS} to {MAX_ANSWERS:,} of the LM's answers, not {answers:,}."
        )


def pool_of(texts: Iterable[Fields]) -> list[Fields]:
    """The bounded sample that is chosen from."""
    sample = sample_of(texts, POOL_TEXTS)
    if len(sample) < MIN_ANSWERS:
        raise ValueError(f"Distilling needs at least {MIN_ANSWERS} distinct texts, and works best with thousands.")
    return sample


def teach_student(model: "LMModel", texts: Texts, answers: int = ANSWERS, fine_tune: bool = True) -> Student:
    """Teach a student on a sample of the texts. `AutoBatchICL.distill` describes the arguments."""
    teacher = Teacher(model)
    predictor = teacher.predictor
    task = predictor.task
    # The calibration rows must stay new to the student, since its own threshold is set on them.
    calibration_rows = predictor.calibration.rows if predictor.calibration else ()
    held_back = {row_digest(task.shown(row.text)) for row in calibration_rows}
    shown = map(task.shown, task.read_texts(texts))
    pool = pool_of([text for text in shown if not (held_back and row_digest(text) in held_back)])
    return Student(distill(teacher, pool, answers, fine_tune).with_notes_from(predictor))


def cascade_model(
    model: "LMModel", rows: Callable[[], Iterable[Fields]], agreement: float, student: Student | None = None
) -> Model:
    """Return a model for a file's `rows`, in which a student answers where it is sure, and the LM elsewhere.

    If no `student` is given, one is taught on those rows.
    """
    teacher = Teacher(model)
    shown = teacher.predictor.task.shown
    given = student.predictor_ if student else None
    return Model(build_cascade(teacher, lambda: map(shown, rows()), agreement, given))


def build_cascade(
    teacher: Teacher, rows: Callable[[], Iterable[Fields]], agreement: float, student: StudentPredictor | None
) -> Cascade:
    size = sample_size(agreement)
    if student is None:
        pool = sample_of(rows(), POOL_TEXTS)
        if len(pool) < size + MIN_CASCADE_TEXTS:
            return Cascade(None, teacher, [], agreement)
        student = distill(teacher, pool, min(ANSWERS, max(sum(1 for _ in rows()) // 4, MIN_CASCADE_TEXTS // 2)))
    return Cascade(student, teacher, drawn(rows, size, digest_of(teacher.predictor.task.identity())), agreement)


def distill(
    teacher: Teacher, pool: Sequence[Fields], answers: int = ANSWERS, fine_tune: bool = True
) -> StudentPredictor:
    check_answers(answers)
    model = teacher.predictor
    calibration = teacher.predictor.calibration
    taken = {
        *map(row_digest, model.task.texts),
        *(row_digest(row.text) for row in (calibration.rows if calibration else ())),
    }
    # Copies that differ in case or spacing would flatter the held-out rows.
    pool = list({key: text for text in pool if (key := row_digest(text)) not in taken}.values())
    answers = min(answers, len(pool))
    held = max(round(HELD_OUT * answers), min(answers // 4, 100))
    if answers < MIN_ANSWERS:
        raise ValueError(f"Distilling needs at least {MIN_ANSWERS} texts beside the examples and calibration rows.")
    held_out = pool[:held]
    spare = pool[: held + min(SPARE_ROWS, len(pool) - answers)]
    rest = pool[len(spare) :]
    size = max(round(ROUND * answers), 100)
    is_tunable = fine_tune and answers > ENCODER_ANSWERS and teacher.model.has_default_encoder
    start = teacher.model.sentence_encoder(pool) if is_tunable else None  # before long work
    fit = _Fitting(teacher, pool)
    truth = teacher(held_out)
    taught = list[Fields]()
    student = None
    closest = np.inf
    while left := answers - held - len(taught):
        chosen = dict.fromkeys(rest[at] for at in _next_round(student, rest, min(size, left)))
        taught = [*taught, *chosen]
        rest = [text for text in rest if text not in chosen]
        student = fit(taught)
        guesses = student.predict(held_out)
        agreement = float(agrees(guesses, truth).mean())
        distance = _distance(guesses, truth)
        if agreement >= ENOUGH or distance > closest - MIN_GAIN:
            break
        closest = distance
    assert student is not None
    if start and agreement < FAR_BEHIND and len(taught) >= ENCODER_ANSWERS:
        tuned = fit.with_encoder(student, taught, rest[:ENCODER_ROWS], spare, start.parts())
        if _distance(better := tuned.predict(held_out), truth) < distance:
            student = tuned
            agreement = float(agrees(better, truth).mean())
    figures = {"agreement": agreement, "held_out": held, "teacher_answers": held + len(taught)}
    student.record = student.record.model_copy(update=figures)
    student.progress = model.progress
    return student.with_calibration(calibration and calibration.without_threshold())


def _next_round(student: StudentPredictor | None, texts: list[Fields], count: int) -> list[int]:
    """Indices into the `texts`, which are in random order."""
    if student is None:
        return list(range(count))
    sizes = np.cumsum([sum(map(len, text)) for text in texts])
    judged = texts[count // 2 : max(int(np.searchsorted(sizes, POOL_CHARACTERS)), count)]
    unsure = np.argsort(student.predict(judged).margins, kind="stable")[: count - count // 2]
    return [*range(count // 2), *(unsure + count // 2).tolist()]


def _distance(first: Predictions, second: Predictions) -> float:
    """The mean total variation, which on a few hundred rows is far steadier than the agreement."""
    return float(np.nanmean(np.abs(first.probabilities - second.probabilities).sum(1)) / 2)


class _Fitting:
    def __init__(self, teacher: Teacher, pool: Sequence[Fields]) -> None:
        self.teacher = teacher
        model = teacher.predictor
        self.base_model = teacher.model.base_model
        if not is_hub_name(self.base_model.name):  # a path would tell of the user's machine
            self.base_model = ModelRecord(name="a local folder", revision=None)
        embeddings = teacher.model.token_embeddings()
        tokenizer = embeddings.copy_tokenizer()
        table = embeddings.look_up(np.arange(tokenizer.get_vocab_size()))
        self.regression = Regression(tokenizer, table, model.task.kind.multilabel)
        self.passages = PassageSelector([], Splitter.like(pool))
        self.task = bare_task(bare_spec(model.task))
        self.record = StudentRecord(
            agreement=0,
            held_out=0,
            teacher_answers=0,
            log_prior=model.log_prior.tolist(),
            class_sizes=list(model.task.sizes().values()),
            label_threshold=model.label_threshold,
            usual_lengths=list(self.passages.splitter.usual),
            exact_matches=_exact_matches(model),
            trained_rows=sorted({*map(row_digest, [*model.task.texts, *model.task.off_topic])}),
        )

    def __call__(self, taught: list[Fields]) -> StudentPredictor:
        return StudentPredictor(self.regression.fit(*self._rows(taught)), self.record, self.task, self.base_model)

    def with_encoder(
        self,
        student: StudentPredictor,
        taught: list[Fields],
        others: list[Fields],
        spare: list[Fields],
        start: tuple[Any, Tokenizer],
    ) -> StudentPredictor:
        """The LM teaches an encoder, and that labels the `others` for the tables. The `spare` texts teach neither."""
        texts, probabilities, scope = self._rows(taught)
        try:
            encoder = fine_tuned(
                *start, texts, probabilities, self.task.kind.multilabel, self.teacher.predictor.progress
            )
        except Exception as error:  # whatever the exporter raises, the finished student must not be lost
            warnings.warn(f"The student stays linear, since fine-tuning failed: {error!r:.200}", stacklevel=2)
            return student

        def join(tables: LinearModel, margin: float | None) -> StudentPredictor:
            record = self.record.model_copy(update={"encoder_share": ENCODER_SHARE, "encoder_margin": margin})
            return StudentPredictor(tables, record, self.task, self.base_model, encoder)

        both = join(student.model, None)
        others = both.deciding_parts([text for text in others if sum(map(len, text)) <= MAX_CHARACTERS])
        said = both.predict(others, scope=True)
        assert said.scope is not None
        tables = self.regression.fit(
            [*texts, *others], np.concatenate([probabilities, said.probabilities]), np.append(scope, said.scope)
        )
        quick, slow = (join(tables, margin).predict(spare) for margin in (0, None))
        changed = np.sort(np.nan_to_num(quick.margins[~agrees(quick, slow)]))[::-1]
        return join(tables, float(np.append(changed, 0)[min(int(TIER_LOSS * len(spare)), len(changed))]) + 1e-3)

    def _rows(self, taught: list[Fields]) -> tuple[list[Fields], np.ndarray, np.ndarray]:
        """Texts, probabilities and scopes, of the teacher's answers and the user's examples."""
        support = self.teacher.predictor.support
        table = self.teacher(taught)
        assert table.scope is not None
        read = np.flatnonzero(~np.isnan(table.scope))
        order = support.content_order()
        off_topic = support.off_topic
        labels = indicator_matrix([support.members[at] for at in order], range(len(support.classes)))
        texts = [*(self._message(taught[at]) for at in read), *(support.texts[at] for at in order), *off_topic]
        even = np.full((len(off_topic), labels.shape[1]), 1 / labels.shape[1])
        probabilities = np.concatenate([table.probabilities[read], labels, even])
        scope = np.concatenate([table.scope[read], np.ones(len(labels)), np.zeros(len(off_topic))])
        return texts, probabilities, scope

    def _message(self, text: Fields) -> Fields:
        """Without its greeting and footer, as the student will read it."""
        has_lines = any("\n" in value for value in text) and not self.passages.splitter.is_long(text)
        return self.passages.best([text], self.teacher.predictor.score, FeatureCache())[0] if has_lines else text


def _exact_matches(model: Predictor) -> dict[str, tuple[int, ...]]:
    labels_of = defaultdict(set)
    for texts in (model.task.texts, model.support.texts):  # with and without the sentences that all share
        for text, labels in zip(texts, model.task.members, strict=False):
            labels_of[match_key(text)].add(labels)
    return {key: labels.pop() for key, labels in sorted(labels_of.items()) if len(labels) == 1}
