"""Learning from a teacher: testing it on the person's examples, and then asking it about the rows that teach most."""

import math
import operator
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from batchicl.app.teaching.briefing import Answer, Brief, BriefedTeacher, Question, TeacherFunction
from batchicl.app.teaching.examination import Examination, choose_test_examples
from batchicl.app.teaching.function_teacher import FunctionTeacher
from batchicl.lm_model import LMModel
from batchicl.prediction.cross_validation import group_examples
from batchicl.prediction.model import Texts
from batchicl.prediction.seen_texts import SeenTexts
from batchicl.task.inputs import MAX_EXAMPLES
from batchicl.task.kinds import LABELLING
from batchicl.task.origins import Origin
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import sample_unlabelled
from batchicl.utils.hashing import row_digest
from batchicl.utils.turns import take_turns

BUDGET = 300
# The budget is spent in this many rounds, after each of which the model chooses anew. A round has at least
# `MIN_ROUND_ROWS`, since each costs a fit. Both are rough choices, not tuned.
ROUNDS = 6
MIN_ROUND_ROWS = 20
# The LM reads this many rows for each call of the budget, to choose from. It is a rough choice, which bounds the time.
CANDIDATES_PER_CALL = 4
# A briefed teacher sees this many of the nearest examples with each text. It is a rough choice, to bound the tokens.
NEAREST_EXAMPLES = 8
# If the model already gives the teacher's answer for this share of the rows that it is least sure of, more rows would
# add little. A teacher that is 90% right can be matched on no more than 90% of them.
ENOUGH_AGREEMENT = 0.85
# While a teacher is in doubt, each round starts with up to this many batches of checks. Both are rough choices.
CHECK_BATCHES = 2
CHECK_ROWS = 4


@dataclass
class Lessons:
    """This is the record of one `learn_from`. It prints as a few sentences."""

    teacher: str
    examination: Examination
    calls: int = 0
    """The teacher was asked about this many rows, including the person's examples that tested it."""
    labels: int = 0
    """This many of its answers became examples."""
    ending: str = "The budget is spent."

    def __str__(self) -> str:
        if not self.examination.is_passed:
            return f"{self.examination.describe(self.teacher)} The model is unchanged."
        learned = f"Learned {self.labels:,} labels from {self.calls:,} calls."
        if unlabelled := self.calls - self.examination.rows - self.labels:
            learned += (
                f" For {unlabelled:,} of the file's rows, the teacher gave no answer or found that no class fits."
            )
        return f"{self.examination.describe(self.teacher)} {learned} {self.ending}"


def learn_from(
    model: LMModel, teacher: BriefedTeacher | TeacherFunction, texts: Texts, budget: int = BUDGET
) -> Lessons:
    """Add a teacher's labels for some of the texts to a fitted model. `AutoBatchICL.learn_from` describes how."""
    predictor = model.require(*LABELLING).predictor_
    predictor.check_has_scope("learn_from")
    task = predictor.task
    check_budget(budget, task)
    briefed = teacher if isinstance(teacher, BriefedTeacher) else FunctionTeacher(teacher)
    candidates = _find_candidates(model, task.read_texts(texts), budget)
    classroom = _Classroom(model, briefed, candidates)
    test_examples = choose_test_examples(task, budget)
    _say(model, classroom.announce(min(budget, len(candidates) + len(test_examples))), always=True)

    with briefed.one_warning():
        examination = Examination.of(task, test_examples, classroom.ask_about_examples(test_examples))
        lessons = Lessons(briefed.name, examination, calls=len(test_examples))
        try:
            _give_rounds(classroom, lessons, budget)
        finally:
            if not lessons.examination.is_passed:
                classroom.forget()
                lessons.labels = 0

    if lessons.examination.is_passed:
        _say(model, str(lessons))
    else:
        warnings.warn(str(lessons), stacklevel=3)
    return lessons


def _give_rounds(classroom: "_Classroom", lessons: Lessons, budget: int) -> None:
    """Ask in rounds about the rows that the model is least sure of, and learn from each round before the next."""
    round_rows = max(math.ceil((budget - lessons.calls) / ROUNDS), MIN_ROUND_ROWS)
    origin = Origin(lessons.teacher, lessons.examination.weight)
    while lessons.calls < budget and not lessons.examination.is_hopeless:
        classroom.answer_candidates()
        answers = _check_teacher(classroom, lessons, budget)
        if lessons.examination.is_hopeless:
            return

        rows = classroom.least_sure_rows(min(round_rows, budget - lessons.calls))
        of_round = classroom.ask_about_rows(rows)
        lessons.calls += len(rows)
        agreed = sum(map(operator.eq, classroom.own_answers(rows), of_round.values()))
        lessons.labels += classroom.learn(answers | of_round, origin)

        if not classroom.has_open_rows:
            lessons.ending = "No row is left to ask about."
            return
        if lessons.calls < budget and lessons.examination.is_proven and agreed >= ENOUGH_AGREEMENT * len(rows):
            lessons.ending = "More calls would add little, since the model agrees with the teacher where it is unsure."
            return


def _check_teacher(classroom: "_Classroom", lessons: Lessons, budget: int) -> dict[int, Answer]:
    """Check a teacher that is still in doubt on rows that the model is sure of, and return its answers by row."""
    answers: dict[int, Answer] = {}
    for _ in range(CHECK_BATCHES):
        if lessons.examination.is_proven or lessons.examination.is_hopeless:
            break
        rows = classroom.surest_rows(min(CHECK_ROWS, budget - lessons.calls))
        of_batch = classroom.ask_about_rows(rows)
        lessons.calls += len(rows)
        lessons.examination = lessons.examination.with_checks(classroom.own_answers(rows), list(of_batch.values()))
        answers |= of_batch
    return answers


def check_budget(budget: int, task: Task) -> None:
    """Refuse a budget that is no number of calls, or whose labels would be more than a model can hold."""
    room = MAX_EXAMPLES - len(task)
    if not 1 <= budget <= room:
        raise ValueError(
            f"The budget must be from 1 to {room:,} calls, not {budget:,}, since a model holds up to {MAX_EXAMPLES:,} "
            "examples. To learn from more labels than that, use Student.from_labels."
        )


class _Classroom:
    """A model, a teacher, and the rows that the teacher may be asked about. The LM reads each of those rows once."""

    def __init__(self, model: LMModel, teacher: BriefedTeacher, candidates: list[Fields]) -> None:
        self._model = model
        self._teacher = teacher
        self._candidates = candidates
        self._first = model.predictor_
        self._brief = Brief.of(self._first.task)
        self._cache = self._first.new_cache()
        self._is_open = np.ones(len(candidates), bool)
        self._margins = np.zeros(len(candidates))
        self._chosen = np.zeros((len(candidates), len(self._brief.classes)), bool)

    def announce(self, calls: int) -> str:
        """Return the teacher's own statement of what it will send."""
        # Any examples serve for an estimate, and finding the nearest would keep the user waiting for the LM.
        task = self._first.task
        examples = self._as_shown_to_teacher(task.content_order())
        return self._teacher.announce(self._brief, [Question(text, examples) for text in self._candidates], calls)

    def ask_about_examples(self, examples: Sequence[int]) -> list[Answer]:
        """Ask about some of the person's examples. The teacher sees neither those nor their near copies as examples."""
        if not examples:
            return []
        task = self._first.task
        copies_of = {example: group for group in group_examples(self._first) for example in group}
        texts = [task.texts[example] for example in examples]
        questions = []
        for example, text, nearest in zip(examples, texts, self._rank_examples(texts), strict=True):
            others = [other for other in nearest if other not in copies_of[example]]
            questions.append(Question(task.shown(text), self._as_shown_to_teacher(others)))
        return self._teacher.ask(self._brief, questions)

    def answer_candidates(self) -> None:
        """Have the present model answer every candidate. A candidate that it cannot read is never asked about."""
        table = self._model.predictor_.with_cache(self._cache).predict(self._candidates)
        self._margins = table.margins
        self._chosen = table.chosen
        self._is_open &= ~np.isnan(self._margins)

    @property
    def has_open_rows(self) -> bool:
        """This is true while some candidate has not been asked about."""
        return bool(self._is_open.any())

    def own_answers(self, rows: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the model's answers for these candidates."""
        return [tuple(np.flatnonzero(self._chosen[row]).tolist()) for row in rows]

    def least_sure_rows(self, count: int) -> list[int]:
        """Return the open rows with the smallest margins between their two likeliest answers."""
        return self._open_rows_by_margin()[:count]

    def surest_rows(self, count: int) -> list[int]:
        """Return the open rows with the largest margins, for each of the model's answers in turn."""
        rows = self._open_rows_by_margin()[::-1]
        return list(take_turns(rows, self.own_answers(rows)))[:count]

    def ask_about_rows(self, rows: Sequence[int]) -> dict[int, Answer]:
        """Ask about some of the candidates, which are then no longer open, and return the answers by row."""
        if not rows:
            return {}
        texts = [self._candidates[row] for row in rows]
        shown = self._first.task.shown
        pairs = zip(texts, self._rank_examples(texts), strict=True)
        questions = [Question(shown(text), self._as_shown_to_teacher(nearest)) for text, nearest in pairs]
        self._is_open[list(rows)] = False
        return dict(zip(rows, self._teacher.ask(self._brief, questions), strict=True))

    def learn(self, answers: Mapping[int, Answer], origin: Origin) -> int:
        """Add the rows that got an answer to the model's examples, and return how many those are."""
        task = self._model.predictor_.task
        texts = []
        labels = []
        for row, answer in answers.items():
            if answer is not None:
                classes = [task.classes[index] for index in answer]
                texts.append(self._candidates[row])
                labels.append(set(classes) if task.kind.multilabel else classes[0])
        if texts:
            origins = [*task.origins, *[origin] * len(texts)]
            taught = task.with_examples(task.texts + texts, task.labels + labels, origins=origins)
            self._model.fit_task(taught, self._cache)
        return len(texts)

    def forget(self) -> None:
        """Take the teacher's labels out of the model again."""
        if self._model.predictor_ is not self._first:
            self._model.fit_task(self._first.task, self._cache)

    def _open_rows_by_margin(self) -> list[int]:
        open_rows = np.flatnonzero(self._is_open)
        return open_rows[np.argsort(self._margins[open_rows], kind="stable")].tolist()

    def _rank_examples(self, texts: Sequence[Fields]) -> list[list[int]]:
        """Rank the first fit's examples for each text, nearest first. A rerun so asks the very same questions."""
        count = len(self._first.task)
        if not count or not self._teacher.reads_examples:
            return [[] for _ in texts]
        nearest = self._first.with_cache(self._cache).predict(texts, neighbours=count).neighbours
        assert nearest is not None
        return nearest.tolist()

    def _as_shown_to_teacher(self, examples: Sequence[int]) -> list[tuple[Fields, tuple[int, ...]]]:
        """Return the first few of these examples that a person labelled, with their classes."""
        task = self._first.task
        origins = task.origins
        own = [at for at in examples if not origins[at].is_taught]
        return [(task.shown(task.texts[at]), task.members[at]) for at in own[:NEAREST_EXAMPLES]]


def _find_candidates(model: LMModel, texts: Sequence[Fields], budget: int) -> list[Fields]:
    """Return a sample of the texts that are worth a call, in an order that does not depend on the file's.

    That leaves out texts with no content, copies, the examples, and the calibration rows, which must stay unseen.
    """
    predictor = model.predictor_
    task = predictor.task
    calibration_rows = predictor.calibration.rows if predictor.calibration else ()
    known_texts = [*task.texts, *task.off_topic, *(row.text for row in calibration_rows)]
    known = {row_digest(task.shown(text)) for text in known_texts}

    def is_new(text: Fields) -> bool:
        shown = task.shown(text)
        return row_digest(shown) not in known and not predictor.is_non_answer(shown)

    sample = sample_unlabelled(filter(is_new, texts), CANDIDATES_PER_CALL * budget)
    # Copies with a greeting or a footer are slower to find, so they are looked for only in the sample.
    seen = SeenTexts(task, known)
    candidates = [text for text in sample if task.shown(text) not in seen]
    if not candidates:
        raise ValueError("There is nothing to ask the teacher about: every text is empty, or is known to the model.")
    return candidates


def _say(model: LMModel, message: str, always: bool = False) -> None:
    """Tell the user something, if the model shows its progress. What leaves the machine is `always` told."""
    if message and (always or model.progress):
        print(message, file=sys.stderr)
