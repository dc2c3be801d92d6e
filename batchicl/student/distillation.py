"""Distillation in rounds: the LM answers the texts that the student is least sure of, until agreement levels off."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from batchicl.format.schema import StudentRecord
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.prediction.splitting import Splitter
from batchicl.student.fine_tuning import fine_tuned
from batchicl.student.predictor import StudentPredictor, bare_record, match_key, task_of
from batchicl.student.regression import Regression
from batchicl.student.teacher import Teacher, agrees
from batchicl.task.kinds.base import indicator_matrix
from batchicl.task.template import Fields
from batchicl.task.unlabelled import sample_of
from batchicl.utils.hashing import row_digest

ANSWERS, MIN_ANSWERS, MAX_ANSWERS = 3_000, 20, 10_000
POOL_TEXTS, POOL_CHARACTERS = 20_000, 20_000_000
# Of the answers: the share that is held out, and the share of a round. Half of a round is drawn at random.
HELD_OUT, ROUND = 0.1, 0.15
# It stops once the agreement is this high, or a round has brought the probabilities less than this much closer.
ENOUGH, MIN_GAIN = 0.99, 0.003
# An encoder is some fifty times as slow as the tables. So it is tried only under this agreement, and from this many
# answers on; and it is kept only if it adds this much.
FAR_BEHIND, ENCODER_ANSWERS, ENCODER_GAIN = 0.9, 500, 0.03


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


def teacher_of(learner: Learner, model: LMPredictor) -> Teacher:
    identity = [learner.identity(model.task, model.aggregator), model.aggregator.choices(model.state)]
    return Teacher(model, identity, learner.engine.disk_cache)


def distill(
    teacher: Teacher, learner: Learner, pool: Sequence[Fields], answers: int = ANSWERS, fine_tune: bool = True
) -> StudentPredictor:
    check_answers(answers)
    model, calibration = teacher.predictor, teacher.predictor.calibration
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
    held_out, rest, size = pool[:held], pool[held:], max(round(ROUND * answers), 100)
    start = learner.default_encoder(pool) if fine_tune and answers > ENCODER_ANSWERS else None  # before long work
    fit, truth, taught = _Fitting(teacher, learner, pool), teacher(held_out), list[Fields]()
    student, closest = None, np.inf
    while left := answers - held - len(taught):
        chosen = dict.fromkeys(rest[at] for at in _next_round(student, rest, min(size, left)))
        taught, rest = [*taught, *chosen], [text for text in rest if text not in chosen]
        student = fit(taught)
        guesses = student.predict(held_out)
        agreement, distance = float(agrees(guesses, truth).mean()), _distance(guesses, truth)
        if agreement >= ENOUGH or distance > closest - MIN_GAIN:
            break
        closest = distance
    assert student is not None
    if start and agreement < FAR_BEHIND and len(taught) >= ENCODER_ANSWERS:
        options = [(each, each.predict(held_out)) for each in fit.with_encoder(student, taught, start.parts())]
        tuned, guesses = min(options, key=lambda option: _distance(option[1], truth))
        if (better := float(agrees(guesses, truth).mean())) >= agreement + ENCODER_GAIN:
            student, agreement = tuned, better
    figures = {"agreement": agreement, "held_out": held, "teacher_answers": held + len(taught)}
    student.record, student.progress = student.record.model_copy(update=figures), model.progress
    return student.with_calibration(calibration and calibration.without_threshold(), student.trained_rows)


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
    def __init__(self, teacher: Teacher, learner: Learner, pool: Sequence[Fields]) -> None:
        self.teacher, self.base_model, model = teacher, learner.base_model(), teacher.predictor
        self.regression = Regression(*learner.token_embeddings(), model.task.kind.multilabel)
        self.passages, self.task = PassageSelector([], Splitter.like(pool)), task_of(bare_record(model.task))
        self.record = StudentRecord(
            agreement=0,
            held_out=0,
            teacher_answers=0,
            log_prior=model.log_prior.tolist(),
            class_sizes=list(model.task.sizes().values()),
            label_threshold=model.label_threshold,
            usual_lengths=list(self.passages.splitter.usual),
            exact_matches=_exact_matches(model),
            trained_rows=sorted({*map(row_digest, model.task.texts + model.task.off_topic)}),
        )

    def __call__(self, taught: list[Fields]) -> StudentPredictor:
        return StudentPredictor(self.regression.fit(*self._rows(taught)), self.record, self.task, self.base_model)

    def with_encoder(
        self, student: StudentPredictor, taught: list[Fields], start: tuple[Any, Tokenizer]
    ) -> list[StudentPredictor]:
        """With a fine-tuned one beside its tables, and in their place."""
        texts, probabilities, _ = self._rows(taught)
        try:
            encoder = fine_tuned(
                *start, texts, probabilities, self.task.kind.multilabel, self.teacher.predictor.progress
            )
        except Exception as error:  # whatever the exporter raises, the finished student must not be lost
            warnings.warn(f"The student stays linear, since fine-tuning failed: {error!r:.200}", stacklevel=2)
            return [student]
        records = (self.record.model_copy(update={"encoder_share": share}) for share in (0.5, 1.0))
        return [StudentPredictor(student.model, record, self.task, self.base_model, encoder) for record in records]

    def _rows(self, taught: list[Fields]) -> tuple[list[Fields], np.ndarray, np.ndarray]:
        """Texts, probabilities and scopes, of the teacher's answers and the user's examples."""
        support, table = self.teacher.predictor.support, self.teacher(taught)
        assert table.scope is not None
        read, order, off_topic = np.flatnonzero(~np.isnan(table.scope)), support.content_order(), support.off_topic
        labels = indicator_matrix([support.members[at] for at in order], range(len(support.classes)))
        texts = [*(self._message(taught[at]) for at in read), *(support.texts[at] for at in order), *off_topic]
        even = np.full((len(off_topic), labels.shape[1]), 1 / labels.shape[1])
        probabilities = np.concatenate([table.probabilities[read], labels, even])
        scope = np.concatenate([table.scope[read], np.ones(len(labels)), np.zeros(len(off_topic))])
        return texts, probabilities, scope

    def _message(self, text: Fields) -> Fields:
        """Without its greeting and footer, as the student will read it."""
        has_lines = any("\n" in value for value in text) and not self.passages.splitter.is_long(text)
        return self.passages.best([text], self.teacher.predictor.score)[0] if has_lines else text


def _exact_matches(model: Predictor) -> dict[str, tuple[int, ...]]:
    labels_of = defaultdict(set)
    for texts in (model.task.texts, model.support.texts):  # with and without the sentences that all share
        for text, labels in zip(texts, model.task.members, strict=False):
            labels_of[match_key(text)].add(labels)
    return {key: labels.pop() for key, labels in sorted(labels_of.items()) if len(labels) == 1}
